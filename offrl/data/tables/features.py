"""A table's columns as features: which kind each is, and all of them as one matrix."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from offrl.data.cells import FLAGS, Array, Cells, folded, level_key, spell
from offrl.data.columns import Column
from offrl.data.layouts.flat import gather
from offrl.data.limits import MAX_MAGNITUDE
from offrl.data.log import Fields, Use
from offrl.data.names import (
    join_names,
    natural,
    role_of,
)
from offrl.data.schema import CONSTANT, Feature, Leaf, blurs, fewest_rows
from offrl.data.scratch import kept, loaded
from offrl.data.tables.formats import check_marks, format_of
from offrl.data.tables.table import Table
from offrl.errors import DatasetError

_SIGN = r"[A-Z]{0,3}[$\xa2-\xa5\u20a0-\u20c0]"  # Every currency sign, and the letters of such as R$ and US$.
_PRICE = re.compile(rf"[-+(]*(?:({_SIGN})\s?-?[\d.,\s]+|[\d.,\s]+({_SIGN}|%))\)?")
_AMOUNT = re.compile(r"-?([^\W\d_]{1,3}\.?)\s-?[\d.,]+[.,]\d\d\d?")  # Such as CHF 3.20 or USD 45,300.
_MEASURE = re.compile(r"[-+]?[\d.,]+ ?([^\W\d]{1,3})")
_BLOCK_VALUES = 2**17  # Turned from columns into rows at a time, which keeps them in the cache.
_FEW_MEASURES = 20  # Up to this many values such as 4G or 5 mg may well be labels.


@dataclass(frozen=True, eq=False)
class FeatureChoice:
    kinds: dict[str, str]  # Each feature's column, in order, with its kind.
    following: list[str]  # The columns of their next values, if there are any.
    uses: dict[str, Use]
    warnings: list[str]


def kind_of(cells: Cells, declared: bool) -> str:
    """The ``kind`` of feature that the column is. Numbers with some text among them are refused."""
    if declared or cells.kind == "code":
        spelt = cells.filled_words
        blurred = any(len(x) > 15 for x in spelt) or len({*map(folded, spelt)}) < len({*map(level_key, spelt)})
        # Such as yes, or 1,5: it can be read as a number, but is not that number's own spelling.
        numbers = (FLAGS.get(word.casefold(), x) for word, x in zip(cells.words or (), cells.parsed, strict=True))
        blurred |= any(x == x and folded(word) != spell(x) for word, x in zip(cells.words or (), numbers, strict=True))
        return "text" if blurred or cells.kind == "time" or cells.text_rows.any() else "code"
    if cells.readings:
        return "time"
    if cells.words is None or cells.kind or not cells.text_rows.any():
        return "number"
    words, labels = cells.filled_words, f"give --categorical {cells.name}"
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
    if kind == "code" and not cells.text_rows.any():
        cells = Cells(cells.name, cells.numbers() + 0)
    cells = cells.as_words()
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


def _matrix(features: Sequence[Feature], columns: Sequence[Cells], dtype: str | None) -> Array:
    """``[rows, features]``, in float32 unless that would blur a column, as it does a timestamp."""
    encoded = [kept(feature.encode(cells)) for feature, cells in zip(features, columns, strict=True)]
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
    size = max(1_024, _BLOCK_VALUES // len(features))

    def read(start: int, stop: int) -> Array:
        rows = np.empty((stop - start, len(features)), dtype)
        for first in range(start, stop, size):
            block = np.stack([values[first : min(first + size, stop)] for values in encoded], dtype=dtype)
            block[np.isnan(block)] = np.nan  # One kind of NaN, so that equal tables have equal bytes.
            rows[first - start :][:size] = block.T
        return rows

    return loaded(Column.by_rows("", (len(columns[0]), len(features)), dtype, read))


def read_features(table: Table, choice: FeatureChoice, like: Leaf | None, named: bool, warnings: list[str]) -> Fields:
    """The observations, and any next ones. ``named`` says that they were given or found by name, and not guessed."""
    kinds, following = choice.kinds, choice.following
    if not kinds:
        zeros = Column.of(CONSTANT.name, np.zeros((len(table), 1), np.float32))
        return {("observation",): replace(zeros, features=(CONSTANT,))}
    now, after = ([table.columns[name] for name in names] for names in (kinds, following))
    for cells in after:
        check_marks(table, cells)
    if "vector" in kinds.values() or (after and len(after) != len(now)):
        chosen = {"observation": join_names(kinds), "next_observation": join_names(following)}
        texts = {name for name, kind in kinds.items() if kind == "text"}
        arrays = {x.name: x.text() if x.name in texts else x.with_vectors().numbers() for x in now + after}
        return gather(list(arrays), lambda name: Column.of(name, arrays[name]), chosen)
    # An episode's last row may have no next observation at all.
    unknown = np.logical_and.reduce([cells.empty_rows for cells in after]) if after else None
    both = now if unknown is None else [_joined(a, b, ~unknown, kinds[a.name]) for a, b in zip(now, after, strict=True)]
    features = tuple(describe(cells, kind, warnings) for cells, kind in zip(both, kinds.values(), strict=True))
    features = tuple(
        feature if feature.levels else replace(feature, format=format_of(table, cells))
        for feature, cells in zip(features, now, strict=True)
    )
    rows = _matrix(features, both, like.dtype if like else None)
    if len(features) == 1 and not (features[0].levels or features[0].missing or (like and like.shape)):
        values = features[0].encode(both[0])
        rows = values.astype(np.int64) if _are_states(now[0].name, values, like, named) else rows[:, 0]
    elif like and like.dtype.startswith(("int", "uint", "bool")) and (rows == rows.astype(like.dtype)).all():
        rows = rows.astype(like.dtype)  # As the earlier log has them, so that it is known again.
    name = now[0].name + f"..{now[-1].name}" * (len(now) > 1)
    fields: Fields = {("observation",): replace(Column.of(name, rows[: len(now[0])]), features=features)}
    if unknown is not None:
        dtype = np.result_type(rows.dtype, np.float32 if unknown.any() else bool)
        nexts = np.zeros(fields["observation",].shape, dtype)
        nexts[unknown] = np.nan if unknown.any() else 0
        nexts[~unknown] = rows[len(unknown) :]
        fields["next_observation",] = Column.of(after[0].name + f"..{after[-1].name}" * (len(now) > 1), nexts)
        fields["next_missing",] = Column.of("", unknown)
    return fields


def _are_states(name: str, values: Array, like: Leaf | None, named: bool) -> bool:
    """Whether a lone feature's numbers stand for states, and not for amounts such as ages."""
    if (values != np.floor(values + 0.0)).any() or float(values.max()) >= 2**53 or float(values.min()) <= -(2**53):
        return False
    if like:
        return like.dtype.startswith("int")
    return role_of(name) == "observation" or (named and float(values.min()) <= 1)


def _joined(now: Cells, after: Cells, known: Array, kind: str) -> Cells:
    """A feature and its next value as one column, so that both get the same categories."""
    if now.words is None and after.words is None:
        return replace(now, values=np.concatenate([now.values, after.values[known]]))
    if kind == "time" and now.times is not None and after.times is not None:
        return Cells(now.name, np.concatenate([now.times, after.times[known]]), kind="time")
    if not now.text_rows.any():
        return Cells(now.name, np.concatenate([now.numbers(), after.numbers()[known]]), kind=now.kind)
    return Cells.of(now.name, np.concatenate([now.text(), after.text()[known]]))
