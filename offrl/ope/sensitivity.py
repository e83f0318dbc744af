"""How strong a factor that the log does not record would have to be, to account for the whole gain.

With weights ``w`` and errors ``e``, it moves the estimate by at most ``sqrt(c_y * c_d / (1 - c_d) * E[w²] * E[e²])``.
It explains the share ``c_y`` of the errors, and ``c_d`` of what decided the actions (Chernozhukov, Cinelli, Newey,
Sharma and Syrgkanis 2022, "Long story short"). The solve's dual gives the weights for a sequence of decisions.
"""

import math
from typing import NamedTuple

import numpy as np

from offrl.data.store import Floats, Indices, Matrix
from offrl.intervals import ROUNDING
from offrl.ope.constants import FEW, SAMPLE
from offrl.ope.inputs import Inputs, action_codes
from offrl.ope.rows import LogRows
from offrl.ope.solver import Fitted
from offrl.ope.weighing import Weighed


class Sensitivity(NamedTuple):
    robustness: float | None
    feature_strengths: dict[str, float]  # The strongest first.


def measure(weighed: Weighed, fitted: Fitted, gain: float) -> Sensitivity:
    estimator, weights = weighed.estimator, weighed.weights
    if estimator.randomised:
        return Sensitivity(None, {})
    log, usual = estimator.log, (estimator.on_policy or weights).steps
    variance = bias_variance(log.counts, weights.steps - usual, weights.ratios.used, fitted.surprises)
    outcomes = fitted.errors + fitted.values[: log.acted]
    return Sensitivity(strength(gain**2, variance), feature_strengths(log, estimator.state.inputs, outcomes))


def bias_variance(counts: Floats, weights: Floats, ratios: Floats, errors: Floats) -> float:
    """``E[w²] * E[e²]``, from each step's ``[N]`` count, weight in the gain, importance ratio and error."""
    counted = counts > 0
    noise = np.average(np.square(errors), weights=counts * (ratios + ROUNDING))
    return float((np.square(weights[counted]) / counts[counted]).sum() * counts.sum() * noise)


def strength(square: float, variance: float = 1.0) -> float:
    """The ``c_y = c_d`` at which the bound's square is ``square``."""
    return 2 / (1 + math.sqrt(1 + 4 * variance / square)) if square else 0.0


def feature_strengths(log: LogRows, inputs: Inputs, outcomes: Floats) -> dict[str, float]:
    """What each would have as a hidden factor: by its partial R² for the actions and for the ``[N]`` outcomes."""
    if not (names := [name for name in dict.fromkeys(inputs.names) if name]):
        return {}
    rows = np.random.default_rng(0).permutation(np.flatnonzero(log.counts))[:SAMPLE]
    numbers, owners = inputs.numbers[rows], np.tile(inputs.names, 2)
    columns, taken = np.hstack([numbers, np.abs(numbers)]), action_codes(log)[log.store.actions[rows]]
    groups = [np.flatnonzero(owners == name) for name in names]
    actions = _partial_shares(columns, taken, groups, log.counts[rows])
    results = _partial_shares(np.hstack([columns, taken]), outcomes[rows, None], groups, log.counts[rows])
    found = {name: strength(y * d, 1 - d) for name, y, d in zip(names, results, actions, strict=True)}
    return dict(sorted(found.items(), key=lambda pair: -pair[1])[:FEW])


def _partial_shares(columns: Matrix, targets: Matrix | Floats, groups: list[Indices], counts: Floats) -> list[float]:
    """Each group's share of the squared error that a regression without it leaves."""
    x, y = (np.sqrt(counts)[:, None] * (each - np.average(each, 0, counts)) for each in (columns, targets))
    inverse = np.linalg.inv(x.T @ x + ROUNDING * len(x) * np.eye(x.shape[1]))
    slopes = inverse @ (x.T @ y)
    left = np.square(y - x @ slopes).sum() + ROUNDING * np.square(y).sum()
    parts = [np.trace(slopes[at].T @ np.linalg.solve(inverse[np.ix_(at, at)], slopes[at])) for at in groups]
    return [float(part / (part + left)) if part > 0 else 0.0 for part in parts]
