"""Calls of compiled loops as plain numbers, so that many can be made without returning to Python.

An instruction is an array of 64-bit words: the kernel's address, and then its arguments. A number takes one word, and
an array takes its address, its shape and its strides.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils, sigutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype
from numpy.typing import NDArray
from torch import Tensor

from offrl.runtime.kernels.jit import compiled_for, jit, shares

WORD = ir.IntType(64)
ENTRY = types.int64, types.int64, types.int64


@dataclass(frozen=True, eq=False)
class Instruction:
    words: NDArray[np.int64]
    parts: int  # The threads that share it.
    arrays: Sequence[Any]  # They must outlive the words that point into them.

    def __call__(self) -> None:
        if self.parts == 1:
            Program([self])()
        else:
            compiled_for(_run_shared, "(i8, i8)")(self.words.ctypes.data, self.parts)


class Program:
    """Instructions that run in turn on the calling thread, in one call that lets go of Python's lock."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.instructions, self._run = instructions, compiled_for(_run, "(i8[::1],)")
        self._addresses = np.array([x.words.ctypes.data for x in instructions])

    def __call__(self) -> None:
        self._run(self._addresses)


@dataclass(frozen=True)
class Kernel:
    """Loops that write their results into arrays that the caller gives."""

    share: Callable[[int, int, int], None]  # ``share(part, parts, words)`` does that part of the work.
    types: str  # Of the arguments, which it reads with ``unpacked``.
    work: Callable[..., int] = lambda *_: 0  # From the arguments to about the number of inner-loop iterations.

    def __call__(self, *arguments: Any) -> None:
        self.bound(*arguments)()

    def bound(self, *arguments: Any) -> Instruction:
        """A call on these tensors and numbers, to be made any number of times."""
        values = [x.numpy(force=True) if isinstance(x, Tensor) else x for x in arguments]
        words = [_address(self.share)]
        for kind, value in zip(_parsed(self.types), values, strict=True):
            words += _packed(kind, value)
        return Instruction(np.array(words, np.int64), shares(self.work(*values)), values)


@cache
def _parsed(text: str) -> tuple[Any, ...]:
    return tuple(sigutils.normalize_signature(f"({text},)")[0])


@cache
def _address(share: Any) -> int:
    result = compiled_for(share, ENTRY).overloads[ENTRY]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def _packed(kind: Any, value: Any) -> list[int]:
    if not isinstance(kind, types.Array):
        return [int(np.float64(value).view(np.int64) if isinstance(kind, types.Float) else value)]
    gaps = kind.layout == "C" and not value.flags.c_contiguous
    if gaps or (value.dtype, value.ndim) != (as_dtype(kind.dtype), kind.ndim):
        raise TypeError(f"A kernel takes {kind}, not {value.dtype} of shape {value.shape} and strides {value.strides}")
    return [value.ctypes.data, *value.shape, *value.strides]


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def unpacked(_: Any, words: Any, text: Any) -> Any:
    """The arguments at the address ``words``, whose types the constant ``text`` lists."""
    kinds = _parsed(text.literal_value)

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        start, places = code.inttoptr(arguments[0], WORD.as_pointer()), iter(range(1, 2**10))

        def word() -> Any:
            return code.load(code.gep(start, [WORD(next(places))]))

        def value(kind: Any) -> Any:
            if isinstance(kind, types.Float):
                return context.cast(code, code.bitcast(word(), ir.DoubleType()), types.float64, kind)
            if not isinstance(kind, types.Array):
                return context.cast(code, word(), types.int64, kind)
            array = context.make_array(kind)(context, code)
            data = code.inttoptr(word(), array.data.type)
            shape, strides = ([word() for _ in range(kind.ndim)] for _ in range(2))
            populate_array(array, data, shape, strides, as_dtype(kind.dtype).itemsize, meminfo=None)
            return array._getvalue()

        return context.make_tuple(code, signature.return_type, list(map(value, kinds)))

    return types.Tuple(kinds)(types.int64, text), emit


@intrinsic  # type: ignore[untyped-decorator]
def _call(_: Any, part: Any, parts: Any, words: Any) -> Any:
    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        convention = context.call_conv
        address = code.load(code.inttoptr(arguments[2], WORD.as_pointer()))
        kernel = code.inttoptr(address, convention.get_function_type(types.none, ENTRY).as_pointer())
        status, _ = convention.call_function(code, kernel, types.none, ENTRY, arguments)
        with cgutils.if_unlikely(code, status.is_error):
            convention.return_status_propagate(code, status)

    return types.void(*ENTRY), emit


def _in_turn(addresses: NDArray[np.int64]) -> None:
    for words in addresses:
        _call(0, 1, words)


def _share_out(words: int, parts: int) -> None:
    for part in prange(parts):
        _call(part, parts, words)


_run, _run_shared = jit(_in_turn, entry=True), jit(_share_out, entry=True, parallel=True)
