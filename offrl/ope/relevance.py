"""Whether some columns foretell what a fit has left unexplained."""

import numpy as np
import torch

from offrl.data.store import Floats, Indices, Matrix
from offrl.intervals import critical
from offrl.ope.constants import FAINT, SURE, WIDEST, WIDTH
from offrl.ope.networks import slopes
from offrl.ope.rows import LogRows, chunks


def beyond(log: LogRows, columns: Matrix, trend: Matrix) -> Matrix:
    """``[M, K]`` columns less their trend."""
    known = np.column_stack([np.ones(len(trend), np.float32), trend])
    return np.asarray(columns - known @ slopes(known[: log.acted], columns[: log.acted]))


def like_steps(log: LogRows, leading: Matrix) -> Indices:
    """``[N]`` groups with the same action, whose ``[M, K]`` columns are nearest to the same random step's."""
    points = torch.from_numpy(leading[: log.acted])
    anchors = points[np.random.default_rng(0).permutation(log.acted)[: min(log.acted // WIDTH + 1, WIDEST)]]
    nearest = np.empty(log.acted, np.int64)  # Small results that were kept would each pin a chunk's freed memory.
    for part in chunks(log.acted, len(anchors)):
        nearest[part] = torch.cdist(points[part], anchors).argmin(1).numpy()
    return np.asarray(nearest + len(anchors) * log.store.actions.astype(np.int64))


def foretells(log: LogRows, columns: Matrix, residuals: Matrix, faint: float = FAINT) -> bool:
    """By a score test of each column against each residual. Any fit leaves a little, so an effect must not be faint."""
    residuals, squares = residuals * log.counts[:, None].astype(np.float32), np.square(columns)
    totals, sizes = np.abs(columns.T @ residuals), squares.sum(0, dtype=np.float64)[:, None]
    # Steps that happened to miss a rare outcome look steady. The pooled noise knows better.
    variances = np.maximum(squares.T @ np.square(residuals), sizes * np.square(residuals).mean(0))
    clear = totals > critical(10 * SURE, max(totals.size, 1)) * np.sqrt(variances)
    return bool((clear & (totals > faint * np.sqrt(sizes * log.acted)) & (sizes > FAINT**2 * log.acted)).any())


def recurs(columns: Matrix, residuals: Matrix, days: Indices) -> bool:
    """Whether a routine's columns foretell the residuals on more of their ``[N]`` days than chance would give."""
    groups = np.unique(days, return_inverse=True)[1]
    roots = np.sqrt(np.bincount(groups))[:, None]
    x, y = (np.stack([np.bincount(groups, c) for c in each.T], 1) / roots for each in (columns, residuals))
    variances = np.square(x).sum(0)[:, None] * np.square(y).mean(0)
    return bool((np.abs(x.T @ y) > critical(10 * SURE, variances.size) * np.sqrt(variances)).any())


def centred(columns: Matrix, groups: Indices, counts: Floats) -> Matrix:
    groups = np.unique(groups, return_inverse=True)[1]
    means = [np.bincount(groups, counts * x) / np.bincount(groups, counts) for x in columns.T]
    return (columns - np.reshape(means, (-1, groups.max() + 1)).T[groups]).astype(np.float32)
