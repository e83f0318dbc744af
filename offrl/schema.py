"""What a log's observations and actions are. A dataset infers it, a run stores it, and later input is aligned to it.

It needs torch only for its specs, so reading a clean file does not wait for torch.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from offrl.errors import DatasetError
from offrl.names import listing, plain

if TYPE_CHECKING:
    from offrl.specs import CompositeSpec, TensorSpec

Array = NDArray[Any]
Key = tuple[str, ...]
"""The path to one leaf of an observation. A plain array has the single leaf ``()``."""


@dataclass(frozen=True, kw_only=True)
class Feature:
    """One named column of a vector."""

    name: str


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

    @property
    def label(self) -> str:
        return "/".join(("observation", *self.key))

    @cached_property
    def spec(self) -> "TensorSpec":
        from offrl.specs import BoundedTensorSpec, DiscreteTensorSpec, UnboundedContinuousTensorSpec

        if self.states is not None:
            return DiscreteTensorSpec(self.states)
        if self.dtype in ("bool", "uint8"):
            return BoundedTensorSpec(0, 1 if self.dtype == "bool" else 255, self.shape, dtype=self.dtype)
        return UnboundedContinuousTensorSpec(self.shape, dtype=self.dtype)


@dataclass(frozen=True, kw_only=True)
class Actions:
    """The choices. Inside offrl they are always numbered from 0."""

    count: int
    base: int = 0  # The log's own number for the first.
    names: tuple[str, ...] | None = None

    @property
    def titles(self) -> tuple[str, ...]:
        """What a person calls each."""
        return self.names or tuple(str(self.base + index) for index in range(self.count))

    def numbers_of(self, found: "Actions") -> NDArray[np.int64]:
        """For each of another log's actions, its number here."""
        if found.names and not self.names:
            raise DatasetError("The log names its actions, and the policy's log numbered them. Number them alike.")
        if found.names and self.names:
            known = {name.casefold(): index for index, name in enumerate(self.names)}
            if unknown := [name for name in found.names if name.casefold() not in known]:
                raise DatasetError(
                    f"The log takes the action {unknown[0]!r}, but the policy knows only "
                    f"{listing(map(repr, self.names))}. Give a log with those actions."
                )
            return np.array([known[name.casefold()] for name in found.names])
        if found.base != self.base:
            raise DatasetError(
                f"The policy numbers its actions from {self.base}, but the log was read as numbering them "
                f"from {found.base}. If they are the same actions, give --action-base {self.base}."
            )
        if found.count > self.count:
            raise DatasetError(
                f"The policy has {self.count} actions, but the log has {found.count}. Give a log of the "
                f"task that it was trained on, or train with --num-actions {found.count}."
            )
        return np.arange(found.count)


@dataclass(frozen=True, kw_only=True)
class Schema:
    """Frozen, and made of JSON values."""

    leaves: tuple[Leaf, ...]
    actions: Actions
    masked: bool = False  # Whether the log says which actions were allowed.

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Schema":
        leaves = [leaf | {"features": [Feature(**frozen(f)) for f in leaf["features"]]} for leaf in values["leaves"]]
        parts = {"leaves": [Leaf(**frozen(leaf)) for leaf in leaves], "actions": Actions(**frozen(values["actions"]))}
        return cls(**frozen({**values, **parts}))

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(feature.name for leaf in self.leaves for feature in leaf.features)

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
    unchecked = array.dtype.kind == "f" and not isinstance(value, Stored)
    if unchecked and (bad := ~(np.abs(array) <= np.finfo(np.float32).max)).any():
        raise _refusal(leaf, array, bad, "a finite float32 number")
    return array


def as_array(value: Any) -> Array:
    """An array from a tensor, a list or anything else. It holds objects if that is no block of numbers."""
    if hasattr(value, "detach") and hasattr(value, "itemsize"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value  # NumPy has no bfloat16.
    try:
        return np.asarray(value)
    except (TypeError, ValueError):
        return np.empty((), object)


def column_names(value: Any) -> list[str]:
    """Those of a frame, a series, a dict or a record array. None if any of them is not text."""
    records = getattr(getattr(value, "dtype", None), "names", None)
    names = list(records or getattr(value, "columns", value.keys() if hasattr(value, "keys") else ()))
    return names if all(isinstance(name, str) for name in names) else []


def feature_order(found: Sequence[str], wanted: Sequence[str], *, renamed: bool = False) -> list[int]:
    """Where each of ``wanted`` is in ``found``. If they were ``renamed``, new names count by their place."""
    # From strict to loose: as written, in any spelling, and in any group.
    spellings: tuple[Callable[[str], str], ...] = (str, plain, lambda name: plain(name.rpartition("/")[2]))
    for spell in spellings:
        have, need = list(map(spell, found)), list(map(spell, wanted))
        counts, places = Counter(have), {name: place for place, name in enumerate(have)}
        if len(set(need)) == len(need) and all(counts[name] == 1 for name in need):
            return [places[name] for name in need]
    numbers, others = (["".join(re.findall(r"\d+$", name)) for name in names] for names in (need, have))
    numbered = all(numbers) and len(set(numbers)) == len(numbers) and numbers == others
    unmoved = len(have) == len(need) and all(a == b or a not in need for a, b in zip(have, need, strict=True))
    if unmoved and (renamed or numbered):  # Such as obs_0, obs_1 and state_0, state_1.
        return list(range(len(found)))
    raise DatasetError(
        f"The policy takes the features {listing(wanted, 40)}, but these are {listing(found, 40)}. "
        "Rename the columns, or list a file's in the policy's order with --field observation=NAME,NAME."
    )


def _by_name(leaf: Leaf, value: Any) -> Array:
    """Named columns in the leaf's order. Where either side has no names, they count by their place."""
    wanted = [feature.name for feature in leaf.features]
    if isinstance(value, Stored):
        found = [feature.name for feature in value.leaf.features]
        order = feature_order(found, wanted, renamed=value.renamed) if found and wanted else []
        return value.rows if order in ([], list(range(len(found)))) else value.rows.take(order, axis=-1)
    if wanted and (found := column_names(value)):
        return np.stack([as_array(value[found[place]]) for place in feature_order(found, wanted)], axis=-1)
    return as_array(value)


def _refusal(leaf: Leaf, array: Array, bad: Array, rule: str) -> DatasetError:
    place = np.argwhere(bad)[0].tolist()
    return DatasetError(f"{leaf.label} holds {array[tuple(place)].item()} at index {place}, which is not {rule}.")


def frozen(value: Any) -> Any:
    """JSON's lists as tuples."""
    if isinstance(value, dict):
        return {name: frozen(item) for name, item in value.items()}
    return tuple(map(frozen, value)) if isinstance(value, list) else value
