"""What keeps a part of an estimate from being surer than the whole."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from offrl.data.store import Floats, Matrix
from offrl.intervals import Uncertain
from offrl.ope.blindness import unexplained_bias
from offrl.ope.candidates import Choices
from offrl.ope.estimator import Estimator, Weights, span
from offrl.ope.importance import missed
from offrl.ope.result import Estimate
from offrl.ope.rows import LogRows, possible
from offrl.ope.verdict import lacks_support

Interval = tuple[float, float]


class Solves(NamedTuple):
    """A policy's weights, twice. With no simulator to lean on, the two err in opposite ways.

    The loose solve lets noise pass for lasting effects. The firm one keeps a part of its forecast's error.
    """

    loose: Weights
    firm: Weights
    high_dimensional: bool = False  # As the judge is.

    @classmethod
    def of(cls, estimator: Estimator, chances: Matrix) -> "Solves | None":
        loose, firm = estimator.weigh(chances), estimator.weigh(chances, correcting=True)
        return cls(loose, firm, estimator.high_dimensional) if loose and firm else None

    def value(self, amounts: Floats, forecast: Floats) -> Uncertain:
        """Halfway between them, with room for either to be right, and for what longer stretches of the log show."""
        loose, firm = (weights.value(amounts, forecast=forecast) for weights in (self.loose, self.firm))
        errors = self.firm.solution.errors(amounts, self.firm.values(amounts, forecast))
        bias = max(loose.below, firm.below, abs(loose.mean - firm.mean) / 2)
        value = Uncertain((loose.terms + firm.terms) / 2, (loose.variance + firm.variance) / 2, bias, bias)
        doubt = 2 * missed(self.firm.solution.log, self.firm.ratios.used, self.firm.steps, errors)
        value = widened(value, -doubt - value.margin / 2, doubt - value.margin / 2)
        unseen = unexplained_bias(self.firm, errors) if self.high_dimensional else 0
        return replace(value, below=value.below + unseen, above=value.above + unseen)


@dataclass(frozen=True, eq=False)
class Whole:
    """The main estimate, and what it was made from."""

    estimator: Estimator
    choices: Choices
    solves: Solves
    estimate: Estimate
    trained_on: bool

    def bias(self, log: LogRows, amounts: Floats) -> Interval:
        """The estimate's room for bias below and above, on the scale of these ``[N]`` amounts."""
        scale, value = span(log, amounts) / span(self.estimator.log, self.estimator.rewards), self.estimate.evidence
        return scale * (value.below + self._overruled), scale * (value.above + self._overruled)

    @cached_property
    def _overruled(self) -> float:
        """How far, beyond noise, the simulator took the estimate from the solve alone. A part has no simulator."""
        alone = self.solves.loose.value(self.estimator.rewards)
        return max(abs(self.estimate.value - alone.mean) - alone.margin, 0)


def widened(value: Uncertain, below: float, above: float) -> Uncertain:
    """With at least that much room for bias."""
    return replace(value, below=max(value.below, below), above=max(value.above, above))


def limits(log: LogRows, amounts: Floats, support: dict[str, Any]) -> Interval:
    """The least and most that the amounts can add up to. What the log lacks may pay what nothing in it did."""
    low, high = possible(replace(log, store=replace(log.store, rewards=amounts.astype(np.float32))))
    slack = (max(high - low, abs(low), abs(high)) or 1) * (
        lacks_support(support) or min(support["unsupported_steps"], 1)
    )
    return low - slack, high + slack
