"""A table's file, by the end of its name. Whatever holds text or a sheet becomes plain UTF-8 first."""

import csv
import gzip
import json
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from io import TextIOWrapper
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, Any

import numpy as np

from offrl.data.cells import Cells
from offrl.data.limits import FREE_BYTES, MAX_EXPANSION
from offrl.data.names import listing
from offrl.data.options import ReadOptions
from offrl.data.tables.columnar import PARQUET, is_parquet, read_feather, read_parquet
from offrl.data.tables.delimited import read_csv
from offrl.data.tables.table import Table
from offrl.errors import DatasetError, Question

_FEATHER, _WORKBOOK = (".feather", ".arrow"), (".xlsx", ".xlsm", ".xls", ".ods")
_JSON, _DELIMITED = (".jsonl", ".ndjson", ".jsonl.gz"), (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".zip")
TABLE_SUFFIXES = (*_DELIMITED, *_JSON, *PARQUET, *_FEATHER, *_WORKBOOK)
_BLOCK = 2**22  # Characters.


def read_table(path: Path, options: ReadOptions, field: Mapping[str, str], spelt: Collection[str]) -> Table:
    """``field`` helps to find the header, and ``spelt`` names the columns whose spelling matters."""
    name = path.name.lower()
    if is_parquet(path):
        return read_parquet([path])
    if name.endswith(_FEATHER):
        return read_feather(path)
    if name.endswith(_JSON):
        with _text(path, options.encoding) as lines:
            return _read_json_lines(lines)
    with TemporaryDirectory(prefix="offrl-") as folder:
        plain = Path(folder, "table.csv")
        if name.endswith(_WORKBOOK):
            with plain.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(_sheet(path, options.sheet))
        elif name.endswith((".gz", ".zip")) or options.encoding:
            with _text(path, options.encoding) as text, plain.open("w", encoding="utf-8", newline="") as file:
                file.writelines(_blocks(text, path))
        else:
            with _text(path, None) as text:
                all(_blocks(text, plain := path))
        return read_csv(plain, field, spelt)


@contextmanager
def _text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    with ExitStack() as stack:
        try:
            if path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(path))
                raw: Any = archive.open(_only_member(archive))
            else:
                raw = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
            yield stack.enter_context(TextIOWrapper(raw, encoding or "utf-8-sig", newline=""))
        except UnicodeError as error:
            raise DatasetError(
                f"The file is not {encoding or 'UTF-8'} text. Name its encoding with --encoding: Excel on Windows "
                "saves CSV as --encoding cp1252, and Unicode text as --encoding utf-16."
            ) from error
        except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError) as error:
            remedy = "Unpack it yourself, or pack it again."
            raise DatasetError(f"The file cannot be unpacked: {error}. {remedy}") from error


def _only_member(archive: zipfile.ZipFile) -> str:
    paths = [PurePosixPath(x.filename) for x in archive.infolist() if not x.is_dir()]
    paths = [x for x in paths if not any(part.startswith((".", "__MACOSX")) for part in x.parts)]
    tables = [x for x in paths if x.suffix.lower() in (".csv", ".tsv")]
    tables = tables or [x for x in paths if x.suffix in ("", ".txt")]
    if len(tables) != 1:
        raise DatasetError(f"A zip file must hold one CSV file, and this holds {listing(paths)}. Unpack it first.")
    return str(tables[0])


def _blocks(text: IO[str], path: Path) -> Iterator[str]:
    room = max(FREE_BYTES, MAX_EXPANSION * path.stat().st_size)
    while block := text.read(_BLOCK):
        if (room := room - len(block)) < 0:
            raise DatasetError(f"It unpacks to over {MAX_EXPANSION:,} times its size, the limit. Unpack it first.")
        if 4 * block[:1_000].count("\0") > len(block[:1_000]):  # As UTF-16 is, when it is read byte by byte.
            raise UnicodeError
        yield block


def _sheet(path: Path, wanted: str | None) -> list[list[Any]]:
    """The cells of the sheet that is wanted, or of the only visible one that holds any."""
    import python_calamine as calamine

    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            names = [x.name for x in book.sheets_metadata if x.visible == calamine.SheetVisibleEnum.Visible]
            if wanted is not None:
                names = [x for x in book.sheet_names if x.strip().casefold() == wanted.strip().casefold()]
                if not names:
                    raise DatasetError(f"There is no sheet {wanted!r}. The sheets are {listing(book.sheet_names)}.")
            sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
            if len(sheets) > 1:
                choices = " or ".join(f"--sheet {sheet.name!r}" for sheet in sheets)
                raise Question(f"Which sheet holds the decisions? Give {choices}.")
            return [list(map(_as_typed, row)) for sheet in sheets for row in sheet.to_python()]
    except calamine.CalamineError as error:
        raise DatasetError(f"The workbook cannot be read: {error}. Save it again, with no password.") from error


def _as_typed(cell: Any) -> Any:
    """A workbook keeps every number as a float. Past 15 digits it has lost some, which the exponent then shows."""
    if isinstance(cell, float) and cell.is_integer():
        return int(cell) if abs(cell) < 1e15 else f"{cell:.15e}"
    return cell


def _read_json_lines(lines: IO[str]) -> Table:
    """DuckDB's reader would guess the order of dates, and round long ids."""
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows += [dict(_members(json.loads(line), ""))] if line.strip() else []
        except (ValueError, AttributeError, RecursionError) as error:
            remedy = "Write each row on a line of its own."
            raise DatasetError(f"Line {number:,} is not one JSON object. {remedy}") from error
    names = dict.fromkeys(name for row in rows for name in row)
    return Table.of("jsonl", [Cells.of(x, np.fromiter((row.get(x) for row in rows), object)) for x in names])


def _members(row: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        yield from _members(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
