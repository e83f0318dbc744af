"""Whether a log repeats few enough situations for a lookup table."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from offrl.data.cells import Array
from offrl.data.store import Store

MOST_TABLE_STATES = 4_096
MOST_VALUES = 2**27  # Observed numbers in the whole log, which are sorted.


def distinct(arrays: Iterable[Array], rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The place in ``rows`` of one example of each distinct row of the arrays, and which of those each row is."""
    content = np.concatenate([array[rows].reshape(len(rows), -1).view(np.uint8) for array in arrays], 1)
    _, firsts, kinds = np.unique(content.view(f"V{content.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    return firsts, kinds


def state_counts(store: Store) -> NDArray[np.int64] | None:
    """How often each distinct observation was acted on. None if they are too many, or too large, for a table."""
    leaves, rows = store.observations.values(), store.rows
    if len(rows) * sum(leaf[:1].size for leaf in leaves) > MOST_VALUES:
        return None
    for some in rows[: 2 * MOST_TABLE_STATES], rows:  # The first rows are enough to rule most logs out.
        if len(counts := np.bincount(distinct(leaves, some)[1])) > MOST_TABLE_STATES:
            return None
    return counts
