"""Typed pointers and SIMD vectors for Numba code. Arithmetic is on float32 lanes; memory may hold bfloat16.

Numba code calls an intrinsic without its `builder` parameter. Indices and offsets count elements of the pointer's type.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from longread_kernels.cpu import llvm_ir
from longread_kernels.cpu.llvm_ir import (
    FLOAT32_VECTOR,
    INT8_VECTOR,
    INT16_VECTOR,
    INT32_VECTOR,
    LANES,
    IRBuilder,
    IRValue,
)

type Pointer = Any
type Vector = Any

LOG2_E = 1.4426950408889634
INDEX_TYPE = types.int64
CACHE_LINE_BYTES = 64


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of a vector of `LANES` float32 values, or of 16-bit patterns if `element_type` is uint16."""

    def __init__(self, element_type: Any) -> None:
        self.ir_type = INT16_VECTOR if element_type == types.uint16 else FLOAT32_VECTOR
        super().__init__(f"Vector[{element_type}]")

    def __reduce__(self) -> tuple[Any, ...]:
        return VectorType, (types.uint16 if self.ir_type == INT16_VECTOR else types.float32,)


register_model(VectorType)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.ir_type))
VECTOR_TYPE = VectorType(types.float32)


def define_intrinsic(typer: Callable[..., tuple[Any, ...]]) -> Callable[[Callable[..., IRValue]], Callable[..., Any]]:
    """Return a decorator that makes an IR emitter, `emitter(builder, *args)`, callable from Numba with `args`.

    `typer` maps the argument types to `(return_type, *parameter_types)`. Each argument is cast to its parameter type.
    """

    def wrap_emitter(emitter: Callable[..., IRValue]) -> Callable[..., Any]:
        def resolve_signature(_: Any, *arg_types: Any) -> tuple[Any, Callable[..., IRValue]]:
            return_type, *parameter_types = typer(*arg_types)

            def generate_code(context: Any, builder: IRBuilder, _: Any, star_args: list[IRValue]) -> IRValue:
                casts = zip(cgutils.unpack_tuple(builder, star_args[0]), arg_types, parameter_types, strict=True)
                value = emitter(builder, *(context.cast(builder, *cast) for cast in casts))
                return context.get_dummy_value() if value is None else value

            return return_type(types.StarArgTuple.from_types(arg_types)), generate_code

        compiled: Callable[..., Any] = intrinsic(resolve_signature)
        return compiled

    return wrap_emitter


def _register_binary_operator(function: Callable[..., Any], instruction: str) -> None:
    """Make Numba lower the operator `function` on two float32 vectors to the LLVM `instruction`."""
    type_callable(function)(lambda _: lambda x, y: VECTOR_TYPE if x == y == VECTOR_TYPE else None)
    lower_builtin(function, VectorType, VectorType)(lambda _, builder, __, args: getattr(builder, instruction)(*args))


_register_binary_operator(operator.add, "fadd")
_register_binary_operator(operator.sub, "fsub")
_register_binary_operator(operator.mul, "fmul")
_register_binary_operator(operator.truediv, "fdiv")

splat_scalar = define_intrinsic(lambda _: (VECTOR_TYPE, types.float32))(llvm_ir.emit_splat)
compute_fma = define_intrinsic(lambda *_: (VECTOR_TYPE,) * 4)(llvm_ir.emit_fma)
compute_max = define_intrinsic(lambda *_: (VECTOR_TYPE,) * 3)(llvm_ir.emit_max)
compute_exp2 = define_intrinsic(lambda _: (VECTOR_TYPE,) * 2)(llvm_ir.emit_exp2)
round_to_int16 = define_intrinsic(lambda _: (VectorType(types.uint16), VECTOR_TYPE))(llvm_ir.emit_round_to_int)
compute_fast_exp2 = define_intrinsic(lambda _: (VECTOR_TYPE,) * 2)(
    lambda builder, x: llvm_ir.emit_exp2(builder, x, llvm_ir.FAST_EXP2_COEFFICIENTS)
)
apply_hadamard = define_intrinsic(lambda _: (VECTOR_TYPE,) * 2)(llvm_ir.emit_hadamard)
round_to_nearest = define_intrinsic(lambda _: (VECTOR_TYPE,) * 2)(
    lambda builder, x: llvm_ir.emit_call(builder, "llvm.rint.v16f32", FLOAT32_VECTOR, x)
)
compute_abs = define_intrinsic(lambda _: (VECTOR_TYPE,) * 2)(
    lambda builder, x: llvm_ir.emit_call(builder, "llvm.fabs.v16f32", FLOAT32_VECTOR, x)
)
reduce_sum = define_intrinsic(lambda _: (types.float32, VECTOR_TYPE))(
    lambda builder, x: llvm_ir.emit_reduction(builder, x, builder.fadd)
)
reduce_max = define_intrinsic(lambda _: (types.float32, VECTOR_TYPE))(
    lambda builder, x: llvm_ir.emit_reduction(builder, x, lambda a, b: llvm_ir.emit_max(builder, a, b))
)


@define_intrinsic(lambda *_: (VECTOR_TYPE,) * 5)
def select_if_less(builder: IRBuilder, x: IRValue, y: IRValue, true_value: IRValue, false_value: IRValue) -> IRValue:
    """Return `true_value` in the lanes where `x < y`, and `false_value` in the others."""
    return builder.select(builder.fcmp_ordered("<", x, y), true_value, false_value)


@define_intrinsic(lambda _, element_type: (types.CPointer(element_type), INDEX_TYPE, element_type))
def make_pointer(builder: IRBuilder, address: IRValue, dtype_tag: IRValue) -> IRValue:
    """Return the integer `address` as a pointer to the type of `dtype_tag`."""
    return builder.inttoptr(address, dtype_tag.type.as_pointer())


@define_intrinsic(lambda pointer: (types.CPointer(types.uint32), pointer))
def cast_to_uint32_pointer(builder: IRBuilder, pointer: IRValue) -> IRValue:
    return builder.bitcast(pointer, INT32_VECTOR.element.as_pointer())


@define_intrinsic(lambda pointer, _: (pointer, pointer, INDEX_TYPE))
def offset_pointer(builder: IRBuilder, pointer: IRValue, offset: IRValue) -> IRValue:
    """Return `pointer` advanced by `offset` elements."""
    return builder.gep(pointer, [offset])


@define_intrinsic(lambda _, element_type: (types.CPointer(element_type), INDEX_TYPE, element_type))
def allocate_scratch(builder: IRBuilder, element_count: IRValue, dtype_tag: IRValue) -> IRValue:
    """Return uninitialized, cache-line-aligned stack memory that is valid until the calling function returns."""
    scratch = builder.alloca(dtype_tag.type, element_count)
    scratch.align = CACHE_LINE_BYTES
    return scratch


@define_intrinsic(lambda pointer: (INDEX_TYPE, pointer))
def get_pack_factor(builder: IRBuilder, pointer: IRValue) -> IRValue:
    """Return how many elements of `pointer` fit in a 32-bit word, the unit of a matmul's reduction step."""
    return cgutils.intp_t({INT8_VECTOR: 4, INT16_VECTOR: 2, FLOAT32_VECTOR: 1}[_get_vector_type(pointer)])


@define_intrinsic(lambda pointer, _: (types.void, pointer, INDEX_TYPE))
def prefetch_cache_line(builder: IRBuilder, pointer: IRValue, index: IRValue) -> None:
    llvm_ir.emit_prefetch(builder, builder.gep(pointer, [index]))


@define_intrinsic(lambda counter: (INDEX_TYPE, counter))
def fetch_and_increment(builder: IRBuilder, counter: IRValue) -> IRValue:
    """Atomically add 1 to the int64 that `counter` points to, and return its previous value."""
    return builder.atomic_rmw("add", counter, cgutils.intp_t(1), "monotonic")


def _get_vector_type(pointer: IRValue) -> Any:
    return ir.VectorType(pointer.type.pointee, LANES)


def _prepare_masked_access(
    builder: IRBuilder, operation: str, vector_type: Any, lane_count: IRValue
) -> tuple[str, IRValue, IRValue]:
    """Return the intrinsic name, alignment and mask for a "load" or "store" of the first `lane_count` lanes."""
    intrinsic_name = f"llvm.masked.{operation}.v16{'i16' if vector_type == INT16_VECTOR else 'f32'}.p0"
    lane_limit = llvm_ir.emit_splat(builder, builder.trunc(lane_count, cgutils.int32_t))
    mask = builder.icmp_signed("<", INT32_VECTOR(list(range(LANES))), lane_limit)
    return intrinsic_name, cgutils.int32_t(2), mask


def _emit_raw_load(builder: IRBuilder, pointer: IRValue, index: IRValue, lane_count: IRValue) -> IRValue:
    """Emit a load of at most `lane_count` lanes from `pointer[index:]` in the pointer's type. Other lanes are zero."""
    vector_type = _get_vector_type(pointer)
    source = llvm_ir.emit_address(builder, pointer, index, vector_type)
    result = cgutils.alloca_once(builder, vector_type)
    is_full = builder.icmp_signed(">=", lane_count, lane_count.type(LANES))
    with builder.if_else(is_full, likely=True) as (full_branch, masked_branch):
        with full_branch:
            builder.store(builder.load(source, align=2), result)
        with masked_branch:
            intrinsic_name, alignment, mask = _prepare_masked_access(builder, "load", vector_type, lane_count)
            vector = llvm_ir.emit_call(builder, intrinsic_name, vector_type, source, alignment, mask, vector_type(None))
            builder.store(vector, result)
    return builder.load(result)


@define_intrinsic(lambda pointer, *_: (VectorType(pointer.dtype), pointer, INDEX_TYPE, INDEX_TYPE))
def load_raw_vector(builder: IRBuilder, pointer: IRValue, index: IRValue, lane_count: IRValue) -> IRValue:
    """Load like `load_vector`, but without conversion to float32, for values that are only copied."""
    return _emit_raw_load(builder, pointer, index, lane_count)


@define_intrinsic(lambda pointer, *_: (VECTOR_TYPE, pointer, INDEX_TYPE, INDEX_TYPE))
def load_vector(builder: IRBuilder, pointer: IRValue, index: IRValue, lane_count: IRValue) -> IRValue:
    """Load a float32 vector from `pointer[index:]`. Lanes from `lane_count` on are zero and access no memory."""
    return llvm_ir.emit_float_conversion(builder, _emit_raw_load(builder, pointer, index, lane_count), FLOAT32_VECTOR)


@define_intrinsic(lambda pointer, _, __, vector: (types.void, pointer, INDEX_TYPE, INDEX_TYPE, vector))
def store_vector(builder: IRBuilder, pointer: IRValue, index: IRValue, lane_count: IRValue, vector: IRValue) -> None:
    """Store at most `lane_count` lanes of `vector` to `pointer[index:]`, converted to the pointer's type."""
    vector_type = _get_vector_type(pointer)
    target = llvm_ir.emit_address(builder, pointer, index, vector_type)
    vector = llvm_ir.emit_float_conversion(builder, vector, vector_type)
    is_full = builder.icmp_signed(">=", lane_count, lane_count.type(LANES))
    with builder.if_else(is_full, likely=True) as (full_branch, masked_branch):
        with full_branch:
            builder.store(vector, target, align=2)
        with masked_branch:
            intrinsic_name, alignment, mask = _prepare_masked_access(builder, "store", vector_type, lane_count)
            llvm_ir.emit_call(builder, intrinsic_name, ir.VoidType(), vector, target, alignment, mask)


@define_intrinsic(lambda pointer, *_: (types.void, pointer, INDEX_TYPE, VECTOR_TYPE))
def store_int8_vector(builder: IRBuilder, pointer: IRValue, index: IRValue, x: IRValue) -> None:
    """Round all lanes of `x` to int8, without saturation, and store them to `pointer[index:]`."""
    rounded = llvm_ir.emit_round_to_int(builder, x, INT8_VECTOR)
    builder.store(rounded, llvm_ir.emit_address(builder, pointer, index, INT8_VECTOR), align=1)


@define_intrinsic(lambda pointer, _, __, ___, x, y: (types.void, pointer, INDEX_TYPE, INDEX_TYPE, INDEX_TYPE, x, y))
def store_row_pair(
    builder: IRBuilder, pointer: IRValue, row: IRValue, column: IRValue, width: IRValue, x: IRValue, y: IRValue
) -> None:
    """Store `x` to the even `row` and `y` to the next row, from `column` on, of a matrix with `width` columns.

    The matrix has the right-operand layout of `matmul_tile`, which interleaves the two rows if the type is 16-bit.
    """
    vector_type = _get_vector_type(pointer)
    offset = builder.add(builder.mul(row, width), column)
    x = llvm_ir.emit_float_conversion(builder, x, vector_type)
    y = llvm_ir.emit_float_conversion(builder, y, vector_type)
    if vector_type == INT16_VECTOR:
        words = llvm_ir.emit_interleave(builder, x, y)
        builder.store(words, llvm_ir.emit_address(builder, pointer, builder.add(offset, column), INT32_VECTOR), align=2)
    else:
        builder.store(x, llvm_ir.emit_address(builder, pointer, offset, vector_type), align=4)
        builder.store(y, llvm_ir.emit_address(builder, pointer, builder.add(offset, width), vector_type), align=4)


@define_intrinsic(lambda pointer, *_: (VECTOR_TYPE, pointer, INDEX_TYPE, *(VECTOR_TYPE,) * 4))
def store_uint8_row_quad(builder: IRBuilder, pointer: IRValue, index: IRValue, *rows: IRValue) -> IRValue:
    """Round four `rows` of values in [0, 255] to uint8, and store them to `pointer[index:]`, one word per lane.

    Return the lanewise sum of the four rounded rows as float32.
    """
    first_row, *other_rows = (builder.bitcast(builder.fadd(row, FLOAT32_VECTOR(2.0**23)), INT32_VECTOR) for row in rows)
    words = builder.and_(first_row, INT32_VECTOR(255))
    for shift, row in zip((8, 16, 24), other_rows, strict=True):
        words = builder.or_(words, builder.shl(row, INT32_VECTOR(shift)))
    builder.store(words, llvm_ir.emit_address(builder, pointer, index, INT32_VECTOR), align=1)
    byte_sums = llvm_ir.emit_dot_int8(builder, INT32_VECTOR(0x01010101), words, INT32_VECTOR(None))
    return builder.sitofp(byte_sums, FLOAT32_VECTOR)
