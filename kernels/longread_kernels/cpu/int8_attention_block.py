"""The stages of int8 attention: quantizing the operands, the online softmax and accumulating the output."""

from typing import NamedTuple

import numpy as np

from longread_kernels.cpu.attention_args import AttentionArgs
from longread_kernels.cpu.int8 import HADAMARD_SIZE, ZERO_POINT, quantize_row_int8
from longread_kernels.cpu.jit import compile_helper
from longread_kernels.cpu.llvm_ir import LANES
from longread_kernels.cpu.matmul_tile import build_matmul_tile
from longread_kernels.cpu.simd import (
    LOG2_E,
    Pointer,
    Vector,
    cast_to_uint32_pointer,
    compute_exp2,
    compute_fast_exp2,
    compute_fma,
    compute_max,
    load_vector,
    offset_pointer,
    round_to_nearest,
    select_if_less,
    splat_scalar,
    store_uint8_row_quad,
    store_vector,
)

ROWS_PER_ITEM = 4 * LANES
KEYS_PER_BLOCK = 128

# The largest softmax numerator of a block is 254, not 255, because `compute_fast_exp2` can overestimate.
_LOG2_MAX_WEIGHT = np.float32(np.log2(254))
_MASKED_SCORE = -1e30  # The score of a padding key, and the initial value of a running maximum.
_VALUE_SCALE_EPSILON = 1e-30  # Added to every value scale, so that a constant channel has a nonzero scale.
_multiply_value_tile = build_matmul_tile(4, 4, unsigned_left=True)


class QuantizedKVHead(NamedTuple):
    """One KV head of one sequence in int8, with its float32 dequantization terms."""

    padded_head_dim: int  # `head_dim` rounded up to a multiple of `HADAMARD_SIZE`.
    padded_key_count: int  # The key count rounded up to a multiple of 4.
    keys: Pointer  # [padded_key_count, padded_head_dim]
    key_terms: Pointer  # [padded_key_count, 2]: the key's scale, and the score bias that cancels the query zero point.
    values: Pointer  # Right operand [padded_key_count, padded_head_dim].
    value_midpoints: Pointer  # [padded_head_dim]
    value_scales: Pointer  # [padded_head_dim]


class Int8AttentionScratch(NamedTuple):
    """One worker's stack buffers, where `rows` is `ROWS_PER_ITEM` and `keys` is `KEYS_PER_BLOCK`.

    `queries` and `weights` hold uint8 in the right-operand layout of `matmul_tile`. The other buffers are float32.
    """

    queries: Pointer  # [padded_head_dim, rows]
    scores: Pointer  # [keys, rows]
    weights: Pointer  # [keys, rows]: the softmax numerators.
    block_out: Pointer  # [4, padded_head_dim]: four rows' output for one block. Also the quantization workspace.
    out: Pointer  # [rows, padded_head_dim]: the unnormalized output.
    query_scales: Pointer  # [rows]: the quantization scale times log2(e) / sqrt(head_dim).
    row_max: Pointer  # [rows]: the running maximum score.
    row_sum: Pointer  # [rows]: the running softmax denominator.
    rescale_factors: Pointer  # [rows]: multiplies `out` before the current block is added.
    block_factors: Pointer  # [rows]: multiplies `block_out`.


@compile_helper
def quantize_keys(
    args: AttentionArgs,
    kv_head: QuantizedKVHead,
    keys: Pointer,
    kv_indices: Pointer,
    key_count: int,
    workspace: Pointer,
) -> None:
    """Fill `kv_head.keys` and `kv_head.key_terms` from the bfloat16 `keys` at `kv_indices`, and mask the padding."""
    for key in range(kv_head.padded_key_count):
        source = offset_pointer(keys, kv_indices[min(key, key_count - 1)] * args.key_slot_stride)
        target = offset_pointer(kv_head.keys, key * kv_head.padded_head_dim)
        scale, quantized_sum = quantize_row_int8(source, args.head_dim, target, workspace)
        score_bias = -ZERO_POINT * quantized_sum * scale if key < key_count else _MASKED_SCORE
        kv_head.key_terms[2 * key] = scale
        kv_head.key_terms[2 * key + 1] = score_bias


@compile_helper
def _quantize_value_vector(
    args: AttentionArgs, values: Pointer, slot: int, channel: int, midpoint: Vector, inverse_scale: Vector
) -> Vector:
    """Return the value at `slot`, from `channel` on, quantized to int8, as two's complement bytes in [0, 255]."""
    value = load_vector(values, slot * args.value_slot_stride + channel, args.head_dim - channel)
    quantized = round_to_nearest((value - midpoint) * inverse_scale)
    return select_if_less(quantized, splat_scalar(0.0), quantized + splat_scalar(256.0), quantized)


@compile_helper
def quantize_values(
    args: AttentionArgs, kv_head: QuantizedKVHead, values: Pointer, kv_indices: Pointer, key_count: int
) -> None:
    """Fill `kv_head.values` from the bfloat16 `values` at `kv_indices`, mapping each channel's range to [-127, 127]."""
    for i in range(0, kv_head.padded_head_dim, LANES):
        channel_max = negated_min = splat_scalar(-np.inf)
        for key in range(key_count):
            x = load_vector(values, kv_indices[key] * args.value_slot_stride + i, args.head_dim - i)
            channel_max = compute_max(x, channel_max)
            negated_min = compute_max(splat_scalar(0.0) - x, negated_min)
        midpoint = (channel_max - negated_min) * splat_scalar(0.5)
        scale = compute_fma(channel_max + negated_min, splat_scalar(1 / 254), splat_scalar(_VALUE_SCALE_EPSILON))
        store_vector(kv_head.value_midpoints, i, LANES, midpoint)
        store_vector(kv_head.value_scales, i, LANES, scale)
        inverse_scale = splat_scalar(1.0) / scale
        last_key = key_count - 1
        for key in range(0, key_count, 4):
            a = _quantize_value_vector(args, values, kv_indices[key], i, midpoint, inverse_scale)
            b = _quantize_value_vector(args, values, kv_indices[min(key + 1, last_key)], i, midpoint, inverse_scale)
            c = _quantize_value_vector(args, values, kv_indices[min(key + 2, last_key)], i, midpoint, inverse_scale)
            d = _quantize_value_vector(args, values, kv_indices[min(key + 3, last_key)], i, midpoint, inverse_scale)
            store_uint8_row_quad(kv_head.values, key * kv_head.padded_head_dim + 4 * i, a, b, c, d)


@compile_helper
def load_queries(
    args: AttentionArgs, padded_head_dim: int, queries: Pointer, row_count: int, scratch: Int8AttentionScratch
) -> None:
    """Quantize `row_count` queries of one head to `scratch.queries`, and reset the softmax state and the output.

    The remaining rows of the work item repeat the last query.
    """
    # `scratch.weights` is not in use yet, so it serves as a temporary buffer.
    source_words = cast_to_uint32_pointer(scratch.weights)
    target_words = cast_to_uint32_pointer(scratch.queries)
    for row in range(ROWS_PER_ITEM):
        query = offset_pointer(queries, min(row, row_count - 1) * args.query_token_stride)
        scale, _ = quantize_row_int8(query, args.head_dim, scratch.weights, scratch.block_out)
        for word in range(padded_head_dim // 4):
            target_words[word * ROWS_PER_ITEM + row] = source_words[word] ^ (ZERO_POINT * 0x01010101)
        scratch.query_scales[row] = scale * LOG2_E / np.sqrt(args.head_dim)
        scratch.row_max[row] = _MASKED_SCORE
        scratch.row_sum[row] = 0.0
    for offset in range(0, ROWS_PER_ITEM * padded_head_dim, LANES):
        store_vector(scratch.out, offset, LANES, splat_scalar(0.0))


@compile_helper
def _apply_key_terms(key_terms: Pointer, key: int, row: int, scratch: Int8AttentionScratch) -> Vector:
    """Apply the scale and the bias of `key` in place to its scores for one vector of rows, and return the scores."""
    raw_score = load_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES)
    score = compute_fma(raw_score, splat_scalar(key_terms[2 * key]), splat_scalar(key_terms[2 * key + 1]))
    store_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES, score)
    return score


@compile_helper
def _compute_weight(key: int, row: int, scale: Vector, shift: Vector, scratch: Int8AttentionScratch) -> Vector:
    """Return the softmax numerator of `key`, about 2^(score * scale + shift), for one vector of rows."""
    return compute_fast_exp2(compute_fma(load_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES), scale, shift))


@compile_helper
def update_softmax(key_terms: Pointer, key_count: int, scratch: Int8AttentionScratch) -> None:
    """Compute the uint8 `scratch.weights` relative to the block's maximum score, and update the softmax state.

    `key_terms` starts at the block's first key, and `key_count` is a multiple of 4.
    """
    for row in range(0, ROWS_PER_ITEM, LANES):
        block_max = splat_scalar(_MASKED_SCORE)
        for key in range(0, key_count, 4):
            a = _apply_key_terms(key_terms, key, row, scratch)
            b = _apply_key_terms(key_terms, key + 1, row, scratch)
            first_pair_max = compute_max(a, b)
            c = _apply_key_terms(key_terms, key + 2, row, scratch)
            d = _apply_key_terms(key_terms, key + 3, row, scratch)
            block_max = compute_max(compute_max(first_pair_max, compute_max(c, d)), block_max)
        query_scale = load_vector(scratch.query_scales, row, LANES)
        block_sum = splat_scalar(0.0)
        block_max = block_max * query_scale
        shift = splat_scalar(_LOG2_MAX_WEIGHT) - block_max
        for key in range(0, key_count, 4):
            a = _compute_weight(key, row, query_scale, shift, scratch)
            b = _compute_weight(key + 1, row, query_scale, shift, scratch)
            c = _compute_weight(key + 2, row, query_scale, shift, scratch)
            d = _compute_weight(key + 3, row, query_scale, shift, scratch)
            block_sum = block_sum + store_uint8_row_quad(scratch.weights, key * ROWS_PER_ITEM + 4 * row, a, b, c, d)
        previous_max = load_vector(scratch.row_max, row, LANES)
        row_max = compute_max(block_max, previous_max)
        rescale_factor = compute_exp2(previous_max - row_max)
        block_factor = compute_exp2(block_max - row_max)
        store_vector(scratch.row_max, row, LANES, row_max)
        store_vector(scratch.rescale_factors, row, LANES, rescale_factor)
        store_vector(scratch.block_factors, row, LANES, block_factor)
        row_sum = compute_fma(load_vector(scratch.row_sum, row, LANES), rescale_factor, block_sum * block_factor)
        store_vector(scratch.row_sum, row, LANES, row_sum)


@compile_helper
def accumulate_output(values: Pointer, padded_head_dim: int, key_count: int, scratch: Int8AttentionScratch) -> None:
    """Set `scratch.out` to `out * rescale_factors + (weights @ values) * block_factors` for one block of `values`."""
    for first_row in range(0, ROWS_PER_ITEM, 4):
        for i in range(0, padded_head_dim, HADAMARD_SIZE):
            weights = offset_pointer(scratch.weights, 4 * first_row)
            value_panel = offset_pointer(values, 4 * i)
            tile = offset_pointer(scratch.block_out, i)
            _multiply_value_tile(tile, weights, 1, ROWS_PER_ITEM, 4, value_panel, padded_head_dim, key_count // 4, 0, 0)
            for row in range(4):
                rescale_factor = splat_scalar(scratch.rescale_factors[first_row + row])
                block_factor = splat_scalar(scratch.block_factors[first_row + row])
                out = offset_pointer(scratch.out, (first_row + row) * padded_head_dim + i)
                block_out = offset_pointer(scratch.block_out, row * padded_head_dim + i)
                for offset in range(0, HADAMARD_SIZE, LANES):
                    previous = load_vector(out, offset, LANES)
                    contribution = load_vector(block_out, offset, LANES) * block_factor
                    store_vector(out, offset, LANES, compute_fma(previous, rescale_factor, contribution))
