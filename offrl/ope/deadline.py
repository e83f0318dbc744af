"""The solve for a table under a deadline, by backward induction.

All steps but the last share their transitions, so a policy may meet a state sooner or later than the log did.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from offrl.data.store import Floats, Indices
from offrl.ope.basis import Tabular
from offrl.ope.solver import Fitted, Solution


@dataclass(frozen=True, kw_only=True, eq=False)
class Induction(Solution):
    basis: Tabular

    def fit(self, rewards: Floats) -> Fitted:
        """Its ``each`` is ``[T + 1, S]``. A step's error is its mean over the times when the policy would take it."""
        log, states, paid = self.log, self._states, np.bincount(self._here, self._shares * rewards)
        table = np.zeros((self._length + 1, states.max() + 1))
        for step in reversed(range(self._length)):
            table[step] = (paid + self._moves @ table[step + 1])[self._entries(step)]
        values = table[log.steps, states]
        surprises = rewards + log.discounts * values[log.following] - values[: log.acted]
        errors = self._mean_errors(rewards, table, log.beginnings)
        return Fitted(values=values, errors=errors, surprises=surprises, each=table, rewards=rewards, forecast=None)

    def visits(self, starts: Floats) -> Floats:
        return np.asarray(self._flows(starts).sum(0)[self._here] * self.counts / self._totals)

    def influence(self, starts: Floats, weights: Floats, fitted: Fitted) -> Floats:
        return weights * self._mean_errors(fitted.rewards, fitted.each, starts)

    @cached_property
    def unmet(self) -> float:
        flows, (early, last) = self._flows(self.log.beginnings), self.basis.entries
        final = np.bincount(self._here, self.log.steps[: self.log.acted] == self._length - 1) > 0
        return float(flows[:-1, early[final[early]]].sum() + flows[-1, last[~final[last]]].sum())

    def _mean_errors(self, rewards: Floats, table: Floats, starts: Floats) -> Floats:
        flows, log = self._flows(starts), self.log
        ahead = (flows.T @ table[1:] / np.maximum(flows.sum(0), 1e-300)[:, None])[
            self._here, self._states[log.following]
        ]
        targets = rewards + log.discounts * ahead
        return np.asarray(targets - np.bincount(self._here, self._shares * targets)[self._here])

    def _flows(self, starts: Floats) -> Floats:
        """``[T, F]`` the discounted visits to each entry at each step."""
        arrivals, flows = np.zeros((self._length + 1, self._states.max() + 1)), []
        np.add.at(arrivals, (self.log.steps, self._states), starts)
        for step in range(self._length):
            flows.append(np.bincount(self._entries(step), arrivals[step], self.basis.size))
            arrivals[step + 1] += self._moves.T @ flows[-1]
        return np.stack(flows, dtype=np.float64)

    def _entries(self, step: int) -> Indices:
        return np.asarray(self.basis.entries[int(step == self._length - 1)])

    @cached_property
    def _moves(self) -> csr_array:
        """``[F, S]`` the discounted chances of the next state."""
        places = self._here, self._states[self.log.following]
        return csr_array((self._shares * self.log.discounts, places), (self.basis.size, self._states.max() + 1))

    @cached_property
    def _totals(self) -> Floats:
        return np.bincount(self._here, self.weights)[self._here].astype(np.float64)

    @property
    def _shares(self) -> Floats:
        return self.weights / self._totals

    @property
    def _here(self) -> Indices:
        return self.basis.index[: self.log.acted]

    @property
    def _states(self) -> Indices:
        return self.basis.states

    @cached_property
    def _length(self) -> int:
        return int(self.log.store.lengths.max())
