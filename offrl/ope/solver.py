"""One weighted least-squares temporal-difference solve (Bradtke and Barto 1996), and its dual.

The solve gives the policy's values. The dual gives the weight of each logged step in the estimate: how often
the policy would take such a step. The estimate is right if the basis can express either (Uehara et al. 2020).
"""

from dataclasses import dataclass

import numpy as np

from offrl.data.store import Floats
from offrl.intervals import ROUNDING
from offrl.ope.basis import Basis, Tabular
from offrl.ope.constants import FOLDS, LONGEST, PENALTY
from offrl.ope.rows import LogRows


@dataclass(frozen=True, kw_only=True, eq=False)
class Fitted:
    """The values of one column of rewards."""

    values: Floats  # [M]
    errors: Floats  # [N], reward + discount * next value - value.
    surprises: Floats  # [N], the same by values that were fitted to the other folds.
    each: Floats  # [M, K], the values from all folds, and then from all but each.
    rewards: Floats  # [N]
    forecast: "Fitted | None"


@dataclass(frozen=True, kw_only=True, eq=False)
class Solution:
    """All that does not depend on the rewards, so that any other column costs only a few sums more."""

    log: LogRows
    basis: Basis
    ratios: Floats  # [N], how much likelier the policy is than the behaviour policy to take each step.
    inverses: Floats  # [K, F, F], of the temporal-difference matrix of all folds, and then of all but each.
    forecast: "Solution | None"  # The solve finds only the errors of its values, and keeps them where in doubt.

    def fit(self, rewards: Floats) -> Fitted:
        log, count = self.log, len(self.inverses)
        forecast = self.forecast.fit(rewards) if self.forecast else None
        each = forecast.each if forecast else np.zeros((len(log.rows), count))
        weights = self.weights[:, None] * (log.folds[: log.acted, None] + 1 != np.arange(count))
        totals = self.basis.total(weights * self._errors(rewards, each))
        each = each + self.basis.at(np.einsum("kfg,gk->fk", self.inverses, totals))
        errors = self._errors(rewards, each)
        surprises = errors[np.arange(log.acted), (log.folds[: log.acted] + 1) % count]
        return Fitted(
            values=each[:, 0], errors=errors[:, 0], surprises=surprises, each=each, rewards=rewards, forecast=forecast
        )

    def visits(self, starts: Floats) -> Floats:
        """``[N]`` the discounted visits that each row stands for, if the policy begins at the ``[M]`` rows so often."""
        dual = self.inverses[0].T @ self.basis.total(starts[:, None])
        return self.basis.at(dual)[: self.log.acted, 0] * self.counts

    def influence(self, starts: Floats, weights: Floats, fitted: Fitted) -> Floats:
        """``[N]`` each step's, on ``starts @ values + weights @ errors``. What they miss rests on the forecast."""
        if not (self.forecast and fitted.forecast):
            return weights * fitted.surprises
        missed = starts + np.bincount(self.log.following, weights * self.log.discounts, len(starts))
        missed[: len(weights)] -= weights
        earlier = self.forecast.visits(missed) * self.forecast.ratios
        return weights * fitted.surprises + self.forecast.influence(missed, earlier, fitted.forecast)

    @property
    def unmet(self) -> float:
        """The policy's steps in an episode for which the log has no like step at all."""
        return 0.0

    @property
    def counts(self) -> Floats:
        return _counts(self.log, self.basis)

    @property
    def weights(self) -> Floats:
        return self.ratios * self.counts

    def _errors(self, rewards: Floats, values: Floats) -> Floats:
        log = self.log
        return rewards[:, None] + log.discounts[:, None] * values[log.following] - values[: log.acted]


def solve(log: LogRows, basis: Basis, ratios: Floats, forecast: Solution | None = None) -> Solution | None:
    """None if the policy's return does not settle. A table is solved exactly, and so has no folds."""
    weights, tabular = ratios * _counts(log, basis), isinstance(basis, Tabular)
    parts = [
        np.flatnonzero(weights * (tabular | (log.folds[: log.acted] == x))) for x in range(1 if tabular else FOLDS)
    ]
    grams = np.stack([basis.products(weights[x], x, x) for x in parts])
    going = (x[log.discounts[x] > 0] for x in parts)
    systems = grams - np.stack([basis.products(weights[x] * log.gammas[x], x, log.following[x]) for x in going])
    try:
        inverses = np.linalg.inv(systems) if tabular else _penalised(log, weights, *map(_leave_out, (grams, systems)))
    except np.linalg.LinAlgError:
        return None
    solution = Solution(
        log=log,
        basis=basis,
        ratios=ratios,
        inverses=inverses.astype(np.float64),
        forecast=None if tabular else forecast,
    )
    if log.is_discounted:
        return solution
    lengths = solution.fit(np.ones(log.acted)).values[log.starts]
    ends = (log.store.terminated & (weights > 0)).any()
    return solution if ends and log.shares @ np.abs(lengths) < LONGEST * log.store.lengths.max() else None


def _penalised(log: LogRows, weights: Floats, grams: Floats, systems: Floats) -> Floats:
    """The penalty is on the values, and not in the system, which a ridge could bring nearer to singular.

    No pattern in the values can outlast an episode, so it is scaled to shrink those that seem to.
    """
    # The constant goes free: a penalty on it would pull the values to zero, as an early end would.
    size, total = grams.shape[1], weights.sum() or 1
    shrunk = np.diag(np.where(np.arange(size) > 0, 1, ROUNDING**2))
    penalty = PENALTY * total**0.5 * (1 - weights @ log.discounts / total) ** 2
    projected = np.linalg.solve(grams + shrunk, systems).mT
    return np.asarray(np.linalg.solve(projected @ systems + penalty * shrunk, projected), np.float64)


def _leave_out(parts: Floats) -> Floats:
    """Their sum, and then that of all but each."""
    return np.asarray(parts.sum(0) - np.concatenate([0 * parts[:1], parts]))


def _counts(log: LogRows, basis: Basis) -> Floats:
    """In a table, steps that do not count still serve a state that has no others."""
    return np.maximum(log.counts, ROUNDING) if isinstance(basis, Tabular) else log.counts
