"""Episodes that were cut off, and what keeps them from biasing a fit.

A cut episode without its final observation loses its last step, and a terminated one never does. Left so, the task
would seem to end sooner than it does. So terminations are left out as often as like steps are lost.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offrl.data.cells import Array
from offrl.data.contents import Contents
from offrl.data.store import Flags, Indices, Store
from offrl.data.tables.association import associated, centred

SLIGHT = 0.01  # A share of the episodes.
CHI_SQUARE = 20  # By which two groups of steps must differ in how often they are lost, to be told apart.
FEWEST_STEPS, FITTED_STEPS, MOST_FEATURES = 20, 200_000, 64


def has_deadline(logged: Store) -> bool:
    """Whether episodes pile up as terminated at the longest length, so that the step number is part of the state."""
    ended, longest = logged.terminated[logged.offsets[1:] - 1], logged.lengths == logged.lengths.max()
    there = np.count_nonzero(ended & longest)
    # Under a mere time limit some terminate at the last step too, as they do at every other.
    piled = there >= 0.9 * min(longest.sum(), ended.sum())
    return bool(logged.lengths.max() > 1 and there >= max(5, SLIGHT * len(ended)) and piled)


@dataclass(frozen=True, eq=False)
class Censoring:
    """Worked out on the whole log, since a selection lacks the episodes that were lost at their first step.

    A step is known by the row of its observation, which no selection changes.
    """

    contents: Contents

    def dropped(self, rows: Indices) -> Flags:
        """Whether the steps in those rows are terminations to leave out."""
        return np.isin(rows, self.contents.logged.rows[self._dropped])

    def balance(self, rows: Indices) -> Array | None:
        """Weights that restore the logged mix of actions, if steps are lost more often after some actions."""
        if self._balance is None:
            return None
        by_row = np.ones(self.contents.logged.rows.max() + 1)
        by_row[self.contents.logged.rows] = self._balance
        return by_row[rows]

    @cached_property
    def _at_deadline(self) -> Flags:
        logged = self.contents.logged
        return np.asarray((logged.steps == logged.lengths.max() - 1) & has_deadline(logged))

    @cached_property
    def _unmeasured(self) -> Flags:
        return self._at_lasts(self.contents.unmeasured)

    @cached_property
    def _lost(self) -> Flags:
        """A step at the deadline needs no next observation, if its outcome is known."""
        lost = self._at_lasts(~self.contents.has_final) & ~self.contents.logged.terminated
        lost &= ~self._at_deadline | self._unmeasured
        return np.asarray(lost & (lost.sum() >= max(SLIGHT * len(self.contents.has_final), FEWEST_STEPS)))

    @cached_property
    def _dropped(self) -> Indices:
        logged = self.contents.logged
        # A case that left before its outcome was seen might have ended too, so losing it favours neither.
        unseen = self._unmeasured & ~self._at_end_of_log()
        going, ended = ~(logged.terminated | self._at_deadline | unseen), logged.terminated & ~self._at_deadline
        if not (ended.any() and self._lost[going].any()):
            return np.empty(0, np.int64)
        rates = np.bincount(logged.actions, self._lost) / np.maximum(np.bincount(logged.actions), 1)
        groups = self._groups(self._lost, going, rates[logged.actions])
        shares = np.bincount(groups, self._lost & going) / np.maximum(np.bincount(groups, going), 1)
        # Evenly spaced within each group and action, which adds less noise than a coin for each would.
        steps = np.random.default_rng(0).permutation(np.flatnonzero(ended))
        steps = steps[np.lexsort((logged.actions[steps], groups[steps]))]
        return np.asarray(steps[np.diff(np.floor(0.5 + shares[groups[steps]].cumsum()), prepend=0) > 0])

    @cached_property
    def _balance(self) -> Array | None:
        actions, kept = self.contents.logged.actions, ~self._lost
        if kept.all():
            return None
        kept[self._dropped] = False
        groups = self._groups(kept, np.ones(len(kept), np.bool_))
        if not associated(centred(1.0 * kept, groups), actions):
            return None
        cells = np.unique(groups * (actions.max() + 1) + actions, return_inverse=True)[1]
        usual, own = ((np.bincount(x, kept) / np.maximum(np.bincount(x), 1))[x] for x in (groups, cells))
        return np.where(kept, usual / np.maximum(own, 1e-9), 1)

    def _at_lasts(self, episodes: Flags) -> Flags:
        flags = np.zeros(len(self.contents.logged.actions), np.bool_)
        flags[self.contents.logged.offsets[1:] - 1] = episodes
        return flags

    def _at_end_of_log(self) -> Flags:
        """The steps whose next one would have come too late to be logged."""
        logged, times = self.contents.logged, self.contents.context.times(self.contents.logged.rows)
        if times is None:
            return np.asarray(logged.steps == logged.lengths.max() - 1)
        gaps = np.diff(times)[logged.steps[1:] > 0]
        return np.asarray(times + (np.median(gaps) if len(gaps) else 0) / 2 >= times.max())

    def _groups(self, flags: Flags, among: Flags, *more: Array) -> Indices:
        """For each step, its leaf in a tree that foretells the flag from the step's number, time and features."""
        from sklearn.tree import DecisionTreeRegressor  # Most logs never wait for it.

        logged, times = self.contents.logged, self.contents.context.times(self.contents.logged.rows)
        small = [x for x in logged.observations.values() if math.prod(x.shape[1:]) <= MOST_FEATURES]
        columns = [logged.steps, *([] if times is None else [times - times.max()]), *more]
        columns += [leaf[logged.rows].reshape(len(flags), -1) for leaf in small]
        inputs = np.nan_to_num(np.column_stack([x.astype(np.float32) for x in columns]), nan=-1e30)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(among))[:FITTED_STEPS]
        least = CHI_SQUARE * float(flags[rows].var()) / len(rows)
        tree = DecisionTreeRegressor(min_samples_leaf=5, min_impurity_decrease=least, random_state=0)
        return np.asarray(tree.fit(inputs[rows], flags[rows]).apply(inputs), np.int64)
