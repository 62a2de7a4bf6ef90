"""Per-row quantization to 8 bits, for CPUs that multiply twice as many int8 as bfloat16 values per cycle.

A few outliers would leave very few quantization levels for the rest of a row. Each block of 64 values is therefore
first rotated by a Hadamard matrix with pseudorandom signs, which spreads the outliers over the block. Weights get the
same orthogonal rotation, so dot products are unchanged.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from longread_kernels.cpu.jit import WorkerIndex, compile_helper, compile_parallel_kernel, get_worker_range, round_up
from longread_kernels.cpu.llvm_ir import LANES
from longread_kernels.cpu.simd import (
    Pointer,
    Vector,
    allocate_scratch,
    apply_hadamard,
    compute_abs,
    compute_max,
    load_vector,
    make_pointer,
    offset_pointer,
    reduce_max,
    reduce_sum,
    round_to_nearest,
    splat_scalar,
    store_int8_vector,
    store_vector,
)

HADAMARD_SIZE = 4 * LANES
ZERO_POINT = 128  # The uint8 value that represents 0 in a matmul's unsigned operand.

_SCALE_EPSILON = 1e-30  # Added to every scale, so that a row of zeros has a nonzero scale.
_SIGN_BITS = 0x9E3779B97F4A7C15
_SIGNS = np.array([1 if _SIGN_BITS >> bit & 1 else -1 for bit in range(HADAMARD_SIZE)], np.float32)
_NORMALIZED_SIGNS = _SIGNS / np.float32(8)  # Dividing by sqrt(HADAMARD_SIZE) makes the rotation orthonormal.


@compile_helper
def _load_with_signs(row: Pointer, element_count: int, block_start: int, vector_index: int) -> Vector:
    """Return one of the four vectors of the block at `row[block_start:]`, zero-padded, times `_NORMALIZED_SIGNS`."""
    offset = block_start + vector_index * LANES
    x = load_vector(row, offset, element_count - offset)
    return x * load_vector(make_pointer(_NORMALIZED_SIGNS.ctypes.data, np.float32(0)), vector_index * LANES, LANES)


@compile_helper
def _store_and_update_max(workspace: Pointer, offset: int, x: Vector, abs_max: Vector) -> Vector:
    """Store `x` to `workspace[offset:]`, and return the lanewise maximum of `abs(x)` and `abs_max`."""
    store_vector(workspace, offset, LANES, x)
    return compute_max(compute_abs(x), abs_max)


@compile_helper
def quantize_row_int8(
    row: Pointer, element_count: int, out: Pointer, workspace: Pointer
) -> tuple[np.float32, np.float32]:
    """Rotate `row`, write it to `out` as int8, and return its scale and the sum of the int8 values.

    `out` and the float32 `workspace` each hold `element_count` elements, rounded up to a multiple of `HADAMARD_SIZE`.
    The scale of a row that contains NaN is NaN.
    """
    low_max = high_max = splat_scalar(0.0)
    for i in range(0, element_count, HADAMARD_SIZE):
        a = apply_hadamard(_load_with_signs(row, element_count, i, 0))
        b = apply_hadamard(_load_with_signs(row, element_count, i, 1))
        c = apply_hadamard(_load_with_signs(row, element_count, i, 2))
        d = apply_hadamard(_load_with_signs(row, element_count, i, 3))
        # Two butterfly stages across the vectors extend the 16-point transforms to 64 points.
        a, b, c, d = a + b, a - b, c + d, c - d
        low_max = _store_and_update_max(
            workspace, i, a + c, _store_and_update_max(workspace, i + LANES, b + d, low_max)
        )
        high_max = _store_and_update_max(
            workspace, i + 2 * LANES, a - c, _store_and_update_max(workspace, i + 3 * LANES, b - d, high_max)
        )
    scale = reduce_max(compute_max(low_max, high_max)) * np.float32(1 / 127) + np.float32(_SCALE_EPSILON)
    inverse_scale = splat_scalar(np.float32(1) / scale)
    low_sum = splat_scalar(0.0)
    high_sum = splat_scalar(0.0)
    for i in range(0, round_up(element_count, HADAMARD_SIZE), 2 * LANES):
        a = round_to_nearest(load_vector(workspace, i, LANES) * inverse_scale)
        b = round_to_nearest(load_vector(workspace, i + LANES, LANES) * inverse_scale)
        store_int8_vector(out, i, a)
        store_int8_vector(out, i + LANES, b)
        low_sum = low_sum + a
        high_sum = high_sum + b
    quantized_sum = reduce_sum(low_sum + high_sum)
    return scale + np.float32(0) * quantized_sum, quantized_sum  # The product propagates NaN to the scale.


def quantize_weight_uint8(weight: Tensor, worker_count: int) -> tuple[Tensor, Tensor]:
    """Return the rotated rows of the bfloat16 `weight` as uint8 around `ZERO_POINT`, and their float32 scales.

    The shapes are [out_features, in_features rounded up to a multiple of `HADAMARD_SIZE`] and [out_features, 1].
    """
    row_count, in_features = weight.shape
    weight = weight.contiguous()
    out = torch.empty(row_count, in_features + -in_features % HADAMARD_SIZE, dtype=torch.uint8)
    scales = torch.empty(row_count, 1)
    _quantize_weight_kernel(
        (weight.data_ptr(), out.data_ptr(), scales.data_ptr(), row_count, in_features), worker_count
    )
    return out.bitwise_xor_(ZERO_POINT), scales


@compile_helper
def _quantize_weight_rows(packed_args: tuple[int, ...], worker_index: WorkerIndex, worker_count: int) -> None:
    """Apply `quantize_row_int8` to this worker's rows of a bfloat16 weight, and store their scales."""
    weight_address, out_address, scales_address, row_count, in_features = packed_args
    padded_width = round_up(in_features, HADAMARD_SIZE)
    workspace = allocate_scratch(padded_width, np.float32(0))
    row_start, row_stop = get_worker_range(row_count, worker_index, worker_count)
    for row in range(row_start, row_stop):
        source = offset_pointer(make_pointer(weight_address, np.uint16(0)), row * in_features)
        target = make_pointer(out_address + row * padded_width, np.int8(0))
        scale, _ = quantize_row_int8(source, in_features, target, workspace)
        make_pointer(scales_address, np.float32(0))[row] = scale


@compile_parallel_kernel
def _quantize_weight_kernel(packed_args: tuple[int, ...], worker_count: int) -> None:
    for worker_index in prange(worker_count):
        _quantize_weight_rows(packed_args, np.int64(worker_index), worker_count)
