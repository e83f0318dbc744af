"""The arrays of an HDF5 log that play no role. Each is read when it is asked for, as the layout reads a reward."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from offrl.data.cells import Array, Cells
from offrl.data.hdf5.files import HDF5_ERRORS, Files
from offrl.data.hdf5.groups import Group, open_root
from offrl.data.layouts import frames
from offrl.data.layouts.recognition import read_log
from offrl.data.limits import MAX_COLUMNS
from offrl.data.log import Log
from offrl.data.names import natural
from offrl.data.store import Indices
from offrl.errors import DatasetError


@dataclass(frozen=True, eq=False)
class ExtraArrays:
    path: Path
    field: Mapping[str, str]
    actions: str  # Their path, with a * for an episode's number.
    written: int  # When the file was last changed, as it was loaded.

    @property
    def group(self) -> str:
        return self.actions.rpartition("/")[0]

    @cached_property
    def names(self) -> list[str]:
        """Paths from the group of the actions, without any episode's number."""
        numbered = r"|[_-]?\d+$" * self.actions.endswith("*")
        around = re.compile("^" + re.escape(self.group).replace(r"\*", r"\d+") + "/" + numbered)
        return list(dict.fromkeys(around.sub("", name) for name in array_names(self.path)))

    def cells(self, name: str, rows: Indices, outcome_rows: Indices | None) -> Cells:
        if not self.path.exists() or self.path.stat().st_mtime_ns != self.written:
            raise DatasetError(f"{self.path} has changed since it was loaded. Load it again.")
        with Files() as files:
            root = open_root(files, self.path, self.path.parent)
            # As an observation, it may have one more row in each episode.
            if not (found := self._read_as(root, "reward", name) or self._read_as(root, "observation", name)):
                raise DatasetError(f"{self.path}: {name} does not hold one value for each step. Name one that does.")
        log, values = found
        at = rows if outcome_rows is None else outcome_rows
        if log.file_rows is not None:
            order = log.file_rows.argsort()
            at = order[log.file_rows[order].searchsorted(at)]
        if len(values) > len(log):  # What a step led to lies beside the next observation.
            at = log.observation_rows(at) + (outcome_rows is not None)
        return Cells.of(name, values[at])

    def _read_as(self, root: Group, role: str, name: str) -> tuple[Log, Array] | None:
        chosen = any(text.startswith(f"{self.group}/") for text in self.field.values())  # Among several logs.
        with suppress(DatasetError, IndexError, *HDF5_ERRORS):
            log = read_log(root, {**self.field, role: f"{self.group}/" * chosen + name})
            spare = (role == "observation" and log.trailing) * (1 if log.runs is None else len(log.runs))
            column = log.fields.get((role,))
            # Some layouts read what they always do, whatever is asked for.
            asked = column and starred(column.name).rstrip("_-*").endswith(starred(name).rstrip("_-*"))
            if column and asked and column.shape in ((len(log) + spare,), (len(log) + spare, 1)):
                return log, column.read().ravel()
        return None


def array_names(path: Path) -> list[str]:
    with Files() as files:
        try:
            return list(_arrays(open_root(files, path, path.parent), set()))
        except HDF5_ERRORS:  # What is not used may be damaged, or be a link that is not followed.
            return []


def starred(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _arrays(group: Group, seen: set[Group]) -> Iterator[str]:
    seen.add(group)
    if group.text("pandas_type") in frames.LAYOUTS:
        yield from frames.frame_columns(group)
        return
    names = sorted(group.names, key=natural)
    if len(names) > 1_000:  # One episode stands for all.
        names = list({starred(name): name for name in names}.values())[:MAX_COLUMNS]
    for name in names:
        if group.is_group(name):
            yield from () if (inner := group.group(name)) in seen else _arrays(inner, seen)
        elif group.is_records(name):
            yield from frames.record_columns(group.column(name))
        else:
            yield f"{group.name}/{name}".lstrip("/")
