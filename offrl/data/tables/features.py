"""A table's columns as features: which kind each is, and all of them as one matrix."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from offrl.data.cells import BLANKS, FLAGS, Array, Cells, folded, level_key
from offrl.data.limits import MAX_MAGNITUDE
from offrl.data.names import natural
from offrl.data.schema import Feature, blurs, fewest_rows
from offrl.errors import DatasetError

_SIGN = r"[A-Z]{0,3}[$\xa2-\xa5\u20a0-\u20c0]"  # Every currency sign, and the letters of such as R$ and US$.
_PRICE = re.compile(rf"[-+(]*(?:({_SIGN})\s?-?[\d.,\s]+|[\d.,\s]+({_SIGN}|%))\)?")
_AMOUNT = re.compile(r"-?([^\W\d_]{1,3}\.?)\s-?[\d.,]+[.,]\d\d\d?")  # Such as CHF 3.20 or USD 45,300.
_MEASURE = re.compile(r"[-+]?[\d.,]+ ?([^\W\d]{1,3})")
_BLOCK_VALUES = 2**17  # Turned from columns into rows at a time, which keeps them in the cache.
_FEW_MEASURES = 20  # Up to this many values such as 4G or 5 mg may well be labels.


def kind_of(cells: Cells, declared: bool) -> str:
    """The ``kind`` of feature that the column is. Numbers with some text among them are refused."""
    if declared or cells.kind == "code":
        spelt = [word for word in cells.words or () if word.casefold() not in BLANKS]
        blurred = any(len(x) > 15 for x in spelt) or len({*map(folded, spelt)}) < len({*map(level_key, spelt)})
        return "text" if blurred or cells.kind == "time" or cells.text_rows.any() else "code"
    if cells.readings:
        return "time"
    if cells.words is None or cells.kind or not cells.text_rows.any():
        return "number"
    words, labels = [x for x in cells.words if x.casefold() not in BLANKS], f"give --categorical {cells.name}"
    for quantity in (_PRICE, *[_AMOUNT, _MEASURE] * (len(words) > _FEW_MEASURES)):
        found = [match for match in map(quantity.fullmatch, words[:1_000]) if match]
        if 2 * len(found) > len(words[:1_000]):
            sign = next(filter(None, found[0].groups()))
            what = "unit" if quantity is _MEASURE or sign == "%" else "currency sign"
            raise cells.refusal(cells.text_rows, f"Remove the {what} {sign} or, if they are labels, {labels}.")
    if np.count_nonzero(~np.isnan(cells.parsed)[cells.values]) >= cells.text_rows.sum() and not cells.holds_codes:
        raise cells.refusal(cells.text_rows, f"If they are labels, {labels}.")
    return "text"


def describe(cells: Cells, kind: str, warnings: list[str]) -> Feature:
    """Levels are sorted, and each takes its commonest spelling, so that the order of the rows does not matter."""
    if kind in ("number", "time"):
        missing = np.isnan(Feature(name=cells.name, kind=kind).encode(cells)).any()
        return Feature(name=cells.name, kind=kind, missing=bool(missing), flags=_flag_words(cells))
    cells = (
        Cells(cells.name, cells.numbers() + 0) if kind == "code" and not cells.text_rows.any() else cells
    ).as_words()
    counts = Counter[str]()
    for word, count in zip(cells.words or (), np.bincount(cells.values, minlength=len(cells.words or ())), strict=True):
        counts[word] += count
    levels: dict[str, str] = {}
    rows = Counter[str]()
    for word in sorted(counts, key=lambda word: (-counts[word], word)):
        rows[levels.setdefault(level_key(word), word)] += counts[word]
    # A run keeps these warnings, so they quote only labels that it keeps too.
    common = {level for level, count in rows.items() if count >= fewest_rows(len(cells))}
    spellings = {word: levels[level_key(word)] for word in counts if word not in rows}
    doubts = [
        f"In {cells.name}, {word!r} is read as {level!r}." for word, level in spellings.items() if level in common
    ]
    alike: dict[str, str] = {}
    for word in levels.values():
        if (other := alike.setdefault(folded(word), word)) != word:
            pair = f"{other!r} and {word!r} are two categories" if {other, word} <= common else "codes differ in zeros"
            doubts.append(f"In {cells.name}, {pair}. If they are one, spell them alike.")
    warnings += list(dict.fromkeys(doubts))[:3]
    ordered = tuple(sorted(levels.values(), key=lambda x: (natural(x), x)))
    return Feature(name=cells.name, kind=kind, levels=ordered, spellings=tuple(sorted(spellings)))


def _flag_words(cells: Cells) -> tuple[str, ...]:
    if cells.values.dtype == np.bool_:
        return "False", "True"
    words = {FLAGS[x.casefold()]: x for x in sorted((cells.words or ())[:20]) if x.casefold() in FLAGS}
    return (words[0], words[1]) if len(words) == 2 else ()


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
        dtype = "float64" if any(blurs(*ends) for ends in wide) else "float32"
    rows, size = np.empty((len(columns[0]), len(features)), dtype), max(1_024, _BLOCK_VALUES // len(features))
    for start in range(0, len(rows), size):
        block = np.stack([values[start : start + size] for values in encoded], dtype=dtype)
        block[np.isnan(block)] = np.nan  # One kind of NaN, so that equal tables have equal bytes.
        rows[start : start + size] = block.T
    return rows
