"""What keeps a part of an estimate from being surer than the whole."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from offrl.data.store import Floats, Matrix
from offrl.intervals import Interval, Uncertain
from offrl.ope.candidates import Choices
from offrl.ope.corrections import unexplained_bias
from offrl.ope.estimator import Estimator, Weights, span
from offrl.ope.importance import missed
from offrl.ope.result import Estimate
from offrl.ope.rows import LogRows


class Solves(NamedTuple):
    """A policy's weights, twice. With no simulator to lean on, the two err in opposite ways.

    The loose solve lets noise pass for lasting effects. The firm one keeps a part of its forecast's error.
    """

    loose: Weights
    firm: Weights
    high_dimensional: bool = False  # As the estimator is.

    @classmethod
    def of(cls, estimator: Estimator, chances: Matrix) -> "Solves | None":
        loose, firm = estimator.weigh(chances), estimator.weigh(chances, correcting=True)
        return cls(loose, firm, estimator.high_dimensional) if loose and firm else None

    def value(self, amounts: Floats, forecast: Floats) -> Uncertain:
        """Halfway between them, with a bias bound that takes in both, and what longer stretches of the log show."""
        loose, firm = (weights.value(amounts, forecast=forecast) for weights in (self.loose, self.firm))
        errors = self.firm.solution.errors(amounts, self.firm.values(amounts, forecast))
        bias = max(loose.below, firm.below, abs(loose.mean - firm.mean) / 2)
        value = Uncertain((loose.terms + firm.terms) / 2, (loose.variance + firm.variance) / 2, bias, bias)
        doubt = 2 * missed(self.firm.solution.log, self.firm.ratios.used, self.firm.steps, errors)
        value = value.widened(-doubt - value.margin / 2, doubt - value.margin / 2)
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
        """The estimate's bias bound below and above, on the scale of these ``[N]`` amounts."""
        scale, value = span(log, amounts) / span(self.estimator.log, self.estimator.rewards), self.estimate.evidence
        return scale * (value.below + self._overruled), scale * (value.above + self._overruled)

    @cached_property
    def _overruled(self) -> float:
        """How far, beyond noise, the simulator took the estimate from the solve alone. A part has no simulator."""
        alone = self.solves.loose.value(self.estimator.rewards)
        return max(abs(self.estimate.value - alone.mean) - alone.margin, 0)
