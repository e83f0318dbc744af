"""Columns that all actions share in the regression, so that like is compared with like.

A log often chooses by something that no term can express, and that also moves the outcome. It then looks like the
action's effect, unless either the choice or the outcome is modelled well. So both are, by models that are never served.
"""

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from offrl.data.store import Floats, Matrix
from offrl.ope.constants import FEW, SAMPLE
from offrl.ope.networks import whitening
from offrl.training.advantage.terms import Inputs, as_tensors, design


def controls(values: Matrix, propensities: Matrix, surprises: Floats) -> Tensor:
    """``[C, N]``: what trees on the ``[N, F]`` values foresee of the surprises, then ramps on the propensities."""
    chances = torch.from_numpy(propensities)
    parts = Inputs(whitening(chances, FEW)(chances).numpy(), len(chances))
    columns = torch.from_numpy(foreseen(np.hstack([values, parts.values.numpy()]), surprises)).float()[None]
    ramps = [(x,) for column in range(len(parts.knots)) for x in parts.ramps(column, 4)]
    return torch.cat([columns, design(as_tensors(ramps), parts.values)]) if ramps else columns


def foreseen(values: Matrix, outcomes: Floats) -> Floats:
    """``[N]`` standard scores, by boosted trees that stop early."""
    from sklearn.ensemble import HistGradientBoostingRegressor  # It takes a second, which few commands need.

    if len(values) < 100 or not outcomes.std():
        return np.zeros(len(values))
    trees = HistGradientBoostingRegressor(
        learning_rate=0.3,
        max_leaf_nodes=8,
        early_stopping=True,
        validation_fraction=0.2,
        n_iter_no_change=5,
        random_state=0,
    )
    every = slice(None, None, len(values) // (2 * SAMPLE) + 1)
    with threadpool_limits(1, "openmp"):
        found = trees.fit(values[every], outcomes[every] / outcomes.std()).predict(values)
    return np.asarray((found - found.mean()) / (found.std() or 1))
