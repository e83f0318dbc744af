"""The whole search, from a run that is only planned to one whose options are decided, with a record of why."""

import shutil
from dataclasses import replace
from typing import Any

from offrl.data.dataset import Dataset
from offrl.errors import Interrupted, RunError
from offrl.runs.folder import SEARCH, claim
from offrl.runs.run import Run
from offrl.runtime.processes import deferred_stops
from offrl.training.architecture import reshaped
from offrl.training.budget import needs_price, with_first_price
from offrl.training.search.candidates import Settings, applied, ways_to_learn
from offrl.training.search.choice import choose
from offrl.training.search.history import history_advice
from offrl.training.search.record import summary
from offrl.training.search.screen import screen, unscreened
from offrl.training.search.trials import FEWEST_TRIED, Trials, are_too_few
from offrl.training.trainer import Trainer


def searched(trainer: Trainer, run: Run) -> Run:
    """``run`` as it is, if nothing is left to search for. Otherwise its folder holds the new record afterwards."""
    if not ((tunes := run.plan.tune and not run.tuning) or needs_price(run)):
        return run
    with claim(run.path):
        run.save()
        try:
            with deferred_stops() as request:
                if tunes:
                    few = are_too_few(run, trainer.data)
                    run = _unsearched(run, trainer.data) if few else _search(Trials(trainer, run, request))
                    run.save()
                run = with_first_price(trainer, run) if needs_price(run) and not request.signal else run
                if trainer.signal:
                    raise Interrupted("", trainer.signal)
            run.save()
            shutil.rmtree(run.path / SEARCH, ignore_errors=True)
            if request.signal:
                raise Interrupted("", request.signal)
        except Interrupted as stop:
            raise Interrupted(f"Stopped and saved while tuning. To go on: {run.how_to_resume()}", stop.signal) from None
    return run


def _search(trials: Trials) -> Run:
    run = trials.run
    screened, finalists = (unscreened if run.architecture.utility else screen)(trials, ways_to_learn(run, trials.data))
    if not finalists:
        raise RunError("Every candidate diverged. Try a lower --lr, and look for extreme values with `offrl inspect`.")
    choice = choose(trials, finalists)
    settings = dict(choice.chosen.settings if choice else finalists[0].settings)
    tuning = summary(trials, screened, choice, settings)
    tuning["reason"] = "Before the limit: " * bool(run.plan.limit) + tuning["reason"]
    run = _decided(run, trials.data, settings, tuning=tuning | {"history": choice and history_advice(trials, choice)})
    run.save()
    trials.hand_over((choice and choice.chosen.model) or settings, run)
    return run


def _unsearched(run: Run, data: Dataset) -> Run:
    settings = ways_to_learn(run, data)[0]
    reason = f"With fewer than {FEWEST_TRIED} episodes nothing can be compared, so it took the usual settings."
    return _decided(run, data, settings, tuning={"chosen": settings, "reason": reason, "candidates": []})


def _decided(run: Run, data: Dataset, settings: Settings, **records: Any) -> Run:
    plan = replace(applied(run.plan, settings, run.config.given), tune=run.plan.tune)
    return replace(run, plan=plan, architecture=reshaped(run.architecture, plan, data), **records)
