"""The matrix product of the forward and backward passes. BLAS's call overhead exceeds the cost of a small layer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tune_titanic.learners.mlp.kernel import simd
from tune_titanic.learners.mlp.kernel.simd import LANES, Pointer, pointer
from tune_titanic.utils.jit import jit_helper

# Tiles as (width in vectors, heights in rows), largest first. The first height of each fills the registers.
_TILES = (
    ((4, (6, 4, 2, 1)), (2, (8, 4, 2, 1)), (1, (8, 4, 2, 1)))
    if simd.HAS_AVX512
    else ((2, (6, 4, 2, 1)), (1, (8, 4, 2, 1)))
)
_INDEX = ir.IntType(64)


def _emit_blocks(builder: Any, cursor: Any, stop: Any, size: int) -> Any:
    """Emit a loop over the full blocks of `size` between `cursor` and `stop`, and advance `cursor` past them."""
    start = builder.load(cursor)
    end = builder.sub(stop, builder.urem(builder.sub(stop, start), _INDEX(size)))
    builder.store(end, cursor)
    return cgutils.for_range_slice(builder, start, end, _INDEX(size))


@intrinsic
def _multiply_tiled(typing: Any, shape: Any, a: Any, b: Any, start: Any, out: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        (
            (m, n, depth),
            (a, a_row_stride, a_column_stride),
            (b, b_row_stride),
            (start, start_stride),
            (out, out_row_stride),
        ) = (cgutils.unpack_tuple(builder, value) for value in values)

        def emit_address(base: Any, index: Any, stride: Any, offset: int = 0) -> Any:
            return builder.gep(base, [builder.add(builder.mul(index, stride), _INDEX(offset))])

        def emit_tile(row: Any, column: Any, height: int, vector_count: int) -> None:
            """Emit code that accumulates one tile in registers, as a sum of outer products."""
            column_offsets, row_indices = (
                range(0, vector_count * LANES, LANES),
                [builder.add(row, _INDEX(i)) for i in range(height)],
            )
            initial_values = [
                simd.load_vector(builder, emit_address(start, column, start_stride, j)) for j in column_offsets
            ]
            sums = [[cgutils.alloca_once_value(builder, value) for value in initial_values] for _ in row_indices]
            a_rows, b_panel = [emit_address(a, i, a_row_stride) for i in row_indices], builder.gep(b, [column])
            with cgutils.for_range(builder, depth) as loop:
                right = [
                    simd.load_vector(builder, emit_address(b_panel, loop.index, b_row_stride, j))
                    for j in column_offsets
                ]
                for a_start, slots in zip(a_rows, sums, strict=True):
                    left = simd.emit_broadcast(
                        builder, builder.load(emit_address(a_start, loop.index, a_column_stride))
                    )
                    for value, slot in zip(right, slots, strict=True):
                        builder.store(simd.call_llvm(builder, "fmuladd", left, value, builder.load(slot)), slot)
            for i, slots in zip(row_indices, sums, strict=True):
                for j, slot in zip(column_offsets, slots, strict=True):
                    simd.store_vector(
                        builder, emit_address(builder.gep(out, [column]), i, out_row_stride, j), builder.load(slot)
                    )

        column_cursor = cgutils.alloca_once_value(builder, _INDEX(0))
        for vector_count, heights in _TILES:
            with _emit_blocks(builder, column_cursor, n, vector_count * LANES) as (column, _):
                row_cursor = cgutils.alloca_once_value(builder, _INDEX(0))
                for height in heights:
                    with _emit_blocks(builder, row_cursor, m, height) as (row, _):
                        emit_tile(row, column, height, vector_count)

    return types.void(shape, a, b, start, out), emit_code


@jit_helper
def multiply_matrices(
    shape: tuple[int, int, int],
    a: tuple[Pointer, int, int],
    b: tuple[Pointer, int],
    start: tuple[Pointer, int],
    out: tuple[Pointer, int],
) -> None:
    """Compute out[i, j] = start[j] + the sum over k of a[i, k] * b[k, j].

    `shape` is the extent of (i, j, k), with that of j a multiple of `LANES`. Each operand is a pointer and its strides.
    `a` has two strides, so it may be transposed; `start` with stride 0 is a constant.
    """
    _multiply_tiled(shape, a, b, start, out)


@intrinsic
def _transpose_square(typing: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, source_stride, target, target_stride = values
        rows = [
            simd.load_vector(builder, builder.gep(source, [builder.mul(_INDEX(i), source_stride)]))
            for i in range(LANES)
        ]
        for bit in (1 << exponent for exponent in range(LANES.bit_length() - 1)):  # swap that bit of row and lane
            low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            high = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
            rows = [
                simd.emit_shuffle(builder, rows[i & ~bit], rows[i | bit], high if i & bit else low)
                for i in range(LANES)
            ]
        for i, row in enumerate(rows):
            simd.store_vector(builder, builder.gep(target, [builder.mul(_INDEX(i), target_stride)]), row)

    return types.void(pointer, types.int64, pointer, types.int64), emit_code


@jit_helper
def transpose_matrix(
    row_count: int, column_count: int, source: Pointer, source_stride: int, target: Pointer, target_stride: int
) -> None:
    """Transpose `source` into `target`. `row_count` and `column_count` must be multiples of `LANES`."""
    for i in range(0, row_count, LANES):
        for j in range(0, column_count, LANES):
            _transpose_square(
                source + (i * source_stride + j), source_stride, target + (j * target_stride + i), target_stride
            )
