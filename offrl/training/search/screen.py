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
from offrl.runs.run import solves
from offrl.training.search.candidates import TABLE, Settings, is_network
from offrl.training.search.gains import entries, is_vouched_for
from offrl.training.search.trials import TrialAnswers, Trials

CLEARLY = 1.25  # Standard errors behind the leader, at which a network leaves the race.
LARGE_LOSS = 0.25  # In spreads.
PROBE = 1  # The network that meets the advantage. Its lasso is in the middle of the others'.
TABLE_START = 1.1  # A network goes before the table if it explains this many times as much. A table's fit is exact.


class Screened(NamedTuple):
    settings: Settings
    explained: float | None  # The share of the outcomes' variance. None if it diverged.
    folds: int  # How many it was tried on.


def screen(trials: Trials, ways: Sequence[Settings]) -> tuple[list[Screened], list[Screened]]:
    """All their records, and the finalists, best first: the best network, and any advantage and table.

    Networks cost far more than an advantage. They race only if one is ahead of it on the first fold, or if the log
    does not show it to be safe.
    """
    records, racing, done = dict[str, Screened](), list(ways), 0

    def ranked(tried: list[Settings], folds: int) -> list[tuple[Settings, Uncertain]]:
        answers = trials.answers(tried, trials.folds[:folds], f"Trying {len(tried)} settings up to fold {folds}")
        records.update({repr(x): Screened(x, None, 0) for x in tried})
        tried, sound = [x for x, found in zip(tried, answers, strict=True) if found], [x for x in answers if x]
        scores = list(zip(tried, explained(trials, sound, folds) if sound else [], strict=True))
        records.update({repr(x): Screened(x, score.mean, folds) for x, score in scores})
        return in_order(scores)

    if solves(ways[0]) and (networks := list(filter(is_network, ways))):
        safe = any(is_safe(x.gain, trials.run.architecture.scale) for x in entries(trials, ways[:1]))
        (best, ahead), *others = ranked([ways[0], networks[min(PROBE, len(networks) - 1)]], 1)
        if safe and (solves(best) or ahead.mean <= 0):
            racing = [x for x in ways if not is_network(x)]
        elif not solves(best) and _is_ahead(ahead, others[0][1]):
            racing = list(ways[1:])
    while racing and done < len(trials.folds):
        # A network with no rival cannot leave the race, so its other folds train together.
        done = done + 1 if sum(map(is_network, racing)) > 1 else len(trials.folds)
        scores = ranked(racing, done)
        rivals = [pair for pair in scores if is_network(pair[0])]
        close = [x for x, score in rivals if not _is_ahead(rivals[0][1], score)]
        # Of those that the log cannot tell apart, the likeliest beforehand go on.
        kept = sorted(close, key=ways.index)[: 1 if done == len(trials.folds) else math.ceil(len(rivals) / 2)]
        racing = [x for x, _ in scores if x in kept or not is_network(x)]
    return list(records.values()), [records[repr(x)] for x in racing]


def unscreened(trials: Trials, ways: Sequence[Settings]) -> tuple[list[Screened], list[Screened]]:
    """For a risk. An action may change the tail and not the mean, which this round would not see."""
    answers = trials.answers(ways, trials.folds, "Trying the finalists")
    return [], [Screened(x, None, len(trials.folds)) for x, found in zip(ways, answers, strict=True) if found]


def is_safe(gain: Uncertain, spread: float) -> bool:
    """Whether the log vouches for the gain, does not find it a loss, and rules out a large one."""
    margin = CLEARLY * gain.error
    return is_vouched_for(gain, spread) and gain.mean + margin >= 0 and gain.mean - margin >= -LARGE_LOSS * spread


def _is_ahead(score: Uncertain, other: Uncertain) -> bool:
    return (gap := score - other).mean > CLEARLY * gap.error


def in_order(scores: Sequence[tuple[Settings, Uncertain]]) -> list[tuple[Settings, Uncertain]]:
    """The likeliest to serve first. A table plans to the end, so an advantage goes before it only if clearly ahead."""
    table = next((score for settings, score in scores if settings == TABLE), None)

    def promise(settings: Settings, score: Uncertain) -> tuple[float, bool]:
        if table and solves(settings) and not _is_ahead(score, table):
            return min(score.mean, promise(TABLE, table)[0]), False
        return score.mean * (TABLE_START if settings == TABLE and score.mean > 0 else 1), settings == TABLE

    return sorted(scores, key=lambda pair: promise(*pair), reverse=True)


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
