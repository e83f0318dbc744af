"""A linear layer that computes only each row's own action, on the CPU.

Rows are grouped by action, and each group is a small matrix product. A few rows a group are too few
for BLAS, which would spend its time on the call and on packing the weights.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from offrl.kernels.jit import ZERO, Floats, jit, run, threaded

Indices = NDArray[np.int64]


def forward(features: Tensor, weight: Tensor, action: Tensor) -> Tensor:
    """``[B, H]``, ``[A, N, H]`` and ``[B]`` give ``[B, N]``."""
    out = features.new_empty(len(features), weight.shape[1])
    arrays = features.numpy(force=True), weight.numpy(force=True), action.numpy()
    run(_forward, _forward_shares, out.numel() * weight.shape[2] // 4, *arrays, out.numpy())
    return out


def backward(upstream: Tensor, features: Tensor, weight: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of ``features`` and ``weight``, given that of the ``[B, N]`` result."""
    to_features, to_weight = torch.empty_like(features), torch.empty_like(weight)
    arrays = (t.numpy(force=True) for t in (upstream, features, weight, action, to_features, to_weight))
    run(_backward, _backward_shares, upstream.numel() * weight.shape[2] // 2, *arrays)
    return to_features, to_weight


@jit
def _dots(left: Floats, rows: Indices, right: Floats, out: Floats) -> None:
    """``out[rows] = left[rows] @ right.T``, in tiles of 3 by 3. The last tile repeats its edge."""
    last_row, last = len(rows) - 1, len(right) - 1
    for j in range(0, len(right), 3):
        u, v, w = j, min(j + 1, last), min(j + 2, last)
        for i in range(0, len(rows), 3):
            a, b, c = rows[i], rows[min(i + 1, last_row)], rows[min(i + 2, last_row)]
            au = av = aw = bu = bv = bw = cu = cv = cw = ZERO
            for h in range(left.shape[1]):
                x, y, z = right[u, h], right[v, h], right[w, h]
                au, av, aw = au + left[a, h] * x, av + left[a, h] * y, aw + left[a, h] * z
                bu, bv, bw = bu + left[b, h] * x, bv + left[b, h] * y, bw + left[b, h] * z
                cu, cv, cw = cu + left[c, h] * x, cv + left[c, h] * y, cw + left[c, h] * z
            out[a, u], out[a, v], out[a, w] = au, av, aw
            out[b, u], out[b, v], out[b, w] = bu, bv, bw
            out[c, u], out[c, v], out[c, w] = cu, cv, cw


@jit
def _combine(factors: Floats, source: Floats, rows: Indices, out: Floats, places: Indices) -> None:
    """``out[places] = factors @ source[rows]``, six rows a pass. The last pass pads with zero factors."""
    last = len(rows) - 1
    padded = np.zeros(len(rows) + 5, np.float32)
    for o, place in enumerate(places):
        for i in range(len(rows)):
            padded[i] = factors[o, i]
        for h in range(out.shape[1]):
            out[place, h] = ZERO
        for i in range(0, len(rows), 6):
            p, q, r, s, t, u = padded[i], padded[i + 1], padded[i + 2], padded[i + 3], padded[i + 4], padded[i + 5]
            a, b, c = rows[i], rows[min(i + 1, last)], rows[min(i + 2, last)]
            d, e, f = rows[min(i + 3, last)], rows[min(i + 4, last)], rows[min(i + 5, last)]
            for h in range(out.shape[1]):
                first = p * source[a, h] + q * source[b, h] + r * source[c, h]
                out[place, h] += first + s * source[d, h] + t * source[e, h] + u * source[f, h]


@jit
def _forward(part: int, parts: int, features: Floats, weight: Floats, action: Indices, out: Floats) -> None:
    for index in range(part, len(weight), parts):
        _dots(features, np.flatnonzero(action == index), weight[index], out)


@jit
def _backward(
    part: int,
    parts: int,
    upstream: Floats,
    features: Floats,
    weight: Floats,
    action: Indices,
    to_features: Floats,
    to_weight: Floats,
) -> None:
    outputs = np.arange(weight.shape[1])
    for index in range(part, len(weight), parts):
        rows = np.flatnonzero(action == index)
        group = upstream[rows]
        _combine(group, weight[index], outputs, to_features, rows)
        _combine(group.T, features, rows, to_weight[index], outputs)


@threaded
def _forward_shares(parts: int, *arguments: Any) -> None:
    for part in prange(parts):
        _forward(part, parts, *arguments)


@threaded
def _backward_shares(parts: int, *arguments: Any) -> None:
    for part in prange(parts):
        _backward(part, parts, *arguments)
