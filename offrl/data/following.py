"""A stored column of next observations, reduced to the rows that the observations do not repeat."""

import numpy as np

from offrl.data.columns import Array, Column
from offrl.data.limits import MAX_MAGNITUDE
from offrl.data.log import Fields
from offrl.data.values import Indices, within

SAME, DIFFERENT, MISSING = 0, 1, 2


def compare_following(leaves: Fields, following: Fields) -> Column:
    """For each row, whether its next observation is the next row's observation, another, or not a number."""

    def compare(start: int, stop: int) -> Array:
        outcome = np.full(stop - start, SAME, np.uint8)
        for key, leaf in leaves.items():
            after = following[key].rows(start, stop)
            for low, high in after.spans():
                stated = after.read(low, high).reshape(high - low, -1)
                found = leaf.read(start + low + 1, start + high + 1).reshape(-1, stated.shape[1])
                # Compared at the lower of the two precisions.
                dtype = min(stated.dtype, found.dtype, key=lambda kind: (kind.kind != "f", kind.itemsize))
                part = outcome[low:high]
                with np.errstate(over="ignore"):
                    unequal = stated[: len(found)].astype(dtype, copy=False) != found.astype(dtype, copy=False)
                rows = np.flatnonzero(unequal.any(axis=1))
                part[rows] = np.maximum(part[rows], DIFFERENT)
                if not within(stated):
                    part[~(np.abs(stated, dtype=np.float64) <= MAX_MAGNITUDE).all(axis=1)] = MISSING
        return outcome

    return Column.by_rows("next observations", (len(next(iter(leaves.values()))),), np.uint8, compare)


def insert_rows(leaf: Column, following: Column, after: Indices) -> Column:
    """``leaf``, with ``following[row]`` put in after each of those rows."""
    places = after + np.arange(1, len(after) + 1)
    dtype = np.float32 if following.dtype.kind == "f" else leaf.dtype

    def read(start: int, stop: int) -> Array:
        low, high = map(int, np.searchsorted(places, (start, stop)))
        block = leaf.read(start - low, stop - high).astype(dtype, copy=False)
        if low == high:
            return block
        rows = after[low:high]
        finals = following.read(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]
        return np.insert(block, rows + 1 - (start - low), finals, axis=0)

    return Column.by_rows(leaf.name, (len(leaf) + len(after), *leaf.shape[1:]), dtype, read)
