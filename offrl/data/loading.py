"""From what the user named to a dataset: find the files, and take each through the stages."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.cache import Cache
from offrl.data.columns import is_frame
from offrl.data.dataset import Dataset
from offrl.data.episodes.steps import Episodes, cut_episodes
from offrl.data.hdf5.files import HDF5_ERRORS, Files
from offrl.data.hdf5.groups import open_root
from offrl.data.infer.assembly import assemble
from offrl.data.infer.merging import merge
from offrl.data.layouts.bare import read_observations
from offrl.data.layouts.extras import ExtraArrays
from offrl.data.layouts.flat import read_attributes
from offrl.data.layouts.frames import lone_table
from offrl.data.layouts.recognition import read_log
from offrl.data.log import Log
from offrl.data.lookup import Lookup, Part
from offrl.data.options import ReadOptions
from offrl.data.tables.files import read_csv, read_parquet
from offrl.data.tables.joining import joined, names_owners
from offrl.data.tables.reading import table_log
from offrl.data.tables.table import Table, read_frame
from offrl.errors import DatasetError, OffrlError
from offrl.names import join_names, natural
from offrl.schema import Leaf, Schema

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Source = Paths | Any  # Or a data frame, whose libraries are optional.

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".mat", ".jld2")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".parquet", ".pq")


def load_dataset(
    path: Source,
    *,
    num_actions: int | None = None,
    max_episode_steps: int | None = None,
    action_base: int | None = None,
    reward_alignment: str | None = None,
    autoreset: str | None = None,
    field: Mapping[str, str | Sequence[str]] | None = None,
    categorical: Sequence[str] | None = None,
    actions: Sequence[Any] | None = None,
    episode_end: str | None = None,
    one_step: bool | None = None,
) -> Dataset:
    """Read and validate a log of decisions.

    Args:
        path: A file, a folder of shards, a Minari folder or local id, a list of those, or a pandas or Polars frame.
        num_actions: The number of actions, if some were never logged.
        max_episode_steps: The time limit, if the file leaves it unmarked or records it as a termination.
        action_base: The number of the first action, 0 or 1.
        reward_alignment: ``"arrival"`` if rewards and flags lie one row after their action, else ``"step"``.
        autoreset: Whether the row after an episode's end starts the next (``"same_step"``) or holds the
            final observation (``"next_step"``).
        field: The name of the field for each role, such as ``{"reward": "profit"}``. A reward, an end flag or
            an action's probability may be an expression, such as ``"revenue - cost"``.
        categorical: The columns of a table whose numbers are codes.
        actions: The actions' labels in order, logged or not.
        episode_end: Whether an episode's last row is its end (``"terminated"``) or only where the log stops
            (``"truncated"``).
        one_step: Every row is a whole episode.

    Raises:
        DatasetError: The data cannot be read, or is faulty. Doubts are in the result's ``warnings``.
    """
    given: dict[str, Any] = {name: value for name, value in locals().items() if name != "path"}
    return read_dataset(path, ReadOptions(**given))


def read_dataset(
    source: Source,
    options: ReadOptions,
    *,
    like: Schema | None = None,
    keep: Collection[str] | None = None,
    bare: bool = False,
) -> Dataset:
    """``load_dataset``, for the rest of offrl.

    Args:
        like: The schema of an earlier log. A table then gives the same features, each of the same kind.
        keep: Columns of a table to hand on in ``kept``, with those of its episodes and times.
        bare: The rows are only to be scored, and need no actions, rewards or flags. The result's are stand-ins.
    """
    sources = [] if is_frame(source) else find_files(source)
    reader = _Reader(options, keep, bare, like.leaves[0] if like else None, dict(like.pins if like else ()))
    parts: list[Episodes] = []
    shares: list[Part] = []
    with Files() as files:
        for paths, origin in (inputs := reader.inputs(sources) if sources else [([], source)]):
            with _blaming(paths):
                log = reader.log(origin, files)
                if not parts:
                    pins = tuple(log.pins.items())
                    reader.follow(log)
                cache = None if log.is_table else Cache(list(files.touched), (reader.options, origin))
                part = cut_episodes(log, reader.options, cache)
            if bare:  # So that no row needs a next observation.
                part = replace(part, terminated=np.isin(np.arange(len(part.rewards)), np.cumsum(part.lengths) - 1))
            if len(inputs) > 1:  # Observations are read later, all together.
                blamed = {key: replace(x, pick=_blaming(paths)(x.pick)) for key, x in part.observations.items()}
                part = replace(part, observations=blamed)
            parts.append(part)
            shares.append(Part(log.extras or _extra_arrays(paths[0], log, options), part.file_rows, part.reward_rows))
        with _blaming(sources):
            episodes = merge(parts, sources) if len(parts) > 1 else parts[0]
            contents = assemble(episodes, Cache(sources + list(files.touched), options) if files.touched else None)
    contents = replace(contents, schema=replace(contents.schema, pins=pins))
    lookup = Lookup(contents, tuple(shares))
    return Dataset(**vars(contents), sources=tuple(map(str, sources)), options=reader.options, lookup=lookup)


def _extra_arrays(path: Path, log: Log, options: ReadOptions) -> ExtraArrays:
    return ExtraArrays(path, options.field or {}, log.fields["action",].name, path.stat().st_mtime_ns)


@dataclass
class _Reader:
    """The first two stages, for a frame or for each file in turn."""

    options: ReadOptions
    keep: Collection[str] | None
    bare: bool
    leaf: Leaf | None  # Those of the log that a table must be like.
    pinned: Mapping[str, str]

    @property
    def field(self) -> dict[str, str]:
        return {**self.pinned, **(self.options.field or {})}

    def inputs(self, sources: list[Path]) -> list[tuple[list[Path], Any]]:
        """Each file, or one table for all if they continue each other's episodes."""
        if len(sources) > 1 and all(map(is_table, sources)) and names_owners(self.field.get("episode", "")):
            tables = [_blaming([path])(self.table)(path) for path in sources]
            if table := joined(tables, self.field):
                return [(sources, table)]
        return [([path], path) for path in sources]

    def table(self, path: Path) -> Table:
        if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
            return read_parquet(path)
        known = [feature.name for feature in (self.leaf.features if self.leaf else ()) if feature.levels]
        return read_csv(path, self.field, [join_names([name]) for name in (*(self.options.categorical or ()), *known)])

    def log(self, origin: Any, files: Files) -> Log:
        if is_frame(origin):
            return self._table_log(read_frame(origin))
        if isinstance(origin, Table) or is_table(origin):
            return self._table_log(origin if isinstance(origin, Table) else self.table(origin))
        root, field = open_root(files, origin, origin.parent), self.options.field or {}
        if len(root.names) == 1 and (table := lone_table(root, field)):
            owner = root if table[0] == "records" else root.group(root.names[0])
            return read_attributes(self._table_log(Table.of(*table)), owner)
        if self.keep:
            raise DatasetError(f"Only a table has columns to keep, such as {next(iter(self.keep))}.")
        return (read_observations if self.bare else read_log)(root, field)

    def follow(self, first: Log) -> None:
        """Read later tables as the first was read."""
        if first.is_table:
            column = next(iter(first.leaves("observation").values()))
            self.leaf = self.leaf or Leaf(
                key=(), shape=column.shape[1:], dtype=column.dtype.name, features=column.features
            )
            if guesses := {role: first.pins[role] for role in first.guessed}:
                self.options = replace(self.options, field={**(self.options.field or {}), **guesses})

    def _table_log(self, table: Table) -> Log:
        return table_log(table, self.options, like=self.leaf, pinned=self.pinned, keep=self.keep, bare=self.bare)


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(TABLE_SUFFIXES) or (path.is_dir() and _holds_parts(path))


def _holds_parts(folder: Path) -> bool:
    """Whether it is one Parquet table in parts, as Spark, Arrow and DuckDB write them. Its episodes span them."""
    return any(folder.glob("*=*/**/*.parquet")) or any(folder.glob("part-*.parquet"))


def find_files(paths: Paths) -> list[Path]:
    """Files, the shards in folders, and the files of Minari folders and local Minari ids."""
    named = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not named:
        raise DatasetError("No dataset was given. Name a file or a folder.")
    if any(map(is_frame, named)):
        raise DatasetError("Several data frames are not read as one. Join them first, as pandas.concat does.")
    try:
        files = [file for path in named for file in _expand(os.fspath(path))]
    except OSError as error:
        raise DatasetError(f"Cannot read {error.filename}: {error.strerror}.") from error
    seen: dict[Path, int] = {}
    for index, file in enumerate(files):
        if seen.setdefault(file.resolve(), index) != index:
            raise DatasetError(f"{file} is given twice, which would count its episodes twice. Name it once.")
    return files


def _expand(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if not path.exists() and re.fullmatch(r"[\w./-]+-v\d+", name):
        root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
        if not (path := root / name).exists():
            raise DatasetError(
                f"{name} does not exist, as a path or as a Minari dataset under {root}. "
                f"Check the name, or fetch it with: minari download {name}"
            )
    if not path.exists():
        raise DatasetError(f"{name} does not exist. Check the path.")
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise DatasetError(f"{name} is not a regular file. Save the data to one first.")
    for inner in ("data/main_data.hdf5", "main_data.hdf5", "storage/checkpoint.h5"):
        if (path / inner).is_file():
            return [path / inner]
    for folder in (path / "storage", path):
        if (folder / "meta.json").is_file() and any(folder.glob("*.memmap")):
            return [folder / "meta.json"]
    if (path / "data" / "metadata.json").is_file():
        raise DatasetError(
            f"{name} is a Minari dataset with no main_data.hdf5. If its data_format is arrow or parquet, "
            'create it again with data_format="hdf5".'
        )
    if _holds_parts(path):
        return [path]
    entries = [entry for entry in path.iterdir() if entry.name[0] not in "._" and not entry.is_dir()]
    tables = tuple(suffix for suffix in TABLE_SUFFIXES if suffix != ".txt")
    for suffixes in (HDF5_SUFFIXES, tables):
        if shards := [entry for entry in entries if entry.name.lower().endswith(suffixes)]:
            return sorted(shards, key=lambda shard: natural(shard.name))
    raise DatasetError(f"The folder {name} holds no HDF5, CSV or Parquet files. Name the folder that does.")


@contextmanager
def _blaming(sources: list[Path]) -> Iterator[None]:
    """Name the file in every error. Damage can surface from HDF5 at any call, as nearly any exception."""
    prefix = f"{sources[0]}: " if len(sources) == 1 else ""
    try:
        yield
    except DatasetError as error:
        raise type(error)(f"{prefix}{error}") from error.__cause__
    except OffrlError:
        raise
    except MemoryError as error:
        raise DatasetError(f"{prefix}There is not enough memory to read it. Split it into parts.") from error
    except (*HDF5_ERRORS, IndexError) as error:
        raise DatasetError(
            f"{prefix}The file is damaged, or not laid out as it claims: {error}. Copy or write it again."
        ) from error
