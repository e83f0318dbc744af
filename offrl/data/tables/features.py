"""A table's columns as features: which kind each is, and all of them as one matrix."""

import re
from collections.abc import Sequence

import numpy as np

from offrl.cells import BLANKS, Array, Cells, folded
from offrl.errors import DatasetError
from offrl.names import natural
from offrl.schema import Feature

_PRICE = re.compile(r"[-+(]*([$€£¥] ?-?[\d.,]+|[\d.,]+ ?[%$€£])\)?")
_MEASURE = re.compile(r"[-+]?[\d.,]+ ?[^\W\d]{1,3}")
_FEW_MEASURES = 20  # Up to this many values such as 4G or 5 mg may well be labels.


def kind_of(cells: Cells, declared: bool) -> str:
    """The ``kind`` of feature that the column is. Numbers with some text among them are refused."""
    if declared or cells.kind == "code":
        long = any(len(word) > 15 for word in cells.words or ())
        return "text" if long or cells.kind == "time" or cells.text_rows.any() else "code"
    if cells.words is None or cells.kind or not cells.text_rows.any():
        return "time" if cells.kind == "time" else "number"
    if cells.times is not None:
        return "time"
    words = [word for word in cells.words if word.casefold() not in BLANKS]
    quantity = _MEASURE if len(words) > _FEW_MEASURES and _MEASURE.fullmatch(words[0]) else _PRICE
    numbers = np.count_nonzero(~np.isnan(cells.parsed)[cells.values])
    if numbers >= cells.text_rows.sum() or 2 * sum(bool(quantity.fullmatch(word)) for word in words) > len(words):
        raise cells.refusal(cells.text_rows, f"If they are labels, give --categorical {cells.name}.")
    return "text"


def describe(cells: Cells, kind: str, warnings: list[str]) -> Feature:
    """Levels are sorted, and each takes its commonest spelling, so that the order of the rows does not matter."""
    if kind in ("number", "time"):
        missing = np.isnan(Feature(name=cells.name, kind=kind).encode(cells)).any()
        return Feature(name=cells.name, kind=kind, missing=bool(missing))
    cells = (
        Cells(cells.name, cells.numbers() + 0) if kind == "code" and not cells.text_rows.any() else cells
    ).as_words()
    words = cells.words or ()
    levels: dict[str, str] = {}
    merged = []
    for _, word in sorted(zip(-np.bincount(cells.values, minlength=len(words)), words, strict=True)):
        if (level := levels.setdefault(folded(word), word)) != word:
            merged.append(f"In {cells.name}, {word!r} is read as {level!r}.")
    warnings += merged[:3]
    return Feature(name=cells.name, kind=kind, levels=tuple(sorted(levels.values(), key=lambda x: (natural(x), x))))


def matrix(features: Sequence[Feature], columns: Sequence[Cells], dtype: str | None) -> Array:
    """``[rows, features]``, in float32 unless that would blur a column, as it does a timestamp."""
    if dtype not in ("float32", "float64"):
        pairs = zip(features, columns, strict=True)
        dtype = "float64" if any(not x.levels and _blurs(x.encode(cells)) for x, cells in pairs) else "float32"
    rows = np.empty((len(columns[0]), len(features)), dtype)
    for place, (feature, cells) in enumerate(zip(features, columns, strict=True)):
        if (huge := np.abs(values := feature.encode(cells), dtype=np.float64) > 1e18).any():
            row = int(huge.argmax())
            raise DatasetError(
                f"{cells.name} is infinite or huge in {huge.sum():,} rows; the first is {values[row]}, at row {row:,}. "
                "Correct those cells, or leave them empty."
            )
        rows[:, place] = np.where(np.isnan(values), np.nan, values) if feature.missing else values  # One kind of NaN.
    return rows


def _blurs(values: Array) -> bool:
    if values.dtype.itemsize < 4 or values.dtype == np.float32:
        return False
    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    size = max(abs(low), abs(high))
    return size > 2**24 or size / 2**24 > (high - low) / 10_000 > 0
