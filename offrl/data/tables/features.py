"""A table's columns as features: which kind each is, and all of them as one matrix."""

import re
from collections.abc import Sequence

import numpy as np

from offrl.cells import BLANKS, Array, Cells, folded, level_key
from offrl.data.limits import MAX_MAGNITUDE
from offrl.errors import DatasetError
from offrl.names import natural
from offrl.schema import Feature

_PRICE = re.compile(r"[-+(]*([$€£¥] ?-?[\d.,]+|[\d.,]+ ?[%$€£])\)?")
_MEASURE = re.compile(r"[-+]?[\d.,]+ ?[^\W\d]{1,3}")
_BLOCK_VALUES = 2**17  # Turned from columns into rows at a time, which keeps them in the cache.
_FEW_MEASURES = 20  # Up to this many values such as 4G or 5 mg may well be labels.


def kind_of(cells: Cells, declared: bool) -> str:
    """The ``kind`` of feature that the column is. Numbers with some text among them are refused."""
    if declared or cells.kind == "code":
        spelt = [word for word in cells.words or () if word.casefold() not in BLANKS]
        blurred = any(len(x) > 15 for x in spelt) or len({*map(folded, spelt)}) < len({*map(level_key, spelt)})
        return "text" if blurred or cells.kind == "time" or cells.text_rows.any() else "code"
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
    doubts = []
    for _, word in sorted(zip(-np.bincount(cells.values, minlength=len(words)), words, strict=True)):
        if (level := levels.setdefault(level_key(word), word)) != word:
            doubts.append(f"In {cells.name}, {word!r} is read as {level!r}.")
    alike: dict[str, str] = {}
    for word in levels.values():
        if (other := alike.setdefault(folded(word), word)) != word:
            doubts.append(
                f"In {cells.name}, {other!r} and {word!r} are two categories. If they are one, spell them alike."
            )
    warnings += doubts[:3]
    return Feature(name=cells.name, kind=kind, levels=tuple(sorted(levels.values(), key=lambda x: (natural(x), x))))


def matrix(features: Sequence[Feature], columns: Sequence[Cells], dtype: str | None) -> Array:
    """``[rows, features]``, in float32 unless that would blur a column, as it does a timestamp."""
    encoded = [feature.encode(cells) for feature, cells in zip(features, columns, strict=True)]
    ranges = [(float(np.fmin.reduce(values)), float(np.fmax.reduce(values))) for values in encoded]
    for cells, values, (low, high) in zip(columns, encoded, ranges, strict=True):
        if max(-low, high) > MAX_MAGNITUDE:
            row = int((huge := np.abs(values) > MAX_MAGNITUDE).argmax())
            raise DatasetError(
                f"{cells.name} is infinite or huge in {huge.sum():,} rows; the first is {values[row]}, at row {row:,}. "
                "Correct those cells, or leave them empty."
            )
    if dtype not in ("float32", "float64"):
        wide = [ends for values, ends in zip(encoded, ranges, strict=True) if not np.can_cast(values.dtype, np.float32)]
        dtype = "float64" if any(_blurs(*ends) for ends in wide) else "float32"
    rows, size = np.empty((len(columns[0]), len(features)), dtype), max(1_024, _BLOCK_VALUES // len(features))
    for start in range(0, len(rows), size):
        block = np.stack([values[start : start + size] for values in encoded], dtype=dtype)
        block[np.isnan(block)] = np.nan  # One kind of NaN, so that equal tables have equal bytes.
        rows[start : start + size] = block.T
    return rows


def _blurs(low: float, high: float) -> bool:
    size = max(abs(low), abs(high))
    return size > 2**24 or size / 2**24 > (high - low) / 10_000 > 0
