"""Every combination of some options and seeds, trained together, each into an ordinary run."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from offrl.config.grid import combinations
from offrl.config.keywords import Location, Training, with_keywords
from offrl.data.dataset import Dataset
from offrl.data.finding import Source
from offrl.errors import ConfigError, Interrupted, RunError
from offrl.policy.policy import Policy
from offrl.runs.folder import RECORD, check_sweep_out, new_name
from offrl.runs.run import Run
from offrl.runtime.hardware import choose_device, occupied
from offrl.runtime.processes import ProcessGroup, join
from offrl.training.budget import settled
from offrl.training.defaults import searches
from offrl.training.fit import Fit, Scorer
from offrl.training.preparation import Job, gathered, prepare, stored
from offrl.training.search.rounds import searched
from offrl.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    out: Path
    runs: list[Path]  # In the order of the combinations, without those that diverged.
    dropped: list[Path]  # Those of `runs` that were stopped early for their scores.
    diverged: list[Path]
    encoder: nn.Module | None
    memory: tuple[Any, Dataset] | None  # As a run has it.
    leads: bool  # False in all of torchrun's processes but the first.
    updates: int  # Made by this call, summed over the models.
    seconds: float  # The whole call.
    updates_per_second: float  # Summed over the models, and counted as `train` counts it.


@with_keywords
def sweep(
    data: Dataset | Source | None = None,
    out: Location | None = None,
    *,
    seeds: Iterable[int] | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    keep: float | None = None,
    resume: bool = False,
    config: Location | None = None,
    encoder: str | nn.Module | None = None,
    score: Callable[[Policy], float] | None = None,
    **options: Unpack[Training],
) -> list[Policy]:
    """Train every combination of ``vary`` and ``seeds``, and return the policies in that order, seeds fastest.

    A model that diverges is left out, with a warning. The other arguments are those of ``train``.

    Args:
        out: The folder for the runs. By default, a new one under ``runs/``.
        vary: The values of each option to vary, such as ``{"lr": [0.001, 0.003]}``.
        keep: Every ``eval_every`` updates, only this share of the models, the best by ``score``, goes on.
    """
    given = {"dataset": data, "out": out, "resume": resume or None, "encoder": encoder, **options}
    scorer = None if score is None else Scorer(lambda *_: score)
    result = fit_all(given, config, scorer, seeds=seeds, vary={} if vary is None else vary, keep=keep)
    return [replace(Run.open(path), memory=result.memory).policy(encoder=result.encoder) for path in result.runs]


def fit_all(
    given: dict[str, Any],
    config_file: Location | None,
    scorer: Scorer | None,
    *,
    seeds: Any,
    vary: Mapping[str, Any],
    keep: float | None = None,
) -> Sweep:
    """``sweep``, with the facts that the command prints."""
    began, options = time.perf_counter(), gathered(given, config_file)
    if options.get("resume") and "out" not in options:
        raise ConfigError("--resume needs --out, the folder of the sweep to continue.")
    out = Path(options.get("out") or new_name()).expanduser()
    check_sweep_out(out, resume=bool(options.get("resume")))
    jobs = _jobs(options, combinations(seeds, vary, given), out)
    period = _racing_period(jobs, keep)
    device = choose_device(jobs[0].config["device"])
    with join(device) as processes, occupied(device, jobs[0].config["threads"]):
        if processes.size > 1 and "out" not in options:
            raise ConfigError("Under torchrun a sweep needs --out, so that every process writes to one folder.")
        if processes.size > 1 and any(searches(job.config) for job in jobs):
            raise ConfigError(
                "A sweep searches only in one process. Leave --tune out, and give --price with any --limit."
            )
        alone, quiet = ProcessGroup(device), not processes.leads  # Each process takes whole runs.
        runs, data = prepare(jobs, scorer, alone, quiet=quiet)
        if period and scorer and scorer.on_log(data):
            _check_comparable(runs)
        if not quiet and len({tuple(run.data.held_out) for run in runs}) > 1:
            logger.info("The runs hold out different episodes. To compare them on the same ones, give --split-seed.")
        trainer = Trainer(data, alone, jobs[0].encoder, scorer, quiet=quiet)
        for place in range(processes.rank, len(runs), processes.size):
            runs[place] = searched(trainer, stored(jobs[place], runs[place], data))
        finished, diverged = _race(trainer, runs, processes, period, keep or 1.0)
        updates = int(processes.summed([trainer.updates])[0])
        seconds = processes.highest(round(trainer.seconds * 1e6)) / 1e6
    if len(diverged) == len(runs):
        raise RunError("Every model diverged. Try a lower --lr, and look for extreme values with `offrl inspect`.")
    return Sweep(
        out=out,
        runs=[run.path for place, run in enumerate(runs) if place not in diverged],
        dropped=[run.path for place, run in enumerate(runs) if place not in finished | diverged],
        diverged=[runs[place].path for place in sorted(diverged)],
        encoder=jobs[0].encoder,
        memory=None if data.sources else (jobs[0].source, data),
        leads=processes.leads,
        updates=updates,
        seconds=time.perf_counter() - began,
        updates_per_second=updates / seconds if updates else 0.0,
    )


def _jobs(options: dict[str, Any], grid: Mapping[str, dict[str, Any]], out: Path) -> list[Job]:
    """On a resume, runs are found in whatever order the options are varied, and new ones get the options of those."""
    folders = {tuple(sorted(record.parent.name.split("_"))): record.parent for record in out.glob(f"*/{RECORD}")}
    begun = {name: path for name in grid if (path := folders.get(tuple(sorted(name.split("_")))))}
    first = Run.open(next(iter(begun.values()))) if begun else None
    earlier = {**first.config.given, "from_run": first.origin or None, "unfinished": True} if first else {}
    if folders and not begun:
        logger.warning("None of the runs in %s is one of these combinations, so all start afresh.", out)
    return [
        Job.of(
            ({} if name in begun else {"tune": False} | earlier) | options | own | {"out": begun.get(name, out / name)}
        )
        for name, own in grid.items()
    ]


def _check_comparable(runs: Sequence[Run]) -> None:
    if len({run.plan.gamma for run in runs}) > 1:
        raise ConfigError("--keep cannot rank values at different --gamma. Sweep each apart, or give --eval-env.")
    if len({tuple(run.data.held_out) for run in runs}) > 1:
        raise ConfigError("--keep must score all models on the same episodes. Give one --split-seed and --holdout.")


def _racing_period(jobs: Sequence[Job], keep: float | None) -> int:
    """The updates between two cuts of the field, or 0 if there are none."""
    if keep is None:
        return 0
    if isinstance(keep, bool) or not isinstance(keep, int | float) or not 0 < keep <= 1:
        raise ConfigError(f"--keep must be a share above 0 and at most 1, such as 0.5; got {keep!r}.")
    periods = {job.config["eval_every"] for job in jobs}
    if len(periods) > 1 or None in periods:
        raise ConfigError("--keep drops models by their scores, so it needs one --eval-every N for all of them.")
    return int(periods.pop())


def _race(
    trainer: Trainer, runs: Sequence[Run], processes: ProcessGroup, period: int, keep: float
) -> tuple[set[int], set[int]]:
    """Successive halving. Gives the places of the runs that reached their end, and of those that diverged.

    The cuts depend only on the scores in the runs' metrics, so a resumed sweep makes the same ones.
    """
    racing, finished, diverged = list(range(len(runs))), set[int](), set[int]()
    until = period or max(run.plan.steps for run in runs)
    while racing:
        own = [place for place in racing if place % processes.size == processes.rank]
        fits = dict(zip(own, trainer.fit([runs[place] for place in own], until), strict=True))
        if signal := processes.highest(trainer.signal):
            advice = "Stopped and saved. To go on, repeat the command with --resume, or the call with resume=True."
            raise Interrupted(advice * processes.leads, signal)
        for fit in (x for x in fits.values() if x.run.plan.limit and not x.failure):
            if fit.updates or "cost" not in fit.run.budget:
                settled(trainer, fit)
        summed = processes.summed([_score_at(fits[place], until) if place in fits else 0.0 for place in racing])
        scores = dict(zip(racing, summed, strict=True))
        diverged |= {place for place in racing if math.isnan(scores[place])}
        finished |= {place for place in racing if runs[place].plan.steps <= until} - diverged
        going = sorted((place for place in racing if place not in diverged | finished), key=lambda x: -scores[x])
        racing, until = sorted(going[: math.ceil(keep * len(going))]), until + period
    return finished, diverged


def _score_at(fit: Fit, update: int) -> float:
    """NaN if it diverged."""
    if fit.failure:
        logger.warning("%s diverged. %s", fit.run.path, fit.failure)
        return math.nan
    rows = fit.run.metrics() if update < fit.run.plan.steps else []
    return next((row["score"] for row in rows if row["step"] == update and "score" in row), -math.inf)
