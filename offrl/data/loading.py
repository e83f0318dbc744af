"""From what the user named to a dataset: take each of its files through the stages."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from offrl.config.keywords import Reading, with_keywords
from offrl.data.cache import Cache
from offrl.data.censoring import Censoring
from offrl.data.columns import is_frame
from offrl.data.contents import assemble
from offrl.data.dataset import Dataset
from offrl.data.episodes.merge import merge
from offrl.data.episodes.steps import Episodes, cut_episodes
from offrl.data.finding import Source, find_files, is_table
from offrl.data.hdf5.files import HDF5_ERRORS, Files
from offrl.data.hdf5.groups import open_root
from offrl.data.layouts.bare import read_observations
from offrl.data.layouts.extras import ExtraArrays
from offrl.data.layouts.flat import read_attributes
from offrl.data.layouts.frames import lone_table
from offrl.data.layouts.recognition import read_log
from offrl.data.log import Log
from offrl.data.lookup import Lookup, Part
from offrl.data.names import join_names, plain
from offrl.data.options import ReadOptions
from offrl.data.schema import Leaf, Schema
from offrl.data.scratch import on_disk
from offrl.data.tables.files import read_table
from offrl.data.tables.large import is_large_table, read_sample, renumbered, renumbering, with_sample
from offrl.data.tables.layout import Precedent, table_log
from offrl.data.tables.shards import joined
from offrl.data.tables.stages import STAGES, first_roles, staged
from offrl.data.tables.table import Table, read_frame
from offrl.errors import DatasetError, OffrlError

Pairs = Iterable[tuple[str, str]]


@with_keywords
def load_dataset(path: Source, **reading: Unpack[Reading]) -> Dataset:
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
            an action's probability may be an expression, such as ``"revenue - cost"``. The usual roles are keywords.
        categorical: The columns of a table whose numbers are codes.
        actions: The actions' labels in order, logged or not.
        episode_end: Whether an episode's last row is its end (``"terminated"``) or only where the log stops
            (``"truncated"``).
        one_step: Every row is a whole episode.
        stage: Every row is a whole episode of these decisions. Each is its new features and its action, as ``"a,b:x"``.
        duplicates: Whether the copies of a table's row count once (``"drop"``) or are decisions too (``"keep"``).
        sample: The share of a Parquet table's episodes to read. A negative one counts from the other end.
        sheet: The sheet of a workbook.
        encoding: A text file's encoding, if it is not UTF-8.
        date_format: As for ``strptime``, where the dates do not settle it.

    Raises:
        DatasetError: The data cannot be read, is faulty, or leaves a question that could change the verdict.
            Lesser doubts are in the result's ``warnings``.
    """
    given: dict[str, Any] = dict(reading)
    return read_dataset(path, ReadOptions(**given), whole=True)


def read_dataset(
    source: Source,
    options: ReadOptions,
    *,
    like: Schema | None = None,
    same: bool = False,
    whole: bool = False,
    keep: Collection[str] | None = None,
    bare: bool = False,
    tables: dict[Path, Table] | None = None,
) -> Dataset:
    """``load_dataset``, for the rest of offrl.

    Args:
        like: The schema of an earlier log. A table then gives the same features, each of the same kind.
        same: It should be that very log, so no question is asked again.
        whole: Even a large table is not sampled, unless the options say so.
        keep: Columns of a table to hand on in ``kept``, with those of its episodes and times.
        bare: The rows are only to be scored, and need no actions, rewards or flags. The result's are stand-ins.
        tables: Keeps the files' cells for a second attempt at the same files.
    """
    sources = [] if is_frame(source) or isinstance(source, Table) else find_files(source)
    before = _precedent(like.leaves[0], like.pins, like.formats, same) if like else Precedent()
    reader = _Reader(options, keep, bare, before, tables)
    with _blaming(sources):
        reader.options = options if same or whole else with_sample(sources, options, reader.field)
        sampled = read_sample(sources, reader.options, reader.field)
        reader.tables = sampled or tables
        large = not sampled and is_large_table([path for path in sources if is_table(path)])
    read = list(sampled or sources)  # A small file may have no row in a sample.
    parts: list[Episodes] = []
    shares: list[Part] = []
    with Files() as files, on_disk(large):
        for paths, origin in (inputs := reader.inputs(read) if sources else [([], source)]):
            rows = (origin if isinstance(origin, Table) else sampled[paths[0]]).rows if sampled else None
            with _blaming(paths), renumbering(rows):
                log = reader.log(origin, files)
                if not parts:
                    pins, formats = tuple(log.pins.items()), tuple(log.formats.items())
                    reader.follow(log)
                part = reader.episodes(log, origin, files)
            if len(inputs) > 1:  # Observations are read later, all together.
                blamed = {key: replace(x, pick=_blaming(paths)(x.pick)) for key, x in part.observations.items()}
                part = replace(part, observations=blamed)
            shares.append(Part(log.extras or _extra_arrays(paths[0], log, options), part.file_rows, part.reward_rows))
            if rows is not None:
                warnings = tuple(renumbered(text, rows) for text in part.warnings)
                part = replace(part, file_rows=rows[part.file_rows], warnings=warnings)
            parts.append(part)
            del log
        with _blaming(sources):
            episodes = merge(parts, read) if len(parts) > 1 else parts[0]
            contents = assemble(episodes, Cache(sources + list(files.touched), options) if files.touched else None)
    contents = replace(contents, schema=replace(contents.schema, pins=pins, formats=formats))
    views: dict[str, Any] = {"lookup": Lookup(contents, tuple(shares)), "censoring": Censoring(contents)}
    return Dataset(**vars(contents), sources=tuple(map(str, sources)), options=reader.options, **views)


def _precedent(leaf: Leaf, pins: Pairs, formats: Pairs, same: bool) -> Precedent:
    written = [*formats, *((feature.name, feature.format) for feature in leaf.features if feature.format)]
    return Precedent(leaf=leaf, pins=dict(pins), formats={plain(name): form for name, form in written}, same=same)


def _extra_arrays(path: Path, log: Log, options: ReadOptions) -> ExtraArrays:
    return ExtraArrays(path, options.field or {}, log.fields["action",].name, path.stat().st_mtime_ns)


@dataclass
class _Reader:
    """The stages up to episodes, for a frame or for each file in turn."""

    options: ReadOptions
    keep: Collection[str] | None
    bare: bool
    before: Precedent
    tables: dict[Path, Table] | None

    @property
    def field(self) -> dict[str, str]:
        return {
            **(first_roles(self.options.stage) if self.options.stage else self.before.pins),
            **(self.options.field or {}),
        }

    def inputs(self, sources: list[Path]) -> list[tuple[list[Path], Any]]:
        """Each file, or one table for all if they continue each other's episodes."""
        if len(sources) > 1 and all(map(is_table, sources)) and not self.options.stage:
            tables = [_blaming([path])(self.table)(path) for path in sources]
            if table := joined(tables, self.field, self.before.formats, one_step=bool(self.options.one_step)):
                return [(sources, table)]
            # Where only some files have text in a column, the others must be read again, to keep its spelling.
            if len({frozenset(name for name, x in table.columns.items() if x.words) for table in tables}) == 1:
                return [([path], table) for path, table in zip(sources, tables, strict=True)]
        return [([path], path) for path in sources]

    def table(self, path: Path) -> Table:
        known = [feature.name for feature in (self.before.leaf.features if self.before.leaf else ()) if feature.levels]
        grouped = [name for name, form in self.before.formats.items() if form == ","]  # There, 1.234 was 1234.
        spelt = [join_names([name]) for name in (*(self.options.categorical or ()), *known, *grouped)]
        tables = {} if self.tables is None else self.tables
        return tables.get(path) or tables.setdefault(path, read_table(path, self.options, self.field, spelt))

    def log(self, origin: Any, files: Files) -> Log:
        if is_frame(origin):
            return self._table_log(read_frame(origin))
        if isinstance(origin, Table) or is_table(origin):
            return self._table_log(origin if isinstance(origin, Table) else self.table(origin))
        root, field = open_root(files, origin, origin.parent), self.options.field or {}
        if len(root.names) == 1 and (table := lone_table(root, field)):
            owner = root if table[0] == "records" else root.group(root.names[0])
            return read_attributes(self._table_log(Table.of(*table)), owner)
        if self.options.stage and not self.before.leaf:  # A run's own stages may have been converted.
            raise DatasetError("Only a table has stages side by side. Leave --stage out.")
        if self.keep:
            raise DatasetError(f"Only a table has columns to keep, such as {next(iter(self.keep))}.")
        return (read_observations if self.bare else read_log)(root, field)

    def episodes(self, log: Log, origin: Any, files: Files) -> Episodes:
        cache = None if log.is_table else Cache(list(files.touched), (self.options, origin))
        part = cut_episodes(log, self.options, cache)
        if self.bare or "arm" in self.field:  # So that no row needs a next observation.
            return replace(part, terminated=np.isin(np.arange(len(part.rewards)), np.cumsum(part.lengths) - 1))
        return part

    def follow(self, first: Log) -> None:
        """Read later tables as the first was read."""
        if first.is_table:
            column = next(iter(first.leaves("observation").values()))
            leaf = Leaf(key=(), shape=column.shape[1:], dtype=column.dtype.name, features=column.features)
            self.before = self.before if self.before.leaf else _precedent(leaf, (), first.formats.items(), False)
            if guesses := {role: first.pins[role] for role in first.guessed}:
                self.options = replace(self.options, field={**(self.options.field or {}), **guesses})

    def _table_log(self, table: Table) -> Log:
        if not self.options.stage:
            return table_log(table, self.options, self.before, keep=self.keep, bare=self.bare)
        long = staged(table, self.options, self.before.formats, bare=self.bare)
        log = table_log(long.table, long.options, self.before, keep=self.keep, bare=self.bare)
        warnings = tuple(x for x in log.warnings if " feature stage " not in x)  # The user did not choose that.
        return replace(log, pins={**log.pins, STAGES: "\n".join(self.options.stage)}, warnings=warnings)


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
        raise DatasetError(
            f"{prefix}There is not enough memory to read it. Split it, or give a Parquet table and --sample."
        ) from error
    except (*HDF5_ERRORS, IndexError) as error:
        raise DatasetError(
            f"{prefix}The file is damaged, or not laid out as it claims: {error}. Copy or write it again."
        ) from error
