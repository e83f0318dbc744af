"""What keeps a part of an estimate from being surer than the whole."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from offrl.evaluation.offline.blindness import blind_room
from offrl.evaluation.offline.candidates import Choices
from offrl.evaluation.offline.intervals import Uncertain, possible
from offrl.evaluation.offline.judge import Judge, Weights, span
from offrl.evaluation.offline.points import Floats, Matrix, Points
from offrl.evaluation.offline.result import Estimate
from offrl.evaluation.offline.verdict import lacks_support
from offrl.evaluation.offline.weighting import missed

Interval = tuple[float, float]


class Solves(NamedTuple):
    """A policy's weights, twice. With no simulator to lean on, the two err in opposite ways.

    The loose solve lets noise pass for lasting effects. The firm one keeps a part of its forecast's error.
    """

    loose: Weights
    firm: Weights
    blind: bool = False  # As the judge is.

    @classmethod
    def of(cls, judge: Judge, chances: Matrix) -> "Solves | None":
        loose, firm = judge.weigh(chances), judge.weigh(chances, correcting=True)
        return cls(loose, firm, judge.blind) if loose and firm else None

    def value(self, amounts: Floats, forecast: Floats) -> Uncertain:
        """Halfway between them, with room for either to be right, and for what longer stretches of the log show."""
        loose, firm = (weights.value(amounts, forecast=forecast) for weights in (self.loose, self.firm))
        errors = self.firm.solution.errors(amounts, self.firm.values(amounts, forecast))
        room = max(loose.below, firm.below, abs(loose.mean - firm.mean) / 2)
        value = Uncertain((loose.terms + firm.terms) / 2, (loose.variance + firm.variance) / 2, room, room)
        doubt = 2 * missed(self.firm.solution.points, self.firm.ratios.used, self.firm.steps, errors)
        value = widened(value, -doubt - value.margin / 2, doubt - value.margin / 2)
        unseen = blind_room(self.firm, errors) if self.blind else 0
        return replace(value, below=value.below + unseen, above=value.above + unseen)


@dataclass(frozen=True, eq=False)
class Whole:
    """The main estimate, and what it was made from."""

    judge: Judge
    choices: Choices
    solves: Solves
    estimate: Estimate
    trained_on: bool

    def room(self, points: Points, amounts: Floats) -> Interval:
        """The estimate's room for bias below and above, on the scale of these ``[N]`` amounts."""
        scale, value = span(points, amounts) / span(self.judge.points, self.judge.rewards), self.estimate.evidence
        return scale * (value.below + self._overruled), scale * (value.above + self._overruled)

    @cached_property
    def _overruled(self) -> float:
        """How far, beyond noise, the simulator took the estimate from the solve alone. A part has no simulator."""
        alone = self.solves.loose.value(self.judge.rewards)
        return max(abs(self.estimate.value - alone.mean) - alone.margin, 0)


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
