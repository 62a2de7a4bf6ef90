"""Quantization to int16, which replaces bfloat16 matmuls on CPUs that have no bfloat16 instructions.

AVX2 multiplies twice as many int16 as float32 values per cycle. Each row of an operand has its own scale, chosen so
that the quantized row's Euclidean norm is `FIXED_POINT_NORM`. By Cauchy-Schwarz no dot product can then overflow int32,
and the rounding error of a row of up to 16,000 values is no larger than that of bfloat16.
"""

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from torch import Tensor

from longread_kernels.cpu.jit import HAS_BFLOAT16, compile_helper
from longread_kernels.cpu.llvm_ir import INT16_VECTOR, LANES, IRBuilder, IRValue
from longread_kernels.cpu.simd import (
    Pointer,
    compute_fma,
    define_intrinsic,
    load_vector,
    reduce_sum,
    round_to_int16,
    splat_scalar,
    store_vector,
)

FIXED_POINT_NORM = 32700.0
_SCALE_EPSILON = 1e-18  # Added to every scale, so that a row of zeros has a nonzero scale.
# The maximum norm of a quantized weight row, as a multiple of `FIXED_POINT_NORM`. The 31 value bits of an int32
# accumulator allow one operand about twice the norm.
_MAX_WEIGHT_NORM_RATIO = 1.98


@define_intrinsic(lambda pointer: (types.boolean, pointer))
def is_fixed_point(builder: IRBuilder, pointer: IRValue) -> IRValue:
    """Return, as a compile-time constant, whether `pointer` has a 16-bit type and the CPU lacks bfloat16 support."""
    return cgutils.bool_t(pointer.type.pointee == INT16_VECTOR.element and not HAS_BFLOAT16)


@compile_helper
def compute_int16_scale(row: Pointer, element_count: int) -> np.float32:
    """Return the scale for which `row / scale` has the Euclidean norm `FIXED_POINT_NORM`."""
    square_sums = splat_scalar(0.0)
    for i in range(0, element_count, LANES):
        x = load_vector(row, i, element_count - i)
        square_sums = compute_fma(x, x, square_sums)
    scale: np.float32 = np.sqrt(reduce_sum(square_sums)) * np.float32(1 / FIXED_POINT_NORM) + np.float32(_SCALE_EPSILON)
    return scale


@compile_helper
def quantize_row_int16(row: Pointer, element_count: int, out: Pointer) -> np.float32:
    """Write `round(row / scale)` to `out` as int16, and return the scale."""
    scale = compute_int16_scale(row, element_count)
    inverse_scale = splat_scalar(np.float32(1) / scale)
    for i in range(0, element_count, LANES):
        store_vector(out, i, element_count - i, round_to_int16(load_vector(row, i, element_count - i) * inverse_scale))
    return scale


def quantize_weight_int16(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bfloat16 `weight`, [out_features, in_features], as int16, and float32 scales, [out_features, 1]."""
    weight = weight.float()
    magnitudes = torch.maximum(weight.norm(dim=1) / _MAX_WEIGHT_NORM_RATIO, weight.abs().amax(dim=1))
    scales = magnitudes[:, None] / FIXED_POINT_NORM + _SCALE_EPSILON
    return weight.div_(scales).round_().to(torch.int16), scales
