"""The innermost loops of a matrix product: a tile of the result, transposing a block, and fetching a row.

numba vectorises a plain loop, but does not keep a two-dimensional tile in registers. So these
are written as LLVM's portable vector instructions, which it compiles for whatever processor this is.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic

_FEATURES = (config.CPU_FEATURES if config.CPU_FEATURES is not None else codegen.get_host_cpu_features()).split(",")

# A full tile and its inputs just fill the registers: 32 of 16 numbers with AVX-512, and else 16 of 8 or 32 of 4.
ROWS = 6
WIDTH = 64 if "+avx512f" in _FEATURES else 16
LINE = 16  # Values in a line of the cache.
AHEAD = 4  # Rows between one that is fetched and one that is used.
SQUARE = 8  # The side of a block that is transposed in registers.

FLOAT, INDEX, INT = ir.FloatType(), ir.IntType(64), ir.IntType(32)


def tile(width: int, *, partial: bool = False) -> Any:
    """Make ``tile(left, right, start, out, row)``, for numba code to call.

    It sets ``ROWS`` rows of ``out``, from ``row`` on, to those of ``start + left @ right``. Rows past the end
    repeat the last one. ``start`` is one row for all, and only ``left`` may have gaps within a row. There
    are ``width`` columns, or fewer in a ``partial`` tile.
    """
    vector = ir.VectorType(FLOAT, width)

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        kinds, row = signature.args[:4], arguments[4]
        left, right, start, out = (
            context.make_array(kind)(context, code, value) for kind, value in zip(kinds, arguments, strict=False)
        )
        height, columns = cgutils.unpack_tuple(code, out.shape)

        def repeated(value: Any) -> Any:
            empty = ir.Constant(ir.VectorType(value.type, width), ir.Undefined)
            first = code.insert_element(empty, value, INT(0))
            return code.shuffle_vector(first, empty, ir.Constant(ir.VectorType(INT, width), None))

        lanes = ir.Constant(ir.VectorType(INT, width), list(range(width)))
        inside = code.icmp_signed("<", lanes, repeated(code.trunc(columns, INT)))

        def load(address: Any) -> Any:
            address = code.bitcast(address, vector.as_pointer())
            if not partial:
                return code.load(address, align=4)
            return _call(code, f"llvm.masked.load.v{width}f32.p0", vector, address, INT(4), inside, vector(None))

        def store(value: Any, address: Any) -> None:
            address = code.bitcast(address, vector.as_pointer())
            if partial:
                _call(code, f"llvm.masked.store.v{width}f32.p0", ir.VoidType(), value, address, INT(4), inside)
            else:
                code.store(value, address, align=4)

        last = code.sub(height, INDEX(1))
        rows = [_call(code, "llvm.smin.i64", INDEX, code.add(row, INDEX(i)), last) for i in range(ROWS)]
        sums = [cgutils.alloca_once_value(code, load(_place(code, start))) for _ in rows]
        # A population outgrows the cache, so the next tile's memory is fetched while this one is summed.
        following = code.add(row, INDEX(ROWS))
        for i, j in product(range(ROWS), range(0, width, LINE)):
            _prefetch(code, _place(code, out, code.add(following, INDEX(i)), INDEX(j)))
        with cgutils.for_range(code, code.extract_value(left.shape, 1)) as loop:
            _prefetch(code, code.gep(_place(code, left, following), [code.mul(loop.index, INDEX(ROWS))]))
            across = load(_place(code, right, loop.index))
            for i, total in zip(rows, sums, strict=True):
                factor = repeated(code.load(_place(code, left, i, loop.index)))
                code.store(_call(code, f"llvm.fmuladd.v{width}f32", vector, factor, across, code.load(total)), total)
        for i, total in zip(rows, sums, strict=True):
            store(code.load(total), _place(code, out, i))

    def typed(_: Any, left: Any, right: Any, start: Any, out: Any, row: Any) -> Any:
        return types.void(left, right, start, out, types.int64), emit

    return intrinsic(typed)


@intrinsic  # type: ignore[untyped-decorator]
def copy_square(_: Any, source: Any, out: Any, row: Any, column: Any) -> Any:
    """Copy ``SQUARE`` rows and columns from that corner on. The source's columns have no gaps, nor ``out``'s rows."""

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        source, out = (context.make_array(signature.args[i])(context, code, arguments[i]) for i in (0, 1))
        row, column = arguments[2:]

        def line(array: Any, *index: Any) -> Any:
            return code.bitcast(_place(code, array, *index), ir.VectorType(FLOAT, SQUARE).as_pointer())

        def shuffled(first: Any, second: Any, order: range) -> Any:
            return code.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(order)), list(order)))

        parts = [code.load(line(source, row, code.add(column, INDEX(j))), align=4) for j in range(SQUARE)]
        while len(parts) > 1:  # Joined into one vector, column after column.
            parts = [shuffled(a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        for i in range(SQUARE):
            across = shuffled(parts[0], parts[0], range(i, SQUARE**2, SQUARE))
            code.store(across, line(out, code.add(row, INDEX(i)), column), align=4)

    return types.void(source, out, types.int64, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def fetch_row(_: Any, matrices: Any, matrix: Any, row: Any) -> Any:
    """Start bringing ``matrices[matrix, row]`` into the cache. A row that is not there does no harm."""

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        array = context.make_array(signature.args[0])(context, code, arguments[0])
        with cgutils.for_range_slice(code, INDEX(0), code.extract_value(array.shape, 2), INDEX(LINE)) as (column, _):
            _prefetch(code, _place(code, array, *arguments[1:], column))

    return types.void(matrices, types.int64, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def gapless(_: Any, row: Any) -> Any:
    """The same row, typed as having no gaps, so that loops over it vectorise. The caller must know that it has none."""

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return impl_ret_borrowed(context, code, signature.return_type, arguments[0])

    return row.copy(layout="C")(row), emit


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def on_stack(_: Any, size: Any) -> Any:
    """The address of room for a constant number of values. Views of it count no references, which is slow."""

    def emit(context: Any, code: ir.IRBuilder, *_: Any) -> Any:
        return cgutils.alloca_once(code, FLOAT, size=size.literal_value)

    return types.CPointer(types.float32)(size), emit


def _call(code: ir.IRBuilder, name: str, result: ir.Type, *values: Any) -> Any:
    form = ir.FunctionType(result, [value.type for value in values])
    return code.call(cgutils.get_or_insert_function(code.module, form, name), values)


def _prefetch(code: ir.IRBuilder, address: Any) -> None:
    _call(code, "llvm.prefetch.p0", ir.VoidType(), address, INT(0), INT(3), INT(1))  # Data to read, into every cache.


def _place(code: ir.IRBuilder, array: Any, *index: Any) -> Any:
    """The address of an array's value. Indices that are left out are 0."""
    address = code.bitcast(array.data, ir.IntType(8).as_pointer())
    for i, stride in zip(index, cgutils.unpack_tuple(code, array.strides), strict=False):
        address = code.gep(address, [code.mul(i, stride)])
    return code.bitcast(address, FLOAT.as_pointer())
