"""What a log's observations and actions are. A dataset infers it, a run stores it, and later input is aligned to it.

It needs torch only for its specs, so reading a clean file does not wait for torch.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from offrl.data.actions import Actions
from offrl.data.cells import Array as Array
from offrl.data.cells import Cells, folded, level_key
from offrl.data.names import listing, natural, plain
from offrl.errors import DatasetError

if TYPE_CHECKING:
    from offrl.specs import CompositeSpec, TensorSpec

Key = tuple[str, ...]
"""The path to one leaf of an observation. A plain array has the single leaf ``()``."""


_LARGEST = np.finfo(np.float32).max
# pandas reads each of these as an empty cell, so where only one is a category, the others mean that one.
GAPS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "None")


@dataclass(frozen=True, kw_only=True)
class Feature:
    """One named column of a vector. It holds a number, NaN for a missing one, or a category's place in ``levels``."""

    name: str
    kind: str = "number"  # Or "time", in seconds. A category is "text", or "code" if it is written as numbers.
    levels: tuple[str, ...] = ()  # A category's labels, with "" for an empty cell. One past the last is any other.
    missing: bool = False  # Whether the log lacks the number in some rows.
    # How the log wrote it, which two forms of one table need not share.
    format: str = field(default="", compare=False)  # A time's, for strptime, or a number's decimal mark.
    spellings: tuple[str, ...] = field(default=(), compare=False)  # Of the levels, beside their own.
    flags: tuple[str, ...] = field(default=(), compare=False)  # The words for 0 and 1, such as no and yes.

    def encode(self, cells: Cells) -> Array:
        """Whatever comes after training is read here, so it means what it meant then."""
        if self.kind == "time":
            cells = cells.with_dates(self.format) if self.format and not cells.date_format else cells
            return _as_seconds(cells) if cells.times is None else cells.times
        if not self.levels:
            return cells.with_mark(self.format).numbers()
        cells = cells.as_words()
        exact, alike = ({key(level): place for place, level in enumerate(self.levels)} for key in (level_key, folded))
        gap = next((self.levels.index(word) for word in GAPS if word in self.levels), len(self.levels))
        codes = [  # A code may have lost its zeros on the way, as it does in pandas.
            exact[key]
            if (key := level_key(x)) in exact
            else alike.get(folded(x), gap if x in GAPS else len(self.levels))
            for x in cells.words or ()
        ]
        return cells.by_row(codes, np.float32)

    def united(self, other: "Feature") -> "Feature":
        """With the categories and gaps of the same feature in another part of the log."""
        if bool(self.levels) != bool(other.levels):
            raise DatasetError(f"{self.name} holds categories in one part of the log, and numbers in another.")
        levels = {level_key(level): level for level in (*other.levels, *self.levels)}
        spellings = {*self.spellings, *other.spellings, *other.levels} - {*levels.values()}
        ordered, missing = tuple(sorted(levels.values(), key=natural)), self.missing or other.missing
        return replace(self, levels=ordered, missing=missing, spellings=tuple(sorted(spellings)))

    def decode(self, values: Array) -> Cells:
        if self.levels:
            return Cells(self.name, values.astype(np.int32), (*self.levels, "(other)"))
        return Cells(self.name, values, kind="time" * (self.kind == "time"))


CONSTANT = Feature(name="(no features)")
"""It stands in for the features of a table that has none. It is always 0, and no input needs to hold it."""


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """What the training rows say about one column of a vector, and so how a network is shown it."""

    low: float = 0.0
    high: float = 0.0
    center: float = 0.0
    spread: float = 1.0
    # Where outliers or a heavy tail would hide the rest: a line from each of these values to its normal score.
    knots: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()
    common: tuple[int, ...] = ()  # A category's levels that have an input of their own. The others share one.
    shares: tuple[float, ...] = ()  # Of the rows that each input has, the shared one last; or that lack the number.


@dataclass(frozen=True, kw_only=True)
class Leaf:
    """One array of an observation."""

    key: Key
    shape: tuple[int, ...]
    dtype: str  # As NumPy and torch both name it, such as "float32".
    states: int | None = None  # For an integer state: how many there are.
    features: tuple[Feature, ...] = ()  # For a vector of named columns.
    # Training fills in the rest.
    seen_states: tuple[int, ...] | None = None  # Those that occur, ascending, if most do not.
    grid_axis: int | None = None  # For an image: the axis of its height. Its width is the next.
    encodings: tuple[Encoding, ...] = ()  # For a vector: one for each column.

    @cached_property
    def is_mixed(self) -> bool:
        """Whether it holds more than plain numbers: categories, or missing values."""
        return any(feature.levels or feature.missing for feature in self.features)

    @property
    def label(self) -> str:
        return "/".join(("observation", *self.key))

    @cached_property
    def spec(self) -> "TensorSpec":
        from offrl.specs import BoundedTensorSpec, DiscreteTensorSpec, UnboundedContinuousTensorSpec
        from offrl.specs.ranges import NumbersOrMissingSpec

        if self.states is not None:
            return DiscreteTensorSpec(self.states)
        if self.dtype in ("bool", "uint8"):
            return BoundedTensorSpec(0, 1 if self.dtype == "bool" else 255, self.shape, dtype=self.dtype)
        gaps = any(feature.missing for feature in self.features)
        return (NumbersOrMissingSpec if gaps else UnboundedContinuousTensorSpec)(self.shape, dtype=self.dtype)


@dataclass(frozen=True, kw_only=True)
class Schema:
    """Frozen, and made of JSON values."""

    leaves: tuple[Leaf, ...]
    actions: Actions
    masked: bool = False  # Whether the log says which actions were allowed.
    # If the log was a table: each role with its columns or expression, as --field gives them.
    pins: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    # And the format of each of those columns that is no feature, as ``Feature.format`` has it.
    formats: tuple[tuple[str, str], ...] = field(default=(), compare=False)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Schema":
        leaves = []
        for leaf in frozen(values["leaves"]):
            features = tuple(Feature(**feature) for feature in leaf["features"])
            encodings = tuple(Encoding(**encoding) for encoding in leaf.get("encodings", ()))
            leaves.append(Leaf(**leaf | {"features": features, "encodings": encodings}))
        table = {name: frozen(values.get(name, ())) for name in ("pins", "formats")}
        return cls(leaves=tuple(leaves), actions=Actions(**frozen(values["actions"])), masked=values["masked"], **table)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(feature.name for leaf in self.leaves for feature in leaf.features if feature != CONSTANT)

    @cached_property
    def spec(self) -> "CompositeSpec":
        from offrl.specs import CompositeSpec, DiscreteTensorSpec, UnboundedContinuousTensorSpec

        return CompositeSpec(
            {("observation", *leaf.key): leaf.spec for leaf in self.leaves},
            action=DiscreteTensorSpec(self.actions.count),
            reward=UnboundedContinuousTensorSpec(dtype="float32"),
        )


class Stored(NamedTuple):
    """Rows of another log's leaf, whose values were checked when it was read."""

    leaf: Leaf
    rows: Array
    renamed: bool = False  # The user listed its features in order, so new names count by their place.


def align(leaf: Leaf, value: Any, leading: tuple[str | int, ...] = ("B",), advice: str = "") -> Array:
    """``value`` as ``leaf`` has it, with the ``leading`` axes in front, or an error that says how it differs.

    All input after the first log comes through here. ``value`` is an array or tensor, another log's ``Stored``
    rows, or anything with named columns: a frame, a series, a dict or a record array.
    """
    array = _by_name(leaf, value)
    if array.dtype.kind not in "biuf":
        raise DatasetError(f"{leaf.label} must be an array of numbers, got {type(value).__name__}.")
    if leaf.shape in ((), (1,)) and array.ndim >= len(leading) and array.shape[len(leading) :] in ((), (1,)):
        array = array.reshape(array.shape[: len(leading)] + leaf.shape)  # A scalar, with or without its axis.
    wanted = (*leading, *leaf.shape)
    if array.ndim != len(wanted) or any(a not in ("B", b) for a, b in zip(wanted, array.shape, strict=True)):
        if isinstance(value, Stored):
            raise DatasetError(
                f"The policy takes {leaf.label} of shape {list(leaf.shape)}, but the log's has shape "
                f"{list(array.shape[1:])}. Give a log of the task that it was trained on."
            )
        found, shape = f"{leaf.label} has shape {list(array.shape)}", ", ".join(map(str, wanted))
        raise DatasetError(f"{found}, but the policy takes [{shape}]. {advice}".strip())
    if leaf.states is not None and not leaf.spec.is_in(array):
        bad = leaf.spec.project(array).numpy() != array
        raise _refusal(leaf, array, bad, f"one of the states 0..{leaf.states - 1} that the policy knows")
    if leaf.is_mixed:
        counts = np.array([len(feature.levels) for feature in leaf.features]).reshape(leaf.shape)
        if (bad := (counts > 0) & ~((array >= 0) & (array <= counts) & (array == np.floor(array)))).any():
            raise _refusal(leaf, array, bad, "the place of a category. Give a data frame with the labels")
    if array.dtype.kind == "f" and (leaf.features or not isinstance(value, Stored)):
        # A policy that was built for gaps takes them in any column.
        bad = np.abs(array) > _LARGEST if leaf.is_mixed else ~(np.abs(array) <= _LARGEST)
        if bad.any():
            raise _refusal(leaf, array, bad, "a finite float32 number")
    return array


def fewest_rows(rows: int) -> float:
    """The rows that a level needs to be learnt, in a log of so many. A run keeps no rarer one."""
    return max(min(10, 0.05 * rows), 2)


def blurs(low: float, high: float) -> bool:
    """Whether float32 would blur a column of that range, as it does a timestamp."""
    size = max(abs(low), abs(high))
    return size > 2**24 or size / 2**24 > (high - low) / 10_000 > 0


def as_array(value: Any) -> Array:
    """An array from a tensor, a list or anything else. It holds objects if that is no block of numbers."""
    if hasattr(value, "detach") and hasattr(value, "itemsize"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value  # NumPy has no bfloat16.
    try:
        return np.asarray(value)
    except (TypeError, ValueError):
        return np.empty((), object)


def column_names(value: Any) -> list[Any]:
    """Those of a frame, a series, a dict or a record array. Numbers alone are places, and not names."""
    records = getattr(getattr(value, "dtype", None), "names", None)
    keys = list(records or getattr(value, "columns", value.keys() if hasattr(value, "keys") else ()))
    return keys if any(isinstance(key, str) for key in keys) else []


def feature_order(
    found: Sequence[str], wanted: Sequence[str], *, renamed: bool = False, owner: str = "The policy takes"
) -> list[int]:
    """Where each of ``wanted`` is in ``found``. If they were ``renamed``, new names count by their place."""
    # From strict to loose: as written, in any spelling, and in any group.
    spellings: tuple[Callable[[str], str], ...] = (str, plain, lambda name: plain(name.rpartition("/")[2]))
    for spelling in spellings:
        have, need = list(map(spelling, found)), list(map(spelling, wanted))
        counts, places = Counter(have), {name: place for place, name in enumerate(have)}
        if len(set(need)) == len(need) and all(counts[name] == 1 for name in need):
            return [places[name] for name in need]
    numbers, others = (["".join(re.findall(r"\d+$", name)) for name in names] for names in (need, have))
    numbered = all(numbers) and len(set(numbers)) == len(numbers) and numbers == others
    unmoved = len(have) == len(need) and all(a == b or a not in need for a, b in zip(have, need, strict=True))
    if unmoved and (renamed or numbered):  # Such as obs_0, obs_1 and state_0, state_1.
        return list(range(len(found)))
    lacking = [name for name, spelt in zip(wanted, need, strict=True) if spelt not in counts]
    missing = f"Missing: {listing(lacking)}. " if lacking else ""
    raise DatasetError(
        f"{missing}{owner} the features {listing(wanted, 40)}, but these are {listing(found, 40)}. "
        "Rename the columns, or list a file's in that order with --field observation=NAME,NAME."
    )


def _by_name(leaf: Leaf, value: Any) -> Array:
    """Named columns in the leaf's order and codes. Where either side has no names, they count by their place."""
    wanted, dtype = [feature.name for feature in leaf.features], leaf.dtype
    if isinstance(value, Stored):
        features, rows = value.leaf.features, value.rows
        if not (features and wanted) or features == leaf.features:
            return rows
        order = feature_order([feature.name for feature in features], wanted, renamed=value.renamed)
        dtype = "float64" if rows.dtype == np.float64 and dtype == "float32" else dtype  # A rule may need it.
        columns = [features[place].decode(rows.reshape(len(rows), len(features))[:, place]) for place in order]
    elif leaf.features == (CONSTANT,) and hasattr(value, "columns"):
        return np.zeros((len(value), 1), leaf.dtype)
    elif wanted and (found := column_names(value)):
        order = feature_order(list(map(str, found)), wanted)
        columns = [Cells.of(str(found[place]), value[found[place]]) for place in order]
    elif (array := as_array(value)).dtype.kind in "OU" and wanted and array.shape[-1:] == (len(wanted),):
        columns = [Cells.of(name, array[..., place]) for place, name in enumerate(wanted)]
    else:
        return array
    encoded = [feature.encode(cells) for feature, cells in zip(leaf.features, columns, strict=True)]
    if len({column.shape for column in encoded}) > 1:
        raise DatasetError(f"The columns {listing(wanted)} must each hold one value a row, and as many rows.")
    with np.errstate(over="ignore"):  # What is too large becomes infinite, and is refused.
        return np.stack(encoded, axis=-1, dtype=dtype if dtype.startswith("float") else None)


def _refusal(leaf: Leaf, array: Array, bad: Array, rule: str) -> DatasetError:
    place = np.argwhere(bad)[0].tolist()
    found = f"{leaf.label} holds {array[tuple(place)].item()} at index {place}"
    if leaf.features and len(place) == len(leaf.shape) + 1:
        found += f" ({leaf.features[place[-1] if leaf.shape else 0].name}, row {place[0]:,})"
    return DatasetError(f"{found}, which is not {rule}. Correct it, or leave the row out.")


def frozen(value: Any) -> Any:
    """JSON's lists as tuples."""
    if isinstance(value, dict):
        return {name: frozen(item) for name, item in value.items()}
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def _as_seconds(cells: Cells) -> Array:
    values = cells.numbers()
    known = values[~np.isnan(values)]
    if len(known) and any(((low < known) & (known < high)).all() for low, high in ((1e4, 6e4), (1.9e7, 2.1e7))):
        raise DatasetError(
            f"{cells.name} held dates in training, and now holds numbers such as {known[0]:.0f}, which are no seconds "
            "since 1970. Write them as dates, as in 2024-01-31."
        )
    return values
