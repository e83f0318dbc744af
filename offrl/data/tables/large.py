"""Parquet tables that do not fit in memory. DuckDB scans them, for a sample of whole episodes or for slices of rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from offrl.data.limits import memory_bytes
from offrl.data.names import assign_roles, listing, match_names
from offrl.data.options import ReadOptions
from offrl.data.tables.columnar import Size, is_parquet, quoted, read_parquet, size_of
from offrl.data.tables.identifiers import is_named_like_an_id
from offrl.data.tables.table import Table
from offrl.errors import ConfigError, DatasetError, Question

CELL_BYTES, ROW_BYTES = 16, 200  # About what reading and training take at their peak.
# A sample's most rows and cells. No model learns from more rows, and the whole job then takes under 4 GB.
SAMPLED = (4_000_000, 80_000_000)
SLICED_CELLS = 20_000_000


def excess(sources: Sequence[Path]) -> Size | None:
    """Their size together, if they are Parquet and too large to read whole."""
    if not (sources and all(map(is_parquet, sources))):
        return None
    size = size_of(sources)
    needed = size.rows * (CELL_BYTES * len(size.columns) + ROW_BYTES)
    return size if needed > memory_bytes() and size.rows > _sampled_rows(size) else None


def _sampled_rows(size: Size) -> int:
    return min(SAMPLED[0], SAMPLED[1] // len(size.columns))


def with_sample(sources: Sequence[Path], options: ReadOptions) -> ReadOptions:
    """With the share of the episodes to read, if there is no room for all."""
    if options.sample is None and (size := excess(sources)):
        return replace(options, sample=float(f"{_sampled_rows(size) / size.rows:.2g}"))
    if options.sample not in (None, 1) and not (sources and all(map(is_parquet, sources))):
        raise ConfigError("Only a Parquet table can be sampled as it is read. Leave --sample out.")
    return options


def read_sample(path: Path, options: ReadOptions, field: Mapping[str, str]) -> Table:
    """An episode's id decides, so it is in or out in every file, and a larger share keeps all that a smaller has."""
    assert options.sample
    size, alone = size_of([path]), options.one_step or options.stage
    place, named = _place(size), "episode" in (options.field or {}) and field["episode"]
    ids = [] if alone and not named else _ids(size, field)
    # One file's 7 may be another's 007 or 7.0.
    text = ", ".join(
        rf"regexp_replace(lower(trim({x}::VARCHAR)), '^0+|\.0+$', '', 'g')" for x in [*map(quoted, ids)] or place
    )
    table = read_parquet([path], f"md5_number_lower(concat_ws(' ', {text})) < {int(options.sample * 2**64)}")
    warning = (
        f"Of the {size.rows:,} rows of {path.name}, {len(table):,} are read, as a random sample of whole episodes. "
        "Any row numbers count within it. For another share, give --sample."
    )
    return replace(table, warnings=(*table.warnings, warning), sampled_by=() if alone else tuple(ids))


def check_whole_episodes(table: Table, episode: Sequence[str]) -> None:
    """``episode`` has the columns that were found to tell the episodes apart, once the table was read."""
    if not {*table.sampled_by} <= {*episode}:
        raise _whose(table.sampled_by)


def _ids(size: Size, field: Mapping[str, str]) -> list[str]:
    """Some of an episode's columns are enough to keep it whole."""
    names = list(dict.fromkeys(size.columns + size.partitions))
    known = {role: x if role == "episode" or match_names(names, x) else "" for role, x in field.items()}
    if named := [x for x in assign_roles(names, known).get("episode", ()) if x in size.columns]:
        return named
    if len(ids := list(filter(is_named_like_an_id, size.columns))) != 1:
        raise _whose(ids or names)
    return ids


def _whose(names: Sequence[str]) -> Question:
    return Question(
        f"Only a sample of the table is read, in whole episodes. Does {listing(names)} say whose a row is? "
        "Give --field episode=NAME, or --one-step. To read it all, give --sample 1."
    )


def slices(sources: Sequence[Path]) -> Iterator[Table]:
    """All the rows in order, each slice with the columns of all the files."""
    size = size_of(sources)
    most, (file_index, row) = max(SLICED_CELLS // len(size.columns), 1), _place(size)
    for file, start in ((file, start) for file, rows in enumerate(size.files) for start in range(0, rows, most)):
        yield read_parquet(sources, f"{file_index} = {file} AND {row} BETWEEN {start} AND {start + most - 1}")


def _place(size: Size) -> tuple[str, str]:
    """DuckDB's own columns for where a row is. The table's would hide them."""
    names = "file_index", "file_row_number"
    if hiding := [x for x in size.columns if x.casefold() in names]:
        raise DatasetError(f"A table that is read in parts cannot have a column called {hiding[0]}. Rename it.")
    return names
