"""Every combination of some options and seeds, trained together, each into an ordinary run."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from offrl.config.grid import combinations
from offrl.data.dataset import Dataset
from offrl.errors import ConfigError, Interrupted, RunError
from offrl.policy.policy import Policy
from offrl.runs.folder import check_sweep_out, new_name
from offrl.runs.run import RECORD, Run
from offrl.runtime.hardware import choose_device, occupied
from offrl.runtime.processes import ProcessGroup, join
from offrl.training.defaults import check_search
from offrl.training.job import Job, Location, gathered
from offrl.training.member import Member, Scorer
from offrl.training.preparation import check_scorer, enrol
from offrl.training.trainer import Loop

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    out: Path
    runs: list[Run]  # In the order of the combinations, without those that diverged.
    dropped: list[Run]  # Those of `runs` that were stopped early for their scores.
    diverged: list[Run]
    encoder: nn.Module | None
    leads: bool  # False in all of torchrun's processes but the first.
    updates: int  # Made by this call, summed over the models.
    seconds: float  # The whole call.
    updates_per_second: float  # Summed over the models, and counted as `train` counts it.


def sweep(
    data: Dataset | Location | Sequence[Location] | None = None,
    out: Location | None = None,
    *,
    seeds: Iterable[int] | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    keep: float | None = None,
    resume: bool = False,
    config: Location | None = None,
    encoder: str | nn.Module | None = None,
    score: Callable[[Policy], float] | None = None,
    **options: Any,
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
    return [Run.open(run.path).policy(encoder=result.encoder) for run in result.runs]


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
    for job in jobs:
        check_scorer(job, scorer)
    period = _racing_period(jobs, keep)
    device = choose_device(jobs[0].config["device"])
    with join(device, patient=True) as processes, occupied(device, jobs[0].config["threads"]):
        if processes.size > 1 and "out" not in options:
            raise ConfigError("Under torchrun a sweep needs --out, so that every process writes to one folder.")
        for job in jobs:
            check_search(job.config, processes)
        # Each process takes whole members, so to a member it is alone.
        members, data = enrol(jobs, scorer, ProcessGroup(device), quiet=not processes.leads)
        if period and scorer and scorer.on_log(data):
            _check_comparable(members)
        if processes.leads and len({tuple(member.run.data.held_out) for member in members}) > 1:
            logger.info("The runs hold out different episodes. To compare them on the same ones, give --split-seed.")
        loop = Loop(data, ProcessGroup(device), quiet=not processes.leads)
        racing, diverged = _race(loop, members, processes, period, keep or 1.0)
        updates = int(processes.summed([sum(x.updates for member in members for x in (member, *member.folds))])[0])
        seconds = processes.highest(round(loop.seconds * 1e6)) / 1e6
    if len(diverged) == len(members):
        raise RunError("Every model diverged. Try a lower --lr, and look for extreme values with `offrl inspect`.")
    return Sweep(
        out=out,
        runs=[member.run for member in members if member not in diverged],
        dropped=[member.run for member in members if member not in racing and member not in diverged],
        diverged=[member.run for member in members if member in diverged],
        encoder=jobs[0].encoder,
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


def _check_comparable(members: Sequence[Member]) -> None:
    if len({member.run.plan.gamma for member in members}) > 1:
        raise ConfigError("--keep cannot rank values at different --gamma. Sweep each apart, or give --eval-env.")
    if len({tuple(member.run.data.held_out) for member in members}) > 1:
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
    loop: Loop, members: list[Member], processes: ProcessGroup, period: int, keep: float
) -> tuple[list[Member], list[Member]]:
    """Train, and give the members that reached their end and those that diverged.

    The cuts depend only on the scores in the runs' metrics, so a resumed sweep makes the same ones.
    """
    racing, finished, diverged = members, list[Member](), list[Member]()
    until = period or max(member.run.plan.steps for member in members)
    while racing:
        own = [member for member in members[processes.rank :: processes.size] if member in racing]
        loop.advance(own, until)
        if signal := processes.highest(loop.signal):
            advice = "Stopped and saved. To go on, repeat the command with --resume, or the call with resume=True."
            raise Interrupted(advice if processes.leads else "", signal)
        for member in own:
            if member.failure:
                logger.warning("%s diverged. %s", member.run.path, member.failure)
        scores = processes.summed([_score_at(member, until) if member in own else 0.0 for member in racing])
        scored = dict(zip(racing, scores, strict=True))
        diverged += [member for member in racing if math.isnan(scored[member])]
        finished += [member for member in racing if member not in diverged and member.run.plan.steps <= until]
        going = [member for member in racing if member not in diverged and member not in finished]
        best = sorted(going, key=lambda member: -scored[member])[: math.ceil(keep * len(going))]
        for member in racing:
            if member not in best:
                member.release()
        racing, until = [member for member in going if member in best], until + period
    return finished, diverged


def _score_at(member: Member, update: int) -> float:
    """NaN if it diverged."""
    if member.failure:
        return math.nan
    rows = member.run.metrics() if update < member.run.plan.steps else []
    return next((row["score"] for row in rows if row["step"] == update and "score" in row), -math.inf)
