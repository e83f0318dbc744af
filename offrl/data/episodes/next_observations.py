"""A stored column of next observations, reduced to the rows that the observations do not repeat."""

from dataclasses import replace

import numpy as np

from offrl.data.cache import Cache
from offrl.data.cells import Array
from offrl.data.columns import Column, is_large, without_gaps
from offrl.data.episodes.boundaries import Boundaries
from offrl.data.limits import MAX_MAGNITUDE
from offrl.data.log import Fields, Log, Places, flags, within
from offrl.data.store import Indices
from offrl.errors import DatasetError

SAME, DIFFERENT, MISSING = 0, 1, 2
SHUFFLED = 0.9  # The share of the rows that do not lead to the next.


def with_next_observations(
    log: Log, bounds: Boundaries, leaves: Fields, cache: Cache | None, *, jumps_end: bool
) -> tuple[Boundaries, Indices]:
    """The boundaries that next observations show, and the rows whose next observation must be inserted.

    A next observation that the next row does not hold marks a time limit or, if ``jumps_end``, a termination.
    """
    following, warnings = log.leaves("next_observation"), bounds.warnings
    if any(feature.missing for feature in log.features):  # Two gaps are alike.
        leaves, following = ({key: without_gaps(x, log.features) for key, x in y.items()} for y in (leaves, following))
    comparison = _compare(leaves, following)
    outcome = cache.mapped("comparison", comparison) if cache and is_large(leaves.values()) else comparison.load()
    missing, inside = outcome == MISSING, bounds.steps & ~bounds.ends
    if (missing & inside).any():
        row = int((missing & inside).argmax())
        column = next(leaf for leaf in following.values() if not within(leaf.read(row, row + 1)))
        raise DatasetError(
            f"{column.name}: NaN, infinite or huge values in {np.count_nonzero(missing & inside):,} rows inside "
            f"episodes; the first is {Places(log.file_rows).describe(row)}. Fill them in, or leave the field "
            "out with --field next_observation=."
        )
    if (column_of_gaps := log.fields.get(("next_missing",))) is not None:
        missing = missing | flags(column_of_gaps, Places())
    jumps = inside & (outcome == DIFFERENT)
    if (count := np.count_nonzero(jumps)) and jumps_end:
        if count > SHUFFLED * inside.sum():
            raise DatasetError(
                "Hardly any row's next observation is the next row's observation, so --episode-end terminated would "
                "end an episode at every row. If the rows are shuffled, name an episode column with --field "
                "episode=NAME, or an end flag with --field terminated=NAME. If each stands alone, give --one-step."
            )
        bounds = replace(bounds, terminated=bounds.terminated | jumps, marked=bounds.marked | jumps)
    elif count:
        advice = (
            "The rows seem shuffled or interleaved: each is still a valid transition, but returns and windows "
            "need whole episodes. Name an episode column with --field episode=NAME."
            if count > inside.sum() / 2
            else "Each is read as a time limit."
        )
        warnings += (
            f"In {count:,} rows with no end flag, the next observation is not the next row's observation; the "
            f"first is {Places(log.file_rows).describe(int(jumps.argmax()))}. {advice}",
        )
    ends = bounds.ends | jumps
    wanted = ends & (jumps | ~bounds.followed) & ~missing
    return replace(bounds, ends=ends, followed=bounds.followed | wanted, warnings=warnings), np.flatnonzero(wanted)


def _compare(leaves: Fields, following: Fields) -> Column:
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
    dtype = np.float32 if following.dtype.kind == "f" and leaf.dtype.kind != "f" else leaf.dtype

    def read(start: int, stop: int) -> Array:
        low, high = map(int, np.searchsorted(places, (start, stop)))
        block = leaf.read(start - low, stop - high).astype(dtype, copy=False)
        if low == high:
            return block
        rows = after[low:high]
        finals = following.read(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]
        return np.insert(block, rows + 1 - (start - low), finals, axis=0)

    return Column.by_rows(leaf.name, (len(leaf) + len(after), *leaf.shape[1:]), dtype, read)
