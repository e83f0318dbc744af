"""The first round: which settings learn the effects of the actions, and which learn noise.

A fold at a time, each is scored by how much of the held-out outcomes it explains by the action that was taken (the
R-loss of Nie and Wager 2021). That uses every step, so it tells near neighbours apart, as no policy's value can.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offrl.data.store import Floats, Matrix
from offrl.intervals import Uncertain
from offrl.training.search.candidates import TABLE, Settings
from offrl.training.search.trials import TrialAnswers, Trials

CLEARLY = 1.25  # Standard errors behind the leader, at which a network leaves the race.
TABLE_START = 1.1  # A network goes before the table if it explains this many times as much. A table's fit is exact.


class Screened(NamedTuple):
    settings: Settings
    explained: float | None  # The share of the outcomes' variance. None if it diverged.
    folds: int  # How many it was tried on.


def screen(trials: Trials, ways: Sequence[Settings]) -> tuple[list[Screened], list[Screened]]:
    """All their records, and the finalists, best first: the best network, and the table if there is one."""
    records, racing, done = {repr(x): Screened(x, None, 0) for x in ways}, list(ways), 0
    while done < len(trials.folds):
        # A network with no rival cannot leave the race, so its other folds train together.
        done = done + 1 if sum(x != TABLE for x in racing) > 1 else len(trials.folds)
        answers = trials.answers(racing, trials.folds[:done], f"Trying {len(racing)} settings up to fold {done}")
        racing, sound = [x for x, found in zip(racing, answers, strict=True) if found], [x for x in answers if x]
        if not racing:
            break
        scores = explained(trials, sound, done)
        records |= {repr(x): Screened(x, score.mean, done) for x, score in zip(racing, scores, strict=True)}
        ranked = sorted(zip(racing, scores, strict=True), key=lambda pair: -_promise(*pair))
        networks = [pair for pair in ranked if pair[0] != TABLE]
        behind = [networks[0][1] - score for _, score in networks]
        close = [x for (x, _), gap in zip(networks, behind, strict=True) if gap.mean <= CLEARLY * gap.error]
        # Of those that the log cannot tell apart, the likeliest beforehand go on.
        kept = sorted(close, key=ways.index)[: 1 if done == len(trials.folds) else math.ceil(len(networks) / 2)]
        racing = [x for x, _ in ranked if x in kept or x == TABLE]
    return list(records.values()), [records[repr(x)] for x in racing]


def _promise(settings: Settings, score: Uncertain) -> float:
    return score.mean * (TABLE_START if settings == TABLE and score.mean > 0 else 1)


def explained(trials: Trials, answers: Sequence[TrialAnswers], folds: int) -> list[Uncertain]:
    """From their answers on the first ``folds``. All are held to one target, the median of their own."""
    estimator, inside = trials.estimator, trials.fold_at < folds
    log, steps = estimator.log, np.flatnonzero(inside[: estimator.log.acted])
    following = np.zeros(len(inside))
    following[inside] = np.median([x.values[np.arange(len(x.values)), x.chosen[None]] for x in answers], 0)
    targets = (estimator.rewards + log.discounts * following[log.following])[steps]
    values = [x.values[: len(steps)] for x in answers]
    gains = effects_explained(targets, values, estimator.state.propensities[steps], log.store.actions[steps])
    clusters, counts = np.unique(log.clusters[log.episodes[steps]], return_inverse=True)[1], log.counts[steps]
    return [Uncertain.of(float(gain @ counts), gain * counts, clusters) for gain in gains]


def effects_explained(targets: Floats, values: Sequence[Matrix], behavior: Matrix, actions: np.ndarray) -> list[Floats]:
    """For each ``[N, A]`` values, each step's part in the fall of the squared error, as a share of that error."""
    usual = [(x * behavior).sum(1, dtype=np.float64) for x in values]
    surprises = targets - np.median(usual, 0)
    effects = [x[np.arange(len(x)), actions] - own for x, own in zip(values, usual, strict=True)]
    return [(np.square(surprises) - np.square(surprises - x)) / (np.square(surprises).sum() or 1) for x in effects]
