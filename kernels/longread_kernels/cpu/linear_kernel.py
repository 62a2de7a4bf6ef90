"""The Numba kernel of `PackedLinear`: input quantization, the grouped matmul and its fused epilogue.

`dtype_tag` selects the working dtype, and `operand_tag` selects the element type of the matmul's operands.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from longread_kernels.cpu.activations import apply_activation
from longread_kernels.cpu.fixed_point import is_fixed_point, quantize_row_int16
from longread_kernels.cpu.int8 import ZERO_POINT, quantize_row_int8
from longread_kernels.cpu.jit import DtypeTag, WorkerIndex, compile_helper, compile_parallel_kernel, get_worker_range
from longread_kernels.cpu.llvm_ir import LANES
from longread_kernels.cpu.matmul_tile import PANEL_ROWS, PANEL_WIDTH, build_matmul_tile
from longread_kernels.cpu.simd import (
    CACHE_LINE_BYTES,
    Pointer,
    Vector,
    allocate_scratch,
    compute_fma,
    get_pack_factor,
    load_vector,
    make_pointer,
    offset_pointer,
    prefetch_cache_line,
    splat_scalar,
    store_vector,
)
from longread_kernels.operators import Activation

STORE_WORKING_DTYPE, STORE_FLOAT32, ADD_TO_RESIDUAL = range(3)  # The values of `output_mode`.

_SWIGLU = int(Activation.SWIGLU)
_GATED_PANEL_WIDTH = PANEL_WIDTH // 2
_multiply_tile = build_matmul_tile(PANEL_ROWS, PANEL_WIDTH // LANES, prefetch=True)


class _LinearArgs(NamedTuple):
    """The arguments of one launch. A field named after a tensor holds its address."""

    x: int  # [row_count, in_features] in the working dtype.
    operand: int  # `x` itself, or a buffer of [row_count, words_per_row] words for its quantized rows.
    row_terms: int  # [row_count, 2] float32, if quantized: the scale, and the weight zero point's term in each sum.
    out: int  # [row_count, out_features]
    row_count: int
    output_mode: int
    weight: int  # [group_count, panel_count, words_per_row, PANEL_WIDTH] words.
    affine: int  # [group_count, panel_count, 2, PANEL_WIDTH] float32: each panel's biases, then its weight scales.
    panel_count: int  # Per group.
    in_features: int
    words_per_row: int
    out_features: int
    activation: int


@compile_helper
def _is_quantized(operand_tag: DtypeTag) -> bool:
    """Return whether operands of this type are multiplied as int16 or int8."""
    pointer = make_pointer(0, operand_tag)
    is_quantized: bool = is_fixed_point(pointer) or get_pack_factor(pointer) == 4
    return is_quantized


@compile_helper
def _apply_scales_and_bias(
    accumulators: Pointer, row_scale: Vector, zero_point_term: Vector, affine: Pointer, column: int
) -> Vector:
    """Return `(accumulator - zero_point_term) * row_scale * weight_scale + bias` for the vector at `column`."""
    scaled = (load_vector(accumulators, column, LANES) - zero_point_term) * row_scale
    return compute_fma(scaled, load_vector(affine, PANEL_WIDTH + column, LANES), load_vector(affine, column, LANES))


@compile_helper
def _run_epilogue(
    dtype_tag: DtypeTag,
    operand_tag: DtypeTag,
    args: _LinearArgs,
    tile: Pointer,
    panel_index: int,
    first_row: int,
    remaining_row_count: int,
) -> None:
    """Dequantize `tile`, apply the bias and the activation, and store or add the result to `args.out`.

    `panel_index` counts the panels of all groups. `remaining_row_count` is the group's row count from `first_row` on.
    """
    width = _GATED_PANEL_WIDTH if args.activation == _SWIGLU else PANEL_WIDTH
    affine = offset_pointer(make_pointer(args.affine, np.float32(0)), 2 * panel_index * PANEL_WIDTH)
    first_column = panel_index % args.panel_count * width
    float32_out = make_pointer(args.out, np.float32(0))
    row_terms = make_pointer(args.row_terms, np.float32(0))
    for row in range(first_row, first_row + min(PANEL_ROWS, remaining_row_count)):
        row_scale = splat_scalar(row_terms[2 * row] if _is_quantized(operand_tag) else np.float32(1))
        zero_point_term = splat_scalar(row_terms[2 * row + 1] if _is_quantized(operand_tag) else np.float32(0))
        accumulators = offset_pointer(tile, (row - first_row) * PANEL_WIDTH)
        for column in range(0, width, LANES):
            y = _apply_scales_and_bias(accumulators, row_scale, zero_point_term, affine, column)
            y = apply_activation(y, args.activation)
            if args.activation == _SWIGLU:
                up_column = _GATED_PANEL_WIDTH + column
                y = y * _apply_scales_and_bias(accumulators, row_scale, zero_point_term, affine, up_column)
            offset = row * args.out_features + first_column + column
            lane_count = args.out_features - first_column - column
            if args.output_mode == STORE_WORKING_DTYPE:
                store_vector(make_pointer(args.out, dtype_tag), offset, lane_count, y)
            elif args.output_mode == ADD_TO_RESIDUAL:
                store_vector(float32_out, offset, lane_count, y + load_vector(float32_out, offset, lane_count))
            else:
                store_vector(float32_out, offset, lane_count, y)


@compile_helper
def _prefetch_output(
    dtype_tag: DtypeTag, args: _LinearArgs, panel_index: int, first_row: int, remaining_row_count: int
) -> None:
    """Prefetch one tile's part of `args.out`. Its rows are too far apart for the hardware prefetcher to predict."""
    width = _GATED_PANEL_WIDTH if args.activation == _SWIGLU else PANEL_WIDTH
    element_bytes = 4 // get_pack_factor(make_pointer(0, dtype_tag)) if args.output_mode == STORE_WORKING_DTYPE else 4
    for row in range(first_row, first_row + min(PANEL_ROWS, remaining_row_count)):
        for byte_offset in range(0, width * element_bytes, CACHE_LINE_BYTES):
            out_bytes = make_pointer(args.out, np.int8(0))
            first_element = row * args.out_features + panel_index % args.panel_count * width
            prefetch_cache_line(out_bytes, first_element * element_bytes + byte_offset)


@compile_helper
def _multiply_panels(
    dtype_tag: DtypeTag,
    operand_tag: DtypeTag,
    packed_args: tuple[int, ...],
    group_row_counts: np.ndarray,
    worker_index: WorkerIndex,
    worker_count: int,
) -> None:
    """Compute this worker's output tiles in every group. A tile is `PANEL_ROWS` rows times one weight panel."""
    args = _LinearArgs(*packed_args)
    word_count = args.words_per_row
    x = make_pointer(args.operand, operand_tag)
    tile = allocate_scratch(PANEL_ROWS * PANEL_WIDTH, np.float32(0))
    panel_bytes = word_count * PANEL_WIDTH * 4
    row_stop = 0
    for group in range(len(group_row_counts)):
        row_start = row_stop
        row_stop = row_start + group_row_counts[group]
        tiles_per_panel = (row_stop - row_start + PANEL_ROWS - 1) // PANEL_ROWS
        # Each tile of a panel prefetches a part of the next panel, at most one cache line per reduction step.
        prefetch_stride = min(CACHE_LINE_BYTES, PANEL_WIDTH * 4 // max(tiles_per_panel, 1) + 1)
        item_start, item_stop = get_worker_range(args.panel_count * tiles_per_panel, worker_index, worker_count)
        for item_index in range(item_start, item_stop):
            panel_index, tile_index = divmod(group * args.panel_count * tiles_per_panel + item_index, tiles_per_panel)
            row = row_start + tile_index * PANEL_ROWS
            panel_address = args.weight + panel_index * panel_bytes
            prefetch_address = panel_address + panel_bytes + tile_index * word_count * prefetch_stride
            rows = offset_pointer(x, row * word_count * get_pack_factor(x))
            panel = make_pointer(panel_address, operand_tag)
            _prefetch_output(dtype_tag, args, panel_index, row, row_stop - row)
            _multiply_tile(
                tile,
                rows,
                word_count,
                1,
                row_stop - row,
                panel,
                PANEL_WIDTH,
                word_count,
                prefetch_address,
                prefetch_stride,
            )
            _run_epilogue(dtype_tag, operand_tag, args, tile, panel_index, row, row_stop - row)


@compile_helper
def _quantize_rows(
    dtype_tag: DtypeTag,
    operand_tag: DtypeTag,
    packed_args: tuple[int, ...],
    worker_index: WorkerIndex,
    worker_count: int,
) -> None:
    """Quantize this worker's rows of `x` to int8 or int16 in `operand`, and fill their `row_terms`."""
    args = _LinearArgs(*packed_args)
    row_terms = make_pointer(args.row_terms, np.float32(0))
    workspace = allocate_scratch(4 * args.words_per_row, np.float32(0))
    row_start, row_stop = get_worker_range(args.row_count, worker_index, worker_count)
    for row in range(row_start, row_stop):
        x = offset_pointer(make_pointer(args.x, dtype_tag), row * args.in_features)
        target_address = args.operand + 4 * row * args.words_per_row
        if get_pack_factor(make_pointer(0, operand_tag)) == 4:
            int8_target = make_pointer(target_address, np.int8(0))
            row_terms[2 * row], quantized_sum = quantize_row_int8(x, args.in_features, int8_target, workspace)
            row_terms[2 * row + 1] = ZERO_POINT * quantized_sum
        else:
            row_terms[2 * row] = quantize_row_int16(x, args.in_features, make_pointer(target_address, dtype_tag))
            row_terms[2 * row + 1] = 0


@compile_parallel_kernel
def run_linear_kernel(
    dtype_tag: DtypeTag,
    operand_tag: DtypeTag,
    packed_args: tuple[int, ...],
    group_row_counts: np.ndarray,
    worker_count: int,
) -> None:
    """Quantize the input if the operand type requires it, then multiply. `packed_args` are `_LinearArgs`' fields."""
    if _is_quantized(operand_tag):
        for worker_index in prange(worker_count):
            _quantize_rows(dtype_tag, operand_tag, packed_args, np.int64(worker_index), worker_count)
    for worker_index in prange(worker_count):
        _multiply_panels(dtype_tag, operand_tag, packed_args, group_row_counts, np.int64(worker_index), worker_count)
