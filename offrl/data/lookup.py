"""Any column of a log by its name, whether or not it plays a role.

A step is known by the row of its observation, which no selection, sample or alignment changes.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offrl.data.cells import Array, Cells
from offrl.data.contents import Contents
from offrl.data.expressions import Expression
from offrl.data.limits import MAX_MAGNITUDE
from offrl.data.log import Extras
from offrl.data.names import FLAG_ROLES, LABEL_ROLES, MissingFieldError, listing, plain
from offrl.data.schema import Feature, Leaf
from offrl.data.store import Indices, Store
from offrl.errors import ConfigError, DatasetError

logger = logging.getLogger(__name__)

MOST_NUMBERED = 2_048  # The longest vector without names whose columns may be named by their place.


class Part(NamedTuple):
    """One file's share of the steps."""

    extras: Extras
    rows: Indices  # [S], in the file.
    reward_rows: Indices  # [S]


@dataclass(frozen=True, eq=False)
class Lookup:
    contents: Contents  # As it was read.
    parts: tuple[Part, ...] = ()
    _checked: set[str] = field(default_factory=set)  # Expressions whose labels have been looked for.

    def amounts(self, expression: str, store: Store, *, strict: bool) -> NDArray[np.float64]:
        """See ``Dataset.amounts``."""
        text = expression.strip()
        parsed = Expression.parse(f"`{text}`" if self._matches(text) else text, self.names)
        steps = self._steps[store.rows]
        columns = {name: self._cells(name, outcome=True) for name in parsed.columns.values()}
        unknown: list[str] = []
        values = np.broadcast_to(parsed.evaluate(columns.__getitem__, unknown), len(self.contents.file_rows))[steps]
        if unknown and strict:
            raise ConfigError(unknown[0])
        if (faulty := ~(np.abs(values) <= MAX_MAGNITUDE)).any():
            raise DatasetError(
                f"{text} is infinite, huge or undefined in {faulty.sum():,} rows; the first is row "
                f"{self.contents.file_rows[steps[faulty]].min():,}. Correct those rows, and do not divide by 0."
            )
        for name in parsed.summed:
            if empty := np.count_nonzero(columns[name].empty_rows[steps]):
                logger.warning("%s is empty in %s of %s rows, which count as 0.", name, f"{empty:,}", f"{len(steps):,}")
        if text not in self._checked:
            self._checked.add(text)
            for doubt in unknown:
                logger.warning("%s", doubt)
        return values

    def cells(self, column: str, rows: Indices) -> Cells:
        """A column at the steps whose observations are in those rows, under the log's own name for it."""
        if len(found := self._matches(column.strip().strip("`"))) != 1:
            close = found or get_close_matches(column, self.names, 1)
            raise MissingFieldError(
                f"There is no column {column!r}.{f' Did you mean {close[0]!r}?' if close else ''} "
                f"The columns are {listing(self.names, 40)}."
            )
        cells = self._cells(found[0], outcome=False)
        return replace(cells, values=cells.values[self._steps[rows]])

    def follows_decision(self, name: str) -> bool:
        """Whether the column has a role that is filled in with the decision or after it."""
        schema = self.contents.schema
        if name in self._held:
            return name not in self.features
        role, reward = self._role(self._extras[name]), dict(schema.pins).get("reward", name)
        return role.startswith(("action", "next_")) or role in FLAG_ROLES or (role == "reward" and reward == name)

    @cached_property
    def names(self) -> list[str]:
        return list({**self._extras, **self._held})

    def _matches(self, name: str) -> list[str]:
        if not name:
            raise ConfigError(f"A column's name or an expression is empty. The columns are {listing(self.names, 40)}.")
        if name in self.names:
            return [name]
        spelt = name.replace(" ", "").replace("_", "").isalnum()  # Or else -cost would be taken for cost.
        return [x for x in self.names if x.casefold() == name.casefold() or (spelt and plain(x) == plain(name))]

    @cached_property
    def _steps(self) -> Indices:
        """``[R]`` the logged step that each row of observations belongs to."""
        rows = self.contents.logged.rows
        steps = np.zeros(rows.max() + 1, np.int64)
        steps[rows] = np.arange(len(rows))
        return steps

    @cached_property
    def _extras(self) -> dict[str, str]:
        """From each name to its column in every file. ``infos/cost`` is also ``cost``, unless another is too."""
        counts = Counter(name for part in self.parts for name in part.extras.names)
        names = [name for name, count in counts.items() if count == len(self.parts)]
        tails = Counter(name.rpartition("/")[2] for name in names if not self.contents.is_table)
        short = {tail: name for name in names if tails[tail := name.rpartition("/")[2]] == 1}
        return {name: name for name in names} | short

    @cached_property
    def _held(self) -> dict[str, Callable[[], Cells]]:
        """What the store holds already: the features, and the roles unless a table has columns of their names."""
        logged, schema = self.contents.logged, self.contents.schema
        roles = {"reward": logged.rewards, "terminated": logged.terminated}
        pins = {text: roles[role] for role, text in schema.pins if role in roles and text.isidentifier()}
        held = {name: partial(_numbers, name, values) for name, values in (roles | pins).items()}
        actions = schema.actions.by_column()
        for name, labels in actions.items():
            held[name] = partial(_labels, name, labels, logged.actions)
        if self.contents.is_table:
            held = {name: get for name, get in held.items() if plain(name) not in map(plain, self._extras)}
        elif "action" in held:  # An array cannot be read as the actions and as something else.
            held |= {name: held["action"] for name in self._extras.values() if self._role(name) == "action"}
        return dict(held) | self.features

    @cached_property
    def features(self) -> dict[str, Callable[[], Cells]]:
        logged = self.contents.logged
        return {
            feature.name: partial(_feature, feature, logged.observations[leaf.key], place, logged)
            for leaf in self.contents.schema.leaves
            if leaf.features or leaf.shape  # A single number goes by its array's name.
            for place, feature in enumerate(column_features(leaf))
        }

    def _role(self, name: str) -> str:
        uses = self.contents.uses
        paths = [name] if name in uses else [x for x in uses if f"/{x.rstrip('_-*')}".endswith(f"/{name}")]
        return uses[paths[0]].role if paths else "unused"

    def _cells(self, name: str, *, outcome: bool) -> Cells:
        """At every logged step. As an ``outcome``, it is read where the step's reward is."""
        if name in self._held:
            return self._held[name]()
        name = self._extras[name]
        outcome = outcome and self._role(name) not in ("action", "observation", *LABEL_ROLES)
        each = [part.extras.cells(name, part.rows, part.reward_rows if outcome else None) for part in self.parts]
        if len(each) == 1:
            return each[0]
        if any(cells.text_rows.any() or (cells.words and cells.point != ",") for cells in each):
            return Cells.of(name, np.concatenate([cells.text() for cells in each]))
        return Cells(name, np.concatenate([cells.numbers() for cells in each]), kind=each[0].kind)


def column_features(leaf: Leaf) -> Sequence[Feature]:
    """The named features. A vector without names has ``observation_0`` and so on, and an image has none."""
    stem, size = "_".join(leaf.key) or "observation", math.prod(leaf.shape)
    numbered = range(size if len(leaf.shape) < 2 and size <= MOST_NUMBERED else 0)
    return leaf.features or [Feature(name=f"{stem}_{place}" if leaf.shape else stem) for place in numbered]


def as_written(values: Array) -> Array:
    """The doubles that the table's digits stand for, so that ``price >= 1.99`` holds where the table says 1.99."""
    if values.dtype != np.float32:
        return values
    distinct, index = np.unique(values, return_inverse=True)
    return np.asarray(distinct.astype(str).astype(np.float64)[index])


def _numbers(name: str, values: Array) -> Cells:
    return Cells(name, as_written(values))


def _labels(name: str, labels: Array, actions: Indices) -> Cells:
    cells = Cells.of(name, labels)
    return replace(cells, values=cells.values[actions])


def _feature(feature: Feature, leaf: Array, place: int, store: Store) -> Cells:
    values = leaf.reshape(len(leaf), -1)[store.rows, place]
    if feature.levels:
        return Cells(feature.name, values.astype(np.int32), feature.levels, kind="code" * (feature.kind == "code"))
    return feature.decode(as_written(values))
