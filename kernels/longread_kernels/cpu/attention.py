"""Paged attention with an online softmax: one kernel for prefill, decode and draft verification.

A work item is up to `ROWS_PER_ITEM` rows that share a KV head. A row is one query head of one token, so each key is
read once for all the tokens of a draft. Keys are processed in blocks that fit in the CPU cache.
"""

import numpy as np
from numba import prange
from torch import Tensor

from longread_kernels.attention_metadata import AttentionMetadata, build_attention_metadata
from longread_kernels.cpu.attention_args import AttentionArgs, prepare_attention_args
from longread_kernels.cpu.attention_block import (
    KEYS_PER_BLOCK,
    KEYS_PER_TILE,
    ROWS_PER_ITEM,
    AttentionScratch,
    AttentionWorkItem,
    accumulate_output,
    add_rel_pos_bias,
    compute_scores,
    load_key_block,
    load_key_block_fixed_point,
    mask_scores,
    prefetch_kv,
)
from longread_kernels.cpu.attention_softmax import update_softmax, update_softmax_fixed_point
from longread_kernels.cpu.fixed_point import is_fixed_point, quantize_row_int16
from longread_kernels.cpu.jit import DTYPE_TAGS, DtypeTag, compile_helper, compile_parallel_kernel, round_up
from longread_kernels.cpu.llvm_ir import LANES
from longread_kernels.cpu.matmul_tile import PANEL_WIDTH
from longread_kernels.cpu.simd import (
    Pointer,
    allocate_scratch,
    fetch_and_increment,
    get_pack_factor,
    load_vector,
    make_pointer,
    offset_pointer,
    splat_scalar,
    store_vector,
)
from longread_kernels.reference import compute_rel_pos_terms
from longread_kernels.window import build_image_query_ranges

_INITIAL_ROW_MAX = -1e30  # Finite, so that subtracting it from a masked score of -inf does not give NaN.
_INITIAL_FIXED_POINT_OUT_SCALE = 1e-24  # The quantization scale of an output row that is still zero.


def compute_attention(
    metadata: AttentionMetadata,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    worker_count: int,
    rel_pos_terms: Tensor | None = None,
) -> Tensor:
    """Run `Operators.compute_attention` on `worker_count` threads.

    `rel_pos_terms` is the float32 result of `compute_rel_pos_terms`. If it is given, each sequence is a square grid of
    tokens, and the terms are added to the scores as a relative position bias.
    """
    out, packed_args = prepare_attention_args(metadata, queries, keys, values, rel_pos_terms)
    _attention_kernel(DTYPE_TAGS[out.dtype], packed_args, worker_count)
    return out


def compute_grid_attention(qkv: Tensor, rel_pos_embeddings: Tensor, worker_count: int) -> Tensor:
    """Run `Operators.compute_grid_attention` on `worker_count` threads, with each grid as one non-causal sequence."""
    grid_count, token_count = qkv.shape[:2]
    metadata = build_attention_metadata(build_image_query_ranges(grid_count, token_count), qkv.device)
    rel_pos_terms = compute_rel_pos_terms(qkv[:, :, 0].float(), rel_pos_embeddings.float())
    queries, keys, values = qkv.flatten(0, 1).unbind(1)
    out = compute_attention(metadata, queries, keys, values, worker_count, rel_pos_terms)
    return out.view(grid_count, token_count, -1)


@compile_helper
def _make_int32_pointer(address: int) -> Pointer:
    return make_pointer(address, np.int32(0))


@compile_helper
def _locate_row(args: AttentionArgs, item: AttentionWorkItem, row: int) -> tuple[int, int]:
    """Return the batch-wide token index and the query head index of `row` of `item`."""
    token_offset, head_offset = divmod(item.first_row_index + row, args.group_size)
    return item.first_token_index + token_offset, item.kv_head_index * args.group_size + head_offset


@compile_helper
def _load_queries(dtype_tag: DtypeTag, args: AttentionArgs, item: AttentionWorkItem, scratch: AttentionScratch) -> None:
    """Reset the softmax state and output in `scratch`, and load the queries, mask bounds and biases of `item`."""
    queries = make_pointer(args.queries, dtype_tag)
    pack_factor = get_pack_factor(queries)
    for offset in range(0, scratch.padded_head_dim * ROWS_PER_ITEM, LANES):
        store_vector(scratch.queries, offset, LANES, splat_scalar(0.0))
        store_vector(scratch.out, offset, LANES, splat_scalar(0.0))
    for offset in range(0, 2 * args.grid_size * ROWS_PER_ITEM, LANES):
        store_vector(scratch.rel_pos_biases, offset, LANES, splat_scalar(0.0))
    for row in range(ROWS_PER_ITEM):
        scratch.row_max[row] = _INITIAL_ROW_MAX
        scratch.row_sum[row] = 0.0
        scratch.window_starts[row] = 0.0
        scratch.kv_ends[row] = 0.0
        scratch.query_scales[row] = 1.0
        scratch.out_scales[row] = _INITIAL_FIXED_POINT_OUT_SCALE if is_fixed_point(queries) else 1.0
    for row in range(item.row_count):
        token, head = _locate_row(args, item, row)
        window_start = _make_int32_pointer(args.window_starts)[token]
        kv_end = _make_int32_pointer(args.kv_ends)[token]
        scratch.window_starts[row] = window_start
        scratch.kv_ends[row] = kv_end
        query = offset_pointer(queries, token * args.query_token_stride + head * args.query_head_stride)
        if is_fixed_point(query):
            # `scratch.keys` holds no key block yet, so it serves as a temporary buffer.
            scratch.query_scales[row] = quantize_row_int16(query, args.head_dim, scratch.keys)
            query = scratch.keys
        for i in range(args.head_dim):
            index_in_word = i & (pack_factor - 1)
            scratch.queries[(i - index_in_word) * ROWS_PER_ITEM + row * pack_factor + index_in_word] = query[i]
        if args.grid_size:
            query_index = token * args.kv_head_count * args.group_size + head
            _load_rel_pos_biases(args, query_index, token - item.first_token_index, row, scratch)


@compile_helper
def _load_rel_pos_biases(
    args: AttentionArgs, query_index: int, grid_position: int, row: int, scratch: AttentionScratch
) -> None:
    """Fill column `row` of `scratch.rel_pos_biases` with one query's bias for each grid row and each grid column.

    `query_index` is `token * head_count + head`, and `grid_position` is the token's row-major index in its grid. The
    biases are divided by the query's quantization scale, as its scores are.
    """
    terms = offset_pointer(make_pointer(args.rel_pos_terms, np.float32(0)), query_index * 4 * args.grid_size)
    inverse_scale = np.float32(1) / scratch.query_scales[row]
    query_y, query_x = divmod(grid_position, args.grid_size)
    for i in range(args.grid_size):
        vertical_bias = terms[query_y - i + args.grid_size - 1] * inverse_scale
        scratch.rel_pos_biases[i * ROWS_PER_ITEM + row] = vertical_bias
        horizontal_bias = terms[query_x - i + 3 * args.grid_size - 1] * inverse_scale
        scratch.rel_pos_biases[(args.grid_size + i) * ROWS_PER_ITEM + row] = horizontal_bias


@compile_helper
def _process_item(dtype_tag: DtypeTag, args: AttentionArgs, item: AttentionWorkItem, scratch: AttentionScratch) -> None:
    """Compute attention for the rows of `item`, one key block at a time, and write the results to `args.out`."""
    _load_queries(dtype_tag, args, item, scratch)
    keys = offset_pointer(make_pointer(args.keys, dtype_tag), item.kv_head_index * args.key_head_stride)
    values = offset_pointer(make_pointer(args.values, dtype_tag), item.kv_head_index * args.value_head_stride)
    # `kv_ends` and `window_starts` never decrease from one row to the next.
    min_kv_end = int(scratch.kv_ends[0])
    max_kv_end = int(scratch.kv_ends[item.row_count - 1])
    max_window_start = int(scratch.window_starts[item.row_count - 1])
    for key_start in range(0, max_kv_end, KEYS_PER_BLOCK):
        kv_indices = offset_pointer(item.kv_indices, key_start)
        key_count = min(KEYS_PER_BLOCK, max_kv_end - key_start)
        if is_fixed_point(keys):
            load_key_block_fixed_point(keys, values, args, kv_indices, key_count, scratch)
        else:
            load_key_block(keys, values, args, kv_indices, key_count, scratch)
        padded_key_count = round_up(key_count, KEYS_PER_TILE)
        for key in range(0, padded_key_count, KEYS_PER_TILE):
            prefetch_start = key_start + KEYS_PER_BLOCK + key
            prefetch_stop = min(prefetch_start + KEYS_PER_TILE, max_kv_end)
            prefetch_kv(keys, values, args, item.kv_indices, prefetch_start, prefetch_stop)
            compute_scores(args, item.row_count, key, scratch)
        if args.grid_size:
            add_rel_pos_bias(args, item.row_count, key_start, key_count, scratch)
        key_stop = key_start + padded_key_count
        # Mask only a block that crosses a row's end or has keys between the prefix and a row's window.
        if key_stop > min_kv_end or max(key_start, item.prefix_len) < min(key_stop, max_window_start):
            mask_scores(item, key_start, padded_key_count, scratch)
        if is_fixed_point(keys):
            update_softmax_fixed_point(args, item.row_count, padded_key_count, scratch)
        else:
            update_softmax(args, item.row_count, padded_key_count, scratch)
        accumulate_output(args, item.row_count, padded_key_count, scratch)
    for row in range(item.row_count):
        token, head = _locate_row(args, item, row)
        query_index = token * args.kv_head_count * args.group_size + head
        out = offset_pointer(make_pointer(args.out, dtype_tag), query_index * args.head_dim)
        for i in range(0, args.head_dim, LANES):
            accumulator = load_vector(scratch.out, row * scratch.padded_head_dim + i, LANES)
            normalized = accumulator * splat_scalar(scratch.out_scales[row] / scratch.row_sum[row])
            store_vector(out, i, args.head_dim - i, normalized)


@compile_helper
def _run_worker(dtype_tag: DtypeTag, packed_args: tuple[int, ...], item_counter: np.ndarray) -> None:
    """Claim work items from the shared atomic `item_counter` and process them until none is left."""
    args = AttentionArgs(*packed_args)
    float32_tag = np.float32(0)
    padded_head_dim = round_up(args.head_dim, PANEL_WIDTH)
    # The scratch is on the stack, so it must be allocated in this function and not in a helper.
    operands = (
        allocate_scratch(padded_head_dim * ROWS_PER_ITEM, dtype_tag),  # queries
        allocate_scratch(KEYS_PER_BLOCK * padded_head_dim, dtype_tag),  # keys
        allocate_scratch(KEYS_PER_BLOCK * padded_head_dim, dtype_tag),  # values
    )
    results = (
        allocate_scratch(KEYS_PER_BLOCK * ROWS_PER_ITEM, float32_tag),  # scores
        allocate_scratch(KEYS_PER_BLOCK * ROWS_PER_ITEM, dtype_tag),  # weights
        allocate_scratch(ROWS_PER_ITEM * padded_head_dim, float32_tag),  # out
    )
    softmax_state = (
        allocate_scratch(ROWS_PER_ITEM, float32_tag),  # row_max
        allocate_scratch(ROWS_PER_ITEM, float32_tag),  # row_sum
        allocate_scratch(ROWS_PER_ITEM, float32_tag),  # rescale_factors
    )
    scales = (
        allocate_scratch(KEYS_PER_BLOCK, float32_tag),  # key_scales
        allocate_scratch(KEYS_PER_BLOCK, float32_tag),  # value_scales
        allocate_scratch(ROWS_PER_ITEM, float32_tag),  # query_scales
        allocate_scratch(ROWS_PER_ITEM, float32_tag),  # out_scales
    )
    mask_bounds = allocate_scratch(ROWS_PER_ITEM, float32_tag), allocate_scratch(ROWS_PER_ITEM, float32_tag)
    biases = allocate_scratch(2 * args.grid_size * ROWS_PER_ITEM, float32_tag)
    scratch = AttentionScratch(padded_head_dim, *operands, *results, *scales, *softmax_state, *mask_bounds, biases)

    qo_indptr = _make_int32_pointer(args.qo_indptr)
    counter = make_pointer(item_counter.ctypes.data, np.int64(0))
    item_index = fetch_and_increment(counter)
    first_item_index = 0  # Of the current sequence.
    for sequence in range(args.sequence_count):
        row_count = (qo_indptr[sequence + 1] - qo_indptr[sequence]) * args.group_size
        items_per_head = (row_count + ROWS_PER_ITEM - 1) // ROWS_PER_ITEM
        kv_indices = offset_pointer(_make_int32_pointer(args.kv_indices), _make_int32_pointer(args.kv_indptr)[sequence])
        while item_index < first_item_index + items_per_head * args.kv_head_count:
            kv_head, row_block = divmod(item_index - first_item_index, items_per_head)
            first_row = row_block * ROWS_PER_ITEM
            prefix_len = _make_int32_pointer(args.prefix_lens)[sequence]
            first_token = qo_indptr[sequence]
            item_row_count = min(ROWS_PER_ITEM, row_count - first_row)
            item = AttentionWorkItem(kv_head, first_token, first_row, item_row_count, prefix_len, kv_indices)
            _process_item(dtype_tag, args, item, scratch)
            item_index = fetch_and_increment(counter)
        first_item_index += items_per_head * args.kv_head_count


@compile_parallel_kernel
def _attention_kernel(dtype_tag: DtypeTag, packed_args: tuple[int, ...], worker_count: int) -> None:
    item_counter = np.empty(1, np.int64)
    item_counter[0] = 0
    for _ in prange(worker_count):
        _run_worker(dtype_tag, packed_args, item_counter)
