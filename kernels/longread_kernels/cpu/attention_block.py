"""The stages of attention over one block of keys, except for the softmax, which is in `attention_softmax`.

Scores are stored as [keys, rows]. Each row is then one SIMD lane, and the softmax needs no reduction across lanes.
"""

from typing import NamedTuple

import numpy as np

from longread_kernels.cpu.attention_args import AttentionArgs
from longread_kernels.cpu.fixed_point import compute_int16_scale, is_fixed_point
from longread_kernels.cpu.jit import HAS_BFLOAT16, compile_helper, round_up
from longread_kernels.cpu.llvm_ir import LANES
from longread_kernels.cpu.matmul_tile import PANEL_ROWS, PANEL_WIDTH, build_matmul_tile
from longread_kernels.cpu.simd import (
    Pointer,
    compute_fma,
    get_pack_factor,
    load_raw_vector,
    load_vector,
    offset_pointer,
    prefetch_cache_line,
    round_to_int16,
    select_if_less,
    splat_scalar,
    store_row_pair,
    store_vector,
)

# Loading a key block costs more in fixed point, so the cost is amortized over more rows.
ROWS_PER_ITEM = (3 if HAS_BFLOAT16 else 9) * LANES
KEYS_PER_BLOCK = 128
KEYS_PER_TILE = 8
_score_16_rows = build_matmul_tile(KEYS_PER_TILE, 1)
_score_32_rows = build_matmul_tile(KEYS_PER_TILE, 2)
_score_48_rows = build_matmul_tile(KEYS_PER_TILE, 3)
_accumulate_tile = build_matmul_tile(PANEL_ROWS, PANEL_WIDTH // LANES, accumulate=True)


class AttentionWorkItem(NamedTuple):
    """Consecutive rows of one sequence that share a KV head. A row is one query head of one token."""

    kv_head_index: int
    first_token_index: int  # The batch-wide index of the sequence's first query token.
    first_row_index: int  # Relative to the sequence.
    row_count: int
    prefix_len: int
    kv_indices: Pointer  # The sequence's KV slots, int32.


class AttentionScratch(NamedTuple):
    """One worker's stack buffers. In the shapes, `rows` is `ROWS_PER_ITEM` and `keys` is `KEYS_PER_BLOCK`.

    `queries`, `keys`, `values` and `weights` have the working dtype, or hold int16 in fixed point. The other buffers
    are float32. "Right operand" is the layout that `matmul_tile` describes.
    """

    padded_head_dim: int  # `head_dim` rounded up to a multiple of `PANEL_WIDTH`.
    queries: Pointer  # Right operand [padded_head_dim, rows].
    keys: Pointer  # [keys, padded_head_dim]
    values: Pointer  # Right operand [keys, padded_head_dim].
    scores: Pointer  # [keys, rows]
    weights: Pointer  # Right operand [keys, rows]: the softmax numerators.
    out: Pointer  # [rows, padded_head_dim]: the unnormalized output.
    key_scales: Pointer  # [keys]: quantization scales, in fixed point only.
    value_scales: Pointer  # [keys]: the same for the values.
    query_scales: Pointer  # [rows]: quantization scales, or 1 in floating point.
    out_scales: Pointer  # [rows]: the same for `out`.
    row_max: Pointer  # [rows]: the running maximum score.
    row_sum: Pointer  # [rows]: the running softmax denominator.
    rescale_factors: Pointer  # [rows]: multiplies `out` before the current block is added.
    window_starts: Pointer  # [rows]
    kv_ends: Pointer  # [rows]
    rel_pos_biases: Pointer  # [2 * grid_size, rows]: the bias for each grid row of keys, then for each grid column.


@compile_helper
def load_key_block(
    keys: Pointer, values: Pointer, args: AttentionArgs, kv_indices: Pointer, key_count: int, scratch: AttentionScratch
) -> None:
    """Copy one head's keys and values at the first `key_count` of `kv_indices` to `scratch`, which brings them into L1.

    The block is padded to a multiple of `KEYS_PER_TILE` with copies of its last key, which the mask then excludes.
    """
    for key in range(0, round_up(key_count, KEYS_PER_TILE), 2):
        even_slot = kv_indices[min(key, key_count - 1)]
        odd_slot = kv_indices[min(key + 1, key_count - 1)]
        for i in range(0, args.head_dim, LANES):
            lane_count = args.head_dim - i
            even_key = load_raw_vector(keys, even_slot * args.key_slot_stride + i, lane_count)
            store_vector(scratch.keys, key * scratch.padded_head_dim + i, LANES, even_key)
            odd_key = load_raw_vector(keys, odd_slot * args.key_slot_stride + i, lane_count)
            store_vector(scratch.keys, (key + 1) * scratch.padded_head_dim + i, LANES, odd_key)
            even_value = load_raw_vector(values, even_slot * args.value_slot_stride + i, lane_count)
            odd_value = load_raw_vector(values, odd_slot * args.value_slot_stride + i, lane_count)
            store_row_pair(scratch.values, key, i, scratch.padded_head_dim, even_value, odd_value)


@compile_helper
def load_key_block_fixed_point(
    keys: Pointer, values: Pointer, args: AttentionArgs, kv_indices: Pointer, key_count: int, scratch: AttentionScratch
) -> None:
    """Load a block like `load_key_block`, but quantize each key and value to int16 and store its scale in `scratch`."""
    # The scales have a loop of their own, so that the CPU can pipeline their square roots.
    for key in range(round_up(key_count, KEYS_PER_TILE)):
        slot = kv_indices[min(key, key_count - 1)]
        key_row = offset_pointer(keys, slot * args.key_slot_stride)
        scratch.key_scales[key] = compute_int16_scale(key_row, args.head_dim)
        value_row = offset_pointer(values, slot * args.value_slot_stride)
        scratch.value_scales[key] = compute_int16_scale(value_row, args.head_dim)
    for key in range(0, round_up(key_count, KEYS_PER_TILE), 2):
        even_slot = kv_indices[min(key, key_count - 1)]
        odd_slot = kv_indices[min(key + 1, key_count - 1)]
        even_key_factor = splat_scalar(np.float32(1) / scratch.key_scales[key])
        odd_key_factor = splat_scalar(np.float32(1) / scratch.key_scales[key + 1])
        even_value_factor = splat_scalar(np.float32(1) / scratch.value_scales[key])
        odd_value_factor = splat_scalar(np.float32(1) / scratch.value_scales[key + 1])
        for i in range(0, args.head_dim, LANES):
            lane_count = args.head_dim - i
            even_key = load_vector(keys, even_slot * args.key_slot_stride + i, lane_count) * even_key_factor
            store_vector(scratch.keys, key * scratch.padded_head_dim + i, LANES, round_to_int16(even_key))
            odd_key = load_vector(keys, odd_slot * args.key_slot_stride + i, lane_count) * odd_key_factor
            store_vector(scratch.keys, (key + 1) * scratch.padded_head_dim + i, LANES, round_to_int16(odd_key))
            even_value = load_vector(values, even_slot * args.value_slot_stride + i, lane_count)
            odd_value = load_vector(values, odd_slot * args.value_slot_stride + i, lane_count)
            even_quantized = round_to_int16(even_value * even_value_factor)
            odd_quantized = round_to_int16(odd_value * odd_value_factor)
            store_row_pair(scratch.values, key, i, scratch.padded_head_dim, even_quantized, odd_quantized)


@compile_helper
def prefetch_kv(
    keys: Pointer, values: Pointer, args: AttentionArgs, kv_indices: Pointer, key_start: int, key_stop: int
) -> None:
    """Prefetch one head's keys and values at the slots `kv_indices[key_start:key_stop]` into L2."""
    for key in range(key_start, key_stop):
        for i in range(0, args.head_dim, LANES * get_pack_factor(keys)):
            prefetch_cache_line(keys, kv_indices[key] * args.key_slot_stride + i)
            prefetch_cache_line(values, kv_indices[key] * args.value_slot_stride + i)


@compile_helper
def compute_scores(args: AttentionArgs, row_count: int, key_offset: int, scratch: AttentionScratch) -> None:
    """Write to `scratch.scores` the unscaled products of the queries with `KEYS_PER_TILE` keys from `key_offset` on."""
    pack_factor = get_pack_factor(scratch.keys)
    key_stride = scratch.padded_head_dim // pack_factor
    step_count = (args.head_dim + pack_factor - 1) // pack_factor
    keys = offset_pointer(scratch.keys, key_offset * scratch.padded_head_dim)
    for row in range(0, row_count, 3 * LANES):
        scores = offset_pointer(scratch.scores, key_offset * ROWS_PER_ITEM + row)
        queries = offset_pointer(scratch.queries, row * pack_factor)
        if row_count - row <= LANES:
            _score_16_rows(scores, keys, key_stride, 1, KEYS_PER_TILE, queries, ROWS_PER_ITEM, step_count, 0, 0)
        elif row_count - row <= 2 * LANES:
            _score_32_rows(scores, keys, key_stride, 1, KEYS_PER_TILE, queries, ROWS_PER_ITEM, step_count, 0, 0)
        else:
            _score_48_rows(scores, keys, key_stride, 1, KEYS_PER_TILE, queries, ROWS_PER_ITEM, step_count, 0, 0)


@compile_helper
def add_rel_pos_bias(
    args: AttentionArgs, row_count: int, key_start: int, key_count: int, scratch: AttentionScratch
) -> None:
    """Add the relative position bias to the scores of the block whose first key is at grid position `key_start`.

    The scores are not yet divided by sqrt(head_dim), and in fixed point not yet multiplied by the query and key scales.
    The bias is converted to match.
    """
    for key in range(key_count):
        key_y, key_x = divmod(key_start + key, args.grid_size)
        key_scale = scratch.key_scales[key] if is_fixed_point(scratch.keys) else np.float32(1)
        bias_scale = splat_scalar(np.sqrt(args.head_dim) / key_scale)
        for row in range(0, row_count, LANES):
            vertical_bias = load_vector(scratch.rel_pos_biases, key_y * ROWS_PER_ITEM + row, LANES)
            horizontal_bias = load_vector(scratch.rel_pos_biases, (args.grid_size + key_x) * ROWS_PER_ITEM + row, LANES)
            bias = vertical_bias + horizontal_bias
            offset = key * ROWS_PER_ITEM + row
            score = compute_fma(bias, bias_scale, load_vector(scratch.scores, offset, LANES))
            store_vector(scratch.scores, offset, LANES, score)


@compile_helper
def mask_scores(item: AttentionWorkItem, key_start: int, key_count: int, scratch: AttentionScratch) -> None:
    """Set a score to -inf if its key is at or past the row's KV end, or between the prefix and the row's window.

    `key_start` is the index of the block's first key among the sequence's keys.
    """
    for row in range(0, item.row_count, LANES):
        window_starts = load_vector(scratch.window_starts, row, LANES)
        kv_ends = load_vector(scratch.kv_ends, row, LANES)
        masked_score = splat_scalar(-np.inf)
        for key in range(key_count):
            key_index = splat_scalar(key_start + key)
            score = load_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES)
            score = select_if_less(key_index, kv_ends, score, masked_score)
            if key_start + key >= item.prefix_len:
                score = select_if_less(key_index, window_starts, masked_score, score)
            store_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES, score)


@compile_helper
def accumulate_output(args: AttentionArgs, row_count: int, key_count: int, scratch: AttentionScratch) -> None:
    """Multiply each row of `scratch.out` by its rescale factor, and add the block's weighted sum of values."""
    padded_head_dim = scratch.padded_head_dim
    for row in range(row_count):
        for offset in range(row * padded_head_dim, (row + 1) * padded_head_dim, LANES):
            rescaled = load_vector(scratch.out, offset, LANES) * splat_scalar(scratch.rescale_factors[row])
            store_vector(scratch.out, offset, LANES, rescaled)
    pack_factor = get_pack_factor(scratch.values)
    for row in range(0, row_count, PANEL_ROWS):
        for i in range(0, padded_head_dim, PANEL_WIDTH):
            out = offset_pointer(scratch.out, row * padded_head_dim + i)
            weights = offset_pointer(scratch.weights, row * pack_factor)
            values = offset_pointer(scratch.values, i * pack_factor)
            step_count = key_count // pack_factor
            _accumulate_tile(out, weights, 1, ROWS_PER_ITEM, row_count - row, values, padded_head_dim, step_count, 0, 0)
