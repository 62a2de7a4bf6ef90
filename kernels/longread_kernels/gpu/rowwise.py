"""Operators that launch one program per row: normalization, RoPE, the KV cache store and greedy sampling."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.gpu.softmax import INITIAL_ROW_MAX
from longread_kernels.gpu.tiling import pad_to_block_size

_SAMPLING_BLOCK_SIZE = 8192  # Logits per loop iteration of `_sample_greedy_kernel`.


def apply_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor) -> Tensor:
    """Write the layer norm of the float32 rows `x`, or their RMS norm if `bias` is None, to `out`, and return `out`."""
    row_count, width = x.shape
    assert x.is_contiguous()
    _norm_kernel[(row_count,)](x, weight, bias, out, eps, width, pad_to_block_size(width))
    return out


@triton.jit
def _norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    columns = tl.arange(0, block_size)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    mask = columns < width
    y = tl.load(x + offsets, mask, 0.0)
    if bias is not None:
        y = tl.where(mask, y - tl.sum(y) / width, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / width + eps) * tl.load(weight + columns, mask)
    if bias is not None:
        y += tl.load(bias + columns, mask)
    tl.store(out + offsets, y, mask)


def apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Run `Operators.apply_rope`. `cos` and `sin` must be contiguous."""
    token_count, head_count, head_dim = heads.shape
    assert (heads.stride(2), cos.is_contiguous(), sin.is_contiguous()) == (1, True, True)
    sizes = head_count, pad_to_block_size(head_count), head_dim // 2, pad_to_block_size(head_dim // 2)
    _rope_kernel[(token_count,)](heads, cos, sin, *heads.stride()[:2], *sizes)


@triton.jit
def _rope_kernel(
    heads: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    head_count: tl.constexpr,
    block_heads: tl.constexpr,
    half_dim: tl.constexpr,
    block_d: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head_indices = tl.arange(0, block_heads)[:, None]
    dims = tl.arange(0, block_d)[None, :]
    cos = tl.load(cos_table + token * half_dim + dims, dims < half_dim)
    sin = tl.load(sin_table + token * half_dim + dims, dims < half_dim)
    pointers = heads + token * token_stride + head_indices * head_stride + dims
    mask = (head_indices < head_count) & (dims < half_dim)
    first_half = tl.load(pointers, mask).to(tl.float32)
    second_half = tl.load(pointers + half_dim, mask).to(tl.float32)
    tl.store(pointers, first_half * cos - second_half * sin, mask)
    tl.store(pointers + half_dim, second_half * cos + first_half * sin, mask)


def store_kv_cache(metadata: AttentionMetadata, new_kv: Tensor, cache: Tensor) -> None:
    """Run `Operators.store_kv_cache`. Padding rows of `new_kv`, beyond the queries in `metadata`, are not stored."""
    token_count, head_count, head_dim = new_kv.shape
    assert new_kv.stride(2) == cache.stride(2) == 1
    tensors = new_kv, cache, metadata.slot_mapping, metadata.qo_indptr
    sequence_count = metadata.prefix_lens.shape[0]
    strides = *new_kv.stride()[:2], *cache.stride()[:2]
    sizes = head_count, pad_to_block_size(head_count), head_dim, pad_to_block_size(head_dim)
    _store_kv_kernel[(token_count,)](*tensors, sequence_count, *strides, *sizes)


@triton.jit(do_not_specialize=["sequence_count"])
def _store_kv_kernel(
    new_kv: tl.tensor,
    cache: tl.tensor,
    slot_mapping: tl.tensor,
    qo_indptr: tl.tensor,
    sequence_count: tl.tensor,
    new_token_stride: tl.tensor,
    new_head_stride: tl.tensor,
    cache_slot_stride: tl.tensor,
    cache_head_stride: tl.tensor,
    head_count: tl.constexpr,
    block_heads: tl.constexpr,
    head_dim: tl.constexpr,
    block_d: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    if token < tl.load(qo_indptr + sequence_count):
        head_indices = tl.arange(0, block_heads).to(tl.int64)[:, None]
        dims = tl.arange(0, block_d)[None, :]
        mask = (head_indices < head_count) & (dims < head_dim)
        slot = tl.load(slot_mapping + token).to(tl.int64)
        entry = tl.load(new_kv + token * new_token_stride + head_indices * new_head_stride + dims, mask)
        tl.store(cache + slot * cache_slot_stride + head_indices * cache_head_stride + dims, entry, mask)


def sample_greedy(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Run `Operators.sample_greedy`. `logits` must be contiguous."""
    row_count, vocab_size = logits.shape
    assert logits.is_contiguous()
    token_ids = logits.new_empty(row_count, dtype=torch.int64)
    logprobs = logits.new_empty(row_count)
    _sample_greedy_kernel[(row_count,)](logits, token_ids, logprobs, vocab_size, _SAMPLING_BLOCK_SIZE, num_warps=16)
    return token_ids, logprobs


@triton.jit
def _sample_greedy_kernel(
    logits: tl.tensor, token_ids: tl.tensor, logprobs: tl.tensor, vocab_size: tl.tensor, block_size: tl.constexpr
) -> None:
    """Store one row's first argmax and its log-probability. Each lane keeps its own online softmax until the end."""
    row = tl.program_id(0).to(tl.int64)
    lane_max = tl.full((block_size,), INITIAL_ROW_MAX, tl.float32)
    lane_sum = tl.zeros((block_size,), tl.float32)
    lane_argmax = tl.zeros((block_size,), tl.int32)
    for block_start in range(0, vocab_size, block_size):
        indices = block_start + tl.arange(0, block_size)
        x = tl.load(logits + row * vocab_size + indices, indices < vocab_size, -float("inf"))
        lane_argmax = tl.where(x > lane_max, indices, lane_argmax)
        new_max = tl.where(x > lane_max, x, lane_max)
        lane_sum = lane_sum * tl.exp(lane_max - new_max) + tl.exp(x - new_max)
        lane_max = new_max
    max_logit = tl.max(lane_max)
    tl.store(token_ids + row, tl.min(tl.where(lane_max == max_logit, lane_argmax, vocab_size - 1)))
    tl.store(logprobs + row, -tl.log(tl.sum(lane_sum * tl.exp(lane_max - max_logit))))
