"""The whole search, from a run that is only planned to one whose options are decided, with a record of why."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from offrl.data.dataset import Dataset
from offrl.errors import Interrupted, RunError
from offrl.ope.estimator import Estimator
from offrl.runs.folder import SEARCH, claim
from offrl.runs.run import Run
from offrl.runtime.processes import deferred_stops
from offrl.training.architecture import reshaped
from offrl.training.budget import needs_price, priced
from offrl.training.search.candidates import Settings, applied, ways_to_learn
from offrl.training.search.choice import Choice, choose
from offrl.training.search.screen import Screened, screen
from offrl.training.search.trials import FEWEST_TRIED, Trials, are_too_few
from offrl.training.trainer import Trainer


def searched(trainer: Trainer, run: Run) -> Run:
    """``run`` as it is, if nothing is left to search for. Otherwise its folder holds the new record afterwards."""
    tunes, prices = run.plan.tune and not run.tuning, needs_price(run)
    if not (tunes or prices):
        return run
    few = are_too_few(run, trainer.data)
    with claim(run.path):
        run.save()
        try:
            with deferred_stops() as request:
                run = _unsearched(run, trainer.data) if few else _search(Trials(trainer, run, request), tunes, prices)
            run.save()
            shutil.rmtree(run.path / SEARCH, ignore_errors=True)
            if request.signal:
                raise Interrupted("", request.signal)
        except Interrupted as stop:
            raise Interrupted(f"Stopped and saved while tuning. To go on: {run.how_to_resume()}", stop.signal) from None
    return run


def _search(trials: Trials, tunes: bool, prices: bool) -> Run:
    run, settings, tuning, budget = trials.run, {}, trials.run.tuning, trials.run.budget
    if tunes:
        screened, finalists = screen(trials, ways_to_learn(run, trials.data))
        if not finalists:
            raise RunError(
                "Every candidate diverged. Try a lower --lr, and look for extreme values with `offrl inspect`."
            )
        choice = choose(trials, finalists)
        settings = dict(choice.chosen.settings if choice else finalists[0].settings)
        tuning = summary(trials.estimator, screened, choice, settings)
    if prices:
        budget = priced(trials, settings)
        settings = settings | {"price": budget["price"]}
        tuning = tuning and tuning | {"chosen": settings, "reason": f"Before the limit: {tuning['reason']}"}
    return _decided(run, trials.data, settings, tuning=tuning, budget=budget)


def _unsearched(run: Run, data: Dataset) -> Run:
    settings = ways_to_learn(run, data)[0]
    reason = f"With fewer than {FEWEST_TRIED} episodes nothing can be compared, so it took the usual settings."
    return _decided(run, data, settings, tuning={"chosen": settings, "reason": reason, "candidates": []})


def _decided(run: Run, data: Dataset, settings: Settings, **records: Any) -> Run:
    plan = replace(applied(run.plan, settings, run.config.given), tune=run.plan.tune)
    return replace(run, plan=plan, architecture=reshaped(run.architecture, plan, data), **records)


def summary(
    estimator: Estimator, screened: Sequence[Screened], choice: Choice | None, chosen: Settings
) -> dict[str, Any]:
    return {
        "chosen": chosen,
        "reason": _reason(choice, len(screened)),
        "candidates": _candidates(estimator, choice) if choice else [],
        "screened": [{"name": _name(x.settings, False), **x._asdict()} for x in screened],
        "selection_bias": choice.selection_bias if choice else 0.0,
    }


def _candidates(estimator: Estimator, choice: Choice) -> list[dict[str, Any]]:
    baseline = estimator.baseline(estimator.rewards).mean
    return [
        {"name": _name(x.settings, x.clones), "settings": x.settings, "score": x.score}
        | {"gain": x.value.mean - baseline, "chosen": x is choice.chosen}
        for x in choice.judged
    ]


def _name(settings: Settings, clones: bool) -> str:
    if clones:
        return f"cloning with behavior weight {settings['behavior_weight']:g}"
    facts = [
        f"{name.replace('_', ' ')} {settings[name]:g}" for name in ("lasso", "behavior_weight") if name in settings
    ]
    sizes = "x".join(map(str, settings.get("hidden", ())))
    kind = "lookup table" if settings.get("algo") == "table" else f"{sizes} network".strip()
    return f"a {kind}" + f" with {' and '.join(facts)}" * bool(facts)


def _reason(choice: Choice | None, tried: int) -> str:
    fitted = (
        f"Of {tried} ways to learn, none was clearly better at foreseeing what the actions do in held-out episodes."
    )
    if choice is None:
        return f"The log cannot value the candidates, so the choice is by their fit. {fitted}"
    chosen, clones = choice.chosen, [x for x in choice.judged if x.clones]
    named = f"Chose {_name(chosen.settings, chosen.clones)}"
    if not clones:
        judged = f"On held-out episodes, it scored the higher of {len(choice.judged)} finalists."
        return f"{named}. {fitted if len(choice.judged) == 1 else judged}"
    if chosen.clones:
        return (
            f"{named}, which keeps to the log's likeliest action unless a common one is clearly better: on held-out "
            "episodes, no bolder candidate scored as high."
        )
    gain = chosen.value.mean - clones[0].value.mean
    return (
        f"{named}, from {tried} ways to learn and {len(choice.judged)} judged policies. On held-out episodes it "
        f"gained {gain:.3g} over cloning the log, and scored {chosen.score:.3g} once noise and bias were counted."
    )
