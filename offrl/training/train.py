"""One run from start to end, as a population of one."""

import logging
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from offrl.config.limit import Limit
from offrl.config.options import OPERATIONAL, OPTIONS
from offrl.data.dataset import Dataset
from offrl.errors import ConfigError, Interrupted, RunError
from offrl.policy.policy import Policy
from offrl.runs.folder import start_again, write_record
from offrl.runs.resuming import how_to_resume
from offrl.runs.run import Run
from offrl.runtime.hardware import choose_device, occupied
from offrl.runtime.kernels.ops import kernel_name
from offrl.runtime.processes import ProcessGroup, join
from offrl.training.budget import audited, dearer
from offrl.training.job import Job, Location, gathered
from offrl.training.member import Member, Scorer
from offrl.training.preparation import check_scorer, enrol, member_of
from offrl.training.trainer import Loop

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    run: Run
    policy: Policy
    leads: bool  # False in the processes that only helped.
    updates: int  # Made by this call.
    seconds: float  # The whole call.
    updates_per_second: float  # With the folds'. Sampling included; start-up, compilation, scoring and saving not.
    device: str
    kernel: str
    compiled: bool
    captured: bool


def train(
    data: Dataset | Location | Sequence[Location] | None = None,
    out: Location | None = None,
    *,
    resume: bool = False,
    from_run: Location | None = None,
    config: Location | None = None,
    encoder: str | nn.Module | None = None,
    score: Callable[[Policy], float] | None = None,
    **options: Any,
) -> Policy:
    """Train on a log, write a run folder, and return its policy.

    Args:
        data: A dataset, or the path or paths of one. A resumed run finds its own.
        out: The run's folder. By default, a new one under ``runs/``.
        resume: Continue the run in ``out``, or start it if there is none.
        from_run: A run whose options, features and weights the new one starts with.
        config: A TOML file of options, which those given here override.
        encoder: ``"stack"``, ``"gru"``, or a module from scaled observations to ``[B, features]``.
        score: Rates the policy every ``eval_every`` updates. The highest is kept as ``best.safetensors``.
        options: The options of ``offrl train``, with underscores.
    """
    given = {"dataset": data, "out": out, "resume": resume or None, "from_run": from_run, "encoder": encoder}
    return fit(given | options, config, None if score is None else Scorer(lambda *_: score)).policy


def fit(given: dict[str, Any], config_file: Location | None = None, scorer: Scorer | None = None) -> Outcome:
    """``train``, with the facts that the command prints. An option that is None is not given."""
    began = time.perf_counter()
    job = Job.of(gathered(given, config_file))
    check_scorer(job, scorer)
    device = choose_device(job.config["device"])
    with join(device) as processes, occupied(device, job.config["threads"]):
        (member,), data = enrol([job], scorer, processes, quiet=not processes.leads)
        _check_world(member.run, processes)
        loop = Loop(data, processes)
        _finish(member, loop)
        if member.run.plan.limit and processes.leads and (member.updates or "cost" not in member.run.budget):
            member = _within_limit(member, loop, scorer)
    return Outcome(
        run=member.run,
        policy=member.policy(),
        leads=processes.leads,
        updates=member.updates,
        seconds=time.perf_counter() - began,
        updates_per_second=sum(x.updates for x in (member, *member.folds)) / loop.seconds if member.updates else 0.0,
        device=device.type,
        kernel=kernel_name(device),
        compiled=member.run.plan.compile,
        captured=loop.captured,
    )


def _finish(member: Member, loop: Loop) -> None:
    loop.advance([member])
    if failures := [model.failure for model in (member, *member.folds) if model.failure]:
        raise RunError(failures[0])
    if any(model.done < model.run.plan.steps for model in (member, *member.folds)):
        loop.processes.highest(0)  # torchrun ends the job at the first exit, so wait for the save.
        stopped = f"Stopped and saved at update {member.done:,} of {member.run.plan.steps:,}."
        raise Interrupted(f"{stopped} To go on: {how_to_resume(member.run)}" * loop.processes.leads, loop.signal)


def _within_limit(member: Member, loop: Loop, scorer: Scorer | None) -> Member:
    """A new run that breaks its limit is trained again at the next price. One that was extended is only told."""
    before, run = member.run, audited(member.run, loop.data, member.policy())
    broken = "cost" in run.budget and not run.budget["met"]
    if broken and "cost" not in before.budget and (price := dearer(run)) is not None:
        logger.info("At a price of %g the whole model breaks the limit, so it is trained at %g.", run.plan.price, price)
        tuning = before.tuning and before.tuning | {"chosen": before.tuning["chosen"] | {"price": price}}
        start_again(run := replace(before, plan=replace(before.plan, price=price), tuning=tuning))
        member = member_of(run, run.path, loop.data, begun=True, encoder=member.encoder, scorer=scorer)
        _finish(member, loop)
        return _within_limit(member, loop, scorer)
    if broken:
        unmet = not any(Limit.of(run.plan.limit).holds(x["cost"]) for x in run.budget["curve"]) and run.budget["curve"]
        cause = "No policy that the log supports meets" if unmet else "At this --price, the policy does not meet"
        logger.warning("%s the limit %s. It comes to about %.4g.", cause, run.plan.limit, run.budget["cost"])
    write_record(run)
    member.run = run
    return member


def _check_world(run: Run, processes: ProcessGroup) -> None:
    if run.plan.batch_size % processes.size:
        raise ConfigError(
            f"--batch-size {run.plan.batch_size} is shared among {processes.size} processes, "
            "so it must be a multiple of that."
        )
    settings = [getattr(run.plan, name) for name in OPTIONS if name not in OPERATIONAL]
    if not processes.agree(zlib.crc32(repr((run.data.fingerprint, settings)).encode())):
        raise RunError("The processes have different data or settings. Give each the same log, options and run folder.")
