"""The judge, confined to the episodes of one segment.

Weighting the whole log's steps by a segment's starts would tell only what the features say about such starts.
It could not see a policy harm a group that no feature marks, which is where harm is least expected.
"""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from offrl.data.store import Indices
from offrl.ope.basis import Tabular
from offrl.ope.estimator import Estimator
from offrl.ope.propensities import counted_propensities
from offrl.ope.rows import LogRows


def narrowed(estimator: Estimator, among: NDArray[np.bool_], features: int) -> tuple[Estimator, Indices]:
    """With at most that many of the features that it learnt, and no simulator. Also gives the points that it keeps."""
    whole, episodes, narrow = estimator.log, np.flatnonzero(among), copy.copy(estimator)
    for name in [name for name in vars(estimator) if isinstance(getattr(Estimator, name, None), cached_property)]:
        delattr(narrow, name)
    log = LogRows.of(whole.store.take(episodes, whole.store.lengths[episodes]), gamma=whole.gamma, timed=whole.timed)
    kept = np.flatnonzero(among[whole.episodes])
    narrow.log, narrow.rewards, narrow.inputs = log, estimator.rewards[kept[: log.acted]], None
    if isinstance(estimator.basis, Tabular):
        narrow.basis = Tabular.of(estimator.basis.index[kept], log)
        narrow.propensities = counted_propensities(log, narrow.basis, estimator.data.num_actions)
    else:
        size = estimator.basis.size  # The constant comes first, and the largest components last.
        columns = np.append(0, np.arange(max(size - features, 1), size))
        narrow.basis = replace(estimator.basis, matrix=estimator.basis.matrix[np.ix_(kept, columns)])
        narrow.propensities = estimator.propensities[kept[: log.acted]]
    return narrow, kept
