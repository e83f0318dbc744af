"""Columns that would teach a policy what it cannot know when it decides, or what will never recur."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offrl.cells import Array, Cells
from offrl.names import role_of

OWNERS = "user customer client account member patient subject student pupil person player visitor game run trial"
_ID = re.compile(rf"(?i:(^|[\W_])(id|uuid|guid|key)$|^({'|'.join(OWNERS.split())})(_?(id|no|number))?$)|[a-z]I[dD]$")
_INDEX = re.compile(r"(?i)unnamed: \d+|_*index(_level_\d+)?_*|row(_?(number|names|no))?")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b.*")
_CLOCK = re.compile(r"(?i)(^|_)(ts|at|epoch|time|timestamp|date)(_?ms)?$")
SAMPLED_ROWS = 4_000
FEWEST_ROWS = 20  # In fewer, any two columns may agree by chance.


def is_named_like_an_id(name: str) -> bool:
    return bool(_ID.search(name))


@dataclass(frozen=True, kw_only=True, eq=False)
class Outcomes:
    """What followed each row's decision."""

    rewards: Array
    ended: Array | None
    actions: Array  # Any code for each.
    episodes: Array | None  # The same.

    def leak(self, cells: Cells, kind: str) -> str | None:
        """What the column is, if it should not be a feature."""
        words = [word for word in (cells.words or ())[:20] if word]
        if kind == "time" or (kind == "text" and words and all(map(_DATE.fullmatch, words))):
            return "a clock"
        if kind != "text":
            values = cells.numbers()
            seconds = float(np.fmin.reduce(values)) >= 1e8 and _CLOCK.search(cells.name)
            if seconds or role_of(cells.name) == "time" or _in_epoch(values):
                return "a clock"
        if len(cells) < FEWEST_ROWS:
            return None
        if self._names_rows(cells, kind):
            return "an id"
        if kind == "text" and len(cells.words or ()) != 2:
            return "the end" if self._tells_end(cells.values) else None
        some = self._sample
        values = (cells.values if kind == "text" else cells.numbers())[some]
        for name, outcome in (("the reward", self.rewards), ("the end", self.ended)):
            if outcome is not None and _correlation(values, outcome[some]) > 0.999:
                return name
        return None

    def follows_decision(self, cells: Cells) -> bool:
        """Whether some actions and every end fix its value, as they do a cost that is booked afterwards."""
        if self.ended is None or cells.words is not None or self.ended.sum() < FEWEST_ROWS:
            return False
        at_end = cells.values[self.ended]
        if (at_end != at_end[0]).any():
            return False
        going, differs = self.actions[~self.ended], cells.values[~self.ended] != at_end[0]
        counts = np.bincount(going)
        shares = (np.bincount(going, differs) / np.maximum(counts, 1))[counts >= FEWEST_ROWS]
        return bool(len(shares) and shares.min() == 0 and shares.max() > 0.9)

    @cached_property
    def _sample(self) -> Array:
        """Some of all rows, and some of those with a reward or an end, however rare these are."""
        kinds = [
            np.arange(len(self.rewards)),
            *(np.flatnonzero(x) for x in (self.rewards, self.ended) if x is not None),
        ]
        return np.unique(np.concatenate([rows[:: len(rows) // SAMPLED_ROWS + 1] for rows in kinds]))

    def _names_rows(self, cells: Cells, kind: str) -> bool:
        """Whether nearly every row, or every episode, has a value of its own."""
        named = is_named_like_an_id(cells.name) or _INDEX.fullmatch(cells.name)
        if kind == "number" and not named:  # Only a running number: other quantities are often distinct too.
            values = cells.numbers()
            return bool(
                float(values.max()) - float(values.min()) == len(values) - 1 and (np.diff(np.sort(values)) == 1).all()
            )
        distinct = len(np.unique(cells.values) if cells.words is None else cells.words)
        if self.episodes is None or distinct >= 0.9 * len(cells):
            return distinct >= 0.9 * len(cells)
        if distinct < max(0.9 * (count := int(self.episodes.max()) + 1), FEWEST_ROWS):
            return False
        each = np.zeros(count, cells.values.dtype)
        each[self.episodes] = cells.values
        return bool((each[self.episodes] == cells.values).all())

    def _tells_end(self, codes: Array) -> bool:
        """Whether no label is found both at an end and elsewhere, as in a status of active, left or expelled."""
        if self.ended is None or min(self.ended.sum(), (~self.ended).sum()) < FEWEST_ROWS:
            return False
        at_end = np.bincount(codes[self.ended], minlength=codes.max() + 1) > 0
        return not at_end[codes[~self.ended]].any()


def _in_epoch(values: Array) -> bool:
    """Whether all lie between the years 2001 and 2033, as seconds or a thousandth, millionth or billionth of one."""
    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    return low < high and any(1e9 * unit <= low and high <= 2e9 * unit for unit in (1, 1e3, 1e6, 1e9))


def _correlation(first: Array, second: Array) -> float:
    both = np.isfinite(first) & np.isfinite(second)
    if both.sum() < FEWEST_ROWS:
        return 0.0
    a, b = (x[both] - x[both].mean(dtype=np.float64) for x in (first, second))
    return float(abs((a * b).sum()) / (np.sqrt(np.square(a).sum() * np.square(b).sum()) or 1))
