"""Which segment each episode is in, by a column's value at its start."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from offrl.data.cells import Array, Cells, spell
from offrl.data.store import Indices
from offrl.data.tables.features import describe
from offrl.ope.constants import FEWEST

MISSING, OTHER = "(missing)", "(other)"
FEW_VALUES = 8  # A column with more distinct numbers is cut into ranges.
RANGES = 4
MOST_LABELS = 20


class Segments(NamedTuple):
    labels: list[str]
    places: Indices  # [E], into the labels. Each occurs.


def segments_of(cells: Cells, *, categorical: bool = False, fewest: float = 0) -> Segments:
    """Labels in their order, or ranges from low to high. Empty cells come last. A label needs ``fewest`` rows."""
    empty, times = cells.empty_rows, cells.times
    present = replace(cells, values=cells.values[~empty])
    if empty.all():
        labels, index = list[str](), np.zeros(0, np.int64)
    elif categorical or cells.kind == "code" or (times is None and cells.text_rows.any()):
        labels, index = _categories(present, fewest)
    elif len(np.unique(numbers := (cells.numbers() if times is None else times)[~empty])) > FEW_VALUES:
        labels, index = _ranges(numbers, "number" if times is None else "time")
    else:
        _, firsts, index = np.unique(numbers, return_index=True, return_inverse=True)
        labels = present.text()[firsts].tolist()
    # A label of the log's own that reads like one of these joins it, so that no two segments share a name.
    names = np.array([*labels, MISSING], object)
    places = np.full(len(cells), len(labels))
    places[~empty] = index
    ordered = list(dict.fromkeys(names[np.unique(places)]))
    return Segments(ordered, np.array([ordered.index(x) if x in ordered else -1 for x in names])[places])


def _categories(cells: Cells, fewest: float) -> Segments:
    """Spellings count as they do for a feature. Among many labels, the rare ones share a segment."""
    feature = describe(Cells.of(cells.name, cells.text()), "text", [])
    index = feature.encode(cells).astype(np.int64)
    counts = np.bincount(index, minlength=len(feature.levels))
    common = np.flatnonzero(counts >= fewest)
    if len(counts) > MOST_LABELS:
        common = np.sort(np.argsort(-counts, kind="stable")[: MOST_LABELS - 1])
        common = common[counts[common] >= FEWEST]
    places = np.full(len(counts), len(common))
    places[common] = np.arange(len(common))
    return Segments([*(feature.levels[place] for place in common), OTHER], places[index])


def _ranges(values: Array, kind: str) -> Segments:
    """Of about equal size, and cut at round numbers."""
    whole = kind == "time" or bool((values == np.floor(values)).all())
    # A value that most episodes share is a range of its own, and the others are cut among themselves.
    above = values[values > values.min()]
    cut = above if 2 * len(above) < len(values) else values
    edges = np.quantile(cut, np.arange(cut is values, RANGES) / RANGES, method="higher").clip(min=above.min())
    if not whole and np.isfinite(gap := np.diff(np.unique([values.min(), *edges, values.max()])).min()):
        edges = edges.round(-math.floor(math.log10(gap / 2)))
    edges = np.unique(edges)
    index = np.searchsorted(edges, values, side="right")
    if not whole:
        spelt = list(map(spell, edges))
        return Segments(
            [f"under {spelt[0]}", *(f"{a} to under {b}" for a, b in pairwise(spelt)), f"{spelt[-1]} or more"], index
        )
    parts = (values[index == place] for place in range(len(edges) + 1))
    ends = [Cells("", np.array([x.min(), x.max()]), kind="time" * (kind == "time")).text() for x in parts]
    return Segments([" to ".join(dict.fromkeys(pair)) for pair in ends], index)
