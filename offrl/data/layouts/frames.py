"""Tables inside HDF5: pandas frames in both formats, and arrays of records."""

import pickletools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter

import numpy as np

from offrl.data.cells import Array, Cells
from offrl.data.columns import Column, as_text, is_large
from offrl.data.hdf5.groups import Group
from offrl.data.layouts.flat import decoded, pickled
from offrl.errors import DatasetError

LAYOUTS = {"frame": "pandas_fixed", "frame_table": "pandas_table"}


def frame_columns(frame: Group) -> dict[str, Column]:
    """In the frame's own order, although pandas stores them by type."""
    if "table" in frame:
        columns, order = dict(_table(frame)), _pickled_names(frame.attribute("non_index_axes") or b".")
    else:
        columns, order = dict(_fixed(frame)), [as_text(name) for name in frame.column("axis0").read()]
    return {name: columns[name] for name in order if name in columns} | columns


def lone_table(root: Group, field: Mapping[str, str]) -> tuple[str, list[Cells]] | None:
    """The layout and cells of a file that is one frame or one array of records, to be read as any other table is.

    None if the user points into it by a path, or if it holds vectors, a pickle, or more than fits in memory.
    """
    (name,) = root.names
    if any(f"{name}/" in wanted for wanted in field.values()):
        return None
    if root.is_records(name):
        layout, columns = "records", record_columns(root.column(name))
    elif root.is_group(name) and (layout := LAYOUTS.get(root.group(name).text("pandas_type") or "", "")):
        columns = frame_columns(root.group(name))
    else:
        return None
    if is_large(columns.values()) or any(x.shape[1:] or x.name != label for label, x in columns.items()):
        return None
    return layout, [Cells.of(label, decoded("column", column).read()) for label, column in columns.items()]


def record_columns(records: Column) -> dict[str, Column]:
    records = _held(records)

    def member(name: str) -> Column:
        dtype, axes = records.dtype[name], records.shape[1:]
        return replace(records.map(itemgetter(name), (*axes, *dtype.shape), dtype.base), name=name)

    return {name: member(name) for name in records.dtype.names or ()}


def _held(column: Column) -> Column:
    """In memory if it fits, since each of its columns would otherwise read all of it."""
    return column if is_large([column]) else Column.of(column.name, column.read())


def _split(names: list[str], block: Column) -> Iterator[tuple[str, Column]]:
    if block.shape[1:] != (len(names),):
        raise DatasetError(f"{block.name} has shape {block.shape}, but names {len(names)} columns.")
    for index, name in enumerate(names):
        yield name, replace(block.map(itemgetter(np.s_[:, index]), (), block.dtype), name=name)


def _fixed(frame: Group) -> Iterator[tuple[str, Column]]:
    levels = [name for name in frame.names if name.startswith("axis1_label")]
    index = frame.column(levels[0] if levels else "axis1")
    if frame.attribute("shape", "axis1" if not levels else levels[0]) is not None:
        raise DatasetError("There are no transitions: the frame has 0 rows.")  # pandas stores a placeholder.
    for label in levels:
        level = label.replace("label", "level")
        values, name = frame.column(level), frame.text("name", level) or level
        plain = frame.text("PSEUDOATOM", level) != "object"
        codes = frame.column(label).read()
        known = values.read() if plain else np.arange(codes.max() + 1)
        yield name, _looked_up(name, known, codes) if (codes < 0).any() else Column.of(name, known[codes])
    if not levels and (name := frame.text("name", "axis1") or "N.") != "N.":
        yield name, index
    for block in range(frame.integer("nblocks") or 0):
        if f"block{block}_items" not in frame:
            raise DatasetError("The frame's column names have several levels. Join them into single names.")
        names = [as_text(name) for name in frame.column(f"block{block}_items").read()]
        if frame.text("PSEUDOATOM", f"block{block}_values") == "object":
            yield from ((name, pickled(name, len(index))) for name in names)
        else:
            values = _held(frame.column(f"block{block}_values"))
            yield from _split(names, values if values.shape[1:] else values.reshape_rows((1,)))


def _table(frame: Group) -> Iterator[tuple[str, Column]]:
    info = _pickled_names(frame.attribute("info") or b".")
    index = dict(pairwise(info)).get("index_name", "index")
    for name, column in record_columns(frame.column("table")).items():
        if name.startswith("values_block_"):
            block = column if column.shape[1:] else column.reshape_rows((1,))
            parts = list(_split(_pickled_names(frame.attribute(f"{name}_kind", "table")), block))
        else:
            parts = [(index, replace(column, name=index)) if name == "index" else (name, column)]
        # A categorical column holds codes, and its names are a table of their own.
        if isinstance(table := frame.find(f"meta/{name}/meta/table"), Column):
            parts = [(label, _looked_up(label, table.read()["values"].ravel(), part.read())) for label, part in parts]
        yield from parts


def _looked_up(name: str, values: Array, codes: Array) -> Column:
    """The code -1 is a missing value."""
    return Column.of(name, np.append(values, np.nan if values.dtype.kind in "biuf" else b"")[codes])


def _pickled_names(attribute: bytes) -> list[str]:
    """The names in a pickled list. Listing a pickle's instructions runs none of them."""
    return [
        as_text(argument)
        for instruction, argument, _ in pickletools.genops(bytes(attribute))
        if instruction.name.endswith(("UNICODE", "STRING")) or instruction.name == "INT"
    ]
