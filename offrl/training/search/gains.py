"""What the estimator says of the trials' policies, on the episodes that they did not see."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offrl.data.store import Indices, Matrix
from offrl.intervals import Uncertain
from offrl.ope.constants import SLIGHT
from offrl.ope.estimator import Estimator
from offrl.ope.risk import Returns
from offrl.runs.run import keeps_close
from offrl.runtime.hardware import threads
from offrl.training.search.candidates import Settings, behavior_weights
from offrl.training.search.trials import Trials


class Entry(NamedTuple):
    settings: Settings
    gain: Uncertain  # Over the log.
    score: float = 0.0  # Its lead over the first choice, after noise and bias.
    model: Settings | None = None  # Those that it was trained with.

    @property
    def clones(self) -> bool:
        return keeps_close(self.settings)


def entries(trials: Trials, models: Sequence[Settings], weights: int | None = None) -> list[Entry]:
    """Each model at each of its first ``weights`` behaviour weights. Those that cannot be valued are left out."""
    found = []
    for settings, answers in zip(models, trials.answers(models, trials.folds, "Trying the finalists"), strict=True):
        for weight in behavior_weights(trials.run, settings)[:weights] or (None,):
            if answers and (gain := _gain(trials, answers.chosen[weight], answers.quantiles)):
                acting = settings if weight is None else {**settings, "behavior_weight": weight}
                found.append(Entry(acting, gain, model=settings))
    return found


def paired(gain: Uncertain, other: Uncertain) -> Uncertain:
    """Their difference on the same episodes, with its noise alone."""
    return Uncertain(gain.terms - other.terms, abs(gain.variance - other.variance))


def is_vouched_for(gain: Uncertain, spread: float) -> bool:
    """Whether bias could take at most half of the gain, or is slight beside the returns' ``spread``.

    Nor may its noise exceed both the gain and the spread, as it does if the policy goes where the log seldom went.
    """
    return 2 * gain.below <= max(gain.mean, SLIGHT * spread) and gain.error <= max(gain.mean, spread)


@threads(1)
def _gain(trials: Trials, chosen: Indices, quantiles: Matrix | None) -> Uncertain | None:
    """Of the policy that takes the ``[M]`` actions, in the run's objective. Only a risk has ``quantiles``."""
    estimator, scale = trials.estimator, trials.run.architecture.scale
    if (key := chosen.tobytes()) in trials.gains:
        return trials.gains[key]
    if (weights := estimator.weigh(sure(estimator, chosen))) is None:
        return trials.gains.setdefault(key)
    if quantiles is None:
        value, trials.baseline = weights.value(estimator.rewards), estimator.baseline(estimator.rewards)
    else:
        returns = Returns(estimator, weights, quantiles)
        value, trials.baseline = returns.objective(trials.risk, scale), returns.usual_objective(trials.risk, scale)
    return trials.gains.setdefault(key, value - trials.baseline)


def sure(estimator: Estimator, chosen: Indices) -> Matrix:
    """``[N, A]`` chances, from the ``[M]`` actions."""
    return np.eye(estimator.data.num_actions, dtype=np.float32)[chosen[: estimator.log.acted]]
