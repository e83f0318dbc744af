"""The judge, confined to the episodes of one segment.

Weighting the whole log's steps by a segment's starts would tell only what the features say about such starts.
It could not see a policy harm a group that no feature marks, which is where harm is least expected.
"""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from offrl.evaluation.offline.basis import Table
from offrl.evaluation.offline.chances import counted_chances
from offrl.evaluation.offline.judge import Judge
from offrl.evaluation.offline.points import Indices, Points


def narrowed(judge: Judge, among: NDArray[np.bool_], features: int) -> tuple[Judge, Indices]:
    """With at most that many of the features that it learnt, and no simulator. Also gives the points that it keeps."""
    whole, episodes, narrow = judge.points, np.flatnonzero(among), copy.copy(judge)
    for name in [name for name in vars(judge) if isinstance(getattr(Judge, name, None), cached_property)]:
        delattr(narrow, name)
    points = Points.of(whole.store.take(episodes, whole.store.lengths[episodes]), gamma=whole.gamma, timed=whole.timed)
    kept = np.flatnonzero(among[whole.episodes])
    narrow.points, narrow.rewards, narrow.inputs = points, judge.rewards[kept[: points.acted]], None
    if isinstance(judge.basis, Table):
        narrow.basis = Table.of(judge.basis.index[kept], points)
        narrow.logger = counted_chances(points, narrow.basis, judge.data.num_actions)
    else:
        size = judge.basis.size  # The constant comes first, and the largest components last.
        columns = np.append(0, np.arange(max(size - features, 1), size))
        narrow.basis = replace(judge.basis, matrix=judge.basis.matrix[np.ix_(kept, columns)])
        narrow.logger = judge.logger[kept[: points.acted]]
    return narrow, kept
