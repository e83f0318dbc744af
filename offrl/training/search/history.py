"""Whether a policy that saw its episode's past would clearly earn more than the one that was chosen."""

from typing import Any

import numpy as np

from offrl.ope import history
from offrl.ope.constants import FADES, FEW
from offrl.ope.estimator import Estimator
from offrl.ope.inputs import action_codes
from offrl.ope.relevance import centred, foretells
from offrl.printing import rounding
from offrl.training.search.candidates import TABLE, ways_to_learn
from offrl.training.search.choice import Choice
from offrl.training.search.gains import entries, paired
from offrl.training.search.trials import Trials

STEPS = 5


def history_advice(trials: Trials, choice: Choice) -> dict[str, Any] | None:
    """The ``steps`` to look back over, the ``gain`` over the choice with its ``interval``, and that in ``words``."""
    run, estimator, chosen = trials.run, trials.estimator, choice.chosen
    if run.config.given.keys() & {"history", "window", "augment", "encoder"} or not past_changes_effects(estimator):
        return None
    steps = min(STEPS, int(estimator.log.store.lengths.max()) - 1)
    base = ways_to_learn(run, trials.data)[0] if chosen.settings.get("algo") == TABLE["algo"] else chosen.settings
    base = {**base, "advantage": "sparse"} if base.get("advantage") == "average" else base
    if not (found := entries(trials, [{**base, "history": steps, "window": steps + 1}], weights=1)):
        return None
    gain = paired(found[0].gain, chosen.gain)
    low, high = gain.interval()
    if low <= 0:
        return None
    shown = rounding(high - low, gain.mean)
    words = (
        f"With --history {steps} it would see each episode's last steps, and is expected to earn {shown(gain.mean)} "
        f"(give or take {shown(gain.mean - low)}) more again. It would then need those rows to decide."
    )
    return {"steps": steps, "gain": gain.mean, "interval": [low, high], "words": words}


def past_changes_effects(estimator: Estimator) -> bool:
    """Whether what an action does depends on the past. If the past only shifts all alike, it changes no choice."""
    log, state = estimator.log, estimator.state
    if not (present := state.present):
        return False
    actions = present.propensities.shape[1]
    codes, chances = action_codes(log, actions), state.propensities[: log.acted]
    taken, unforeseen = codes[log.store.actions], np.eye(actions, dtype=np.float32)[log.store.actions] - chances
    past = history.traces(log, np.column_stack([taken, present.residuals[:, 1]]), FADES[1])[: log.acted]
    past, contrasts = past - past.mean(0), (unforeseen @ codes)[:, :FEW]
    products = (past[:, :, None] * contrasts[:, None]).reshape(log.acted, -1)
    columns = np.hstack([products, history.repeats(log, unforeseen, [FADES[1], 1.0])[:, :2]])
    return foretells(log, centred(columns, log.store.actions, log.counts), present.residuals)
