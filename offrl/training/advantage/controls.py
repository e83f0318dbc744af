"""Columns that all actions share in the regression, so that like is compared with like.

A log often chooses by something that no term can express, and that also moves the outcome. It then looks like the
action's effect, unless either the choice or the outcome is modelled well. So both are, by models that are never served.
"""

import numpy as np
import torch
from torch import Tensor

from offrl.data.splits import some_rows
from offrl.data.store import Floats, Matrix
from offrl.ope.constants import FEW, SAMPLE
from offrl.ope.history import standard_score
from offrl.ope.networks import whitening
from offrl.ope.trees import forecasts
from offrl.training.advantage.terms import Inputs, as_tensors, design


def controls(values: Matrix, propensities: Matrix, surprises: Floats) -> Tensor:
    """``[C, N]``: what trees on the ``[N, F]`` values foresee of the surprises, then ramps on the propensities."""
    chances = torch.from_numpy(propensities)
    parts = Inputs(whitening(chances, FEW)(chances).numpy(), len(chances))
    inputs, every = np.hstack([values, parts.values.numpy()]), some_rows(len(values), 2 * SAMPLE)
    columns = torch.from_numpy(standard_score(forecasts(inputs[every], standard_score(surprises)[every], inputs)))[None]
    ramps = [(x,) for column in range(len(parts.knots)) for x in parts.ramps(column, 4)]
    return torch.cat([columns, design(as_tensors(ramps), parts.values)]) if ramps else columns
