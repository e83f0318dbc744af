"""Arrays that are read a block of rows at a time, so that their size does not matter."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from offrl.data.cells import Array
from offrl.data.names import listing, plain
from offrl.data.schema import Feature, Leaf, Stored, align, feature_order
from offrl.errors import DatasetError

BLOCK_BYTES = 2**25
MEMORY_BYTES = 2**29  # Observations above this in all are mapped, however much memory is free.


@dataclass(frozen=True, slots=True, eq=False)
class Column:
    """An array that has not been read yet."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pick: Callable[[tuple[slice, ...]], Array]  # Reads one slice of each leading axis.
    location: tuple[Path, int] | None = None  # The file and offset of its raw bytes, if they are in one piece.
    features: tuple[Feature, ...] = ()  # The columns that it was stacked from.
    held: bool = False  # It is an array in memory already.

    @staticmethod
    def of(name: str, array: Array) -> "Column":
        return Column(name, array.shape, array.dtype, lambda index: array[index or ...], held=True)

    @staticmethod
    def by_rows(name: str, shape: tuple[int, ...], dtype: DTypeLike, read: Callable[[int, int], Array]) -> "Column":
        """A column whose rows come from ``read(start, stop)``, which is never asked for none."""

        def pick(index: tuple[slice, ...]) -> Array:
            start, stop, _ = (index[0] if index else slice(None)).indices(shape[0])
            rows = read(start, stop) if start < stop else np.empty((0, *shape[1:]), dtype)
            return rows[(slice(None), *index[1:])]

        return Column(name, shape, np.dtype(dtype), pick)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        """Those rows, or all. The result may be a view, and must not be written to."""
        return self.pick((slice(start, stop),) if self.shape else ())

    def load(self) -> Array:
        """All its rows, in C order, without holding more than one block beside them."""
        if self.held or len(spans := list(self.spans())) <= 1:
            return np.ascontiguousarray(self.read())
        array = np.empty(self.shape, self.dtype)
        for start, stop in spans:
            array[start:stop] = self.read(start, stop)
        return array

    def spans(self) -> Iterator[tuple[int, int]]:
        """The starts and stops of blocks that are small enough to hold."""
        step = max(1, BLOCK_BYTES * len(self) // max(1, self.nbytes))
        return ((start, min(start + step, len(self))) for start in range(0, len(self), step))

    def blocks(self) -> Iterator[Array]:
        return (self.read(start, stop) for start, stop in self.spans())

    def rows(self, start: int, stop: int) -> "Column":
        shape = (stop - start, *self.shape[1:])
        return Column.by_rows(self.name, shape, self.dtype, lambda a, b: self.read(start + a, start + b))

    def map(self, change: Callable[[Array], Array], shape: tuple[int, ...], dtype: DTypeLike) -> "Column":
        """Each block changed into rows of that shape and type."""
        return Column.by_rows(self.name, (len(self), *shape), dtype, lambda a, b: change(self.read(a, b)))

    def reshape_rows(self, shape: tuple[int, ...]) -> "Column":
        if shape == self.shape[1:]:
            return self
        return replace(self.map(lambda rows: rows.reshape(-1, *shape), shape, self.dtype), location=self.location)

    def transposed(self, axes: Sequence[int] | None = None) -> "Column":
        """With its axes in that order, or reversed."""
        order = list(axes or reversed(range(len(self.shape))))

        def pick(index: tuple[slice, ...]) -> Array:
            wanted = dict(zip(order, index, strict=False))
            return self.pick(tuple(wanted.get(axis, slice(None)) for axis in sorted(order))).transpose(order)

        return Column(self.name, tuple(self.shape[axis] for axis in order), self.dtype, pick)

    def flattened(self) -> "Column":
        """``[E, T, ...]`` as ``[E * T, ...]``."""
        count, length, *shape = self.shape

        def read(start: int, stop: int) -> Array:
            pieces = []
            while start < stop:
                line, offset = divmod(start, length)
                whole = 0 if offset else (stop - start) // length
                columns = slice(offset, min(length, offset + stop - start))
                pieces.append(self.pick((slice(line, line + max(1, whole)), columns)).reshape(-1, *shape))
                start += len(pieces[-1])
            return np.concatenate(pieces)

        column = Column.by_rows(self.name, (count * length, *shape), self.dtype, read)
        return replace(column, location=self.location)


def is_large(columns: Iterable[Column]) -> bool:
    return sum(column.nbytes for column in columns) > MEMORY_BYTES


def concatenate(columns: Sequence[Column]) -> Column:
    """One column after another, in a type that holds them all, and with named features in the first one's order."""
    first = columns[0]
    if len(columns) == 1:
        return first
    for column in columns:
        if not column.shape or column.shape[1:] != first.shape[1:] or column.is_numeric != first.is_numeric:
            raise DatasetError(
                f"{column.name} ({column.dtype}, shape {column.shape}) does not fit {first.name} "
                f"({first.dtype}, shape {first.shape}). A field must have one shape and kind throughout."
            )
    if first.features:
        first = replace(first, features=_united([first, *(x for x in columns if x.features)]))
        columns = [matched(column, first) for column in columns]
    edges = [0, *accumulate(map(len, columns))]
    dtype = np.result_type(*{column.dtype for column in columns}) if first.is_numeric else np.dtype(object)

    def read(start: int, stop: int) -> Array:
        touched = range(bisect_right(edges, start) - 1, bisect_left(edges, stop))
        pieces = [columns[i].read(max(0, start - edges[i]), min(stop, edges[i + 1]) - edges[i]) for i in touched]
        return np.concatenate(pieces, dtype=dtype)

    return replace(Column.by_rows(first.name, (edges[-1], *first.shape[1:]), dtype, read), features=first.features)


def matched(column: Column, first: Column) -> Column:
    """``column`` with its named features in the order of those of ``first``."""
    if not column.features or column.features == first.features:
        return column
    dtype = np.result_type(first.dtype, column.dtype)
    wanted, found = (Leaf(key=(), shape=x.shape[1:], dtype=dtype.name, features=x.features) for x in (first, column))
    return column.map(lambda rows: align(wanted, Stored(found, rows)), wanted.shape, dtype)


def _united(columns: Sequence[Column]) -> tuple[Feature, ...]:
    """The first column's features, with the categories and gaps of all."""
    united = columns[0].features
    for features in dict.fromkeys(column.features for column in columns):
        names = [[feature.name.rpartition("/")[2] for feature in each] for each in (united, features)]
        if len(united) > 1 and sorted(map(plain, names[0])) != sorted(map(plain, names[1])):
            raise DatasetError(
                f"One part of the log has the features {listing(names[0])}, and another has {listing(names[1])}. "
                "Only logs of the same task can be read as one dataset."
            )
        order = feature_order(names[1], names[0], renamed=True)
        united = tuple(feature.united(features[place]) for feature, place in zip(united, order, strict=True))
    return united


def stack(name: str, columns: Sequence[Column]) -> Column:
    """Columns of one number a row, side by side as a vector."""
    dtype = np.result_type(*{column.dtype for column in columns})

    def read(start: int, stop: int) -> Array:
        return np.stack([column.read(start, stop) for column in columns], axis=-1, dtype=dtype)

    stacked = Column.by_rows(name, (*columns[0].shape, len(columns)), dtype, read)
    return replace(stacked, features=tuple(Feature(name=column.name) for column in columns))


def without_gaps(column: Column, features: Sequence[Feature]) -> Column:
    """``column`` with 0 wherever a feature that may be missing is."""
    if not any(gaps := [feature.missing for feature in features]):
        return column
    return column.map(lambda rows: np.where(np.isnan(rows) & gaps, 0, rows), column.shape[1:], column.dtype)


def index_levels(frame: Any) -> list[Any]:
    """The named levels of a pandas index, which count as columns unless a column has that name."""
    names = frame.index.names if hasattr(type(frame), "iloc") else ()
    return [name for name in names if name is not None and name not in frame.columns]


def is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns")


def as_text(value: Any) -> str:
    """A string from an attribute or a cell, whichever way it was stored."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
