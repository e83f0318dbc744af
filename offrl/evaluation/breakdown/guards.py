"""What keeps a part of an estimate from being surer than the whole."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from offrl.evaluation.offline.candidates import Choices
from offrl.evaluation.offline.intervals import Uncertain, possible
from offrl.evaluation.offline.judge import Judge, Weights, span
from offrl.evaluation.offline.points import Floats, Points
from offrl.evaluation.offline.result import Estimate
from offrl.evaluation.offline.verdict import lacks_support
from offrl.evaluation.offline.weighting import missed

Interval = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Whole:
    """The main estimate, and what it was made from."""

    judge: Judge
    choices: Choices
    weights: Weights
    estimate: Estimate
    trained_on: bool

    def room(self, points: Points, amounts: Floats) -> Interval:
        """The estimate's room for bias below and above, on the scale of these ``[N]`` amounts."""
        scale, value = span(points, amounts) / span(self.judge.points, self.judge.rewards), self.estimate.evidence
        return scale * (value.below + self._overruled), scale * (value.above + self._overruled)

    @cached_property
    def _overruled(self) -> float:
        """How far, beyond noise, the simulator took the estimate from the solve alone. A part has no simulator."""
        alone = self.weights.value(self.judge.rewards)
        return max(abs(self.estimate.value - alone.mean) - alone.margin, 0)


def checked(weights: Weights, amounts: Floats, forecast: Floats) -> Uncertain:
    """The value of ``[N]`` amounts, reaching towards what longer stretches of the log show the fit to miss."""
    value = weights.value(amounts, forecast=forecast)
    errors = weights.solution.errors(amounts, weights.values(amounts, forecast))
    doubt = 2 * missed(weights.solution.points, weights.ratios.used, weights.steps, errors)
    return widened(value, -doubt - value.margin / 2, doubt - value.margin / 2)


def widened(value: Uncertain, below: float, above: float) -> Uncertain:
    """With at least that much room for bias."""
    return replace(value, below=max(value.below, below), above=max(value.above, above))


def limits(points: Points, amounts: Floats, support: dict[str, Any]) -> Interval:
    """The least and most that the amounts can add up to. What the log lacks may pay what nothing in it did."""
    low, high = possible(replace(points, store=replace(points.store, rewards=amounts.astype(np.float32))))
    slack = (max(high - low, abs(low), abs(high)) or 1) * (
        lacks_support(support) or min(support["unsupported_steps"], 1)
    )
    return low - slack, high + slack
