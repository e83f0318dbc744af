"""A log's transitions by their *cell*, which is a state and an action, as a lookup table is solved from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from offrl.data.store import Floats, Indices

ROUNDS = 300  # Each chooses the actions anew, then backs the values up.
LONGEST, FAINT = 1_000, 0.01  # The steps and the discount at which a walk stops.
PRIORS = np.array([1e-6, *2.0 ** np.arange(-3, 9)])
UNLOGGED = 1e-4  # Taken off the value of an action that was never logged, so that it wins no tie.


@dataclass(frozen=True, kw_only=True, eq=False)
class Tally:
    """``N`` transitions in the order of their cells. Each leads to a *node*: a state with its allowed actions."""

    cell: Indices  # [N]
    node: Indices  # [N]
    going: Floats  # [N], the discount, or 0 at a termination.
    counts: Indices  # [S, A]
    states: Indices  # [K], each node's.

    @cached_property
    def moves(self) -> csr_array:
        """``[S * A, K]`` sums of discounts."""
        return csr_array((self.going, (self.cell, self.node)), (self.counts.size, len(self.states)))

    @cached_property
    def chances(self) -> Floats:
        """``[S, A]`` the log's."""
        return np.asarray(self.counts / self.counts.sum(1, keepdims=True))

    def totals(self, terms: Floats) -> Floats:
        """``[N]`` to ``[S, A]`` sums."""
        return np.bincount(self.cell, terms, self.counts.size).reshape(self.counts.shape).astype(np.float64)

    def shrunk(self, totals: Floats, prior: float) -> Floats:
        """``[S, A]`` means, as if each cell had ``prior`` more rows at its state's mean and its action's effect."""
        usual = totals.sum(1, keepdims=True) / self.counts.sum(1, keepdims=True) + self.effects(totals)
        return np.asarray((totals + prior * usual) / (self.counts + prior) - UNLOGGED * (self.counts == 0))

    def effects(self, totals: Floats) -> Floats:
        """``[A]`` how far each action's targets lie above their states' means. A rare action's is drawn far to 0."""
        above, rows = (totals - self.chances * totals.sum(1, keepdims=True)).sum(0), self.counts.sum(0)
        return np.asarray(above / (rows + rows.mean() / 2))

    def prior(self, targets: Floats) -> float:
        """That one of ``PRIORS`` with which each target is best foreseen from all the others."""
        totals, squares, sizes = self.totals(targets), self.totals(np.square(targets)), self.counts.sum(1)
        state, action = np.nonzero(self.counts * (sizes > 1)[:, None])
        count, total, square = (x[state, action] for x in (self.counts, totals, squares))
        # Without a row whose target is y, the forecast is `level - slope * y`.
        share = PRIORS[:, None] / (sizes[state] - 1)
        level, slope = (x / (count - 1 + PRIORS[:, None]) for x in (total + share * totals.sum(1)[state], 1 + share))
        errors = (1 + slope) ** 2 * square - 2 * (1 + slope) * level * total + count * level**2
        return float(PRIORS[errors.sum(1).argmin()])

    def draw(self, cell: Indices, prior: float, rng: np.random.Generator) -> Indices:
        """A transition for each cell: one of its own or, as often as ``shrunk`` has it, one of its state's."""
        counts, actions = self.counts.ravel(), self.counts.shape[1]
        starts, own = counts.cumsum() - counts, rng.random(cell.shape) * (counts[cell] + prior) < counts[cell]
        first = starts[np.where(own, cell, cell - cell % actions)]
        sizes = np.where(own, counts[cell], self.counts.sum(1)[cell // actions])
        return np.asarray(first + (rng.random(cell.shape) * sizes).astype(np.int64))


def fill(table: Tensor, values: Floats) -> None:
    """By state. The last row, for what was never seen, is the average."""
    table[:-1], table[-1] = padded(torch.from_numpy(values), len(table) - 1), torch.tensor(values.mean(0))


def padded(rows: Tensor, count: int) -> Tensor:
    """With copies of the last, since a fold has fewer states than the table has rows."""
    return rows[torch.arange(count).clamp(max=len(rows) - 1)]
