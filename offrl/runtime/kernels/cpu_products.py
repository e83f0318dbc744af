"""The matrix product that the CPU's layers are made of.

At a small network's sizes it outruns torch's BLAS on some processors, and it has no cost of entry, so a
layer can call it for each member or each action. A member's result does not depend on the others.
"""

import numpy as np
from numba import carray

from offrl.data.store import Indices
from offrl.runtime.kernels.cpu_memory import gapless, on_stack
from offrl.runtime.kernels.cpu_tiles import (
    BLOCK,
    DOT_COLUMNS,
    DOT_ROWS,
    LANES,
    ROWS,
    SQUARE,
    WIDTH,
    copy_square,
    dots,
    nonzero,
    sparse_row,
    tile,
)
from offrl.runtime.kernels.jit import ZERO, Floats, jit

CACHED = 2**17  # Values of a matrix that stay in a core's own cache.
BLOCK_VALUES = BLOCK**2
# The share of its values from which a matrix is not worth treating as sparse. With AVX-512, a row of a block is too
# few vectors to keep the processor busy.
DENSE = 0.8 if LANES == 8 else 0.0
SAMPLED = 32

_whole, _half, _edge = tile(WIDTH), tile(WIDTH // 2), tile(WIDTH // 4, partial=True)


@jit
def multiply(left: Floats, right: Floats, start: Floats, out: Floats) -> None:
    """``out = start + left @ right``. Neither ``start``, which is one row, nor a row of ``out`` may have gaps."""
    rows, columns = out.shape
    # A step of 1 makes numba forget the layout, so that it compiles each way only once.
    if columns < BLOCK and left.strides[1] == right.strides[0] == left.itemsize:
        by_dots(left[:, ::1], right.T[:, ::1], start[::1], out[:, ::1], np.arange(rows))
        return
    # The other ways all add the same terms in the same order, so the choice changes no result.
    done = columns - columns % BLOCK if columns >= BLOCK and _density(left) < DENSE else 0
    if done:
        _by_nonzeros(left[:, ::1], right[:, ::1], start[::1], out[:, :done:1])
    if done or right.strides[1] == right.itemsize or rows >= columns:
        _by_panels(left[:, ::1], right[:, done::1], start[done::1], out[:, done::1])
        return
    # One of the two must be copied, and `left` is the smaller.
    turned = np.empty((columns, rows), np.float32)
    _by_panels(right.T[:, ::1], left.T[:, ::1], np.zeros(rows, np.float32)[::1], turned[:, ::1])
    _copy(turned.T[:, ::1], out[:, ::1])
    for row in range(rows):
        for column in range(columns):
            out[row, column] += start[column]


@jit
def _by_panels(left: Floats, right: Floats, start: Floats, out: Floats) -> None:
    """Every row against a few columns at a time, which then stay in the cache."""
    depth, columns = right.shape
    gaps = right.strides[1] != right.itemsize
    copies = gaps or (right.size > CACHED and len(left) > 2 * ROWS)
    room, first = np.empty((depth * copies, WIDTH), np.float32), 0
    while first < columns:
        rest = columns - first
        width = WIDTH if rest >= WIDTH else WIDTH // 2 if rest >= WIDTH // 2 else min(rest, WIDTH // 4)
        panel, begin, part = right[:, first : first + width], start[first:], out[:, first : first + width]
        if copies:
            _copy(panel[:, ::1], room[:, :width:1])
            panel = room[:, :width]
        for row in range(0, len(left), ROWS):
            if width == WIDTH:
                _whole(left, panel, begin, part, row)
            elif width == WIDTH // 2:
                _half(left, panel, begin, part, row)
            else:
                _edge(left, panel, begin, part, row)
        first += width


@jit
def by_dots(left: Floats, right: Floats, start: Floats, out: Floats, rows: Indices) -> None:
    """``out = start + left @ right.T`` in those rows. Few rows or columns would not repay a transposed copy."""
    for row in range(0, len(rows), DOT_ROWS):
        for column in range(0, len(right), DOT_COLUMNS):
            dots(left, right, start, out, rows, row, column)


@jit
def _density(left: Floats) -> float:
    """Along a diagonal. A shallow matrix counts as empty, since a tile would cost more to start than to sum."""
    rows, depth = left.shape
    found = 0
    for i in range(SAMPLED * (rows > 0 and depth > BLOCK // 2)):
        found += left[i * rows // SAMPLED, i * depth // SAMPLED] != ZERO
    return found / SAMPLED


@jit
def _by_nonzeros(left: Floats, right: Floats, start: Floats, out: Floats) -> None:
    """After a ReLU about half of the values are 0, and so are half of the gradients before it. Those are skipped."""
    (rows, columns), depth = out.shape, len(right)
    block = carray(on_stack(BLOCK_VALUES), (BLOCK, BLOCK))
    room, bits = np.empty((rows, BLOCK), np.float32), np.empty(rows, np.int64)
    for first in range(0, max(depth, 1), BLOCK):
        size = min(depth - first, BLOCK)
        factors = left[:, first : first + size]
        if size < BLOCK or left.strides[1] != left.itemsize:
            _copy(factors, room[:, :size:1])
            factors = room[:, ::1]
        for row in range(rows):
            bits[row] = nonzero(factors, row) & ((1 << size) - 1 if size < BLOCK else -1)
        for column in range(0, columns, BLOCK):
            _copy(right[first : first + size, column : column + BLOCK], block[:size, ::1])
            part = out[:, column : column + BLOCK]
            begin = part if first else np.broadcast_to(start[column : column + BLOCK], part.shape)
            for row in range(rows):
                sparse_row(factors, block, begin, part, row, bits[row])


@jit
def _copy(source: Floats, out: Floats) -> None:
    """``out[:] = source``, where a row of ``out`` has no gaps."""
    rows, columns = out.shape
    if source.strides[1] == source.itemsize:
        for row in range(rows):
            old, new = gapless(source[row]), gapless(out[row])
            for column in range(columns):
                new[column] = old[column]
        return
    turned = source.strides[0] == source.itemsize
    high, wide = turned * (rows - rows % SQUARE), turned * (columns - columns % SQUARE)
    for column in range(0, wide, SQUARE):
        for row in range(0, high, SQUARE):
            copy_square(source, out, row, column)
    for row in range(rows):
        for column in range(wide if row < high else 0, columns):
            out[row, np.uintp(column)] = source[row, np.uintp(column)]  # Unsigned, so no index is tested for wrapping.
