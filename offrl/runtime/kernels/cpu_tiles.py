"""The innermost loops of a matrix product: three kinds of tile of the result, and transposing a block.

numba vectorises a plain loop, but does not keep a two-dimensional tile in registers. So these
are written as LLVM's portable vector instructions, which it compiles for whatever processor this is.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

from offrl.runtime.kernels.cpu_memory import FLOAT, INDEX, INT, LINE, call, place, prefetch

_FEATURES = (config.CPU_FEATURES if config.CPU_FEATURES is not None else codegen.get_host_cpu_features()).split(",")

LANES = 16 if "+avx512f" in _FEATURES else 8
# A full tile and its inputs just fill the registers: 32 of 16 numbers with AVX-512, and else 16 of 8 or 32 of 4.
ROWS, WIDTH = 6, 64 if LANES == 16 else 16
DOT_ROWS, DOT_COLUMNS = 3, 4
BLOCK = 64  # The side of what a sparse row is multiplied by. It takes half of the first cache.
SQUARE = 8  # The side of a block that is transposed in registers.


def tile(width: int, *, partial: bool = False) -> Any:
    """Make ``tile(left, right, start, out, row)``, for numba code to call.

    It sets ``ROWS`` rows of ``out``, from ``row`` on, to those of ``start + left @ right``. Rows past the end
    repeat the last one. ``start`` is one row for all, and only ``left`` may have gaps within a row. There
    are ``width`` columns, or fewer in a ``partial`` tile.
    """

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        left, right, start, out, row = _unpacked(context, code, signature, arguments)
        height, columns = cgutils.unpack_tuple(code, out.shape)
        inside = _first(code, columns, width) if partial else None
        rows = _clamped(code, row, ROWS, height)
        sums = [cgutils.alloca_once_value(code, _load(code, place(code, start), width, inside)) for _ in rows]
        # A population outgrows the cache, so the next tile's memory is fetched while this one is summed.
        following = code.add(row, INDEX(ROWS))
        for i, j in product(range(ROWS), range(0, width, LINE)):
            prefetch(code, place(code, out, code.add(following, INDEX(i)), INDEX(j)))
        with cgutils.for_range(code, code.extract_value(left.shape, 1)) as loop:
            prefetch(code, code.gep(place(code, left, following), [code.mul(loop.index, INDEX(ROWS))]))
            across = _load(code, place(code, right, loop.index), width, inside)
            for i, total in zip(rows, sums, strict=True):
                _add_product(code, total, _repeated(code, code.load(place(code, left, i, loop.index)), width), across)
        for i, total in zip(rows, sums, strict=True):
            _store(code, code.load(total), place(code, out, i), inside)

    def typed(_: Any, left: Any, right: Any, start: Any, out: Any, row: Any) -> Any:
        return types.void(left, right, start, out, types.int64), emit

    return intrinsic(typed)


@intrinsic  # type: ignore[untyped-decorator]
def dots(_: Any, left: Any, right: Any, start: Any, out: Any, chosen: Any, row: Any, column: Any) -> Any:
    """Set a tile of ``out[chosen]``, from that corner on, to ``start + left[chosen] @ right.T``. No row has gaps."""

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        left, right, start, out, chosen, row, column = _unpacked(context, code, signature, arguments)
        width, depth = cgutils.unpack_tuple(code, right.shape)
        rows = [code.load(code.gep(chosen.data, [i])) for i in _clamped(code, row, DOT_ROWS, chosen.nitems)]
        columns = _clamped(code, column, DOT_COLUMNS, width)
        sums = [[cgutils.alloca_once_value(code, ir.VectorType(FLOAT, LANES)(None)) for _ in columns] for _ in rows]

        def add(first: Any, inside: Any = None) -> None:
            def part(array: Any, index: Any) -> Any:
                return _load(code, code.gep(place(code, array, index), [first]), LANES, inside)

            factors = [part(left, i) for i in rows]
            for j, across in enumerate(part(right, j) for j in columns):
                for factor, totals in zip(factors, sums, strict=True):
                    _add_product(code, totals[j], factor, across)

        whole = code.and_(depth, INDEX(-LANES))
        with cgutils.for_range_slice(code, INDEX(0), whole, INDEX(LANES)) as (first, _):
            add(first)
        with code.if_then(code.icmp_signed("<", whole, depth)):
            add(whole, _first(code, code.sub(depth, whole), LANES))
        for i, totals in zip(rows, sums, strict=True):
            found = _joined(code, [code.load(total) for total in totals])
            while (size := found.type.count) > DOT_COLUMNS:  # Each sum's two halves are added.
                half = size // DOT_COLUMNS // 2
                halves = ([x for x in range(size) if x // half % 2 == side] for side in (0, 1))
                found = code.fadd(*(_picked(code, found, lanes) for lanes in halves))
            for lane, j in enumerate(columns):
                value = code.fadd(code.load(place(code, start, j)), code.extract_element(found, INT(lane)))
                code.store(value, code.gep(place(code, out, i), [j]))

    return types.void(left, right, start, out, chosen, types.int64, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def nonzero(_: Any, left: Any, row: Any) -> Any:
    """A bit for each of a row's first ``BLOCK`` values, which is set unless the value is 0."""

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        values = _load(code, place(code, *_unpacked(context, code, signature, arguments)), BLOCK)
        return code.bitcast(code.fcmp_unordered("!=", values, values.type(None)), INDEX)

    return types.int64(left, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def sparse_row(_: Any, left: Any, block: Any, start: Any, out: Any, row: Any, bits: Any) -> Any:
    """Set ``out[row]`` to ``start[row] + left[row] @ block``, over the values whose ``bits`` are set.

    The block is a square without gaps, and no row of the others has any.
    """

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        left, block, start, out, row, bits = _unpacked(context, code, signature, arguments)
        for array, j in product((left, out), range(0, BLOCK, LINE)):
            prefetch(code, code.gep(place(code, array, code.add(row, INDEX(2))), [INDEX(j)]))
        total = cgutils.alloca_once_value(code, _load(code, place(code, start, row), BLOCK))
        rest, factors = cgutils.alloca_once_value(code, bits), place(code, left, row)
        with cgutils.for_range(code, code.ctpop(bits)):
            k = code.cttz(now := code.load(rest), cgutils.true_bit)
            across = _load(code, code.gep(place(code, block), [code.mul(k, INDEX(BLOCK))]), BLOCK)
            _add_product(code, total, _repeated(code, code.load(code.gep(factors, [k])), BLOCK), across)
            code.store(code.and_(now, code.sub(now, INDEX(1))), rest)
        _store(code, code.load(total), place(code, out, row))

    return types.void(left, block, start, out, types.int64, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def copy_square(_: Any, source: Any, out: Any, row: Any, column: Any) -> Any:
    """Copy ``SQUARE`` rows and columns from that corner on. The source's columns have no gaps, nor ``out``'s rows."""

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        source, out, row, column = _unpacked(context, code, signature, arguments)

        columns = [_load(code, place(code, source, row, code.add(column, INDEX(j))), SQUARE) for j in range(SQUARE)]
        square = _joined(code, columns)
        for i in range(SQUARE):
            across = _picked(code, square, range(i, SQUARE**2, SQUARE))
            _store(code, across, place(code, out, code.add(row, INDEX(i)), column))

    return types.void(source, out, types.int64, types.int64), emit


def _unpacked(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> list[Any]:
    pairs = zip(signature.args, arguments, strict=True)
    return [context.make_array(kind)(context, code, x) if isinstance(kind, types.Array) else x for kind, x in pairs]


def _clamped(code: ir.IRBuilder, first: Any, count: int, size: Any) -> list[Any]:
    """``count`` indices from ``first`` on. Those past the end repeat the last."""
    last = code.sub(size, INDEX(1))
    return [call(code, "llvm.smin.i64", INDEX, code.add(first, INDEX(i)), last) for i in range(count)]


def _first(code: ir.IRBuilder, count: Any, width: int) -> Any:
    """A mask of the first ``count`` lanes."""
    lanes = ir.VectorType(INT, width)(list(range(width)))
    return code.icmp_signed("<", lanes, _repeated(code, code.trunc(count, INT), width))


def _load(code: ir.IRBuilder, address: Any, width: int, mask: Any = None) -> Any:
    vector = ir.VectorType(FLOAT, width)
    address = code.bitcast(address, vector.as_pointer())
    if mask is None:
        return code.load(address, align=4)
    return call(code, f"llvm.masked.load.v{width}f32.p0", vector, address, INT(4), mask, vector(None))


def _store(code: ir.IRBuilder, value: Any, address: Any, mask: Any = None) -> None:
    address = code.bitcast(address, value.type.as_pointer())
    if mask is None:
        code.store(value, address, align=4)
    else:
        call(code, f"llvm.masked.store.v{value.type.count}f32.p0", ir.VoidType(), value, address, INT(4), mask)


def _add_product(code: ir.IRBuilder, total: Any, first: Any, second: Any) -> None:
    code.store(call(code, f"llvm.fmuladd.v{first.type.count}f32", first.type, first, second, code.load(total)), total)


def _picked(code: ir.IRBuilder, vector: Any, lanes: Sequence[int], second: Any = None) -> Any:
    """Those lanes, which count on through any ``second`` vector."""
    return code.shuffle_vector(vector, second or vector, ir.VectorType(INT, len(lanes))(list(lanes)))


def _repeated(code: ir.IRBuilder, value: Any, width: int) -> Any:
    return _picked(code, code.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, INT(0)), [0] * width)


def _joined(code: ir.IRBuilder, parts: list[Any]) -> Any:
    """A power of two of them, end to end."""
    while len(parts) > 1:
        parts = [_picked(code, a, range(2 * a.type.count), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
