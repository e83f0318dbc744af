"""The matrix product that the CPU's layers are made of.

At a small network's sizes it outruns torch's BLAS on some processors, and it has no cost of entry, so a
layer can call it for each member or each action. A member's result does not depend on the others.
"""

import numpy as np

from offrl.runtime.kernels.cpu_tiles import AHEAD, ROWS, SQUARE, WIDTH, copy_square, fetch_row, gapless, tile
from offrl.runtime.kernels.jit import ZERO, Floats, jit

CACHED = 2**17  # Values of a matrix that stay in a core's own cache.

_whole, _half, _edge = tile(WIDTH), tile(WIDTH // 2), tile(WIDTH // 4, partial=True)


@jit
def multiply(left: Floats, right: Floats, start: Floats, out: Floats) -> None:
    """``out = start + left @ right``. Neither ``start``, which is one row, nor a row of ``out`` may have gaps."""
    rows, columns = out.shape
    if columns <= 4 and left.strides[1] == left.itemsize:
        _by_dots(left[:, ::1], right[:, ::1], start[::1], out[:, ::1])
        return
    # A step of 1 makes numba forget the layout, so that it compiles `_by_panels` only once.
    if right.strides[1] == right.itemsize or rows >= columns:
        _by_panels(left[:, ::1], right[:, ::1], start[::1], out[:, ::1])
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
def _by_dots(left: Floats, right: Floats, start: Floats, out: Floats) -> None:
    """For up to four columns, which would leave most of a tile empty. A row of ``left`` must have no gaps."""
    depth, columns = right.shape
    turned = np.zeros((4, depth), np.float32)
    _copy(right.T[:, ::1], turned[:columns, ::1])
    for row in range(len(left)):
        fetch_row(left[None, :, :], 0, row + 2 * AHEAD)
        values = gapless(left[row])
        a = b = c = d = ZERO
        for k in range(depth):
            x = values[k]
            a, b, c, d = a + x * turned[0, k], b + x * turned[1, k], c + x * turned[2, k], d + x * turned[3, k]
        sums = a, b, c, d
        for column in range(columns):
            out[row, column] = start[column] + sums[column]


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
