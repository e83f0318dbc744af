"""A linear layer that computes only each row's own action, on the CPU.

Rows are grouped by action, and each group is a small matrix product. A few rows a group are too few
for BLAS, which would spend its time on the call and on packing the weights.
"""

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from offrl.kernels.jit import jit, shares, threaded

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

ZERO = np.float32(0)


def forward(features: Tensor, weight: Tensor, action: Tensor) -> Tensor:
    """``[B, H]``, ``[A, N, H]`` and ``[B]`` give ``[B, N]``."""
    out = features.new_empty(len(features), weight.shape[1])
    parts = shares(out.numel() * weight.shape[2] // 4)
    arrays = features.numpy(force=True), weight.numpy(force=True), action.numpy()
    (_forward if parts == 1 else _forward_shares)(*arrays, out.numpy(), parts, 0)
    return out


def backward(upstream: Tensor, features: Tensor, weight: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of ``features`` and ``weight``, given that of the ``[B, N]`` result."""
    to_features, to_weight = torch.empty_like(features), torch.empty_like(weight)
    parts = shares(upstream.numel() * weight.shape[2] // 2)
    arrays = (t.numpy(force=True) for t in (upstream, features, weight, action, to_features, to_weight))
    (_backward if parts == 1 else _backward_shares)(*arrays, parts, 0)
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
def _combine(factors: Floats, source: Floats, rows: Indices, out: Floats) -> None:
    """``out = factors @ source[rows]`` for one vector of factors, four rows a pass."""
    out[:] = ZERO
    for i in range(0, len(rows) - 3, 4):
        p, q, r, s = factors[i], factors[i + 1], factors[i + 2], factors[i + 3]
        a, b, c, d = source[rows[i]], source[rows[i + 1]], source[rows[i + 2]], source[rows[i + 3]]
        for h in range(len(out)):
            out[h] += p * a[h] + q * b[h] + r * c[h] + s * d[h]
    for i in range(len(rows) - len(rows) % 4, len(rows)):
        p, a = factors[i], source[rows[i]]
        for h in range(len(out)):
            out[h] += p * a[h]


@jit
def _forward(features: Floats, weight: Floats, action: Indices, out: Floats, parts: int, part: int) -> None:
    for index in range(part, len(weight), parts):
        _dots(features, np.flatnonzero(action == index), weight[index], out)


@jit
def _backward(
    upstream: Floats,
    features: Floats,
    weight: Floats,
    action: Indices,
    to_features: Floats,
    to_weight: Floats,
    parts: int,
    part: int,
) -> None:
    outputs = np.arange(weight.shape[1])
    for index in range(part, len(weight), parts):
        rows = np.flatnonzero(action == index)
        for row in rows:
            _combine(upstream[row], weight[index], outputs, to_features[row])
        columns = np.ascontiguousarray(upstream[rows].T)
        for n in outputs:
            _combine(columns[n], features, rows, to_weight[index, n])


@threaded
def _forward_shares(features: Floats, weight: Floats, action: Indices, out: Floats, parts: int, _: int) -> None:
    for part in prange(parts):
        _forward(features, weight, action, out, parts, np.int64(part))


@threaded
def _backward_shares(
    upstream: Floats,
    features: Floats,
    weight: Floats,
    action: Indices,
    to_features: Floats,
    to_weight: Floats,
    parts: int,
    _: int,
) -> None:
    for part in prange(parts):
        _backward(upstream, features, weight, action, to_features, to_weight, parts, np.int64(part))
