"""Emitters of LLVM IR for vectors of 16 lanes. LLVM splits the vectors for CPUs with narrower registers."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from longread_kernels.cpu.jit import HAS_AVX2, HAS_AVX512, HAS_BFLOAT16, HAS_INT8

type IRBuilder = Any
type IRValue = Any

LANES = 16
FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT16_VECTOR = ir.VectorType(ir.IntType(16), LANES)  # Holds bfloat16 bit patterns or int16 values.
INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)
INT8_VECTOR = ir.VectorType(ir.IntType(8), LANES)

# Polynomial approximations of 2^x on [-0.5, 0.5], highest power first.
_EXP2_COEFFICIENTS = (1.3264727e-3, 9.6715129e-3, 5.5507337e-2, 2.4022242e-1, 6.9314698e-1, 1.0)  # Relative error 2e-7.
FAST_EXP2_COEFFICIENTS = (0.238429, 0.703448, 1.000443)  # Relative error 2e-3.


class _BFloatType(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat` scalar type."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    def __hash__(self) -> int:
        return hash(_BFloatType)


def emit_call(builder: IRBuilder, function_name: str, return_type: Any, *args: IRValue) -> IRValue:
    """Emit a call of `function_name`, and declare the function in the module if it is not declared yet."""
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, function_name), args)


def emit_shuffle(builder: IRBuilder, x: IRValue, y: IRValue, lane_indices: Sequence[int]) -> IRValue:
    """Emit the vector of the lanes at `lane_indices` in the concatenation of `x` and `y`."""
    return builder.shuffle_vector(x, y, ir.VectorType(ir.IntType(32), len(lane_indices))(list(lane_indices)))


def emit_splat(builder: IRBuilder, scalar: IRValue) -> IRValue:
    """Emit a vector with `scalar` in every lane."""
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, cgutils.int32_t(0))
    return emit_shuffle(builder, vector, vector, [0] * LANES)


def emit_address(builder: IRBuilder, pointer: IRValue, index: IRValue, pointee_type: Any) -> IRValue:
    """Emit the address of `pointer[index]`, cast to a pointer to `pointee_type`."""
    return builder.bitcast(builder.gep(pointer, [index]), pointee_type.as_pointer())


def emit_prefetch(builder: IRBuilder, pointer: IRValue) -> None:
    """Emit a prefetch into L2 of the cache line at `pointer`. An invalid address does not fault."""
    read_access, l2_locality, data_cache = (cgutils.int32_t(flag) for flag in (0, 2, 1))
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read_access, l2_locality, data_cache)


def emit_fma(builder: IRBuilder, x: IRValue, y: IRValue, z: IRValue) -> IRValue:
    """Emit `x * y + z` on float32 vectors, fused if the CPU has FMA."""
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOAT32_VECTOR, x, y, z)


def emit_max(builder: IRBuilder, x: IRValue, y: IRValue) -> IRValue:
    """Emit the lanewise maximum of `x` and `y`. A lane in which either is NaN takes the value of `x`."""
    return builder.select(builder.fcmp_ordered(">", y, x), y, x)


def emit_reduction(builder: IRBuilder, x: IRValue, combine: Callable[[IRValue, IRValue], IRValue]) -> IRValue:
    """Emit a butterfly reduction of the lanes of `x` to a scalar. `combine` emits the lanewise operation."""
    for distance in (8, 4, 2, 1):
        x = combine(x, emit_shuffle(builder, x, x, [lane ^ distance for lane in range(LANES)]))
    return builder.extract_element(x, cgutils.int32_t(0))


def emit_exp2(builder: IRBuilder, x: IRValue, coefficients: Sequence[float] = _EXP2_COEFFICIENTS) -> IRValue:
    """Emit a polynomial approximation of 2^x for `x` below 128. It is exactly 0 for x <= -127, and NaN for NaN."""
    x = emit_max(builder, x, FLOAT32_VECTOR(-127.0))
    # Adding this constant leaves the biased exponent of 2^round(x) in the low mantissa bits.
    rounding_bias = FLOAT32_VECTOR(1.5 * 2**23 + 127)
    shifted = builder.fadd(x, rounding_bias)
    fraction = builder.fsub(x, builder.fsub(shifted, rounding_bias))
    polynomial = FLOAT32_VECTOR(coefficients[0])
    for coefficient in coefficients[1:]:
        polynomial = emit_fma(builder, polynomial, fraction, FLOAT32_VECTOR(coefficient))
    exponent_bits = builder.shl(builder.bitcast(shifted, INT32_VECTOR), INT32_VECTOR(23))
    return builder.fmul(polynomial, builder.bitcast(exponent_bits, FLOAT32_VECTOR))


def emit_float_conversion(builder: IRBuilder, x: IRValue, target_type: Any) -> IRValue:
    """Emit a conversion of `x` between `FLOAT32_VECTOR` and bfloat16 in an `INT16_VECTOR`, rounding to nearest even."""
    if x.type == target_type:
        return x
    if target_type == FLOAT32_VECTOR:
        return builder.bitcast(builder.shl(builder.zext(x, INT32_VECTOR), INT32_VECTOR(16)), FLOAT32_VECTOR)
    if HAS_BFLOAT16:
        return builder.bitcast(builder.fptrunc(x, ir.VectorType(_BFloatType(), LANES)), INT16_VECTOR)
    bits = builder.bitcast(x, INT32_VECTOR)
    bias = builder.add(builder.and_(builder.lshr(bits, INT32_VECTOR(16)), INT32_VECTOR(1)), INT32_VECTOR(0x7FFF))
    return builder.trunc(builder.lshr(builder.add(bits, bias), INT32_VECTOR(16)), INT16_VECTOR)


def emit_round_to_int(builder: IRBuilder, x: IRValue, target_type: Any = INT16_VECTOR) -> IRValue:
    """Emit the float32 lanes of `x` rounded to the nearest integer and truncated to `target_type`, not saturated."""
    return builder.trunc(builder.bitcast(builder.fadd(x, FLOAT32_VECTOR(1.5 * 2**23)), INT32_VECTOR), target_type)


def emit_hadamard(builder: IRBuilder, x: IRValue) -> IRValue:
    """Emit the unnormalized 16-point Walsh-Hadamard transform across the lanes of `x`."""
    for distance in (1, 2, 4, 8):
        signs = FLOAT32_VECTOR([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = emit_fma(builder, x, signs, emit_shuffle(builder, x, x, [lane ^ distance for lane in range(LANES)]))
    return x


def emit_interleave(builder: IRBuilder, x: IRValue, y: IRValue) -> IRValue:
    """Emit an `INT32_VECTOR` with the 16-bit lanes of `x` in its low halves and those of `y` in its high halves."""
    # Each branch uses the form that LLVM can fuse with the preceding `emit_float_conversion` on that CPU.
    if HAS_BFLOAT16:
        lane_indices = [lane + operand_offset for lane in range(LANES) for operand_offset in (0, LANES)]
        return builder.bitcast(emit_shuffle(builder, x, y, lane_indices), INT32_VECTOR)
    return builder.or_(builder.zext(x, INT32_VECTOR), builder.shl(builder.zext(y, INT32_VECTOR), INT32_VECTOR(16)))


def emit_dot_bfloat16(builder: IRBuilder, x: IRValue, y: IRValue, accumulator: IRValue) -> IRValue:
    """Emit the float32 `accumulator` plus, in each 32-bit lane, the dot product of the bfloat16 pairs in `x` and `y`.

    The instruction requires `HAS_BFLOAT16`.
    """
    pair_type = ir.VectorType(_BFloatType(), 2 * LANES)
    x_pairs = builder.bitcast(x, pair_type)
    y_pairs = builder.bitcast(y, pair_type)
    return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOAT32_VECTOR, accumulator, x_pairs, y_pairs)


def emit_dot_int16(builder: IRBuilder, x: IRValue, y: IRValue, accumulator: IRValue) -> IRValue:
    """Emit the int32 `accumulator` plus, in each 32-bit lane, the dot product of the int16 pairs in `x` and `y`."""

    def emit_pmaddwd(intrinsic_name: str, lanes: range) -> IRValue:
        pair_type = ir.VectorType(INT16_VECTOR.element, 2 * len(lanes))
        operands = (builder.bitcast(emit_shuffle(builder, vector, vector, lanes), pair_type) for vector in (x, y))
        result_type = ir.VectorType(INT32_VECTOR.element, len(lanes))
        return emit_call(builder, f"llvm.x86.{intrinsic_name}", result_type, *operands)

    if HAS_AVX512:
        return builder.add(accumulator, emit_pmaddwd("avx512.pmaddw.d.512", range(LANES)))
    if HAS_AVX2:
        low_lanes = emit_pmaddwd("avx2.pmadd.wd", range(8))
        high_lanes = emit_pmaddwd("avx2.pmadd.wd", range(8, LANES))
        return builder.add(accumulator, emit_shuffle(builder, low_lanes, high_lanes, range(LANES)))
    low_halves = [builder.ashr(builder.shl(vector, INT32_VECTOR(16)), INT32_VECTOR(16)) for vector in (x, y)]
    high_halves = [builder.ashr(builder.shl(vector, INT32_VECTOR(0)), INT32_VECTOR(16)) for vector in (x, y)]
    return builder.add(accumulator, builder.add(builder.mul(*low_halves), builder.mul(*high_halves)))


def emit_dot_int8(builder: IRBuilder, signed: IRValue, unsigned: IRValue, accumulator: IRValue) -> IRValue:
    """Emit the int32 `accumulator` plus, in each 32-bit lane, the dot product of four int8 and four uint8 values."""
    if HAS_INT8:
        return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", INT32_VECTOR, accumulator, unsigned, signed)
    pair_type = ir.VectorType(INT16_VECTOR.element, 2 * LANES)
    for shift in (8, 0):  # Extend the even bytes to 16 bits, then the odd bytes.
        x, y = (builder.shl(builder.bitcast(vector, pair_type), pair_type(shift)) for vector in (signed, unsigned))
        sign_extended = builder.bitcast(builder.ashr(x, pair_type(8)), INT32_VECTOR)
        zero_extended = builder.bitcast(builder.lshr(y, pair_type(8)), INT32_VECTOR)
        accumulator = emit_dot_int16(builder, sign_extended, zero_extended, accumulator)
    return accumulator
