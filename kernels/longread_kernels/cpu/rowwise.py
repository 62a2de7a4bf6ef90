"""Operators that process each row independently: normalization, RoPE, the KV cache store and greedy sampling."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from longread_kernels.cpu.jit import (
    DTYPE_TAGS,
    DtypeTag,
    WorkerIndex,
    compile_helper,
    compile_parallel_kernel,
    compile_serial_kernel,
    get_worker_range,
)
from longread_kernels.cpu.llvm_ir import LANES
from longread_kernels.cpu.simd import (
    LOG2_E,
    Pointer,
    Vector,
    allocate_scratch,
    compute_exp2,
    compute_fma,
    compute_max,
    load_raw_vector,
    load_vector,
    make_pointer,
    offset_pointer,
    reduce_max,
    reduce_sum,
    splat_scalar,
    store_vector,
)


@compile_helper
def _make_float32_pointer(address: int, offset: int) -> Pointer:
    """Return a pointer to element `offset` of the float32 array at `address`."""
    return offset_pointer(make_pointer(address, np.float32(0)), offset)


@compile_helper
def _load_tail(x: Pointer, element_count: int, fill_value: float, workspace: Pointer) -> Vector:
    """Return the elements of `x` after its last full vector, padded with `fill_value`. `workspace` holds one vector."""
    tail_start = element_count - element_count % LANES
    store_vector(workspace, 0, LANES, splat_scalar(fill_value))
    store_vector(workspace, 0, element_count - tail_start, load_vector(x, tail_start, element_count - tail_start))
    return load_vector(workspace, 0, LANES)


def apply_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor, worker_count: int) -> Tensor:
    """Write the layer norm of the float32 rows `x`, or their RMS norm if `bias` is None, to `out`, and return `out`."""
    row_count, width = x.shape
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        assert (tensor.dtype, tensor.shape[-1], tensor.is_contiguous()) == (torch.float32, width, True)
    bias_address = 0 if bias is None else bias.data_ptr()
    packed_args = (x.data_ptr(), weight.data_ptr(), bias_address, out.data_ptr(), row_count, width)
    _norm_kernel(DTYPE_TAGS[out.dtype], packed_args, eps, worker_count)
    return out


@compile_helper
def _normalize_rows(
    dtype_tag: DtypeTag, packed_args: tuple[int, ...], eps: float, worker_index: WorkerIndex, worker_count: int
) -> None:
    """Normalize this worker's rows. A `bias_address` of 0 selects RMS norm, for which the mean is taken to be 0."""
    x_address, weight_address, bias_address, out_address, row_count, width = packed_args
    workspace = allocate_scratch(LANES, np.float32(0))
    row_start, row_stop = get_worker_range(row_count, worker_index, worker_count)
    for row in range(row_start, row_stop):
        x = _make_float32_pointer(x_address, row * width)
        sums = splat_scalar(0.0)
        for i in range(0, width if bias_address else 0, LANES):
            sums = sums + load_vector(x, i, width - i)
        mean = reduce_sum(sums) / width
        centered = _load_tail(x, width, mean, workspace) - splat_scalar(mean)
        square_sums = centered * centered
        for i in range(0, width - LANES + 1, LANES):
            centered = load_vector(x, i, LANES) - splat_scalar(mean)
            square_sums = compute_fma(centered, centered, square_sums)
        inverse_std = splat_scalar(1 / np.sqrt(reduce_sum(square_sums) / width + eps))
        for i in range(0, width, LANES):
            normalized = (load_vector(x, i, width - i) - splat_scalar(mean)) * inverse_std
            y = normalized * load_vector(_make_float32_pointer(weight_address, 0), i, width - i)
            if bias_address:
                y = y + load_vector(_make_float32_pointer(bias_address, 0), i, width - i)
            store_vector(make_pointer(out_address, dtype_tag), row * width + i, width - i, y)


@compile_parallel_kernel
def _norm_kernel(dtype_tag: DtypeTag, packed_args: tuple[int, ...], eps: float, worker_count: int) -> None:
    for worker_index in prange(worker_count):
        _normalize_rows(dtype_tag, packed_args, eps, np.int64(worker_index), worker_count)


def apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Run `Operators.apply_rope` on the calling thread. `cos` and `sin` must be contiguous."""
    token_count, head_count, head_dim = heads.shape
    token_stride, head_stride, dim_stride = heads.stride()
    half_dim = head_dim // 2
    for table in (cos, sin):
        assert (table.shape, table.dtype, table.is_contiguous()) == ((token_count, half_dim), torch.float32, True)
    assert dim_stride == 1
    addresses = (heads.data_ptr(), cos.data_ptr(), sin.data_ptr())
    _rope_kernel(DTYPE_TAGS[heads.dtype], (*addresses, token_count, head_count, half_dim, token_stride, head_stride))


@compile_serial_kernel
def _rope_kernel(dtype_tag: DtypeTag, packed_args: tuple[int, ...]) -> None:
    heads_address, cos_address, sin_address, token_count, head_count, half_dim, token_stride, head_stride = packed_args
    for token in range(token_count):
        for i in range(0, half_dim, LANES):
            lane_count = half_dim - i
            cos = load_vector(_make_float32_pointer(cos_address, token * half_dim), i, lane_count)
            sin = load_vector(_make_float32_pointer(sin_address, token * half_dim), i, lane_count)
            for head in range(head_count):
                x = offset_pointer(make_pointer(heads_address, dtype_tag), token * token_stride + head * head_stride)
                first_half = load_vector(x, i, lane_count)
                second_half = load_vector(x, half_dim + i, lane_count)
                store_vector(x, i, lane_count, first_half * cos - second_half * sin)
                store_vector(x, half_dim + i, lane_count, second_half * cos + first_half * sin)


def store_kv_cache(slot_mapping: Tensor, new_kv: Tensor, cache: Tensor) -> None:
    """Copy `new_kv`, [token_count, head_count, head_dim], to `cache[slot_mapping]`. The int32 slots are not checked."""
    token_count, head_count, head_dim = new_kv.shape
    new_token_stride, new_head_stride, new_dim_stride = new_kv.stride()
    cache_slot_stride, cache_head_stride, cache_dim_stride = cache.stride()
    assert (token_count, head_count, head_dim, new_kv.dtype) == (slot_mapping.shape[0], *cache.shape[1:], cache.dtype)
    assert new_dim_stride == cache_dim_stride == 1
    addresses = (slot_mapping.data_ptr(), new_kv.data_ptr(), cache.data_ptr())
    strides = (new_token_stride, new_head_stride, cache_slot_stride, cache_head_stride)
    _store_kv_kernel(DTYPE_TAGS[new_kv.dtype], (*addresses, token_count, head_count, head_dim, *strides))


@compile_serial_kernel
def _store_kv_kernel(dtype_tag: DtypeTag, packed_args: tuple[int, ...]) -> None:
    slot_mapping_address, new_kv_address, cache_address, token_count, head_count, head_dim = packed_args[:6]
    new_token_stride, new_head_stride, cache_slot_stride, cache_head_stride = packed_args[6:]
    new_kv = make_pointer(new_kv_address, dtype_tag)
    cache = make_pointer(cache_address, dtype_tag)
    for token in range(token_count):
        for head in range(head_count):
            source = offset_pointer(new_kv, token * new_token_stride + head * new_head_stride)
            slot = make_pointer(slot_mapping_address, np.int32(0))[token]
            target = offset_pointer(cache, slot * cache_slot_stride + head * cache_head_stride)
            for i in range(0, head_dim, LANES):
                store_vector(target, i, head_dim - i, load_raw_vector(source, i, head_dim - i))


def sample_greedy(logits: Tensor, worker_count: int) -> tuple[Tensor, Tensor]:
    """Run `Operators.sample_greedy` on `worker_count` threads. `logits` must be contiguous."""
    row_count, vocab_size = logits.shape
    assert (logits.dtype, logits.is_contiguous()) == (torch.float32, True)
    token_ids = torch.empty(row_count, dtype=torch.int64)
    logprobs = torch.empty(row_count, dtype=torch.float32)
    packed_args = (logits.data_ptr(), token_ids.data_ptr(), logprobs.data_ptr(), row_count, vocab_size)
    _sample_greedy_kernel(packed_args, worker_count)
    return token_ids, logprobs


@compile_helper
def find_argmax(x: Pointer, element_count: int) -> int:
    """Return the index of the first maximum of the float32 array `x`. The index is in range even if `x` has NaN."""
    tail_start = element_count - element_count % LANES
    lane_maxima = _load_tail(x, element_count, -np.inf, allocate_scratch(LANES, np.float32(0)))
    for i in range(0, tail_start, LANES):
        lane_maxima = compute_max(lane_maxima, load_vector(x, i, LANES))
    max_value = reduce_max(lane_maxima)
    index = np.int64(0)
    while index < tail_start and reduce_max(load_vector(x, index, LANES)) < max_value:
        index += LANES
    while index < element_count - 1 and x[index] < max_value:
        index += 1
    return int(index)


@compile_helper
def _sample_rows(packed_args: tuple[int, ...], worker_index: WorkerIndex, worker_count: int) -> None:
    """Store the argmax and its log-probability for each of this worker's rows of logits."""
    logits_address, token_ids_address, logprobs_address, row_count, vocab_size = packed_args
    workspace = allocate_scratch(LANES, np.float32(0))
    tail_start = vocab_size - vocab_size % LANES
    row_start, row_stop = get_worker_range(row_count, worker_index, worker_count)
    for row in range(row_start, row_stop):
        logits = _make_float32_pointer(logits_address, row * vocab_size)
        token_id = find_argmax(logits, vocab_size)
        max_logit = logits[token_id]
        tail = _load_tail(logits, vocab_size, -np.inf, workspace)
        sums = compute_exp2((tail - splat_scalar(max_logit)) * splat_scalar(LOG2_E))
        for i in range(0, tail_start, LANES):
            sums = sums + compute_exp2((load_vector(logits, i, LANES) - splat_scalar(max_logit)) * splat_scalar(LOG2_E))
        logprob = -np.log(reduce_sum(sums))
        make_pointer(token_ids_address, np.int64(0))[row] = token_id
        _make_float32_pointer(logprobs_address, 0)[row] = logprob


@compile_parallel_kernel
def _sample_greedy_kernel(packed_args: tuple[int, ...], worker_count: int) -> None:
    for worker_index in prange(worker_count):
        _sample_rows(packed_args, np.int64(worker_index), worker_count)
