"""When today's practice began: the last clear change in how the log acts, in like situations."""

from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array

from offrl.data.store import Floats, Indices, Matrix, Store
from offrl.intervals import critical
from offrl.ope.constants import FEWEST, SAMPLE, SLIGHT, SURE, WIDEST, WIDTH
from offrl.ope.inputs import action_codes
from offrl.ope.networks import apply, whitening
from offrl.ope.propensities import learnt_propensities
from offrl.ope.rows import LogRows


def last_change(log: LogRows, logged: Store, times: Floats, inputs: Matrix, propensities: Matrix) -> float | None:
    """By binary segmentation of the actions less their ``[M, A]`` propensities, which were fitted without the time.

    Products with the ``[M, D]`` inputs show a change in who gets an action, and not only in how many do.
    """
    # Steps whose next is not logged count too. Without them, actions that are soon followed up would seem to rise.
    actions = np.full(max(logged.rows.max(), log.rows.max()) + 1, -1)
    actions[logged.rows] = logged.actions
    actions, codes, numbers = actions[log.rows], action_codes(log, propensities.shape[1]), torch.from_numpy(inputs)
    factors = inputs if inputs.shape[1] <= WIDTH else apply(whitening(numbers, WIDTH), numbers).numpy()
    change = None
    while True:
        rows = np.flatnonzero((actions >= 0) & (times >= (times.min() if change is None else change)))
        rows = np.random.default_rng(0).permutation(rows)[: 5 * SAMPLE]
        unforeseen = codes[actions[rows]] - propensities[rows] @ codes
        found = _split(unforeseen, factors[rows], times[rows], log.clusters[log.episodes[rows]])
        if found is None:
            return change
        change, later = found, replace(log, counts=log.counts * (times >= found)[: log.acted])
        if np.count_nonzero(later.counts) < FEWEST**2:
            return change
        # The propensities so far mix both practices, and would show more changes wherever the cases change.
        propensities, _ = learnt_propensities(later, numbers, propensities.shape[1], 0)


def _split(unforeseen: Matrix, factors: Matrix, times: Floats, clusters: Indices) -> float | None:
    """The first time after the clearest change, if it is beyond chance and not slight."""
    edges = np.unique(np.quantile(times, np.arange(WIDEST) / WIDEST, method="lower"))
    if len(edges) == 1:
        return None
    bins = np.searchsorted(edges, times, "right") - 1
    factors = np.column_stack([np.ones(len(bins), np.float32), factors - factors.mean(0)])
    shifts, scores = np.concatenate([_splits(factors * x[:, None], bins, clusters) for x in unforeseen.T], 2)
    split = int(np.maximum(np.square(scores) - 4, 0).sum(1).argmax())  # Scores within chance would only blur it.
    clear = (np.abs(scores[split]) > critical(SURE, WIDTH * scores.shape[1])) & (shifts[split] > SLIGHT)
    return float(edges[split + 1]) if clear.any() else None


def _splits(columns: Matrix, bins: Indices, clusters: Indices) -> Floats:
    """``[2, B - 1, J]``: how far the means differ before and after each bin's end, in deviations and in errors."""

    def sums(groups: Indices, terms: Matrix) -> Floats:
        return np.asarray(csr_array((np.ones(len(groups)), (groups, np.arange(len(groups))))) @ terms)

    columns = columns - columns.mean(0)
    before = np.bincount(bins).cumsum()[:-1, None]
    after, squares = len(bins) - before, sums(bins, np.square(columns)).cumsum(0)
    shifts, total = sums(bins, columns).cumsum(0)[:-1] * (1 / before + 1 / after), squares[-1] + SLIGHT
    # The variance is the largest of four: as if the sides were alike, by whole clusters, by stretches of time, which
    # a campaign moves as a whole, and by each side's own.
    stretches = np.unique(np.append(0, before)[bins] * WIDTH // len(bins), return_inverse=True)[1]
    each = np.maximum(total, np.square(sums(clusters, columns)).sum(0)) / len(bins)
    pooled = np.maximum(each, _unrest(sums(stretches, columns), np.bincount(stretches))) * (1 / before + 1 / after)
    variances = np.maximum(pooled, squares[:-1] / before**2 + (total - squares[:-1]) / after**2)
    scores = shifts / np.sqrt(variances) * (np.minimum(before, after) >= FEWEST)
    return np.stack([np.abs(shifts) / np.sqrt(total / len(bins)), scores])


def _unrest(sums: Floats, counts: Indices) -> Floats:
    """``[J]`` a step's variance, from successive stretches' ``[B, J]`` sums. The two largest moves may be changes."""
    squares = np.square(np.diff(sums / counts[:, None], axis=0)) / (1 / counts[1:] + 1 / counts[:-1])[:, None]
    return np.asarray(np.sort(squares, 0)[:-2].sum(0) / max(len(squares) - 2, 1))
