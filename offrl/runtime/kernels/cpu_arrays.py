"""The small operations between a step's layers, on the CPU. At a batch's sizes, calling torch costs more than they do.

Every array has three axes. They round as IEEE 754 says and pass NaN on, as torch does, but sums may be reordered.
"""

from enum import IntEnum

import numpy as np
from numba import carray

from offrl.runtime.kernels.cpu_memory import gapless, on_stack
from offrl.runtime.kernels.instructions import Kernel, unpacked
from offrl.runtime.kernels.jit import ZERO, Floats, careful

CHUNK = 512  # Values of a row that are worked on at a time.
ROOM = 4 * CHUNK
SHORT = 16  # Values of a row, up to which no vector loop pays.
SCANNED = 64  # Values that are passed over together if none is the largest so far.
ANY = "f4[:, :, :]"


class Map(IntEnum):
    """Functions of ``x``, ``y``, ``z`` and a number ``k``."""

    COPY = 0  # x
    ADD = 1  # x + k * y
    MULTIPLY = 2  # x * y
    DIVIDE = 3  # x / y
    CLAMP = 4  # x within y and z
    ROOT = 5  # sqrt(x)
    GATE = 6  # x where y > k, and else 0
    HUBER = 7  # Of x - y, with threshold k
    HUBER_SLOPE = 8  # z times its slope
    EXP = 9  # exp(x)
    LOG = 10  # log(x)


class Reduction(IntEnum):
    SUM = 0
    MEAN = 1
    MAX = 2


MAP_TYPES = f"i8, f4, {ANY}, {ANY}, {ANY}, {ANY}"
COUNT_TYPES = "i8[:], i8"
WHERE_TYPES = f"b1[:, :, :], {ANY}, {ANY}, {ANY}"
REDUCE_TYPES = f"i8, {ANY}, {ANY}"
ARGMAX_TYPES = f"{ANY}, i8[:, :, :]"
INDEX_TYPES = f"{ANY}, i8[:, :, :], {ANY}"


@careful
def _laid_out(row: Floats, room: Floats) -> Floats:
    """``row`` without gaps, in ``room`` if it had some."""
    if row.strides[0] == row.itemsize:
        room = gapless(row)
    elif row.strides[0] == 0:
        value = row[0]
        for n in range(len(row)):
            room[n] = value
    else:
        for n in range(len(row)):
            room[n] = row[n]
    return room


@careful
def _mapped(kind: int, k: np.float32, x: Floats, y: Floats, z: Floats, out: Floats) -> None:
    size = len(out)
    if kind == Map.COPY:
        for n in range(size):
            out[n] = x[n]
    elif kind == Map.ADD:
        for n in range(size):
            out[n] = x[n] + k * y[n]
    elif kind == Map.MULTIPLY:
        for n in range(size):
            out[n] = x[n] * y[n]
    elif kind == Map.DIVIDE:
        for n in range(size):
            out[n] = x[n] / y[n]
    elif kind == Map.CLAMP:
        for n in range(size):
            out[n] = _clamped(x[n], y[n], z[n])
    elif kind == Map.ROOT:
        for n in range(size):
            out[n] = np.sqrt(x[n])
    elif kind == Map.GATE:
        for n in range(size):
            out[n] = ZERO if y[n] <= k else x[n]
    elif kind == Map.HUBER:
        for n in range(size):
            near = _clamped(x[n] - y[n], -k, k)
            out[n] = near * (x[n] - y[n] - np.float32(0.5) * near)
    elif kind == Map.HUBER_SLOPE:
        for n in range(size):
            out[n] = z[n] * _clamped(x[n] - y[n], -k, k)
    else:
        for n in range(size):
            out[n] = np.exp(x[n]) if kind == Map.EXP else np.log(x[n])


@careful
def _clamped(x: np.float32, low: np.float32, high: np.float32) -> np.float32:
    x = low if x < low else x
    return high if x > high else x


@careful
def _short_rows(adds: bool, k: np.float32, x: Floats, y: Floats, out: Floats) -> None:
    """Sums or products, where laying out each row would cost more. Only those of ``y`` may have gaps."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            first, second, result = gapless(x[i, j]), y[i, j], gapless(out[i, j])
            for n in range(len(result)):
                result[n] = first[n] + k * second[n] if adds else first[n] * second[n]


@careful
def _map(part: int, parts: int, words: int) -> None:
    kind, k, x, y, z, out = unpacked(words, MAP_TYPES)
    room, (height, rows, width) = carray(on_stack(ROOM), (4, CHUNK)), out.shape
    begin, end = width * part // parts, width * (part + 1) // parts
    if (
        parts == 1
        and width <= SHORT
        and kind in (Map.ADD, Map.MULTIPLY)
        and x.strides[2] == out.strides[2] == x.itemsize
    ):
        _short_rows(kind == Map.ADD, k, x, y, out)
        return
    for i in range(height):
        for j in range(rows):
            for a in range(begin, end, CHUNK):
                b = min(a + CHUNK, end)
                row = out[i, j, a:b]
                result = gapless(row) if row.strides[0] == row.itemsize else room[3, : b - a]
                first = _laid_out(x[i, j, a:b], room[0])
                second = _laid_out(y[i, j, a:b], room[1]) if y.size else first
                third = _laid_out(z[i, j, a:b], room[2]) if z.size else first
                _mapped(kind, k, first, second, third, result)
                for n in range((b - a) * (row.strides[0] != row.itemsize)):
                    row[n] = result[n]


@careful
def _count(part: int, parts: int, words: int) -> None:
    count, step = unpacked(words, COUNT_TYPES)
    count[0] += step


@careful
def _where(part: int, parts: int, words: int) -> None:
    condition, x, y, out = unpacked(words, WHERE_TYPES)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for n in range(out.shape[2]):
                out[i, j, n] = x[i, j, n] if condition[i, j, n] else y[i, j, n]


@careful
def _larger(x: np.float32, best: np.float32) -> np.float32:
    return x if x > best or np.isnan(x) else best


@careful
def _reduce(part: int, parts: int, words: int) -> None:
    """Over the middle axis."""
    kind, x, out = unpacked(words, REDUCE_TYPES)
    count, width = x.shape[1:]
    divisor, room = np.float32(count if kind == Reduction.MEAN else 1), np.empty((2, width), np.float32)
    for i in range(len(x)):
        totals = room[1]
        totals[:] = -np.inf if kind == Reduction.MAX else 0
        if kind != Reduction.MAX and x.strides[1] == x.itemsize and count >= 8:
            for n in range(width):
                total = ZERO
                for value in gapless(x[i, :, n]):
                    total += value
                totals[n] = total
        else:
            for j in range(count):
                row = _laid_out(x[i, j], room[0])
                for n in range(width):
                    totals[n] = _larger(row[n], totals[n]) if kind == Reduction.MAX else totals[n] + row[n]
        for n in range(width):
            out[i, 0, n] = totals[n] / divisor


@careful
def _at_most(values: Floats, bound: np.float32) -> bool:
    """Whether all are. Unlike a search for the largest, this vectorises."""
    within = True
    for n in range(len(values)):
        within &= values[n] <= bound
    return within


@careful
def _argmax(part: int, parts: int, words: int) -> None:
    """Over the middle axis. A tie goes to the first."""
    x, out = unpacked(words, ARGMAX_TYPES)
    for i in range(x.shape[0]):
        for n in range(x.shape[2]):
            best, place = x[i, 0, n], 0
            for first in range(1, x.shape[1], SCANNED):
                values = x[i, first : first + SCANNED, n]
                if first > 1 and values.strides[0] == x.itemsize and _at_most(gapless(values), best):
                    continue
                for j in range(len(values)):
                    if not (values[j] <= best or np.isnan(best)):
                        best, place = values[j], first + j
            out[i, 0, n] = place


@careful
def _checked(index: int, size: int) -> int:
    if not 0 <= index < size:
        raise IndexError("An index is out of bounds.")
    return index


@careful
def _gather(part: int, parts: int, words: int) -> None:
    """Along the middle axis."""
    x, index, out = unpacked(words, INDEX_TYPES)
    for i in range(index.shape[0]):
        for j in range(index.shape[1]):
            for n in range(index.shape[2]):
                out[i, j, n] = x[i, _checked(index[i, j, n], x.shape[1]), n]


@careful
def _scatter_add(part: int, parts: int, words: int) -> None:
    """Along the middle axis."""
    x, index, out = unpacked(words, INDEX_TYPES)
    for i in range(index.shape[0]):
        for j in range(index.shape[1]):
            for n in range(index.shape[2]):
                out[i, _checked(index[i, j, n], out.shape[1]), n] += x[i, j, n]


MAP, WHERE = Kernel(_map, MAP_TYPES, lambda *arguments: arguments[-1].size), Kernel(_where, WHERE_TYPES)
COUNT, REDUCE, ARGMAX = Kernel(_count, COUNT_TYPES), Kernel(_reduce, REDUCE_TYPES), Kernel(_argmax, ARGMAX_TYPES)
GATHER, SCATTER_ADD = Kernel(_gather, INDEX_TYPES), Kernel(_scatter_add, INDEX_TYPES)
