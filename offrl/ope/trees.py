"""Boosted trees, for the sharp boundaries that a smooth fit blurs.

A log often chooses by a rule, such as a tier or a score's threshold, at which the outcome also jumps. Near a blurred
boundary the action then tells which side a case is on, and the jump looks like the action's effect.
"""

import numpy as np
from threadpoolctl import threadpool_limits

from offrl.data.store import Floats, Matrix
from offrl.ope.constants import FEW, FEWEST, FOLDS, SAMPLE, WIDTH
from offrl.ope.rows import LogRows

BOUNDARIES = "sharp boundaries"


def foreseen(log: LogRows, inputs: Matrix, outcomes: Floats | Matrix) -> Matrix:
    """``[M]`` forecasts of the ``[N]`` outcomes. A fold's rows get those of trees that learnt from the other folds."""
    from sklearn.ensemble import HistGradientBoostingRegressor  # It takes a second, which few commands need.

    found, order = np.zeros(len(inputs), np.float32), np.random.default_rng(0).permutation(log.acted)
    order = order[: min(2 * SAMPLE, SAMPLE * WIDTH // inputs.shape[1])]
    for fold in range(FOLDS):
        learnt, own = order[log.folds[order] != fold], log.folds == fold
        if len(learnt) >= FEWEST**2 and own.any():
            trees = HistGradientBoostingRegressor(
                learning_rate=0.4,  # A jump needs few trees.
                max_leaf_nodes=FEW,
                min_samples_leaf=FEWEST,
                early_stopping=True,
                n_iter_no_change=3,
                random_state=0,
            )
            with threadpool_limits(1, "openmp"):
                found[own] = trees.fit(inputs[learnt], outcomes[learnt]).predict(inputs[own])
    return found
