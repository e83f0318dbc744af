"""Whether the chances that a log records for its actions can be true. Only then is its evidence randomised."""

import numpy as np

from offrl.data.store import Floats, Matrix
from offrl.errors import DatasetError
from offrl.intervals import critical
from offrl.ope.constants import SLIGHT, SURE
from offrl.ope.rows import LogRows

REMEDY = (
    "Each row needs the chance of the action that was taken there, and a propensity score is the chance of one fixed "
    "action. Correct the column (with two actions, 1 - score where the other was taken), name another with "
    "--field action_prob=NAME, or give --field action_prob= and the chances will be fitted."
)


def believable(log: LogRows, inputs: Matrix, fitted: Matrix, titles: tuple[str, ...]) -> bool:
    """An error if they are too low, or are those of one fixed action. False if they fail in any other way.

    If they are true, the steps that took an action, each counted one over its chance times, add up to the steps at
    which it was possible. Among any steps that is at most all of them, and about all where the action is common.
    """
    if log.store.action_probs is None:
        return False
    actions, chances = log.store.actions, np.maximum(log.store.action_probs.astype(np.float64), 1e-12)
    taken = np.unique(actions)
    regions = np.column_stack([np.ones(log.acted, np.bool_), inputs[: log.acted] > 0, inputs[: log.acted] <= 0])
    regions, sure, believed = regions.astype(np.float32), critical(SURE, len(taken) * regions.shape[1]), True
    followed = True
    for action in taken:
        excess, common = log.counts * ((actions == action) / chances - 1), fitted[: log.acted, action] > 2 * SLIGHT
        if _score(excess) > sure and excess.mean() > SLIGHT / 2:
            raise DatasetError(
                f"The logged propensities do not fit the actions: by them, action {titles[action]} would have been "
                f"taken {1 + excess.mean():.1f} times less often than it was. {REMEDY}"
            )
        totals, squares = np.stack([excess, np.square(excess)]).astype(np.float32) @ regions
        followed &= not (totals > np.maximum(sure * np.sqrt(squares), SLIGHT * regions.sum(0))).any()
        believed &= not (_score(-excess * common) > sure and excess[common].mean() < -2 * SLIGHT)
    if len(taken) == 2:  # Then they give both actions' chances in every row.
        believed &= (
            _miscalibration(log, actions == taken[0], np.where(actions == taken[0], chances, 1 - chances)) < sure
        )
    for action in () if believed else taken[::-1]:
        for fixed, what in ((actions == action, ""), (actions != action, "any other than ")):
            if chances.min() < 1 and _miscalibration(log, fixed, chances) < critical(SURE, 2):
                raise DatasetError(
                    f"The logged propensities do not fit the actions: they look like the chance of {what}action "
                    f"{titles[action]}, whichever was taken. {REMEDY}"
                )
    return believed and followed


def _miscalibration(log: LogRows, happened: Floats, chances: Floats) -> float:
    """In standard errors: by how much events miss their chances, on the whole or as those rise."""
    misses = log.counts * (happened - chances)
    return max(abs(_score(misses)), abs(_score(misses * (chances - chances.mean()).round(6))))


def _score(terms: Floats) -> float:
    """By how many standard errors the terms' sum lies above zero. Given the past, each has a mean of zero."""
    return float(terms.sum() / (np.linalg.norm(terms) or 1))
