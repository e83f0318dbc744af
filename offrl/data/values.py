"""Each field's values, checked and put in the store's types.

Two extremes prove most fields clean. Only a faulty one goes to its spec, which counts and locates the faults.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from offrl.data.columns import Array, Column, as_text
from offrl.data.limits import MAX_MAGNITUDE
from offrl.errors import DatasetError

Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]

_SAMPLE_BYTES = 2**16
_ROW = re.compile(r"(?<=, at )row (\d+(?:,\d{3})*)")


@dataclass(frozen=True, eq=False)
class Places:
    """Says where a row is, in the file and among the episodes."""

    file_rows: Indices | None = None
    first_rows: Indices | None = None

    def describe(self, row: int) -> str:
        place = f"row {row if self.file_rows is None else self.file_rows[row]:,}"
        if self.first_rows is None:
            return place
        episode = int(np.searchsorted(self.first_rows, row, side="right")) - 1
        return f"{place} (episode {episode:,}, step {row - self.first_rows[episode]:,})"

    def refuse(self, column: Column, remedy: str, low: float, high: float, *, whole: bool = False) -> NoReturn:
        """Raise the spec's account of the values that are not from ``low`` to ``high``."""
        import torch  # Reading a clean file does not wait for it.

        from offrl.specs import BoundedTensorSpec, TensorSpec, UnboundedContinuousTensorSpec
        from offrl.specs.base import SpecError, check_chunks

        specs: list[TensorSpec] = [
            UnboundedContinuousTensorSpec(column.shape[1:], dtype=torch.float64),
            BoundedTensorSpec(low, high, column.shape[1:], dtype=torch.int64 if whole else torch.float64),
        ]
        try:
            for spec in specs:
                check_chunks(spec, column.blocks(), column.name)
        except SpecError as error:
            # The spec counts rows in the order of the episodes, which need not be the file's.
            account = _ROW.sub(lambda row: self.describe(int(row[1].replace(",", ""))), str(error))
            raise DatasetError(f"{account}. {remedy}") from None
        raise DatasetError(f"{column.name}: some values are outside {low}..{high}. {remedy}")

    def check(self, name: str, values: Array, remedy: str, low: float, high: float, *, whole: bool = False) -> None:
        fractions = whole and values.dtype.kind == "f" and (values != np.floor(values)).any()
        if fractions or not within(values, low, high):
            self.refuse(Column.of(name, values), remedy, low, high, whole=whole)


def within(values: Array, low: float = -MAX_MAGNITUDE, high: float = MAX_MAGNITUDE) -> bool:
    """Whether all lie between the bounds, which NaN does not."""
    return not values.size or low <= float(values.min()) <= float(values.max()) <= high


def numbers(column: Column) -> Array:
    if not column.is_numeric:
        example = as_text(column.read(0, 1).ravel()[:1])[:40]
        raise DatasetError(
            f"{column.name} must hold numbers, but holds text or other objects, such as {example!r} at row 0. "
            "Store it as numbers, or choose another field with --field."
        )
    return column.read()


def scalars(column: Column) -> Array:
    """One number a row."""
    if any(size != 1 for size in column.shape[1:]):
        raise DatasetError(
            f"{column.name} must hold one number for each step, but its shape is {column.shape}. "
            "Reduce it to one, or choose another field with --field."
        )
    return numbers(column).reshape(-1)


def flags(column: Column, places: Places, unused: Flags | None = None) -> Flags:
    values = scalars(column)
    if values.dtype.kind == "b":
        return values.view(np.uint8).astype(np.bool_)
    values = values if unused is None else np.where(unused & ~np.isin(values, (0, 1)), 0, values)
    places.check(column.name, values, "A flag must be 0 or 1, and never missing.", 0, 1, whole=True)
    return values.astype(np.bool_)


def rewards(name: str, values: Array, places: Places) -> NDArray[np.float32]:
    remedy = "Correct or rescale those rewards, or remove their episodes."
    places.check(name, values, remedy, -MAX_MAGNITUDE, MAX_MAGNITUDE)
    return values.astype(np.float32)


def _stored_dtype(column: Column) -> np.dtype[Any]:
    """The type in which observations are kept: one that torch computes with, and no wider than it needs."""
    kind, size = column.dtype.kind, column.dtype.itemsize
    if kind == "f":
        return np.dtype(np.float64 if size > 4 and _needs_double(column) else np.float32)
    if kind != "b" and len(column.shape) == 1:
        return np.dtype(np.int64)
    return np.dtype(f"i{min(8, 2 * size)}") if kind == "u" and size > 1 else column.dtype.newbyteorder("=")


def _needs_double(column: Column) -> bool:
    """Whether float32 would blur a feature, as it does a timestamp, judging by rows from the start, middle and end."""
    count = max(2, _SAMPLE_BYTES * len(column) // column.nbytes)
    for start in {0, max(0, len(column) - count) // 2, max(0, len(column) - count)}:
        rows = column.read(start, min(start + count, len(column)))
        with np.errstate(all="ignore"):  # The values have not been checked yet.
            error = np.abs(rows - rows.astype(np.float32)).max(axis=0)
            step = np.abs(np.diff(rows, axis=0)).sum(axis=0) / len(rows)
            moves = step > 1e-14 * np.abs(rows).max(axis=0)  # By more than float64's own rounding.
        if np.any((error >= 1) | (moves & (error > step / 1000))):
            return True
    return False


def observations(column: Column, places: Callable[[], Places]) -> Column:
    """The column in its stored type, checking each block as it is read."""
    dtype = _stored_dtype(column)
    risky = column.dtype.kind == "f" or column.dtype.str[1:] == "u8"

    def convert(block: Array) -> Array:
        if risky and not within(block):
            remedy = "Fill in or rescale those values, or remove their episodes."
            places().refuse(column, remedy, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        return block.astype(dtype, copy=False)

    checked = column.map(convert, column.shape[1:], dtype)
    return replace(checked, location=column.location if dtype == column.dtype else None)
