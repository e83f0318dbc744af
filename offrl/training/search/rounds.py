"""The whole search, from a run that is only planned to one whose options are all decided."""

import shutil
from dataclasses import replace
from typing import Any

from offrl.config.limit import Limit
from offrl.data.dataset import Dataset
from offrl.errors import ConfigError, Interrupted, RunError
from offrl.runs.folder import claim, write_record
from offrl.runs.resuming import how_to_resume
from offrl.runs.run import SEARCH, Run
from offrl.runtime.processes import ProcessGroup
from offrl.runtime.signals import deferred_stops
from offrl.training.architecture import reshaped
from offrl.training.budget import check_column, priced
from offrl.training.search.candidates import Settings, applied, ways_to_learn
from offrl.training.search.choice import choose
from offrl.training.search.screen import screen
from offrl.training.search.summary import summary
from offrl.training.search.trials import Trials

FEWEST_EPISODES = 8  # Two for each fold.


def searched(run: Run, data: Dataset, processes: ProcessGroup, *, named: bool, begun: bool, quiet: bool) -> Run:
    """``run`` as it is, if nothing is left to search for. Otherwise its folder holds its record afterwards.

    Args:
        named: Whether ``run.path`` is its folder. If not, it gets a new one under ``runs/``.
    """
    if run.plan.limit:
        check_column(Limit.of(run.plan.limit), data)
    tunes = run.plan.tune and not run.tuning
    prices = bool(run.plan.limit) and "price" not in run.config.given and not run.budget
    if not (tunes or prices):
        return run
    few = len(data.store.first_rows) - len(run.data.held_out) < FEWEST_EPISODES
    if prices and few:
        raise ConfigError(f"Finding a price for --limit needs {FEWEST_EPISODES} episodes or more. Give --price.")
    with claim(run.path if named else None, resume=begun) as path:
        run = replace(run, path=path)
        write_record(run)
        try:
            with deferred_stops() as request:
                trials = None if few else Trials(run, data, processes, request, quiet=quiet)
                run = _search(trials, tunes, prices) if trials else _unsearched(run, data)
            write_record(run)
            shutil.rmtree(path / SEARCH, ignore_errors=True)
            if request.signal:
                raise Interrupted("", request.signal)
        except Interrupted as stop:
            raise Interrupted(f"Stopped and saved while tuning. To go on: {how_to_resume(run)}", stop.signal) from None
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
    reason = f"With fewer than {FEWEST_EPISODES} episodes nothing can be compared, so it took the usual settings."
    return _decided(run, data, settings, tuning={"chosen": settings, "reason": reason, "candidates": []})


def _decided(run: Run, data: Dataset, settings: Settings, **records: Any) -> Run:
    plan = replace(applied(run.plan, settings, run.config.given), tune=run.plan.tune)
    return replace(run, plan=plan, architecture=reshaped(run.architecture, plan, data), **records)
