"""How much of a limited column a model would use at each price. It needs no training and no estimator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from offrl.data.store import Flags, Floats, Indices, Matrix
from offrl.ope.rows import LogRows
from offrl.policy.policy import Policy

OCTAVES = 20.0  # Prices are sought this many doublings either way from the usual gain over the usual cost.


@dataclass(frozen=True, eq=False)
class Demand:
    """At ``N`` steps. All are ``[N, A]``, and in spreads of the return."""

    scores: Matrix  # Before the price.
    costs: Matrix  # The column's values, less the least in the row.
    allowed: Flags

    @classmethod
    @torch.no_grad()
    def of(cls, policy: Policy, log: LogRows) -> "Demand":
        readout, free, parts = policy.readout, policy.readout.rule.at_price(0), []
        for _, given in policy.batches(log.store, np.arange(log.acted), log):
            features, mask = readout.features(given), readout.allowed(given)
            costs = readout.network.costs(features).mean(0)
            allowed = torch.ones_like(costs, dtype=torch.bool) if mask is None else mask
            parts.append((free.scores(readout.network, features, mask), costs - costs.amin(1, keepdim=True), allowed))
        return cls(*(torch.cat(x).numpy() for x in zip(*parts, strict=True)))

    def chosen(self, price: float) -> Indices:
        """``[N]``."""
        return np.asarray((self._leads - np.float32(price) * self.costs).argmax(1))

    def spent(self, price: float, explore: float = 0.0) -> Floats:
        """``[N]`` the value of the column, with that chance of another allowed action."""
        own = np.take_along_axis(self.costs, self.chosen(price)[:, None], 1)[:, 0].astype(np.float64)
        if not explore:
            return own
        total, others = self._allowed_costs
        return np.asarray(own + explore * (total - (others + 1) * own) / np.maximum(others, 1))

    def used(self, price: float) -> float:
        return float(self.spent(price).mean())

    def price_for(self, used: float) -> float:
        """A price at which it uses at most so much, or else the least that it can. No rounding changes its choices."""
        used = max(used, self.used(self.highest))
        if (price := self.lowest(lambda x: self.used(x) <= used) or 0.0) == 0:
            return price
        less = self.used(price) - 0.002 * self.used(0)
        return min((price + (self.lowest(lambda x: self.used(x) < less) or math.inf)) / 2, 1.05 * price)

    def lowest(self, suffices: Callable[[float], object]) -> float | None:
        """The lowest price that does, by bisection."""
        if suffices(0):
            return 0.0
        low, high = self.highest / 4**OCTAVES, self.highest
        if not suffices(high):
            return None
        while high > (1 + 1e-5) * low:
            low, high = (low, middle) if suffices(middle := math.sqrt(low * high)) else (middle, high)
        return high

    @cached_property
    def highest(self) -> float:
        gains, costs = (np.abs(x[self.allowed]) for x in (self._leads, self.costs))
        return float(np.quantile(gains, 0.75) or 1) / float(costs.mean() or 1) * 2**OCTAVES

    @cached_property
    def _leads(self) -> Matrix:
        return np.where(self.allowed, self.scores - self.scores.max(1, keepdims=True).clip(min=-1e30), -np.inf)

    @cached_property
    def _allowed_costs(self) -> tuple[Matrix, Indices]:
        return (self.costs * self.allowed).sum(1), self.allowed.sum(1) - 1
