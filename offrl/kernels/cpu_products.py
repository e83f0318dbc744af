"""The matrix product that the CPU's layers are made of.

At a small network's sizes it outruns torch's BLAS on some processors, and it has no cost of entry, so a
layer can call it for each member or each action. Every sum runs in order, whatever is computed beside it.
"""

import numpy as np

from offrl.kernels.cpu_tiles import ROWS, WIDTH, tile
from offrl.kernels.jit import Floats, jit

CACHED = 2**17  # Values of a matrix that stay in a core's own cache.
BLOCK = 16  # Columns that are copied together, to use all of each cache line.

_whole, _half, _edge = tile(WIDTH), tile(WIDTH // 2), tile(WIDTH // 4, partial=True)


@jit
def multiply(left: Floats, right: Floats, start: Floats, out: Floats) -> None:
    """``out = start + left @ right``. Neither ``start``, which is one row, nor a row of ``out`` may have gaps."""
    rows, columns = out.shape
    # A step of 1 makes numba forget the layout, so that it compiles `_by_panels` only once.
    if right.strides[1] == right.itemsize or rows >= columns:
        _by_panels(left[:, ::1], right[:, ::1], start[::1], out[:, ::1])
        return
    # One of the two must be copied, and `left` is the smaller.
    turned = np.empty((columns, rows), np.float32)
    _by_panels(right.T[:, ::1], left.T[:, ::1], np.zeros(rows, np.float32)[::1], turned[:, ::1])
    for row in range(rows):
        for column in range(columns):
            out[row, column] = start[column] + turned[column, row]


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
            for block in range(0, width, BLOCK):
                for k in range(depth):
                    for j in range(block, min(block + BLOCK, width)):
                        room[k, np.uintp(j)] = panel[k, np.uintp(j)]  # Unsigned, which spares the test for wrapping.
            panel = room[:, :width]
        for row in range(0, len(left), ROWS):
            if width == WIDTH:
                _whole(left, panel, begin, part, row)
            elif width == WIDTH // 2:
                _half(left, panel, begin, part, row)
            else:
                _edge(left, panel, begin, part, row)
        first += width
