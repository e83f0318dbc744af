"""A linear layer with its layer norm and ReLU, forward and backward, on the CPU. See ``reference.dense``.

Each member is finished before the next begins, so its activations never leave the cache between stages.
"""

import numpy as np

from offrl.runtime.kernels.cpu_memory import AHEAD, fetch_row
from offrl.runtime.kernels.cpu_products import multiply
from offrl.runtime.kernels.instructions import Kernel, unpacked
from offrl.runtime.kernels.jit import ZERO, Floats, jit, span
from offrl.runtime.kernels.reference import NORM_EPSILON

HALF, ONE, EPSILON = np.float32(0.5), np.float32(1), np.float32(NORM_EPSILON)
ANY, WHOLE = "f4[:, :, :]", "f4[:, :, ::1]"
FORWARD_TYPES = f"{ANY}, {ANY}, {ANY}, b1, b1, b1, {WHOLE}, {WHOLE}, f4[:, ::1]"
BACKWARD_TYPES = f"{WHOLE}, {ANY}, {ANY}, {WHOLE}, f4[:, ::1], b1, b1, b1, {WHOLE}, {ANY}, {WHOLE}"


@jit
def _forward(part: int, parts: int, words: int) -> None:
    """With ``keep``, ``kept`` gets the normalised values, and ``gains`` the factor that normalised each row."""
    x, weight, bias, norm, relu, keep, out, kept, gains = unpacked(words, FORWARD_TYPES)
    members, rows, width = out.shape
    start = np.empty(width, np.float32)
    for member in range(members):
        a, b = span(part, parts, members, member, rows)
        if a == b:
            continue
        for n in range(width):
            start[n] = bias[member, 0, n]
        multiply(x[member, a:b], weight[member], start, out[member, a:b, ::1])
        for row in range(a, b if norm or relu else a):
            y = out[member, row]
            if norm:
                if keep:
                    fetch_row(kept, member, row + AHEAD)
                gain = _normalise(y)
                if keep:
                    gains[member, row], normalised = gain, kept[member, row]
                    for n in range(width):
                        normalised[n] = y[n]
            if relu:
                for n in range(width):  # LLVM would make `max` a masked store, which AMD's processors are slow at.
                    y[n] = HALF * (y[n] + abs(y[n]))


@jit
def _normalise(y: Floats) -> np.float32:
    mean = squares = ZERO
    for n in range(len(y)):
        mean += y[n]
    mean /= np.float32(len(y))
    for n in range(len(y)):
        squares += (y[n] - mean) * (y[n] - mean)
    gain: np.float32 = ONE / np.sqrt(squares / np.float32(len(y)) + EPSILON)
    for n in range(len(y)):
        y[n] = (y[n] - mean) * gain
    return gain


@jit
def _backward(part: int, parts: int, words: int) -> None:
    """``kept`` holds the normalised values, or without ``norm`` the layer's output."""
    upstream, x, weight, kept, gains, norm, relu, to_input, to_x, to_weight, to_bias = unpacked(words, BACKWARD_TYPES)
    members, rows, width = upstream.shape
    inputs = weight.shape[1]
    zeros, slopes = np.zeros(max(width, inputs), np.float32), np.empty((rows, width), np.float32)
    for member in range(members):
        a, b = span(part, parts, members, member, rows)
        c, d = span(part, parts, members, member, inputs)
        if a == b and c == d:
            continue
        total = np.zeros(width, np.float32)
        for row in range(rows):  # All of them, since each weight's gradient sums over all.
            fetch_row(upstream, member, row + AHEAD)
            fetch_row(kept, member, row + AHEAD)
            fetch_row(x, member, row)
            slope, above, y = slopes[row], upstream[member, row], kept[member, row]
            for n in range(width):
                slope[n] = ZERO if relu and y[n] <= ZERO else above[n]
            if norm:
                _through_norm(slope, y, gains[member, row])
            for n in range(width):
                total[n] += slope[n]
        if c == 0 < d:
            for n in range(width):
                to_bias[member, 0, n] = total[n]
        if to_weight.strides[2] == to_weight.itemsize:
            multiply(x[member].T[c:d], slopes[:, ::1], zeros, to_weight[member, c:d])
        else:
            multiply(slopes.T[:, ::1], x[member, :, c:d], zeros, to_weight[member].T[:, c:d])
        if to_input:
            multiply(slopes[a:b, ::1], weight[member].T, zeros, to_x[member, a:b])


@jit
def _through_norm(slope: Floats, y: Floats, gain: np.float32) -> None:
    mean = along = ZERO
    for n in range(len(y)):
        mean += slope[n]
        along += slope[n] * y[n]
    mean, along = mean / np.float32(len(y)), along / np.float32(len(y))
    for n in range(len(y)):
        slope[n] = gain * (slope[n] - mean - y[n] * along)


FORWARD = Kernel(_forward, FORWARD_TYPES, lambda x, weight, *_: x.size * weight.shape[2] // 32)
BACKWARD = Kernel(_backward, BACKWARD_TYPES, lambda upstream, x, *_: upstream.size * x.shape[2] // 16)
