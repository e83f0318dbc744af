"""The episodes of a log's files, or of a large table's parts, gathered as they are read."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from offrl.data.cache import Scratch
from offrl.data.cells import Array, Cells
from offrl.data.columns import Column
from offrl.data.dataset import Dataset
from offrl.data.episodes.labels import Taken
from offrl.data.episodes.merge import merge
from offrl.data.episodes.steps import Episodes
from offrl.data.log import Extras, Log
from offrl.data.lookup import Part
from offrl.data.store import Indices, Store
from offrl.data.tables.layout import ExtraColumns
from offrl.data.tables.table import Table
from offrl.errors import DatasetError

Holder = TypeVar("Holder", Dataset, Store, Episodes, Taken)

_ROW = re.compile(r"\b([Rr]ow) (\d+(?:,\d{3})*)(?: \(episode [\d,]+, step [\d,]+\))?")
_NUMBER = re.compile(r"\d[\d,.]*")


class Pieces:
    """With ``on_disk``, memory holds only the part that is being read, and the merged arrays are mapped."""

    def __init__(self, *, on_disk: bool) -> None:
        self.episodes: list[Episodes] = []
        self.shares: list[Part] = []
        self._on_disk, self._passing, self._lasting = on_disk, Scratch(), Scratch()
        self._names: list[Path] = []
        self._places: list[Indices] = []
        self._said: set[tuple[Path, str]] = set()

    def add(self, paths: list[Path], origin: Any, log: Log, part: Episodes, extras: Extras) -> None:
        share = Part(extras, part.file_rows, part.reward_rows)
        self._names += paths[:1]
        if isinstance(origin, Table) and origin.rows is not None:
            self._places.append(origin.before + origin.rows[_first_rows(log, part)])
            warnings = tuple(_renumbered(text, origin.rows) for text in part.warnings)
            part = replace(part, file_rows=origin.rows[part.file_rows], warnings=warnings)
        if self._on_disk:
            assert isinstance(extras, ExtraColumns)
            share = Part(_MappedColumns.of(extras.table, self._lasting), *map(self._lasting.kept, share[1:]))
            part = _moved(replace(part, warnings=self._new(paths[0], part.warnings)), self._passing)
        self.episodes.append(part)
        self.shares.append(share)

    def merged(self, warnings: Sequence[str]) -> Episodes:
        """With those ``warnings`` first. The pieces are given up."""
        parts, self.episodes, self._passing = self.episodes, [], Scratch()
        if self._on_disk:
            whole = merge(parts, self._names, self._lasting.joined)
            whole = replace(whole, observations=_mapped(whole, self._lasting))
        else:
            whole = merge(parts, self._names) if len(parts) > 1 else parts[0]
        return replace(whole, warnings=(*warnings, *whole.warnings))

    def in_order(self, data: Dataset) -> Dataset:
        """With its episodes as they come when the table is read at once."""
        if not self._on_disk:
            return data
        order = np.concatenate(self._places).argsort(kind="stable")
        data = data.take(order, data.logged.lengths[order])
        return _with_arrays(replace(data, logged=_with_arrays(data.logged, self._lasting)), self._lasting)

    def _new(self, path: Path, warnings: Sequence[str]) -> tuple[str, ...]:
        """Without those that an earlier part gave, with other figures."""
        new = tuple(text for text in warnings if (path, _NUMBER.sub("", text)) not in self._said)
        self._said |= {(path, _NUMBER.sub("", text)) for text in new}
        return new


@contextmanager
def renumbering(origin: Any) -> Iterator[None]:
    """An error about some of a table's rows names them as the file has them."""
    try:
        yield
    except DatasetError as error:
        if isinstance(origin, Table) and origin.rows is not None:
            raise type(error)(_renumbered(str(error), origin.rows)) from error.__cause__
        raise


def _renumbered(text: str, rows: Indices) -> str:
    def named(match: re.Match[str]) -> str:
        row = int(match[2].replace(",", ""))
        return f"{match[1]} {rows[row]:,}" if row < len(rows) else match[0]

    return _ROW.sub(named, text)


def _first_rows(log: Log, part: Episodes) -> Indices:
    """What the episodes are in the order of: the first row with their id or, where ids are used again, their own."""
    own = np.minimum.reduceat(part.file_rows, part.lengths.cumsum() - part.lengths)
    if ("episode",) not in log.fields:
        return own
    _, firsts, ids = np.unique(log.fields["episode",].read(), return_index=True, return_inverse=True)
    return firsts[ids[own]] if (np.diff(firsts[ids[own]]) >= 0).all() else own


def _with_arrays(holder: Holder, scratch: Scratch) -> Holder:
    arrays: dict[str, Any] = {name: scratch.kept(x) for name, x in vars(holder).items() if isinstance(x, np.ndarray)}
    return replace(holder, **arrays)


def _mapped(part: Episodes, scratch: Scratch) -> dict[Any, Column]:
    return {
        key: replace(Column.of(x.name, scratch.mapped(x)), features=x.features) for key, x in part.observations.items()
    }


def _moved(part: Episodes, scratch: Scratch) -> Episodes:
    return replace(
        _with_arrays(part, scratch),
        observations=_mapped(part, scratch),
        actions=_with_arrays(part.actions, scratch),
        context={key: scratch.kept(x) for key, x in part.context.items()},
        kept={name: scratch.kept(x) for name, x in part.kept.items()},
    )


@dataclass(frozen=True, eq=False)
class _MappedColumns:
    """``ExtraColumns`` on the disk. A column of ids has as many words as episodes, so those go there too."""

    table: Table
    words: Mapping[str, Array]  # As JSON.

    @classmethod
    def of(cls, table: Table, scratch: Scratch) -> "_MappedColumns":
        columns = {name: replace(x, values=scratch.kept(x.values), words=None) for name, x in table.columns.items()}
        words = {name: json.dumps(x.words).encode() for name, x in table.columns.items() if x.words is not None}
        stored = {name: scratch.kept(np.frombuffer(text, np.uint8)) for name, text in words.items()}
        return cls(replace(table, columns=columns, rows=None), stored)

    @property
    def names(self) -> list[str]:
        return list(self.table.columns)

    def cells(self, name: str, rows: Indices, outcome_rows: Indices | None) -> Cells:
        words = tuple(json.loads(self.words[name].tobytes())) if name in self.words else None
        table = replace(self.table, columns={name: replace(self.table.columns[name], words=words)})
        return ExtraColumns(table).cells(name, rows, outcome_rows)
