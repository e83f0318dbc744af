"""The innermost loop of a matrix product: a tile of the result, summed in vector registers.

numba vectorises a plain loop, but does not keep a two-dimensional tile in registers. So this one loop
is written as LLVM's portable vector instructions, which it compiles for whatever processor this is.
"""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

_FEATURES = (config.CPU_FEATURES if config.CPU_FEATURES is not None else codegen.get_host_cpu_features()).split(",")

# A full tile and its inputs just fill the registers: 32 of 16 numbers with AVX-512, and else 16 of 8 or 32 of 4.
ROWS = 6
WIDTH = 64 if "+avx512f" in _FEATURES else 16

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

        def call(name: str, result: ir.Type, *values: Any) -> Any:
            form = ir.FunctionType(result, [value.type for value in values])
            return code.call(cgutils.get_or_insert_function(code.module, form, name), values)

        def place(array: Any, *index: Any) -> Any:
            address = code.bitcast(array.data, ir.IntType(8).as_pointer())
            for i, stride in zip(index, cgutils.unpack_tuple(code, array.strides), strict=False):
                address = code.gep(address, [code.mul(i, stride)])
            return code.bitcast(address, FLOAT.as_pointer())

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
            return call(f"llvm.masked.load.v{width}f32.p0", vector, address, INT(4), inside, vector(None))

        def store(value: Any, address: Any) -> None:
            address = code.bitcast(address, vector.as_pointer())
            if partial:
                call(f"llvm.masked.store.v{width}f32.p0", ir.VoidType(), value, address, INT(4), inside)
            else:
                code.store(value, address, align=4)

        last = code.sub(height, INDEX(1))
        rows = [call("llvm.smin.i64", INDEX, code.add(row, INDEX(i)), last) for i in range(ROWS)]
        sums = [cgutils.alloca_once_value(code, load(place(start))) for _ in rows]
        with cgutils.for_range(code, code.extract_value(left.shape, 1)) as loop:
            across = load(place(right, loop.index))
            for i, total in zip(rows, sums, strict=True):
                factor = repeated(code.load(place(left, i, loop.index)))
                code.store(call(f"llvm.fmuladd.v{width}f32", vector, factor, across, code.load(total)), total)
        for i, total in zip(rows, sums, strict=True):
            store(code.load(total), place(out, i))

    def typed(_: Any, left: Any, right: Any, start: Any, out: Any, row: Any) -> Any:
        return types.void(left, right, start, out, types.int64), emit

    return intrinsic(typed)
