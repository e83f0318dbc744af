"""Training from start to end: check the options, read the log, claim a folder and run the loop."""

import logging
import platform
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from offrl import __version__
from offrl.data.dataset import Dataset
from offrl.errors import ConfigError, RunError
from offrl.kernels.ops import kernel_name
from offrl.policy.policy import Policy
from offrl.training.config import Config
from offrl.training.defaults import decide, split
from offrl.training.hardware import check_fits, choose_device, threads
from offrl.training.job import Job, Location
from offrl.training.learner import Learner
from offrl.training.loop import Loop
from offrl.training.plan import OPERATIONAL, OPTIONS
from offrl.training.planning import plan_network
from offrl.training.runs.data_record import DataRecord
from offrl.training.runs.folder import claim
from offrl.training.runs.resuming import continued
from offrl.training.runs.run import Run
from offrl.training.world import World, join

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scorer:
    """How ``eval_every`` rates a policy."""

    # Given the run, its whole log and an untrained policy to check, makes the function that scores.
    make: Callable[[Run, Dataset, Policy], Callable[[Policy], float]]
    flags: list[str] | None = None  # Those of `offrl train` that chose it; None for a Python function.


@dataclass(frozen=True, kw_only=True)
class Outcome:
    run: Run
    policy: Policy
    leads: bool  # False in the processes that only helped.
    updates: int  # Made by this call.
    seconds: float  # The whole call.
    updates_per_second: float  # Sampling included; start-up, compilation, scoring and saving not.
    device: str
    kernel: str
    compiled: bool
    captured: bool


def train(
    data: Dataset | Location | Sequence[Location] | None = None,
    out: Location | None = None,
    *,
    resume: bool = False,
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
        config: A TOML file of options, which those given here override.
        encoder: ``"stack"``, ``"gru"``, or a module from scaled observations to ``[B, features]``.
        score: Rates the policy every ``eval_every`` updates. The highest is kept as ``best.safetensors``.
        options: The options of ``offrl train``, with underscores.
    """
    given = {"dataset": data, "out": out, "resume": resume or None, "encoder": encoder, **options}
    return fit(given, config, None if score is None else Scorer(lambda *_: score)).policy


def fit(given: dict[str, Any], config_file: Location | None = None, scorer: Scorer | None = None) -> Outcome:
    """``train``, with the facts that the command prints. An option that is None is not given."""
    began = time.perf_counter()
    job = Job.of(given, config_file)
    scorer = _needed(scorer, job)
    device = choose_device(job.config["device"])
    with (
        join(device) as world,
        threads(job.config["threads"]),
        torch.random.fork_rng([device] * (device.type == "cuda")),
    ):
        run, data = _prepare(job, scorer, world)
        learner = _learner(run, data, world, job.encoder)
        score = scorer.make(run, data, run.serve(learner.snapshot())) if scorer and world.leads else None
        with claim(job.out, resume=bool(job.previous)) if world.leads else nullcontext(job.out or Path()) as folder:
            run = replace(run, path=folder)
            loop = Loop(run, learner, score)
            loop.finish()
    return Outcome(
        run=run,
        policy=run.serve(learner.snapshot()),
        leads=world.leads,
        updates=loop.updates,
        seconds=time.perf_counter() - began,
        updates_per_second=loop.updates / loop.seconds if loop.updates else 0.0,
        device=device.type,
        kernel=kernel_name(device),
        compiled=loop.compiled,
        captured=loop.captured,
    )


def _needed(scorer: Scorer | None, job: Job) -> Scorer | None:
    """``scorer`` if anything is left to score."""
    if not job.config["eval_every"] or (job.previous and job.previous.saved_steps() >= job.previous.plan.steps):
        return None
    if scorer is None:
        raise ConfigError("eval_every needs score, a function that rates a policy.")
    return scorer


def _prepare(job: Job, scorer: Scorer | None, world: World) -> tuple[Run, Dataset]:
    """Read the log, and plan a new run on it or check it against the one that is continued."""
    data = job.read()
    for warning in data.warnings if world.leads else ():
        logger.warning("%s", warning)
    if job.previous:
        run, data = continued(job.previous, data)
    else:
        run = replace(_new_run(job.config, data, world), score_flags=scorer.flags if scorer else [])
    _check_world(run, world)
    return run, data


def _learner(run: Run, data: Dataset, world: World, encoder: nn.Module | None) -> Learner:
    if encoder is None:
        check_fits(run.architecture, run.plan.batch_size // world.size, world.device)
    torch.manual_seed(run.plan.seed)
    trained_on = sorted(set(range(len(data.store.first_rows))).difference(run.data.held_out))
    return Learner(run.plan, run.architecture, data.select(trained_on).store, world, encoder)


def _new_run(config: Config, data: Dataset, world: World) -> Run:
    plan = decide(config, data, world)
    trained_on, held_out = split(len(data.store.first_rows), plan.holdout, plan.seed)
    versions = {name: version(name) for name in ("torch", "numpy", "numba")}
    return Run(
        path=Path(),
        config=config,
        plan=plan,
        architecture=plan_network(plan, data.select(trained_on)),
        data=DataRecord.of(data, held_out),
        versions={"offrl": __version__, "python": platform.python_version(), **versions},
    )


def _check_world(run: Run, world: World) -> None:
    if run.plan.batch_size % world.size:
        raise ConfigError(
            f"--batch-size {run.plan.batch_size} is shared among {world.size} processes, "
            "so it must be a multiple of that."
        )
    settings = [getattr(run.plan, name) for name in OPTIONS if name not in OPERATIONAL]
    if not world.agree(zlib.crc32(repr((run.data.fingerprint, settings)).encode())):
        raise RunError("The processes have different data or settings. Give each the same log, options and run folder.")
