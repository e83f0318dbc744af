"""Signs that a column was filled in after the decision: it tells more of what followed than a forecast could.

Values cannot prove when they were written, so a sign leads to a question. The signs are looked for in a sample.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from offrl.data.cells import Array, Cells
from offrl.data.splits import some_rows
from offrl.data.tables.association import associated, binned, centred, is_function_of, ranks, unexplained
from offrl.data.tables.identifiers import FEWEST_ROWS

SAMPLED_ROWS, SAMPLED_CELLS, RARE_EPISODES = 20_000, 4_000_000, 1_000
LEFT_OVER = 0.1  # A column gives an outcome away if it leaves less than this share of its variance.
ROUNDING = 1e-3  # The share that an exact sum of rounded columns may leave.
PAIRED_ROWS, PAIRED_COLUMNS, PAIR_LEFT_OVER = 600, 20, 0.03
FEWEST_EVENTS, MOST_SUMMED, LAST_STEP = 10, 200, 50


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """Whole episodes of a table, each in its order. Every array has a value for each of the ``rows``."""

    rows: Array
    first: Array  # Whether an episode starts there.
    actions: Array  # Any code for each.
    rewards: Array
    ended: Array
    clock: Array | None

    @classmethod
    def of(
        cls, episodes: Array, clock: Array | None, actions: Array, rewards: Array, ended: Array, width: int
    ) -> "Sample":
        """Episodes with a rare reward are added, since a random few might hold none."""
        size, count = int(np.clip(SAMPLED_CELLS // width, 2_000, SAMPLED_ROWS)), int(episodes.max()) + 1
        chosen = np.random.default_rng(0).random(count) < max(size / len(episodes), 10 / count)
        if (rare := rewards != np.median(rewards[some_rows(len(rewards), size)])).mean() < 0.02:
            chosen[np.unique(episodes[rare])[:RARE_EPISODES]] = True
        rows = np.flatnonzero(chosen[episodes])
        rows = rows[np.lexsort((rows if clock is None else clock[rows], episodes[rows]))][: 3 * size]
        return cls(
            rows=rows,
            first=(np.diff(episodes[rows], prepend=-1) != 0) | np.roll(ended[rows], 1),
            actions=np.unique(actions[rows], return_inverse=True)[1],
            rewards=np.nan_to_num(rewards[rows].astype(np.float64), posinf=0, neginf=0),
            ended=ended[rows],
            clock=None if clock is None else clock[rows].astype(np.float64),
        )

    def values(self, cells: Cells) -> Array:
        """Numbers, or the codes of labels from 1, with NaN for an empty cell."""
        values = 1 + cells.groups[self.rows] if cells.text_rows.any() else cells.numbers()[self.rows]
        return np.where(cells.empty_rows[self.rows], np.nan, values.astype(np.float64))

    def signs(self, columns: Sequence[Cells]) -> dict[str, str]:
        """Why each of the columns is in doubt, if it is."""
        if len(self.rows) < FEWEST_ROWS:
            return {}
        values = {cells.name: self.values(cells) for cells in columns}
        labels = {cells.name for cells in columns if cells.text_rows.any()}
        found = {name: next(self._signs(x, binned(x, labels=name in labels)), "") for name, x in values.items()}
        numbers = {name: x for name, x in values.items() if name not in labels}
        found |= {x: "with other columns, it adds up to the reward" for x in self._summands(numbers) if not found[x]}
        if not any(found.values()) and (pair := self._pair(numbers)):
            found |= {x: f"with {other}, it all but gives away the reward" for x, other in (pair, pair[::-1])}
        last = np.roll(self.first, -1)
        for cells in (cells for cells in columns if not found[cells.name]):
            if last_labels(replace(cells, values=cells.values[self.rows]), last, self._steps):
                found[cells.name] = "one of its values occurs on last rows alone"
        return {name: sign for name, sign in found.items() if sign}

    def is_booked(self, cells: Cells) -> bool:
        """Whether it is 0 just where the episode ends or certain actions were taken, as a cost booked afterwards is.

        That needs no question: to be known beforehand, it would have to foresee the action and the end without fail.
        """
        if cells.words is not None or self.ended.sum() < FEWEST_ROWS:
            return False
        if (filled := np.nan_to_num(self.values(cells)) != 0)[self.ended].any():
            return False
        counts = np.bincount(going := self.actions[~self.ended])
        shares = (np.bincount(going, filled[~self.ended]) / np.maximum(counts, 1))[counts >= FEWEST_ROWS]
        return bool(len(shares) and shares.min() == 0 and shares.max() > 0.9)

    def follows_action(self, cells: Cells) -> bool:
        return is_function_of(np.unique(self.values(cells), return_inverse=True)[1], self.actions)

    def confounds(self, cells: Cells, *, labels: bool) -> bool:
        """Whether it goes with the action and with the reward, so that leaving it out could change the verdict."""
        bins, once = binned(self.values(cells), labels=labels or bool(cells.text_rows.any())), self._once
        return self._goes_with_action(bins) and associated(centred(ranks(self.rewards), self.actions)[once], bins[once])

    def _signs(self, values: Array, bins: Array) -> Iterator[str]:
        if (bins == bins[0]).all():
            return
        # What the row before showed was known in time, as a customer's fee is. So it must tell more than that did.
        past = np.unique(np.roll(bins * (self.actions.max() + 1) + self.actions, 1), return_inverse=True)[1]
        for name, outcome in self._outcomes.items():
            rows = outcome.rows
            if outcome.given_away_by(bins[rows]) and not (outcome.by_row and self._foreseen(outcome, bins, past)):
                yield f"it all but gives away {name}"
        later = ~self.first
        if later.sum() >= FEWEST_ROWS and (bins == np.roll(bins, 1))[later].all():
            return
        filled, kinds = np.nan_to_num(values) != 0, np.unique(values, return_inverse=True)[1]
        if is_function_of(kinds, self.actions) and len(self.rows) >= FEWEST_EVENTS * (self.actions.max() + 1):
            yield "it is fixed by the action"
        if self._lacks_under_an_action(filled):
            yield "it is 0 or empty whenever one action is taken, and goes with the reward under the others"
        sides = kinds == 1 if kinds.max() == 1 else None if later.any() else filled
        if sides is not None and self._goes_with_action(1 * sides) and any(map(self._fixes_reward, (sides, ~sides))):
            yield "it goes with the action, and one of its values fixes the reward"

    @cached_property
    def _episodes(self) -> Array:
        return np.asarray(self.first.cumsum() - 1)

    @cached_property
    def _steps(self) -> Array:
        return np.asarray(np.arange(len(self.rows)) - np.flatnonzero(self.first)[self._episodes])

    @cached_property
    def _once(self) -> Array:
        """One row of each episode, since its rows are not independent."""
        lengths = np.bincount(self._episodes)
        return np.asarray(np.flatnonzero(self.first) + np.random.default_rng(0).integers(lengths))

    @cached_property
    def _outcomes(self) -> dict[str, "_Outcome"]:
        episodes, everywhere, last = self._episodes, np.arange(len(self.rows)), np.roll(self.first, -1)
        going, once, totals = everywhere[~last], self._once, np.bincount(episodes, self.rewards)
        by_row = {"the reward": (self.rewards, everywhere), "the episode's end": (self.ended, everywhere)}
        by_row["where the record stops"] = last & ~self.ended, everywhere
        by_row["the next row's reward"] = np.roll(self.rewards, -1), going
        if self.clock is not None:
            by_row["the time until the next row"] = np.roll(self.clock, -1) - self.clock, going
        closed, ahead = self.ended[last][episodes], self.rewards.cumsum()
        lengths, whole = np.bincount(episodes)[episodes], once[closed[once]]
        by_episode = {
            "the episode's total reward": (totals[episodes], once),
            "the rewards still to come": (ahead[last][episodes] - ahead + self.rewards, once),
            "the episode's last reward": (self.rewards[last][episodes], once),
            "whether the episode ends": (closed, once),
            "the episode's length": (lengths, whole),
            "how many rows are still to come": (lengths - self._steps, whole),
        }
        # Where an episode's total only repeats its first row, a column that tells that row tells it too.
        if not len(going) or unexplained(ranks(self.rewards), episodes) < LEFT_OVER * ranks(self.rewards).var():
            by_episode = {name: pair for name, pair in by_episode.items() if len(going) and "reward" not in name}
        steps = np.minimum(self._steps, LAST_STEP)
        return {
            name: _Outcome(ranks(values[rows].astype(np.float64).round(6)), rows, steps[rows], name in by_row)
            for name, (values, rows) in (by_row | by_episode).items()
            if len(rows) >= FEWEST_ROWS
        }

    def _foreseen(self, outcome: "_Outcome", bins: Array, past: Array) -> bool:
        if 4 * (later := ~self.first[outcome.rows]).sum() < len(later):
            return False
        now, before = (unexplained(outcome.ranks[later], x[outcome.rows][later]) for x in (bins, past))
        return now >= LEFT_OVER * before - 1e-12

    def _goes_with_action(self, bins: Array) -> bool:
        commonest = np.argsort(-np.bincount(self.actions))[:FEWEST_EVENTS]
        return any(associated(1.0 * (self.actions == action), bins) for action in commonest)

    def _lacks_under_an_action(self, filled: Array) -> bool:
        counts = np.bincount(self.actions)
        never = (np.bincount(self.actions, filled) == 0) & (counts * filled.mean() >= FEWEST_ROWS)
        others = ~never[self.actions]
        return bool(never.any()) and associated(centred(ranks(self.rewards), self.actions)[others], 1 * filled[others])

    def _fixes_reward(self, side: Array) -> bool:
        """Whether each action and step has nearly one reward on that side, though the other has many exceptions."""
        cells = np.unique(self.actions * (LAST_STEP + 1) + np.minimum(self._steps, LAST_STEP), return_inverse=True)[1]
        with np.errstate(invalid="ignore"):
            fixed = np.bincount(cells, self.rewards * side) / np.bincount(cells, side)
        gaps = np.abs(self.rewards - fixed[cells])
        if (differs := ~(gaps <= LEFT_OVER * np.sqrt(np.square(np.nan_to_num(gaps[~side])).mean())))[side].any():
            return False
        rates = np.bincount(cells, differs & ~side) / np.maximum(np.bincount(cells, ~side), 1)
        return bool(min(rates[cells[side]].sum(), (differs & np.isfinite(fixed[cells])).sum()) >= FEWEST_ROWS)

    def _pair(self, numbers: Mapping[str, Array]) -> tuple[str, str] | None:
        """Two columns whose difference, ratio or product all but fixes the reward of the commonest action."""
        rows = np.flatnonzero(self.actions == np.bincount(self.actions).argmax())
        rewards = ranks(self.rewards[rows := np.random.default_rng(0).permutation(rows)[:PAIRED_ROWS]])
        names = [name for name, x in numbers.items() if len(np.unique(x[rows])) > FEWEST_EVENTS][:MOST_SUMMED]
        if len(names) < 2 or len(rows) - np.unique(rewards, return_counts=True)[1].max() < 2 * FEWEST_ROWS:
            return None
        matrix = np.stack([numbers[name][rows] for name in names])
        closeness = np.abs([np.cov(ranks(column), rewards)[0, 1] for column in matrix])
        for place in np.argsort(-closeness)[:PAIRED_COLUMNS]:
            with np.errstate(all="ignore"):
                joint = np.stack([matrix - matrix[place], matrix / matrix[place], matrix * matrix[place]])
            # In the order of what fixes them, neighbouring rewards are alike.
            left = np.square(np.diff(rewards[joint.argsort(2)])).mean(2).min(0) / 2
            left[place] = np.inf
            if left.min() < PAIR_LEFT_OVER * rewards.var():
                return names[place], names[left.argmin()]
        return None

    def _summands(self, numbers: Mapping[str, Array]) -> list[str]:
        """The columns without which the reward is no longer an exact sum, as a balance before and after it are."""
        if not 0 < len(numbers) <= min(MOST_SUMMED, len(self.rows) // FEWEST_ROWS):
            return []
        names, matrix = list(numbers), np.nan_to_num(np.column_stack(list(numbers.values())), posinf=0, neginf=0)
        before, later = np.roll(matrix, 1, axis=0), ~self.first
        needed = _needed(matrix, self.rewards, self.actions)
        if not len(needed) and later.sum() >= 2 * FEWEST_ROWS * len(names):  # A running total needs the row before.
            needed = _needed(np.hstack([matrix, before])[later], self.rewards[later], self.actions[later])
        doubtful = []
        for place in needed[needed < len(names)]:
            column, bins = matrix[:, place], binned(matrix[:, place])
            carried = later.any() and (before[later][:, needed % len(names)] == column[later, None]).all(axis=0).any()
            # A tier that only adds a fixed amount, whatever the action, cannot change the verdict.
            if not carried and (bins.max() >= FEWEST_EVENTS or self._goes_with_action(bins)):
                doubtful.append(names[place])
        return doubtful


@dataclass(frozen=True, eq=False)
class _Outcome:
    """Something that followed the decisions in some of a sample's rows."""

    ranks: Array
    rows: Array
    steps: Array
    by_row: bool  # Or else it is about the rest of the episode.

    @cached_property
    def _beyond_step(self) -> Array:
        """The step's number is known in time, and may tell much, as under a deadline."""
        return centred(self.ranks, self.steps)

    @cached_property
    def _variance(self) -> float:
        events = len(self.ranks) - np.unique(self.ranks, return_counts=True)[1].max()
        return float(self._beyond_step.var()) if events >= FEWEST_EVENTS else 0.0

    def given_away_by(self, bins: Array) -> bool:
        return self._variance > 1e-12 and any(
            unexplained(x, bins) < LEFT_OVER * self._variance for x in (self.ranks, self._beyond_step)
        )


def _needed(matrix: Array, rewards: Array, actions: Array) -> Array:
    """The places of the columns that an exact linear fit of the rewards needs, beside an amount for each action."""
    x, y = np.column_stack([centred(column, actions) for column in matrix.T]), centred(rewards, actions)
    x, total = x / np.maximum(np.linalg.norm(x, axis=0), 1e-30), float(y @ y)
    inverse = np.linalg.inv(x.T @ x + 1e-10 * np.eye(x.shape[1]))
    weights = inverse @ (x.T @ y)
    if not np.square(y - x @ weights).sum() < ROUNDING * total or total < 1e-12 * (rewards @ rewards):
        return np.empty(0, np.int64)
    return np.flatnonzero(np.square(weights) > 10 * ROUNDING * total)


def last_labels(cells: Cells, last: Array, clock: Array | None) -> list[str]:
    """Of a status with a few values, those that occur on ``last`` rows alone, and not just at one time."""
    if cells.values.ndim > 1 or cells.kind == "time" or len(np.unique(cells.values[:1_000])) > FEWEST_EVENTS:
        return []
    if not 0 < len(going := np.unique(cells.values[~last])) <= (2 if cells.words is None else FEWEST_EVENTS):
        return []
    rows = np.flatnonzero(last)[~np.isin(cells.values[last], going) & ~cells.empty_rows[last]]
    if len(rows) < FEWEST_ROWS or last.mean() ** len(rows) > 1e-6 or (clock is not None and not np.ptp(clock[rows])):
        return []
    words = [x for x in np.unique(cells.take(rows).text()) if x]
    return [x if cells.words is None else repr(x) for x in words] if len(words) <= FEWEST_EVENTS else []
