"""What a rule may ask of one feature. The same fields give its words and its answer, so the two cannot differ."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from offrl.data.cells import Array, spell
from offrl.data.schema import Feature
from offrl.data.store import Flags


@dataclass(frozen=True, kw_only=True)
class Span:
    """A number or a time that is at least ``low`` and below ``high``. With neither, any that is not missing."""

    feature: Feature
    low: float | None = None
    high: float | None = None
    missing: bool = False  # Whether a row without the number passes.
    only: float | None = None  # In place of the bounds: the one value that passes.

    def holds(self, values: Array) -> Flags:
        # In the column's own precision, 0.7 as the table wrote it is at least 0.7.
        exact = values.dtype.type if values.dtype.kind == "f" else np.float64
        inside = ~np.isnan(values)
        for bound, compare in (self.low, np.greater_equal), (self.high, np.less), (self.only, np.equal):
            if bound is not None:
                inside &= compare(values, exact(bound))
        return np.asarray(inside | (np.isnan(values) & self.missing))

    @property
    def text(self) -> str:
        above, below = ("on or after ", "before ") if self.feature.kind == "time" else ("at least ", "below ")
        bounds = (above, self.low), (below, self.high), ("", self.only)
        said = " but ".join(word + self._spelt(bound) for word, bound in bounds if bound is not None)
        return f"{self.feature.name} is {said or 'not missing'}" + " (or missing)" * self.missing

    @property
    def size(self) -> float:
        """How much there is to read."""
        return 1 + 0.5 * (None not in (self.low, self.high)) + 0.25 * self.missing

    def to_json(self) -> dict[str, Any]:
        bounds = {"at_least": self.low, "below": self.high, "equals": self.only}
        given = {
            key: self._spelt(x) if self.feature.kind == "time" else x for key, x in bounds.items() if x is not None
        }
        given |= {"label": self._spelt(self.only)} if self.feature.flags and self.only is not None else {}
        return {"feature": self.feature.name, **given, "or_missing": self.missing}

    def _spelt(self, bound: float) -> str:
        if self.feature.flags and bound == self.only:
            return self.feature.flags[int(bound)]
        if self.feature.kind == "time":
            return str(np.datetime64(int(bound), "s")).replace("T", " ").removesuffix(" 00:00:00")
        return f"{bound:,}".removesuffix(".0") if abs(bound) >= 10_000 else spell(bound)


@dataclass(frozen=True, kw_only=True)
class Missing:
    """A number or a time that the row lacks."""

    feature: Feature
    size = 1.0

    def holds(self, values: Array) -> Flags:
        return np.asarray(np.isnan(values))

    @property
    def text(self) -> str:
        return f"{self.feature.name} is missing"

    def to_json(self) -> dict[str, Any]:
        return {"feature": self.feature.name, "one_of": [None]}


@dataclass(frozen=True, kw_only=True)
class Among:
    """A category that is one of some levels or, if ``negated``, anything else, even a label that is new."""

    feature: Feature
    levels: tuple[int, ...]
    negated: bool = False

    def holds(self, values: Array) -> Flags:
        return np.isin(values, self.levels, invert=self.negated)

    @property
    def text(self) -> str:
        quoted = repr if self.feature.kind == "text" else str
        *others, last = ("missing" if x is None else quoted(x) for x in self._labels)
        if others:
            said = f"{'neither ' * self.negated}{', '.join(others)} {'n' * self.negated}or {last}"
        else:
            said = "not " * self.negated + last
        gaps = self.negated and "" in self.feature.levels and None not in self._labels
        return f"{self.feature.name} is {said}" + " (or is missing)" * gaps

    @property
    def size(self) -> float:
        return 0.75 + 0.25 * len(self.levels)

    def to_json(self) -> dict[str, Any]:
        return {"feature": self.feature.name, "none_of" if self.negated else "one_of": self._labels}

    @property
    def _labels(self) -> list[str | None]:
        """With None for an empty cell, last."""
        return sorted((self.feature.levels[level] or None for level in self.levels), key=lambda x: x is None)


Condition = Span | Missing | Among
