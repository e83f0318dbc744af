"""A linear layer that computes only each row's own action, on the CPU. See ``reference.picked_linear``.

Rows are grouped by action, and each group is a small matrix product. A row of weights must have no gaps.
"""

import numpy as np

from offrl.data.store import Indices
from offrl.runtime.kernels.cpu_memory import fetch_row
from offrl.runtime.kernels.cpu_products import by_dots, multiply
from offrl.runtime.kernels.instructions import Kernel, unpacked
from offrl.runtime.kernels.jit import Floats, jit, span

WHOLE = "f4[:, :, ::1]"
FORWARD_TYPES = f"{WHOLE}, f4[:, :, :, :], f4[:, :, :], i8[:, :], {WHOLE}"
BACKWARD_TYPES = f"{WHOLE}, {WHOLE}, f4[:, :, :, :], i8[:, :], {WHOLE}, f4[:, :, :, ::1], {WHOLE}"


@jit
def _taking(actions: Indices, action: int, rows: Indices) -> Indices:
    """The rows that take ``action``, as the start of ``rows``."""
    count = 0
    for row in range(len(actions)):
        rows[count] = row
        count += actions[row] == action
    return rows[:count]


@jit
def _copy(source: Floats, rows: Indices, out: Floats, places: Indices) -> None:
    """``out[places] = source[rows]``, for as many rows as the shorter lists."""
    for i in range(min(len(rows), len(places))):
        old, new = source[rows[i]], out[places[i]]
        for n in range(len(new)):
            new[n] = old[n]


@jit
def _fetch(matrices: Floats, matrix: int) -> None:
    """In order, which is much faster than the order in which the groups will want the rows."""
    for row in range(matrices.shape[1]):
        fetch_row(matrices, matrix, row)


@jit
def _forward(part: int, parts: int, words: int) -> None:
    features, weight, bias, actions, out = unpacked(words, FORWARD_TYPES)
    members, room = len(out), np.empty(out.shape[1], np.int64)
    for member in range(members):
        _fetch(features, member)
        for action in range(*span(part, parts, members, member, weight.shape[1])):
            rows = _taking(actions[member], action, room)
            by_dots(features[member], weight[member, action], bias[member, action], out[member], rows)


@jit
def _backward(part: int, parts: int, words: int) -> None:
    upstream, features, weight, actions, to_features, to_weight, to_bias = unpacked(words, BACKWARD_TYPES)
    members, size, width = features.shape
    order, room, zeros = np.arange(size), np.empty(size, np.int64), np.zeros(width, np.float32)
    inputs, slopes = np.empty_like(features[0]), np.empty_like(upstream[0])
    for member in range(members):
        _fetch(features, member)
        for action in range(*span(part, parts, members, member, weight.shape[1])):
            rows = _taking(actions[member], action, room)
            _copy(features[member], rows, inputs, order)
            _copy(upstream[member], rows, slopes, order)
            group, total = slopes[: len(rows), ::1], to_bias[member, action]
            total[:] = 0
            for row in range(len(rows)):
                for n in range(len(total)):
                    total[n] += slopes[row, n]
            multiply(group.T, inputs[: len(rows), ::1], zeros, to_weight[member, action])
            multiply(group, weight[member, action], zeros, inputs[: len(rows), ::1])
            _copy(inputs, order, to_features[member], rows)


FORWARD = Kernel(_forward, FORWARD_TYPES, lambda features, weight, *_: features.size * weight.shape[2] // 16)
BACKWARD = Kernel(_backward, BACKWARD_TYPES, lambda upstream, features, *_: upstream.size * features.shape[2] // 8)
