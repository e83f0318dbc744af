"""The functions of a state that values are sums of: one for each entry of a table, or learnt features."""

from dataclasses import dataclass

import numpy as np

from offrl.data.store import Floats, Indices, Matrix
from offrl.ope.rows import LogRows, chunks


@dataclass(frozen=True, eq=False)
class Tabular:
    """Every entry holds at least one transition.

    An entry is a state, unless the table is ``pooled`` under a deadline: then a state's last step has an entry too.
    """

    index: Indices  # [M], each row's entry.
    states: Indices  # [M]
    entries: Indices  # [2, S], each state's before the last step and at it. Where it lacks one, the other serves.
    pooled: bool

    @classmethod
    def of(cls, labels: Indices, log: LogRows, *, pooled: bool = False) -> "Tabular":
        """A last row in a state where nobody acted joins the step before it."""
        known = np.bincount(labels[: log.acted], minlength=labels.max() + 1) > 0
        states = (known.cumsum() - 1)[np.where(known[labels], labels, labels[log.previous])]
        last = (log.steps >= log.store.lengths.max() - 1) * pooled * 1
        held = np.zeros((2, states.max() + 1), np.bool_)
        held[last[: log.acted], states[: log.acted]] = True
        numbers = held.cumsum().reshape(held.shape) - 1
        entries = np.where(held, numbers, numbers[::-1])
        return cls(entries[last, states], states, entries, pooled)

    @property
    def size(self) -> int:
        return int(self.index.max()) + 1

    def at(self, coefficients: Floats) -> Floats:
        """``[F, K]`` to ``[M, K]``."""
        return coefficients[self.index]

    def total(self, weights: Floats) -> Floats:
        """``[F, K]`` sums of the functions over the first rows, by their ``[R, K]`` weights."""
        return np.stack([np.bincount(self.index[: len(weights)], x, self.size) for x in weights.T], 1, dtype=float)

    def products(self, weights: Floats, first: Indices, second: Indices) -> Floats:
        """``[F, F]``: the weighted sum of outer products."""
        size = self.size
        flat = np.bincount(self.index[first] * size + self.index[second], weights, size * size)
        return flat.reshape(size, size).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Features:
    """The same operations, on columns of which the first is constant and the others have a variance of about 1."""

    shared: Matrix  # [M, F], which serve every policy.
    own: Matrix  # [M, G], which describe one.

    @property
    def size(self) -> int:
        return int(self.shared.shape[1] + self.own.shape[1])

    def rows(self, index: Indices | slice) -> Matrix:
        return np.hstack([self.shared[index], self.own[index]])

    def at(self, coefficients: Floats) -> Floats:
        # The level is kept apart, since float32 would lose small differences beside it.
        slopes, split = np.vstack([0 * coefficients[:1], coefficients[1:]]).astype(np.float32), self.shared.shape[1]
        return np.asarray(coefficients[0] + self.shared @ slopes[:split] + self.own @ slopes[split:])

    def total(self, weights: Floats) -> Floats:
        parts = ((x, weights[x].astype(np.float32)) for x in chunks(len(weights), self.size))
        return sum((np.vstack([self.shared[x].T @ own, self.own[x].T @ own]) for x, own in parts), np.zeros((1, 1)))

    def products(self, weights: Floats, first: Indices, second: Indices) -> Floats:
        parts = ((x, weights[x, None].astype(np.float32)) for x in chunks(len(first), self.size))
        return sum(
            ((self.rows(first[x]) * own).T @ self.rows(second[x]) for x, own in parts), np.zeros((self.size,) * 2)
        )


Basis = Tabular | Features
