"""Non-causal attention in int8. Every query attends to every key, so a worker quantizes a head's keys and values once.

Queries and keys have one scale per token, and values have one per channel. The softmax numerators are scaled to the
maximum of their own key block: relative to the global maximum, a long tail of small numerators would round to zero.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.cpu.attention_args import AttentionArgs, prepare_attention_args
from longread_kernels.cpu.int8 import HADAMARD_SIZE
from longread_kernels.cpu.int8_attention_block import (
    KEYS_PER_BLOCK,
    ROWS_PER_ITEM,
    Int8AttentionScratch,
    QuantizedKVHead,
    accumulate_output,
    load_queries,
    quantize_keys,
    quantize_values,
    update_softmax,
)
from longread_kernels.cpu.jit import WorkerIndex, compile_helper, compile_parallel_kernel, get_worker_range, round_up
from longread_kernels.cpu.llvm_ir import LANES
from longread_kernels.cpu.matmul_tile import build_matmul_tile
from longread_kernels.cpu.simd import (
    Pointer,
    allocate_scratch,
    compute_fma,
    load_vector,
    make_pointer,
    offset_pointer,
    splat_scalar,
    store_vector,
)

_score_tile = build_matmul_tile(4, 4)


def compute_int8_attention(
    metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor, worker_count: int
) -> Tensor:
    """Run `Operators.compute_attention` in int8 on `worker_count` threads, for a non-causal batch in bfloat16."""
    head_dim = queries.shape[2]
    assert (len(metadata.slot_mapping), queries.dtype) == (0, torch.bfloat16)
    out, packed_args = prepare_attention_args(metadata, queries, keys, values)
    # Each worker needs a buffer for one `QuantizedKVHead`. In a non-causal batch, `prefix_lens` are the key counts.
    padded_key_count = (int(metadata.prefix_lens.max()) + 3) // 4 * 4
    padded_head_dim = head_dim + -head_dim % HADAMARD_SIZE
    kv_buffers = torch.empty(worker_count, padded_key_count * 2 * (padded_head_dim + 8), dtype=torch.int8)
    _int8_attention_kernel(packed_args, kv_buffers.data_ptr(), kv_buffers.stride(0), worker_count)
    return out


@compile_helper
def _process_item(
    args: AttentionArgs,
    kv_head: QuantizedKVHead,
    queries: Pointer,
    out: Pointer,
    row_count: int,
    scratch: Int8AttentionScratch,
) -> None:
    """Compute attention over `kv_head` for `row_count` consecutive `queries` of one head, and write it to `out`."""
    padded_head_dim = kv_head.padded_head_dim
    load_queries(args, padded_head_dim, queries, row_count, scratch)
    for key_start in range(0, kv_head.padded_key_count, KEYS_PER_BLOCK):
        key_count = min(KEYS_PER_BLOCK, kv_head.padded_key_count - key_start)
        for key in range(0, key_count, 4):
            keys = offset_pointer(kv_head.keys, (key_start + key) * padded_head_dim)
            scores = offset_pointer(scratch.scores, key * ROWS_PER_ITEM)
            word_count = padded_head_dim // 4
            _score_tile(scores, keys, word_count, 1, 4, scratch.queries, ROWS_PER_ITEM, word_count, 0, 0)
        update_softmax(offset_pointer(kv_head.key_terms, 2 * key_start), key_count, scratch)
        values = offset_pointer(kv_head.values, key_start * padded_head_dim)
        accumulate_output(values, padded_head_dim, key_count, scratch)
    for row in range(row_count):
        inverse_sum = splat_scalar(np.float32(1) / scratch.row_sum[row])
        for i in range(0, args.head_dim, LANES):
            normalized = load_vector(scratch.out, row * padded_head_dim + i, LANES) * inverse_sum
            value_scale = load_vector(kv_head.value_scales, i, LANES)
            result = compute_fma(normalized, value_scale, load_vector(kv_head.value_midpoints, i, LANES))
            store_vector(out, row * args.kv_head_count * args.group_size * args.head_dim + i, args.head_dim - i, result)


@compile_helper
def _process_sequence(
    args: AttentionArgs,
    sequence: int,
    scratch: Int8AttentionScratch,
    kv_buffer_address: np.int64,
    worker_index: WorkerIndex,
    worker_count: int,
) -> None:
    """Process this worker's items of `sequence`. An item is up to `ROWS_PER_ITEM` tokens of one query head.

    The buffer at `kv_buffer_address` belongs to this worker, and holds one KV head's int8 keys, values and key terms.
    """
    bfloat16_tag, int8_tag, float32_tag = np.uint16(0), np.int8(0), np.float32(0)
    padded_head_dim = round_up(args.head_dim, HADAMARD_SIZE)
    qo_indptr = make_pointer(args.qo_indptr, np.int32(0))
    kv_indptr = make_pointer(args.kv_indptr, np.int32(0))
    kv_indices = offset_pointer(make_pointer(args.kv_indices, np.int32(0)), kv_indptr[sequence])
    key_count = kv_indptr[sequence + 1] - kv_indptr[sequence]
    padded_key_count = round_up(key_count, 4)
    items_per_head = round_up(qo_indptr[sequence + 1] - qo_indptr[sequence], ROWS_PER_ITEM) // ROWS_PER_ITEM
    quantized_values = make_pointer(kv_buffer_address + padded_key_count * padded_head_dim, int8_tag)
    key_terms = make_pointer(kv_buffer_address + 2 * padded_key_count * padded_head_dim, float32_tag)
    quantized_keys = make_pointer(kv_buffer_address, int8_tag)
    midpoints = allocate_scratch(padded_head_dim, float32_tag)
    scales = allocate_scratch(padded_head_dim, float32_tag)
    kv_head = QuantizedKVHead(
        padded_head_dim, padded_key_count, quantized_keys, key_terms, quantized_values, midpoints, scales
    )
    item_count = args.kv_head_count * args.group_size * items_per_head
    item_start, item_stop = get_worker_range(item_count, worker_index, worker_count)
    for item_index in range(item_start, item_stop):
        head, row_block = divmod(item_index, items_per_head)
        if item_index == item_start or row_block == 0:
            kv_head_index = head // args.group_size
            keys = offset_pointer(make_pointer(args.keys, bfloat16_tag), kv_head_index * args.key_head_stride)
            quantize_keys(args, kv_head, keys, kv_indices, key_count, scratch.block_out)
            values = offset_pointer(make_pointer(args.values, bfloat16_tag), kv_head_index * args.value_head_stride)
            quantize_values(args, kv_head, values, kv_indices, key_count)
        token = qo_indptr[sequence] + row_block * ROWS_PER_ITEM
        query_offset = token * args.query_token_stride + head * args.query_head_stride
        queries = offset_pointer(make_pointer(args.queries, bfloat16_tag), query_offset)
        out_offset = (token * args.kv_head_count * args.group_size + head) * args.head_dim
        out = offset_pointer(make_pointer(args.out, bfloat16_tag), out_offset)
        _process_item(args, kv_head, queries, out, min(ROWS_PER_ITEM, qo_indptr[sequence + 1] - token), scratch)


@compile_helper
def _run_worker(
    packed_args: tuple[int, ...], kv_buffer_address: np.int64, worker_index: WorkerIndex, worker_count: int
) -> None:
    """Allocate the scratch on the stack, and process this worker's items of every sequence."""
    args = AttentionArgs(*packed_args)
    int8_tag, float32_tag = np.int8(0), np.float32(0)
    padded_head_dim = round_up(args.head_dim, HADAMARD_SIZE)
    scratch = Int8AttentionScratch(
        queries=allocate_scratch(padded_head_dim * ROWS_PER_ITEM, int8_tag),
        scores=allocate_scratch(KEYS_PER_BLOCK * ROWS_PER_ITEM, float32_tag),
        weights=allocate_scratch(KEYS_PER_BLOCK * ROWS_PER_ITEM, int8_tag),
        block_out=allocate_scratch(4 * padded_head_dim, float32_tag),
        out=allocate_scratch(ROWS_PER_ITEM * padded_head_dim, float32_tag),
        query_scales=allocate_scratch(ROWS_PER_ITEM, float32_tag),
        row_max=allocate_scratch(ROWS_PER_ITEM, float32_tag),
        row_sum=allocate_scratch(ROWS_PER_ITEM, float32_tag),
        rescale_factors=allocate_scratch(ROWS_PER_ITEM, float32_tag),
        block_factors=allocate_scratch(ROWS_PER_ITEM, float32_tag),
    )
    for sequence in range(args.sequence_count):
        _process_sequence(args, sequence, scratch, kv_buffer_address, worker_index, worker_count)


@compile_parallel_kernel
def _int8_attention_kernel(
    packed_args: tuple[int, ...], kv_buffers_address: int, bytes_per_worker: int, worker_count: int
) -> None:
    for worker_index in prange(worker_count):
        kv_buffer_address = kv_buffers_address + np.int64(worker_index) * bytes_per_worker
        _run_worker(packed_args, kv_buffer_address, np.int64(worker_index), worker_count)
