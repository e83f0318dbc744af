"""What a layout makes of a file, and the checked reading of its fields.

Two extremes prove most fields clean. Only a faulty one goes to its spec, which counts and locates the faults.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn, Protocol

import numpy as np

from offrl.data.actions import Labels
from offrl.data.cells import Array, Cells
from offrl.data.columns import Column, as_text
from offrl.data.expressions import Expression
from offrl.data.limits import MAX_MAGNITUDE
from offrl.data.names import FLAG_ROLES
from offrl.data.schema import Feature, Key
from offrl.data.store import Flags, Indices
from offrl.errors import DatasetError

Fields = dict[Key, Column]
"""Each key is a role, followed for observations by the path to a leaf."""

CONTINUOUS = "offrl learns discrete actions: bin continuous ones into a few numbered choices first."
SEVERAL_PARTS = (
    "An action with several parts is not one discrete action: combine the parts into one number, "
    "for example with numpy.ravel_multi_index, or make them columns of a table and give --field action=NAME,NAME."
)
MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null")
_ROW = re.compile(r"(?<=, at )row (\d+(?:,\d{3})*)")


class Use(NamedTuple):
    role: str  # Or "unused".
    reason: str


class Extras(Protocol):
    """What one file holds beside its features."""

    @property
    def names(self) -> list[str]: ...

    def cells(self, name: str, rows: Indices, outcome_rows: Indices | None) -> Cells:
        """At the steps in those rows of the file or, given ``outcome_rows``, what those steps led to."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Log:
    """Unchecked fields in runs. A run is an episode's group, an environment's column or a whole flat file."""

    layout: str
    fields: Fields
    runs: Indices | None = None  # The rows in each run, if there are several.
    episodic: bool = False  # Runs are episodes, so it is no surprise if one ends without a flag.
    trailing: bool = False  # Observations and masks have one more row at the end of each run.
    padded: bool = False  # The last row of each run holds an observation and no step.
    arrival: bool = False  # Unless the user says otherwise, rewards and flags lie one row after their action.
    settled: bool = False  # The layout leaves no doubt about resets and the alignment of rewards.
    file_rows: Indices | None = None  # Where each row was in the file, if rows have moved.
    dropped: Flags | None = None  # Rows that are yet to be left out.
    num_actions: int | None = None
    action_base: int | None = None  # The number that the first action has in the field.
    renumbered_from: int | None = None  # The number that it had in the file that this one was converted from.
    action_labels: Labels | None = None  # If the field holds places among them.
    action_columns: tuple[str, ...] = ("action",)
    features: tuple[Feature, ...] = ()  # Where the observation is a vector of named columns.
    num_states: Mapping[Key, int] = field(default_factory=dict)
    env_id: str | None = None
    env_setup: str | None = None  # JSON: its kwargs, and any max_episode_steps and additional_wrappers.
    # For a table: what each column is used for, the --field options that say the same, and which were guessed.
    # A file that was converted from one has only the pins and the formats.
    uses: Mapping[str, Use] = field(default_factory=dict)
    pins: Mapping[str, str] = field(default_factory=dict)
    formats: Mapping[str, str] = field(default_factory=dict)
    guessed: tuple[str, ...] = ()
    asks: bool = False  # Whether its roles are still open to question.
    reward: Expression | None = None
    extras: Extras | None = None
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.fields["action",])

    @property
    def roles(self) -> set[str]:
        return {key[0] for key in self.fields}

    @property
    def is_table(self) -> bool:
        return bool(self.uses)

    def warned(self, warning: str) -> "Log":
        return replace(self, warnings=(*self.warnings, warning))

    def file_row(self, row: int) -> int:
        return int(row if self.file_rows is None else self.file_rows[row])

    def leaves(self, role: str) -> Fields:
        return {key[1:]: column for key, column in self.fields.items() if key[0] == role}

    def run_ends(self) -> Flags:
        """True on the last row of each run."""
        ends = np.zeros(len(self), np.bool_)
        ends[-1 if self.runs is None else np.cumsum(self.runs) - 1] = True
        return ends

    def observation_rows(self, rows: Indices) -> Indices:
        """Where the observations of those rows are."""
        if self.trailing and self.runs is not None:
            return rows + np.searchsorted(np.cumsum(self.runs), rows, side="right")
        return rows


@dataclass(frozen=True, eq=False)
class Places:
    """Says where a row is, in the file and among the episodes."""

    file_rows: Indices | None = None
    first_rows: Indices | None = None

    def describe(self, row: int) -> str:
        place = f"row {row if self.file_rows is None else self.file_rows[row]:,}"
        if self.first_rows is None:
            return place
        episode = int(np.searchsorted(self.first_rows, row, side="right")) - 1
        return f"{place} (episode {episode:,}, step {row - self.first_rows[episode]:,})"

    def refuse(self, column: Column, remedy: str, low: float, high: float, *, whole: bool = False) -> NoReturn:
        """Raise the spec's account of the values that are not from ``low`` to ``high``."""
        import torch  # Reading a clean file does not wait for it.

        from offrl.specs import BoundedTensorSpec, TensorSpec, UnboundedContinuousTensorSpec
        from offrl.specs.base import SpecError, check_chunks

        specs: list[TensorSpec] = [
            UnboundedContinuousTensorSpec(column.shape[1:], dtype=torch.float64),
            BoundedTensorSpec(low, high, column.shape[1:], dtype=torch.int64 if whole else torch.float64),
        ]
        try:
            for spec in specs:
                check_chunks(spec, column.blocks(), column.name)
        except SpecError as error:
            # The spec counts rows in the order of the episodes, which need not be the file's.
            account = _ROW.sub(lambda row: self.describe(int(row[1].replace(",", ""))), str(error))
            raise DatasetError(f"{account}. {remedy}") from None
        raise DatasetError(f"{column.name}: some values are outside {low}..{high}. {remedy}")

    def check(self, name: str, values: Array, remedy: str, low: float, high: float, *, whole: bool = False) -> None:
        fractions = whole and values.dtype.kind == "f" and (values != np.floor(values)).any()
        if fractions or not within(values, low, high):
            self.refuse(Column.of(name, values), remedy, low, high, whole=whole)


def within(values: Array, low: float = -MAX_MAGNITUDE, high: float = MAX_MAGNITUDE) -> bool:
    """Whether all lie between the bounds, which NaN does not."""
    return not values.size or low <= float(values.min()) <= float(values.max()) <= high


def numbers(column: Column) -> Array:
    if not column.is_numeric:
        example = as_text(column.read(0, 1).ravel()[:1])[:40]
        raise DatasetError(
            f"{column.name} must hold numbers, but holds text or other objects, such as {example!r} at row 0. "
            "Store it as numbers, or choose another field with --field."
        )
    return column.read()


def scalars(column: Column) -> Array:
    """One number a row."""
    if any(size != 1 for size in column.shape[1:]):
        raise DatasetError(
            f"{column.name} must hold one number for each step, but its shape is {column.shape}. "
            "Reduce it to one, or choose another field with --field."
        )
    return numbers(column).reshape(-1)


def flags(column: Column, places: Places, unused: Flags | None = None) -> Flags:
    values = scalars(column)
    if values.dtype.kind == "b":
        return values.view(np.uint8).astype(np.bool_)
    values = values if unused is None else np.where(unused & ~np.isin(values, (0, 1)), 0, values)
    places.check(column.name, values, "A flag must be 0 or 1, and never missing.", 0, 1, whole=True)
    return values.astype(np.bool_)


def end_flags(log: Log) -> Flags:
    """The rows on which any end flag is set."""
    each = [flags(log.fields[role,], Places(log.file_rows)) for role in FLAG_ROLES if (role,) in log.fields]
    return np.asarray(np.any([np.zeros(len(log), np.bool_), *each], axis=0))
