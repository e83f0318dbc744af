"""Cross-fitting: beside a run's own model, one for each fold of the episodes, which learns from all the others.

Each is an ordinary run in a folder inside the first. So every episode can judge a model that never saw it.
"""

from dataclasses import replace
from filecmp import cmp
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from offrl.data.names import listing
from offrl.errors import RunError
from offrl.runs.resuming import how_to_resume
from offrl.runs.run import FOLDS, LAST, Run

_REMEDY = "Restore it, or delete it and train it again with --resume."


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
    """All of them, or none if they are not twins of the weights that were opened. One that is amiss is named."""
    if run.checkpoint != LAST:
        return []
    paths = [run.path / FOLDS / str(fold + 1) for fold in range(run.plan.folds)]
    if missing := [path for path in paths if not (path / LAST).is_file()]:
        if run.saved_steps() < run.plan.steps:
            return []
        raise RunError(f"The fold {listing(missing)} is missing. Restore it, or train it again: {how_to_resume(run)}")
    folds = list(map(Run.open, paths))
    for fold, other in combinations(folds, 2):
        # The checkpoints of earlier formats do not say whose they are, but no two networks come out alike.
        alike = not run.started and run.plan.algo != "table" and cmp(fold.path / LAST, other.path / LAST, shallow=False)
        if alike or fold.data.held_out == other.data.held_out:
            raise RunError(f"One of the folds {fold.path} and {other.path} is a copy of the other. {_REMEDY}")
    if strange := [fold.path for fold in folds if fold.started != run.started]:
        raise RunError(f"The fold {listing(strange)} is another run's. {_REMEDY}")
    return folds if len({each.saved_steps() for each in (run, *folds)}) == 1 else []
