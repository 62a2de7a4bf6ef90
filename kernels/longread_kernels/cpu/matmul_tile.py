"""The register-tiled microkernel of every CPU matmul, in linear layers and in attention.

Operands are read as 32-bit words: one float32, or two 16-bit or four 8-bit values that are adjacent along the reduction
dimension. The left operand's words are broadcast, so it may have any strides. The right operand is a row-major matrix
of [step_count, width] words. With 8-bit values, one operand is signed and the other is unsigned.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from longread_kernels.cpu import llvm_ir
from longread_kernels.cpu.jit import HAS_AVX512, HAS_BFLOAT16
from longread_kernels.cpu.llvm_ir import FLOAT32_VECTOR, INT8_VECTOR, INT32_VECTOR, LANES, IRBuilder, IRValue
from longread_kernels.cpu.simd import INDEX_TYPE, define_intrinsic

PANEL_ROWS = 6
PANEL_WIDTH = 4 * LANES


class _MatmulTileArgs(NamedTuple):
    """The positional arguments of a tile function. The operands' strides and `width` are in 32-bit words."""

    out: IRValue  # float32, with `width` elements from one row to the next.
    left: IRValue
    left_row_stride: IRValue
    left_step_stride: IRValue
    valid_row_count: IRValue  # The number of rows in `left`. The tile's remaining rows repeat the last one.
    right: IRValue
    width: IRValue
    step_count: IRValue  # The length of the reduction dimension in words.
    prefetch_address: IRValue  # Ignored unless the tile was built with `prefetch`.
    prefetch_stride: IRValue  # The bytes by which the prefetch address advances at each step.


def build_matmul_tile(
    row_count: int, vector_count: int, *, accumulate: bool = False, prefetch: bool = False, unsigned_left: bool = False
) -> Callable[..., None]:
    """Return an intrinsic of `_MatmulTileArgs` that computes `row_count` x `vector_count` vectors of `left @ right`.

    `accumulate` adds the product to `out` instead of overwriting it. `prefetch` issues one prefetch per reduction step.
    For 8-bit operands, `left` is signed and `right` is unsigned, unless `unsigned_left` reverses this.
    """
    if HAS_AVX512:  # The 32 vector registers hold the whole tile.
        subtile_row_count, subtile_vector_count = row_count, vector_count
    else:  # The registers of AVX2 and NEON hold at most six accumulator vectors.
        subtile_row_count = 6 if row_count % 6 == 0 else 4
        subtile_vector_count = 1

    def infer_types(out: Any, left: Any, *_: Any) -> tuple[Any, ...]:
        return types.void, out, left, *(INDEX_TYPE,) * 3, left, *(INDEX_TYPE,) * 4

    @define_intrinsic(infer_types)
    def multiply_tile(builder: IRBuilder, *values: IRValue) -> None:
        for row in range(0, row_count, subtile_row_count):
            for vector in range(0, vector_count, subtile_vector_count):
                args = _MatmulTileArgs(*values)
                is_first_subtile = row == 0 and vector == 0
                if not (prefetch and is_first_subtile):
                    args = args._replace(prefetch_address=None)
                rows = range(row, row + subtile_row_count)
                vectors = range(vector, vector + subtile_vector_count)
                _emit_subtile(builder, args, rows, vectors, accumulate, unsigned_left)

    return multiply_tile


def _select_multiply_add(element_type: Any) -> tuple[Any, Callable[..., IRValue], IRValue]:
    """Return the operand vector type, the multiply-add emitter and a zero accumulator for the IR `element_type`."""
    if element_type == FLOAT32_VECTOR.element:
        return FLOAT32_VECTOR, llvm_ir.emit_fma, FLOAT32_VECTOR(None)
    if element_type == INT8_VECTOR.element:
        return INT32_VECTOR, llvm_ir.emit_dot_int8, INT32_VECTOR(None)
    if HAS_BFLOAT16:
        return INT32_VECTOR, llvm_ir.emit_dot_bfloat16, FLOAT32_VECTOR(None)
    return INT32_VECTOR, llvm_ir.emit_dot_int16, INT32_VECTOR(None)


def _emit_subtile(
    builder: IRBuilder, args: _MatmulTileArgs, rows: range, vectors: range, accumulate: bool, unsigned_left: bool
) -> None:
    """Emit the reduction loop and stores for the output `rows` and `vectors`, whose accumulators fit in registers."""
    index = cgutils.intp_t
    operand_type, emit_multiply_add, zero = _select_multiply_add(args.left.type.pointee)
    is_integer = zero.type == INT32_VECTOR
    left, right = (builder.bitcast(pointer, operand_type.element.as_pointer()) for pointer in (args.left, args.right))
    last_row = builder.sub(args.valid_row_count, index(1))
    clamped_rows = (
        builder.select(builder.icmp_signed("<", index(row), last_row), index(row), last_row) for row in rows
    )
    left_rows = [builder.gep(left, [builder.mul(row, args.left_row_stride)]) for row in clamped_rows]

    def emit_vector_address(matrix: IRValue, row: IRValue, vector: int, vector_type: Any) -> IRValue:
        offset = builder.add(builder.mul(row, args.width), index(vector * LANES))
        return llvm_ir.emit_address(builder, matrix, offset, vector_type)

    def emit_accumulator(target: IRValue) -> IRValue:
        initial_value = builder.load(target, align=4) if accumulate and not is_integer else zero
        return cgutils.alloca_once_value(builder, initial_value)

    targets = [
        [emit_vector_address(args.out, index(row), vector, FLOAT32_VECTOR) for vector in vectors] for row in rows
    ]
    accumulators = [[emit_accumulator(target) for target in row_targets] for row_targets in targets]
    with cgutils.for_range(builder, args.step_count) as loop:
        if args.prefetch_address is not None:
            address = builder.add(args.prefetch_address, builder.mul(loop.index, args.prefetch_stride))
            llvm_ir.emit_prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))
        right_vectors = [
            builder.load(emit_vector_address(right, loop.index, vector, operand_type), align=4) for vector in vectors
        ]
        for left_row, row_accumulators in zip(left_rows, accumulators, strict=True):
            left_word = builder.load(builder.gep(left_row, [builder.mul(loop.index, args.left_step_stride)]), align=2)
            left_vector = llvm_ir.emit_splat(builder, left_word)
            for right_vector, accumulator in zip(right_vectors, row_accumulators, strict=True):
                operands = (right_vector, left_vector) if unsigned_left else (left_vector, right_vector)
                builder.store(emit_multiply_add(builder, *operands, builder.load(accumulator)), accumulator)
    for row_targets, row_accumulators in zip(targets, accumulators, strict=True):
        for target, accumulator in zip(row_targets, row_accumulators, strict=True):
            result = builder.load(accumulator)
            if is_integer:
                result = builder.sitofp(result, FLOAT32_VECTOR)
                if accumulate:
                    result = builder.fadd(result, builder.load(target, align=4))
            builder.store(result, target, align=4)
