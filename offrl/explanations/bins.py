"""A feature's values in a few bins with round edges. A tree splits the bins, and a set of bins is a condition."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass
from decimal import Decimal
from itertools import count, pairwise

import numpy as np

from offrl.data.cells import Array
from offrl.data.schema import Feature
from offrl.data.store import Indices, Matrix
from offrl.explanations.conditions import Among, Condition, Missing, Span

# One edge lies between each two of these quantiles. They are closer in the tails, where the costly cases may be.
QUANTILES = np.r_[0, 0.002, 0.005, 0.01, np.linspace(0.025, 0.975, 25), 0.99, 0.995, 0.998, 1]
MOST_LEVELS = 24  # The commonest labels of a category, which a rule may name.
RANGES, LABELS = 3, 5  # The most groups for a number, beside the missing ones, and for a category, beside the rest.


@dataclass(frozen=True, eq=False)
class Ranges:
    """Bin ``i`` lies below ``edges[i]``. One more holds the highest numbers, and the last the missing ones."""

    feature: Feature
    edges: list[float]
    codes: Indices  # [N], each row's bin.
    whole: dict[int, float]  # The bins that stand for one whole number, such as "is 0".

    @classmethod
    def of(cls, feature: Feature, values: Array) -> "Ranges":
        values = values if values.dtype.kind == "f" else values.astype(np.float64)
        known = values[~np.isnan(values)]
        marks = np.unique(known)
        if not (few := len(marks) <= len(QUANTILES)):
            marks = np.unique(np.quantile(known, QUANTILES, method="nearest"))
        written = [float(str(mark)) for mark in marks]  # The digits that a float32 stands for.
        counted = few and feature.kind != "time" and all(mark.is_integer() for mark in written)
        rounded = round_time if feature.kind == "time" else round_number
        edges = written[1:] if counted else [rounded(low, high) for low, high in pairwise(written)]
        codes = np.searchsorted(np.array(edges, values.dtype), values, side="right")
        # At either end, a bound says more of values that the log lacks. Flags have none, and counts none below 0.
        whole = {
            place: mark
            for place, mark in enumerate(written if counted else ())
            if written == [0, 1] or (place < len(edges) and (place > 0 or mark == 0) and edges[place] == mark + 1)
        }
        return cls(feature, edges, np.where(np.isnan(values), len(edges) + 1, codes), whole)

    @property
    def count(self) -> int:
        return len(self.edges) + 2

    def orders(self, gains: Matrix) -> list[Indices]:
        """Ways to line up the bins for a split: with the missing numbers last, and first."""
        bins = np.arange(self.count)
        return [bins, np.roll(bins, 1)] if (self.codes == bins[-1]).any() else [bins[:-1]]

    def condition(self, bins: Set[int]) -> Condition:
        """The bins of numbers must be adjacent."""
        if not (kept := sorted(bins - {self.count - 1})):
            return Missing(feature=self.feature)
        first, last, missing = kept[0], kept[-1], len(kept) < len(bins)
        if first == last and first in self.whole:
            return Span(feature=self.feature, only=self.whole[first], missing=missing)
        low, *_, high = [None, *self.edges, None][first : last + 2]
        return Span(feature=self.feature, low=low, high=high, missing=missing)


@dataclass(frozen=True, eq=False)
class Levels:
    """A bin for each common label of a category, and a last one for all others, if there are any."""

    feature: Feature
    levels: list[int]
    codes: Indices  # [N]

    @classmethod
    def of(cls, feature: Feature, values: Array) -> "Levels":
        places, known = values.astype(np.int64), len(feature.levels)
        counts = np.bincount(places, minlength=known)[:known]
        levels = np.sort(np.argsort(-counts, kind="stable")[: min(MOST_LEVELS, np.count_nonzero(counts))])
        bins = np.full(known + 1, len(levels))
        bins[levels] = np.arange(len(levels))
        return cls(feature, levels.tolist(), bins[places])

    @property
    def count(self) -> int:
        return int(self.codes.max()) + 1

    def orders(self, gains: Matrix) -> list[Indices]:
        """By their rows' mean of the ``[N]`` gains, so that the best set of labels is one split (Fisher 1958)."""
        return [np.argsort(np.bincount(self.codes, gains) / np.bincount(self.codes), kind="stable")]

    def condition(self, bins: Set[int]) -> Condition:
        """It names the shorter side, unless that holds labels which have no bin of their own."""
        others, rest = set(range(self.count)) - bins, len(self.levels)
        negated = rest in bins or (rest not in others and 0 < 2 * len(others) < len(bins))
        named = tuple(self.levels[place] for place in sorted(others if negated else bins))
        return Among(feature=self.feature, levels=named, negated=negated)


Bins = Ranges | Levels


def binned(feature: Feature, values: Array) -> Bins:
    return Levels.of(feature, values) if feature.levels else Ranges.of(feature, values)


def partition(bins: Bins) -> list[Condition]:
    """A few conditions, of which each row meets one. There are none if the rows are all alike."""
    counts = np.bincount(bins.codes, minlength=bins.count)
    if isinstance(bins, Levels):
        common = np.sort(np.argsort(-counts[: len(bins.levels)], kind="stable")[:LABELS])
        parts = [*common[:, None], np.setdiff1d(np.arange(bins.count), common)]
    else:
        below, shares = counts[:-2].cumsum(), np.arange(1, RANGES) / RANGES
        cuts = {int(np.abs(below - share * counts[:-1].sum()).argmin()) + 1 for share in shares if len(below)}
        parts = np.split(np.arange(bins.count), [*sorted(cuts), bins.count - 1])
    filled = [part for part in parts if counts[part].any()]
    return [bins.condition(set(part.tolist())) for part in filled] if len(filled) > 1 else []


def round_number(low: float, high: float) -> float:
    """The roundest number that is above ``low`` and at most ``high``."""
    start, end = Decimal(repr(low)), Decimal(repr(high))
    powers = count(max(abs(start), abs(end)).adjusted() + 1, -1)
    steps = (Decimal(digit).scaleb(power) for power in powers for digit in (5, 1))
    for step in steps:
        if (first := math.floor(start / step) + 1) <= (last := math.floor(end / step)):
            break
    return float((first + last) // 2 * step)


def round_time(low: float, high: float) -> float:
    """Likewise in seconds: the start of a year if one lies between, else of a month, a day and so on."""
    return next((start for start in _starts(high) if start > low), float(math.floor(high)))


def _starts(seconds: float) -> Iterator[float]:
    moment = np.datetime64(math.floor(seconds), "s")
    for unit in "YMDhm":
        yield float(moment.astype(f"datetime64[{unit}]").astype("datetime64[s]").astype(np.int64))
