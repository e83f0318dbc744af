"""Which tables are large. DuckDB scans a Parquet one for a sample of whole episodes, or for slices of rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from offrl.data.names import assign_roles, field_option, match_names
from offrl.data.options import ReadOptions
from offrl.data.store import Indices
from offrl.data.tables.columnar import FILE, ROW, Size, count_distinct, is_parquet, quoted, read_parquet, size_of
from offrl.data.tables.identifiers import is_named_like_an_id
from offrl.data.tables.table import NoRowsError, Table
from offrl.errors import ConfigError, DatasetError, Question

# A sample's most rows and cells. Neither a model nor an estimate uses more, and the whole job then takes under 4 GB.
# A table of over twice as many is large, on any machine.
SAMPLED = (4_000_000, 80_000_000)
LARGE_BYTES = 10**9  # Of files that do not say how many rows they have.
FEWEST_SAMPLED = 1_000  # Episodes. Fewer would be a poor likeness of the table.

_NAMED_ROW = re.compile(r"\b([Rr]ow) (\d+(?:,\d{3})*)(?: \(episode [\d,]+, step [\d,]+\))?")


def is_large_table(sources: Sequence[Path]) -> bool:
    if _are_parquet(sources):
        return large_size(sources) is not None
    return sum(path.stat().st_size for path in sources) > LARGE_BYTES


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


def read_sample(sources: Sequence[Path], options: ReadOptions, field: Mapping[str, str]) -> dict[Path, Table]:
    """By the files that have any of its rows. It is empty if no sample is asked for.

    An episode's id decides, so it is in or out in every file, and a larger share keeps all that a smaller has.
    """
    if abs(share := options.sample or 1) == 1:
        return {}
    if not _are_parquet(sources):
        raise ConfigError("Only a Parquet table can be sampled as it is read. Leave --sample out.")
    bound = f"< {int(share * 2**64)}" if share > 0 else f">= {2**64 + int(share * 2**64)}"
    tables, before = {}, 0
    for path, size in ((path, size_of([path])) for path in sources):
        with suppress(NoRowsError):
            table = read_parquet([path], f"{_key(_ids(size, options, field))} {bound}")
            tables[path] = replace(table, before=before, rows=None if options.stage else table.rows)
        before += size.rows
    if not tables:
        raise DatasetError("No episode is in so small a sample. Raise --sample.")
    warning = (
        f"The table has {before:,} rows, and a random {100 * abs(share):.2g}% of its episodes are used. "
        "For another share, give --sample."
    )
    first = next(iter(tables))
    return tables | {first: replace(tables[first], warnings=(warning,))}


def renumbered(text: str, rows: Indices) -> str:
    """A message about a sample, with the ``rows`` that it names as the file has them."""

    def named(match: re.Match[str]) -> str:
        row = int(match[2].replace(",", ""))
        return f"{match[1]} {rows[row]:,}" if row < len(rows) else match[0]

    return _NAMED_ROW.sub(named, text)


@contextmanager
def renumbering(rows: Indices | None) -> Iterator[None]:
    try:
        yield
    except DatasetError as error:
        if rows is None:
            raise
        raise type(error)(renumbered(str(error), rows)) from error.__cause__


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
            "Which column says whose row it is? A sample must keep each episode whole. "
            f"Give {' or '.join(choices) or '--field episode=NAME'}. If each row stands alone, give --one-step."
        )
    if options.duplicates == "drop":
        raise Question(
            "Which column do a row's copies share? A sample must keep them together. Give --field episode=NAME."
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
