"""What a log says of its steps that the policy does not see: their time, confounders, clusters, weights and so on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from offrl.data import dates
from offrl.data.cells import Array, Cells, filled, folded, level_key, parse_number
from offrl.data.dates import DAY
from offrl.data.limits import MAX_MAGNITUDE
from offrl.data.names import listing
from offrl.data.schema import Key
from offrl.data.store import Floats, Indices, Store
from offrl.errors import ConfigError, DatasetError


@dataclass(frozen=True, eq=False)
class Context:
    """A step is known by the row of its observation, which no selection, sample or alignment changes."""

    columns: Mapping[Key, Cells]  # By role and name, at each step as it was read.
    steps: Indices  # [R + 1], the step that each row belongs to. A final observation goes with the step before it.

    @classmethod
    def of(cls, arrays: Mapping[Key, Array], logged: Store, file_rows: Indices) -> "Context":
        columns = {key: Cells.of(key[1], array) for key, array in arrays.items()}
        if len(gammas := [name for role, name in columns if role == "gamma"]) > 1:
            raise ConfigError(f"A step has one discount, but --field gamma names {listing(gammas)}. Choose one.")
        steps = np.zeros(logged.rows.max() + 2, np.int64)
        steps[logged.first_rows + logged.lengths] = logged.offsets[1:] - 1
        steps[logged.rows] = np.arange(len(logged.actions))
        for (role, _), cells in columns.items():
            _check(role, cells, logged, file_rows)
        return cls(columns, steps)

    def at(self, role: str, rows: Indices) -> list[Cells]:
        """That role's columns at those rows."""
        chosen = (cells for key, cells in self.columns.items() if key[0] == role)
        return [replace(cells, values=cells.values[self.steps[rows]]) for cells in chosen]

    def names(self, role: str) -> list[str]:
        return [key[1] for key in self.columns if key[0] == role]

    @property
    def dated(self) -> bool:
        """Whether the times are seconds since 1970."""
        return any(key[0] == "time" and cells.kind == "time" for key, cells in self.columns.items())

    def times(self, rows: Indices) -> Floats | None:
        """Numbers that rise with time. A row without a time is taken to be as old as any."""
        if not (names := self.names("time")):
            return None
        cells = self.columns["time", names[0]]
        times = (cells.ranks if cells.words else cells.values).astype(np.float64)
        return np.where(np.isnan(times), np.nanmin(times), times)[self.steps[rows]]

    def gaps(self, logged: Store) -> Floats | None:
        """For ``Store.gaps``. No time follows an episode's last step, which gets the usual gap after its action."""
        if not (names := self.names("time")) or (cells := self.columns["time", names[0]]).words:
            return None
        gaps = np.diff(cells.values.astype(np.float64), append=np.nan) / (DAY if self.dated else 1)
        lasts = logged.offsets[1:] - 1
        gaps[lasts] = np.nan
        known = gaps >= 0
        totals, counts = (np.bincount(logged.actions, x) for x in (np.where(known, gaps, 0), known))
        usual = np.where(counts > 0, totals / np.maximum(counts, 1), totals.sum() / max(counts.sum(), 1))
        gaps[lasts] = usual[logged.actions[lasts]]
        return gaps

    def gammas(self) -> Floats | None:
        """For ``Store.gammas``. A cell may be empty where no step follows."""
        if not (names := self.names("gamma")):
            return None
        gammas = self.columns["gamma", names[0]].numbers().astype(np.float64)
        return np.where(np.isnan(gammas), np.nanmean(gammas), gammas)

    def moment(self, text: object) -> float:
        """The time that the user wrote, on the scale of ``times``."""
        if not (names := self.names("time")):
            raise ConfigError("--since needs to know when each decision was made. Give --field time=NAME.")
        cells, word = self.columns["time", names[0]], str(text).strip()
        if cells.words:
            found = {rank for rank, x in zip(cells.ranks, cells.text(), strict=True) if folded(x) == folded(word)}
        elif cells.kind == "time":
            found = {seconds[0] for seconds in (dates.readings([word], [dates.ISO]) or dates.readings([word])).values()}
        else:
            found = {number for number in [parse_number(word)] if number == number}
        if len(found) != 1:
            example = cells.take(np.flatnonzero(~cells.empty_rows)[:1]).text()[0]
            raise ConfigError(f"--since {word} does not name one time of {cells.name}. Write it as in {example}.")
        return float(found.pop())

    def label(self, moment: float) -> str | float:
        """A time of ``times`` as the log writes it, or as an ISO date."""
        cells = self.columns["time", self.names("time")[0]]
        if cells.words:
            return str(cells.text()[(cells.ranks == moment).argmax()])
        if cells.kind == "time":
            return str(replace(cells, values=np.array([moment])).text()[0])
        return int(moment) if moment.is_integer() else moment

    def clusters(self, firsts: Indices) -> Indices:
        """Of the episodes that start at those rows, numbered as they first occur. Without any, each is its own."""
        clusters = np.zeros(len(firsts), np.int64)
        if not (columns := self.at("cluster", firsts)):
            return np.arange(len(firsts))
        for cells in columns:
            _, places, clusters = np.unique(
                clusters * len(firsts) + codes(cells), return_index=True, return_inverse=True
            )
        return places.argsort().argsort()[clusters]

    def weights(self, firsts: Indices) -> Floats:
        """How much each of the episodes that start at those rows counts. Their mean is 1."""
        columns = self.at("weight", firsts)
        weights = columns[0].numbers().astype(np.float64) if columns else np.ones(len(firsts))
        return np.asarray(weights / weights.mean())


NO_CONTEXT = Context({}, np.empty(0, np.int64))


def codes(cells: Cells) -> Indices:
    """From 0, the same for the spellings of one label."""
    keys = cells.by_row([level_key(word) for word in cells.words], object) if cells.words else cells.values
    return Cells.of("", keys).ranks


def _check(role: str, cells: Cells, logged: Store, file_rows: Indices) -> None:
    name = f"The {role} {cells.name}"
    if role == "cluster":
        filled(cells.take(file_rows.argsort()))
    if role in ("weight", "confounder") and not (role == "confounder" and cells.words):
        values = cells.numbers()
        faulty = (np.abs(values) > MAX_MAGNITUDE) | (~(values > 0) & (role == "weight"))
        if faulty.any():
            raise DatasetError(
                f"{name} must be a finite number{' above 0' * (role == 'weight')}, but is {values[faulty][0]} at row "
                f"{file_rows[faulty][0]:,}. Correct it, or remove that episode."
            )
    if role == "gamma":
        values, last = cells.numbers(), np.append(logged.steps[1:], 0) == 0
        faulty = ~((values >= 0) & (values <= 1)) & ~(np.isnan(values) & last & ~np.isnan(values).all())
        if faulty.any():
            raise DatasetError(
                f"{name} must be a discount from 0 to 1, but is {values[faulty][0]} at row {file_rows[faulty][0]:,}. "
                "Correct it. For a discount by the time that passes, give --per instead."
            )
    if role in ("weight", "cluster"):
        each = codes(cells)
        if len(changes := np.flatnonzero((each != np.roll(each, 1)) & (logged.steps > 0))):
            both = listing(cells.take(np.array([changes[0] - 1, changes[0]])).text())
            raise DatasetError(
                f"{name} changes within an episode ({both}), at row {file_rows[changes[0]]:,}. An episode has one "
                f"{role}: repeat that of its first row, or leave the column out with --field {role}=."
            )
