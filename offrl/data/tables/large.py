"""Parquet tables too large to read at once: DuckDB gives them in parts of whole episodes, as a sample, or in slices."""

import logging
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

from offrl.data.cache import scratch_folder
from offrl.data.limits import memory_bytes
from offrl.data.names import assign_roles, field_option, match_names
from offrl.data.options import ReadOptions
from offrl.data.tables.columnar import (
    FILE,
    ROW,
    Size,
    count_distinct,
    is_parquet,
    quoted,
    read_parquet,
    read_part,
    size_of,
    write_parts,
)
from offrl.data.tables.identifiers import is_named_like_an_id
from offrl.data.tables.table import NoRowsError, Table
from offrl.errors import ConfigError, DatasetError, Question
from offrl.progress_bar import progress_bar

# A sample's most rows and cells. Neither a model nor an estimate uses more, and the whole job then takes under 4 GB.
# A table of over twice as many is large, on any machine, and is read half as many at a time.
SAMPLED = (4_000_000, 80_000_000)
FEWEST_SAMPLED = 1_000  # Episodes. Fewer would be a poor likeness of the table.
CELL_BYTES, ROW_BYTES = 16, 200  # About what reading at once and training take at their peak.

logger = logging.getLogger(__name__)


def large_size(sources: Sequence[Path]) -> Size | None:
    """Their size together, if they are Parquet and large."""
    size = size_of(sources) if _are_parquet(sources) else None
    return size if size and size.rows > 2 * _sampled_rows(size) else None


def usual_share(size: Size) -> float:
    return float(f"{_sampled_rows(size) / size.rows:.2g}")


def with_sample(sources: Sequence[Path], options: ReadOptions, field: Mapping[str, str]) -> ReadOptions:
    """With the share of the episodes to read, if the table is large and has enough of them."""
    if options.sample is not None or not (size := large_size(sources)):
        return options
    with suppress(Question):
        ids = _ids(size, options, field)
        if not ids or usual_share(size) * count_distinct(sources, ids) >= FEWEST_SAMPLED:
            return replace(options, sample=usual_share(size))
    return options


@dataclass(frozen=True)
class Split:
    """An episode's id decides, so it is in one part in every file, and a larger share keeps all that a smaller has."""

    sizes: Mapping[Path, Size]
    keys: Mapping[Path, str]  # SQL for 64 random bits.
    share: float  # A negative one counts down from the largest key.
    parts: int
    staged: bool

    @classmethod
    def of(cls, sources: Sequence[Path], options: ReadOptions, field: Mapping[str, str]) -> "Split | None":
        """None if the sources are to be read at once."""
        sampled, size = abs(share := options.sample or 1) < 1, large_size(sources)
        if sampled and not _are_parquet(sources):
            raise ConfigError("Only a Parquet table can be sampled as it is read. Leave --sample out.")
        ratio = abs(share) * size.rows / _sampled_rows(size) if size and not options.stage else 0
        if not (sampled or ratio):
            return None
        sizes = {path: size_of([path]) for path in sources}
        try:
            keys = {path: _key(_ids(own, options, field)) for path, own in sizes.items()}
        except Question:
            if sampled or (size and size.rows * (CELL_BYTES * len(size.columns) + ROW_BYTES) > memory_bytes()):
                raise
            return None
        return cls(sizes, keys, share, math.ceil(2 * ratio) if ratio > 2 else 1, bool(options.stage))

    @property
    def warnings(self) -> list[str]:
        rows = sum(size.rows for size in self.sizes.values())
        warnings = {
            f"The table has {rows:,} rows, and a random {100 * abs(self.share):.2g}% of its episodes are used. For "
            "another share, give --sample.": abs(self.share) < 1,
            f"The table is read in {self.parts} parts, so a warning may count the rows of only one.": self.parts > 1,
        }
        return [text for text, applies in warnings.items() if applies]

    def tables(self) -> Generator[dict[Path, Table]]:
        """Each part, by the files that have any of its rows."""
        found = False
        for tables in self._parts() if self.parts > 1 else [self._tables(None, 0)]:
            found = found or bool(tables)
            yield from [tables] if tables else []
        if not found:
            raise DatasetError("No episode is in so small a sample. Raise --sample.")

    def _parts(self) -> Iterator[dict[Path, Table]]:
        with scratch_folder() as home, TemporaryDirectory(prefix="parts-", dir=home) as folder:
            logger.info("Sorting the table into %d parts, in %s.", self.parts, home)
            for place, (path, key) in enumerate(self.keys.items()):
                write_parts(path, self._condition(key), f"{key} % {self.parts}", Path(folder, str(place)))
            for part in progress_bar(iterable=range(self.parts), desc="Reading", unit=" parts", leave=False):
                yield self._tables(Path(folder), part)

    def _tables(self, folder: Path | None, part: int) -> dict[Path, Table]:
        tables, befores = {}, accumulate((size.rows for size in self.sizes.values()), initial=0)
        for place, ((path, key), before) in enumerate(zip(self.keys.items(), befores, strict=False)):
            with suppress(NoRowsError):
                table = (
                    read_part(path, folder / str(place), part) if folder else read_parquet([path], self._condition(key))
                )
                # Stages become several rows each.
                tables[path] = replace(table, before=before, rows=None if self.staged else table.rows)
        return tables

    def _condition(self, key: str) -> str:
        if abs(self.share) == 1:
            return "true"
        return f"{key} < {int(self.share * 2**64)}" if self.share > 0 else f"{key} >= {2**64 + int(self.share * 2**64)}"


def slices(sources: Sequence[Path], size: Size) -> Iterator[Table]:
    """All the rows in order, each slice with the columns of all the files."""
    most = max(_sampled_rows(size) // 4, 1)
    for file, start in ((file, start) for file, rows in enumerate(size.files) for start in range(0, rows, most)):
        table = read_parquet(sources, f"{FILE} = {file} AND {ROW} BETWEEN {start} AND {start + most - 1}")
        yield replace(table, rows=None)


def _are_parquet(sources: Sequence[Path]) -> bool:
    return bool(sources) and all(map(is_parquet, sources))


def _sampled_rows(size: Size) -> int:
    return min(SAMPLED[0], SAMPLED[1] // len(size.columns))


def _ids(size: Size, options: ReadOptions, field: Mapping[str, str]) -> list[str]:
    """The columns that keep an episode whole, of which some are enough. There are none if each row stands alone."""
    names = list(dict.fromkeys(size.columns + size.partitions))
    known = {role: x if role == "episode" or match_names(names, x) else "" for role, x in field.items()}
    alone = (options.one_step or options.stage) and not (options.field or {}).get("episode")
    if not alone and (ids := [x for x in assign_roles(names, known).get("episode", ()) if x in size.columns]):
        return ids
    if not (options.one_step or options.stage):
        choices = [field_option("episode", x) for x in size.columns if is_named_like_an_id(x)]
        raise Question(
            "Which column says whose row it is? The table is read in parts, which must keep each episode whole. "
            f"Give {' or '.join(choices) or '--field episode=NAME'}. If each row stands alone, give --one-step."
        )
    if options.duplicates == "drop":
        raise Question(
            "Which column do a row's copies share? The table is read in parts, which must keep them together. "
            "Give --field episode=NAME."
        )
    return []


def _key(ids: Sequence[str]) -> str:
    """It must not change between versions of DuckDB, since a run reads its sample again."""
    # One file's 7 may be another's 007 or 7.0. Whole numbers are spared the slow pattern.
    texts = (
        rf"""CASE WHEN typeof({x}) LIKE '%INT%' THEN ltrim({x}::VARCHAR, '0') ELSE
        regexp_replace(lower(nfc_normalize({x}::VARCHAR)), '^[\s\pZ''0]+|(\.0+)?[\s\pZ]*$', '', 'g') END"""
        for x in [*map(quoted, ids)] or (FILE, ROW)
    )
    return f"md5_number_lower(concat_ws(' ', {', '.join(texts)}))"
