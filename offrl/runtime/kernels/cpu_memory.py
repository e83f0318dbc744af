"""What numba cannot say about memory, in LLVM's own terms: what to fetch ahead, layouts, and room on the stack."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic

LINE = 16  # Values in a line of the cache.
AHEAD = 4  # Rows between one that is fetched and one that is used.

FLOAT, INDEX, INT = ir.FloatType(), ir.IntType(64), ir.IntType(32)


@intrinsic  # type: ignore[untyped-decorator]
def fetch_row(_: Any, matrices: Any, matrix: Any, row: Any) -> Any:
    """Start bringing ``matrices[matrix, row]`` into the cache. A row that is not there does no harm."""

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        array = context.make_array(signature.args[0])(context, code, arguments[0])
        with cgutils.for_range_slice(code, INDEX(0), code.extract_value(array.shape, 2), INDEX(LINE)) as (column, _):
            prefetch(code, place(code, array, *arguments[1:], column))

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
        room = cgutils.alloca_once(code, FLOAT, size=size.literal_value)
        room.align = 4 * LINE
        return room

    return types.CPointer(types.float32)(size), emit


def call(code: ir.IRBuilder, name: str, result: ir.Type, *values: Any) -> Any:
    form = ir.FunctionType(result, [value.type for value in values])
    return code.call(cgutils.get_or_insert_function(code.module, form, name), values)


def prefetch(code: ir.IRBuilder, address: Any) -> None:
    call(code, "llvm.prefetch.p0", ir.VoidType(), address, INT(0), INT(3), INT(1))  # Data to read, into every cache.


def place(code: ir.IRBuilder, array: Any, *index: Any) -> Any:
    """The address of an array's value. Indices that are left out are 0."""
    address = code.bitcast(array.data, ir.IntType(8).as_pointer())
    for i, stride in zip(index, cgutils.unpack_tuple(code, array.strides), strict=False):
        address = code.gep(address, [code.mul(i, stride)])
    return code.bitcast(address, FLOAT.as_pointer())
