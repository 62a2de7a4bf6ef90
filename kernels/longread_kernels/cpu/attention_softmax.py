"""The online softmax update for one block of keys, in floating point and in fixed point."""

import numpy as np

from longread_kernels.cpu.attention_args import AttentionArgs
from longread_kernels.cpu.attention_block import ROWS_PER_ITEM, AttentionScratch
from longread_kernels.cpu.fixed_point import FIXED_POINT_NORM
from longread_kernels.cpu.jit import compile_helper
from longread_kernels.cpu.llvm_ir import LANES
from longread_kernels.cpu.simd import (
    LOG2_E,
    compute_exp2,
    compute_fma,
    compute_max,
    load_vector,
    round_to_int16,
    select_if_less,
    splat_scalar,
    store_row_pair,
    store_vector,
)

_MIN_WEIGHT_SUM = 1e-24  # A row whose weights in a block sum to less is treated as fully masked in that block.


@compile_helper
def update_softmax(args: AttentionArgs, row_count: int, key_count: int, scratch: AttentionScratch) -> None:
    """Compute `scratch.weights` from the block's scores, and update `row_max`, `row_sum` and `rescale_factors`."""
    scale = splat_scalar(LOG2_E / np.sqrt(args.head_dim))
    for row in range(0, row_count, LANES):
        previous_max = load_vector(scratch.row_max, row, LANES)
        even_max = odd_max = previous_max
        for key in range(0, key_count, 2):
            even_max = compute_max(even_max, load_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES))
            odd_max = compute_max(odd_max, load_vector(scratch.scores, (key + 1) * ROWS_PER_ITEM + row, LANES))
        row_max = compute_max(even_max, odd_max)
        rescale_factor = compute_exp2((previous_max - row_max) * scale)
        shift = splat_scalar(0.0) - row_max * scale
        block_sum = splat_scalar(0.0)
        for key in range(0, key_count, 2):
            even_score = load_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES)
            even_weight = compute_exp2(compute_fma(even_score, scale, shift))
            odd_score = load_vector(scratch.scores, (key + 1) * ROWS_PER_ITEM + row, LANES)
            odd_weight = compute_exp2(compute_fma(odd_score, scale, shift))
            store_row_pair(scratch.weights, key, row, ROWS_PER_ITEM, even_weight, odd_weight)
            block_sum = block_sum + (even_weight + odd_weight)
        store_vector(scratch.row_max, row, LANES, row_max)
        store_vector(scratch.rescale_factors, row, LANES, rescale_factor)
        row_sum = compute_fma(load_vector(scratch.row_sum, row, LANES), rescale_factor, block_sum)
        store_vector(scratch.row_sum, row, LANES, row_sum)


@compile_helper
def update_softmax_fixed_point(args: AttentionArgs, row_count: int, key_count: int, scratch: AttentionScratch) -> None:
    """Update the softmax state like `update_softmax`, with int16 weights. This overwrites `scratch.scores`.

    Each weight includes its value's scale, and each row's weights are normalized to sum to `FIXED_POINT_NORM`. The
    rescale factor also converts `scratch.out` to the resulting `out_scales`. A row that is fully masked in this block
    keeps its scale: converting it would round its output again, and make its bits depend on the draft length.
    """
    for row in range(0, row_count, LANES):
        query_scale = load_vector(scratch.query_scales, row, LANES) * splat_scalar(LOG2_E / np.sqrt(args.head_dim))
        previous_max = row_max = load_vector(scratch.row_max, row, LANES)
        for key in range(key_count):
            score = load_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES)
            row_max = compute_max(row_max, score * splat_scalar(scratch.key_scales[key]) * query_scale)
        softmax_rescale = compute_exp2(previous_max - row_max)
        block_sum = splat_scalar(0.0)
        weight_sum = splat_scalar(0.0)
        for key in range(key_count):
            score = load_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES)
            numerator = compute_exp2(score * splat_scalar(scratch.key_scales[key]) * query_scale - row_max)
            weight = numerator * splat_scalar(scratch.value_scales[key])
            store_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES, weight)
            block_sum = block_sum + numerator
            weight_sum = weight_sum + weight
        previous_scale = load_vector(scratch.out_scales, row, LANES)
        min_weight_sum = splat_scalar(_MIN_WEIGHT_SUM)
        inverse_scale = splat_scalar(FIXED_POINT_NORM) / compute_max(weight_sum, min_weight_sum)
        inverse_scale = select_if_less(weight_sum, min_weight_sum, splat_scalar(0.0), inverse_scale)
        for key in range(0, key_count, 2):
            even_weight = load_vector(scratch.scores, key * ROWS_PER_ITEM + row, LANES)
            odd_weight = load_vector(scratch.scores, (key + 1) * ROWS_PER_ITEM + row, LANES)
            even_quantized = round_to_int16(even_weight * inverse_scale)
            odd_quantized = round_to_int16(odd_weight * inverse_scale)
            store_row_pair(scratch.weights, key, row, ROWS_PER_ITEM, even_quantized, odd_quantized)
        store_vector(scratch.row_max, row, LANES, row_max)
        combined_rescale = softmax_rescale * previous_scale * inverse_scale
        rescale_factor = select_if_less(weight_sum, min_weight_sum, softmax_rescale, combined_rescale)
        store_vector(scratch.rescale_factors, row, LANES, rescale_factor)
        new_scale = weight_sum / splat_scalar(FIXED_POINT_NORM)
        out_scale = select_if_less(weight_sum, min_weight_sum, previous_scale, new_scale)
        store_vector(scratch.out_scales, row, LANES, out_scale)
        row_sum = compute_fma(load_vector(scratch.row_sum, row, LANES), softmax_rescale, block_sum)
        store_vector(scratch.row_sum, row, LANES, row_sum)
