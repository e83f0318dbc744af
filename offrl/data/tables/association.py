"""How closely two columns go together, by a one-way analysis of variance."""

import math

import numpy as np

from offrl.data.cells import Array

BINS = 64


def ranks(values: Array) -> Array:
    """Ties share their mean rank, and NaN comes last. On ranks, no outlier decides."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(((counts.cumsum() - counts / 2) / len(values))[codes])


def binned(values: Array, *, labels: bool = False) -> Array:
    """Codes for bins of about equal size. A common value has its own, as NaN has, and rare ``labels`` share one."""
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    size = len(values) / min(BINS, max(len(values) // 10, 2))
    if len(distinct) * size <= len(values):
        return codes
    if labels:
        return np.asarray(np.minimum((-counts).argsort(kind="stable").argsort(), int(len(values) / size))[codes])
    apart = (counts >= size) | np.isnan(distinct)
    starts = np.diff((counts.cumsum() - counts) // size, prepend=0).astype(bool) | apart | np.roll(apart, 1)
    return np.asarray(starts.cumsum()[codes])


def centred(values: Array, groups: Array) -> Array:
    """Less their group's mean."""
    return np.asarray(values - (np.bincount(groups, values) / np.maximum(np.bincount(groups), 1))[groups])


def unexplained(values: Array, groups: Array) -> float:
    """The variance within the groups. It allows for their number, so many groups explain nothing by luck."""
    freedom = len(values) - np.count_nonzero(np.bincount(groups))
    return float(np.square(centred(values, groups)).sum() / freedom) if freedom > 0 else math.inf


def associated(values: Array, groups: Array) -> bool:
    """Whether the groups' means differ by more than chance would give once in about 10,000 times."""
    freedom = np.count_nonzero(np.bincount(groups)) - 1
    if freedom < 1 or (total := float(values.var())) < 1e-12:
        return False
    chi_square = len(values) - np.square(centred(values, groups)).sum() / total
    return bool(chi_square > freedom + 4 * math.sqrt(2 * freedom) + 8)


def is_function_of(codes: Array, groups: Array) -> bool:
    """Whether each group has only one of the codes."""
    each = np.zeros(groups.max() + 1, codes.dtype)
    each[groups] = codes
    return bool((each[groups] == codes).all())
