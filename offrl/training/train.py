"""One run from start to end: prepare it, search for what was left open, and fit it."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from offrl.config.keywords import Location, Training, with_keywords
from offrl.data.dataset import Dataset
from offrl.data.finding import Source
from offrl.errors import Interrupted, RunError
from offrl.policy.policy import Policy
from offrl.runs.run import Run
from offrl.runtime.hardware import choose_device, occupied
from offrl.runtime.kernels.ops import kernel_name
from offrl.runtime.processes import ProcessGroup, join
from offrl.runtime.team import Team
from offrl.training.budget import settled
from offrl.training.defaults import gains_from_a_gpu, shares_models
from offrl.training.fit import Fit, Scorer
from offrl.training.preparation import Job, gathered, is_repeated, prepare, stored
from offrl.training.ranges import recalibrated, wants_ranges
from offrl.training.search.rounds import searched
from offrl.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    run: Run
    policy: Policy
    leads: bool  # False in the processes that only helped.
    updates: int  # Made by this call.
    seconds: float  # The whole call.
    updates_per_second: float  # Of all models. Sampling counts, and start-up, compiling, scoring and saving do not.
    device: str
    kernel: str
    compiled: bool
    captured: bool


@with_keywords
def train(
    data: Dataset | Source | None = None,
    out: Location | None = None,
    *,
    resume: bool = False,
    config: Location | None = None,
    encoder: str | nn.Module | None = None,
    score: Callable[[Policy], float] | None = None,
    **options: Unpack[Training],
) -> Policy:
    """Train on a log, write a run folder, and return its policy.

    Args:
        data: A frame, a dataset, or the path or paths of one. A resumed run finds its own.
        out: The run's folder. By default, a new one under ``runs/``. The same call again gives the same run.
        resume: Continue the run in ``out``, or start it if there is none.
        config: A TOML file of options, which those given here override.
        encoder: ``"stack"``, ``"gru"``, or a module from scaled observations to ``[B, features]``.
        score: Rates the policy every ``eval_every`` updates. The highest is kept as ``best.safetensors``.
        options: The options of ``offrl train``, with underscores, and the roles, such as ``reward="profit"``.
            ``from_run`` is a run whose options, features and weights the new one starts with.
    """
    given = {"dataset": data, "out": out, "resume": resume or None, "encoder": encoder, **options}
    if out is not None and not (resume or score) and is_repeated(gathered(given, config)):
        given["resume"] = True
    return fit(given, config, None if score is None else Scorer(lambda *_: score)).policy


def fit(given: dict[str, Any], config_file: Location | None = None, scorer: Scorer | None = None) -> Outcome:
    """``train``, with the facts that the command prints. An option that is None is not given."""
    began = time.perf_counter()
    job = Job.of(gathered(given, config_file))
    device = choose_device(job.config["device"])
    with join(device) as processes, occupied(device, job.config["threads"]):
        (run,), data = prepare([job], scorer, processes, quiet=not processes.leads)
        run = stored(job, run, data) if processes.leads else run
        open_choice = job.config["device"] == "auto" and device.type == "cuda" and processes.size == 1
        if open_choice and not gains_from_a_gpu(run.plan, run.architecture):
            processes = ProcessGroup(device := choose_device("cpu"))
        whole = shares_models(run.plan)
        team, splitting = (Team(processes.rank, processes.size), ProcessGroup(device)) if whole else (Team(), processes)
        trainer = Trainer(data, splitting, job.encoder, scorer, quiet=not processes.leads, team=team)
        path = processes.leaders(run.path)
        done = _follow(trainer, path) if team.rank else _lead(trainer, team, run)
    if not data.sources:
        done.run = replace(done.run, memory=(job.source, data))
    return Outcome(
        run=done.run,
        policy=done.policy(),
        leads=processes.leads,
        updates=done.updates,
        seconds=time.perf_counter() - began,
        updates_per_second=trainer.updates / trainer.seconds if done.updates and trainer.seconds else 0.0,
        device=device.type,
        kernel=kernel_name(device),
        compiled=done.run.plan.compile,
        captured=trainer.captured,
    )


def _lead(trainer: Trainer, team: Team, run: Run) -> Fit:
    with team.leading():
        done = _finish(trainer, searched(trainer, run) if run.plan.tune or run.plan.limit else run)
        if run.plan.limit and trainer.processes.leads and (done.updates or "cost" not in done.run.budget):
            done.run = settled(trainer, done)
        if wants_ranges(done.run) and run.started:
            done.run = recalibrated(trainer, done)
    return done


def _follow(trainer: Trainer, path: Path) -> Fit:
    if not trainer.follow():
        raise Interrupted("", trainer.signal) if trainer.signal else RunError("The first process did not finish.")
    return Fit(Run.open(path), None, None)


def _finish(trainer: Trainer, run: Run) -> Fit:
    (done,) = trainer.fit([run])
    if failures := [model.failure for model in (done, *done.folds) if model.failure]:
        raise RunError(failures[0])
    if any(model.goes_on for model in (done, *done.folds)):
        trainer.processes.highest(0)  # torchrun ends the job at the first exit, so wait for the save.
        stopped = f"Stopped and saved at update {done.done:,} of {run.plan.steps:,}. To go on: {run.how_to_resume()}"
        raise Interrupted(stopped * trainer.processes.leads, trainer.signal)
    return done
