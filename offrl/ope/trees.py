"""Boosted trees, for the sharp boundaries that a smooth fit blurs.

A log often chooses by a rule, such as a tier or a score's threshold, at which the outcome also jumps. Near a blurred
boundary the action then tells which side a case is on, and the jump looks like the action's effect.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from offrl.data.cells import Array
from offrl.data.store import Floats, Matrix
from offrl.ope.constants import FEW, FEWEST, SAMPLE, WIDTH
from offrl.ope.rows import LogRows

BOUNDARIES = "sharp boundaries"
BINS = 255  # The most that the trees take.

_thread_pools = cache(ThreadpoolController)  # Finding them takes longer than a small fit.


def cross_fitted(log: LogRows, inputs: Matrix, outcomes: Sequence[Matrix]) -> Matrix:
    """``[M, K]`` forecasts of the ``[N]`` outcomes. A fold's rows get those of trees that learnt from the others."""
    found, order = np.zeros((len(inputs), len(outcomes)), np.float32), np.random.default_rng(0).permutation(log.acted)
    order = order[: min(2 * SAMPLE, SAMPLE * WIDTH // inputs.shape[1])]
    # Binned once, or every fit would spend half its time on that.
    edges = np.quantile(inputs[order], np.arange(1, BINS) / BINS, 0).T
    bins = np.stack([np.searchsorted(*pair).astype(np.uint8) for pair in zip(edges, inputs.T, strict=True)], 1)
    for fold in np.unique(log.folds):
        learnt, own = order[log.folds[order] != fold], log.folds == fold
        for place, column in enumerate(outcomes):
            found[own, place] = forecasts(bins[learnt], column[learnt], bins[own])
    return found


def forecasts(inputs: Array, outcomes: Array, at: Array) -> Floats:
    """``[B]`` standardised outcomes at ``[B, F]`` inputs, by trees that stop early."""
    from sklearn.ensemble import HistGradientBoostingRegressor  # It takes a second, which few commands need.

    if len(inputs) < FEWEST**2:
        return np.zeros(len(at))
    trees = HistGradientBoostingRegressor(
        learning_rate=0.4,  # A jump needs few trees.
        max_leaf_nodes=FEW,
        min_samples_leaf=FEWEST,
        early_stopping=True,
        n_iter_no_change=3,
        random_state=0,
    )
    with _thread_pools().limit(limits=1, user_api="openmp"):
        return np.asarray(trees.fit(inputs, outcomes).predict(at))
