"""What a policy maximises: the mean return, its CVaR, or the chance of a target. This module must not import torch."""

import math
from numbers import Real
from typing import NamedTuple

from offrl.errors import ConfigError

TIES = 0.99  # The default weight, at which the mean does no more than break ties.


class Risk(NamedTuple):
    """``weight * tail + (1 - weight) * mean``. Beside a chance, the mean is in spreads of the logged returns."""

    kind: str = "mean"  # Or "cvar", or "target".
    level: float = 1.0  # The CVaR's share of the episodes, or the target.
    weight: float = TIES

    @classmethod
    def of(cls, text: object, weight: object = TIES) -> "Risk":
        if isinstance(weight, bool) or not (isinstance(weight, Real) and 0 <= float(weight) <= 1):
            raise ConfigError(f"--risk-weight must be a number from 0 to 1, got {weight!r}.")
        kind, _, number = "".join(str(text).lower().split()).partition(":")
        try:
            level = float(number)
        except ValueError:
            level = math.nan
        if (kind, number) == ("mean", "") or (kind, level) == ("cvar", 1):
            return cls()
        if (kind == "cvar" and 0 < level < 1) or (kind == "target" and abs(level) < 1e30):
            return cls(kind, level, float(weight))
        raise ConfigError(
            "--risk must be mean, cvar:LEVEL with 0 < LEVEL <= 1, such as cvar:0.25, or target:RETURN, such as "
            f"target:100; got {text!r}."
        )

    def __str__(self) -> str:
        return self.kind if self.kind == "mean" else f"{self.kind}:{self.level}".removesuffix(".0")

    @property
    def mix(self) -> float:
        """The mean's share of an action's score. A CVaR counts a shortfall ``1 / level`` times."""
        if self.kind == "mean":
            return 1.0
        tail = self.weight / (self.level if self.kind == "cvar" else 1)
        return (1 - self.weight) / (tail + 1 - self.weight)

    @property
    def judged_weight(self) -> float:
        """The tail's weight in a verdict, which leaves out a mean that only breaks ties."""
        return 1.0 if self.weight >= TIES else self.weight

    @property
    def tail(self) -> str:
        """In words."""
        if self.kind == "cvar":
            return f"the mean of the worst {100 * self.level:.4g}%"
        return f"the chance of reaching {self.level:,.10g}"

    @property
    def title(self) -> str:
        """Of the tail, for a column or an axis."""
        return f"Worst {100 * self.level:.4g}%" if self.kind == "cvar" else f"Chance of {self.level:,.10g}"

    @property
    def words(self) -> str:
        if self.kind == "mean":
            return "the mean"
        if self.judged_weight == 1:
            return self.tail
        mean = "the mean" if self.kind == "cvar" else "the mean in spreads"
        return f"{self.weight:g} times {self.tail}, plus {1 - self.weight:g} times {mean}"


MEAN = Risk()
