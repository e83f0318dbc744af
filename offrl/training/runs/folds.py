"""Cross-fitting: beside a run's own model, one for each fold of the episodes, which learns from all the others.

Each is an ordinary run in a folder inside the first. So every episode can judge a model that never saw it.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from offrl.training.runs.run import FOLDS, LAST, Run


def fold_of(episodes: int, folds: int, seed: int) -> NDArray[np.int64]:
    """``[E]`` the fold of each episode, from 0."""
    return np.random.default_rng(seed).permutation(episodes) % folds


def planned_fold(run: Run, fold: int, episodes: int) -> Run:
    """The run that differs from ``run`` only in holding out that fold."""
    assigned = np.array(run.data.folds) if run.data.folds else fold_of(episodes, run.plan.folds, run.plan.split_seed)
    own, earlier = np.flatnonzero(assigned[:episodes] == fold), episodes + np.flatnonzero(assigned[episodes:] == fold)
    return replace(
        run,
        path=run.path / FOLDS / str(fold + 1),
        plan=replace(run.plan, folds=0),
        data=replace(run.data, held_out=own.tolist(), earlier_held_out=earlier.tolist(), folds=[], fold_origins=[]),
        origin=run.data.fold_origins[fold] if run.data.fold_origins else "",
        drift={},
        tuning={},
        budget={},
    )


def trained_folds(run: Run) -> list[Run]:
    """All of them, or none if any is missing or they are not twins of the weights that were opened."""
    paths = [run.path / FOLDS / str(fold + 1) for fold in range(run.plan.folds)]
    if run.checkpoint != LAST or not all((path / LAST).is_file() for path in paths):
        return []
    folds = list(map(Run.open, paths))
    return folds if len({each.saved_steps() for each in (run, *folds)}) == 1 else []
