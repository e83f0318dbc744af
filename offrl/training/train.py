"""Training from start to end: check the options, read the log, claim a folder and run the loop."""

import logging
import os
import platform
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from offrl import __version__
from offrl.data.dataset import Dataset
from offrl.data.loading import load_dataset
from offrl.data.options import ReadOptions
from offrl.errors import ConfigError, RunError, require
from offrl.kernels.ops import kernel_name
from offrl.policy.policy import Policy
from offrl.training.config import OPERATIONAL, OPTIONS, Config, check_names
from offrl.training.config_file import read_config_file
from offrl.training.defaults import resolve, split
from offrl.training.folder import check_out, claim
from offrl.training.hardware import check_fits, choose_device, threads
from offrl.training.learner import Learner
from offrl.training.loop import Loop
from offrl.training.planning import plan_network
from offrl.training.resuming import check_same_data, resumed_config
from offrl.training.run import RECORD, DataRecord, Run
from offrl.training.world import World, join

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
Scorer = Callable[[Run, Dataset, Policy], Callable[[Policy], float]]
"""Given the run, its whole log and an untrained policy to check, makes the function that scores."""

READING = tuple(entry.name for entry in fields(ReadOptions))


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
    return fit(given, config, None if score is None else lambda *_: score).policy


def fit(given: dict[str, Any], config_file: Location | None = None, scorer: Scorer | None = None) -> Outcome:
    """``train``, with the facts that the command prints. An option that is None is not given."""
    began = time.perf_counter()
    known = (*OPTIONS, *READING, "dataset", "out", "resume")
    check_names(given, known)
    options = read_config_file(Path(config_file), known) if config_file else {}
    options |= {name: value for name, value in given.items() if value is not None}
    source, out, resume = (options.pop(name, None) for name in ("dataset", "out", "resume"))
    reading = {name: options.pop(name) for name in READING if name in options}
    encoder = options["encoder"] if isinstance(options.get("encoder"), nn.Module) else None
    if encoder is not None:
        options["encoder"] = "custom"

    path = None if out is None else Path(out).expanduser()
    if path is not None:
        check_out(path, resume=bool(resume))
    elif resume:
        raise ConfigError("--resume needs --out, the folder of the run to continue.")
    previous = Run.open(path) if path is not None and (path / RECORD).exists() else None
    config = resumed_config(previous, options) if previous else Config.of(options)
    _check_parts(config, encoder, scorer)
    device = choose_device(config.device)

    with (
        join(device) as world,
        threads(config.threads),
        torch.random.fork_rng([device] * (device.type == "cuda")),
    ):
        data = _read(source, reading, previous)
        for warning in data.warnings if world.leads else ():
            logger.warning("%s", warning)
        if previous:
            check_same_data(previous, data)
        run = replace(previous, config=config) if previous else _plan(config, data, world)
        _check_world(run, world)
        if encoder is None:
            check_fits(run.architecture, (run.config.batch_size or 0) // world.size, device)
        torch.manual_seed(config.seed)
        trained_on = sorted(set(range(len(data.store.first_rows))).difference(run.data.held_out))
        learner = Learner(run.config, run.architecture, data.select(trained_on).store, world, encoder)
        score = (
            scorer(run, data, run.serve(learner.snapshot())) if scorer and config.eval_every and world.leads else None
        )
        with claim(path, resume=bool(resume)) if world.leads else nullcontext(path or Path()) as folder:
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


def _check_parts(config: Config, encoder: nn.Module | None, scorer: Scorer | None) -> None:
    if config.encoder == "custom" and encoder is None:
        raise ConfigError("A custom encoder is Python code: pass it as offrl.train(..., encoder=YourEncoder()).")
    if config.eval_every and scorer is None:
        raise ConfigError("eval_every needs score, a function that rates a policy.")
    if config.tensorboard:
        require("tensorboard", extra="tensorboard", purpose="--tensorboard")


def _read(source: Any, reading: dict[str, Any], previous: Run | None) -> Dataset:
    if isinstance(source, Dataset):
        if reading:
            raise ConfigError(f"{', '.join(reading)} applies when a file is read. Pass it to load_dataset.")
        return source
    if previous:
        source, reading = source or previous.data.sources, previous.data.options | reading
    if not source:
        raise ConfigError("There is nothing to train on. Give --dataset PATH.")
    return load_dataset(source, **reading)


def _plan(config: Config, data: Dataset, world: World) -> Run:
    config = resolve(config, data, world)
    trained_on, held_out = split(len(data.store.first_rows), config.holdout or 0.0, config.seed)
    versions = {name: version(name) for name in ("torch", "numpy", "numba")}
    return Run(
        path=Path(),
        config=config,
        architecture=plan_network(config, data.select(trained_on)),
        data=DataRecord.of(data, held_out),
        versions={"offrl": __version__, "python": platform.python_version(), **versions},
    )


def _check_world(run: Run, world: World) -> None:
    if (run.config.batch_size or 0) % world.size:
        raise ConfigError(
            f"--batch-size {run.config.batch_size} is shared among {world.size} processes, "
            "so it must be a multiple of that."
        )
    settings = [getattr(run.config, name) for name in OPTIONS if name not in OPERATIONAL]
    if not world.agree(zlib.crc32(repr((run.data.fingerprint, settings)).encode())):
        raise RunError("The processes have different data or settings. Give each the same log, options and run folder.")
