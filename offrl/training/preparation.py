"""From the options of a call to its runs: a new one is planned, and one that is continued is checked."""

import logging
import platform
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import nn

from offrl import __version__
from offrl.config.config import Config, check_names
from offrl.config.file import read_config_file
from offrl.config.keywords import Location
from offrl.config.limit import Limit
from offrl.config.options import OPERATIONAL, OPTIONS
from offrl.data.columns import is_frame
from offrl.data.dataset import Dataset
from offrl.data.discounting import check_discount, discounted
from offrl.data.finding import files_of
from offrl.data.loading import read_dataset
from offrl.data.options import ReadOptions
from offrl.data.splits import held_out, into_folds, others
from offrl.data.tables.stages import stage_rules
from offrl.errors import ConfigError, RunError, require
from offrl.policy.compliance import announce, breaches, check_choices, check_rules
from offrl.replay.augment import board_augment
from offrl.runs.drift import announce_start, drift
from offrl.runs.fingerprints import Fingerprints
from offrl.runs.folder import FINGERPRINTS, RECORD, check_out, claim, new_name
from offrl.runs.lineage import asked, descended, inherited, origin_of, remembered, widened
from offrl.runs.resume import continued, resumed
from offrl.runs.run import DataRecord, Run
from offrl.runtime.hardware import free_bytes
from offrl.runtime.processes import ProcessGroup
from offrl.training.architecture import plan_network
from offrl.training.budget import check_limit
from offrl.training.defaults import resolve, shares_models
from offrl.training.fit import Scorer, initial_model
from offrl.training.levels import with_kept_levels

READING = tuple(entry.name for entry in fields(ReadOptions))
KNOWN = (*OPTIONS, *READING, "dataset", "out", "resume", "from_run", "unfinished")
logger = logging.getLogger(__name__)


def gathered(given: dict[str, Any], config_file: Location | None) -> dict[str, Any]:
    """The file's options, under those that are ``given``. An option that is None is not given."""
    check_names(given, KNOWN)
    options = read_config_file(Path(config_file).expanduser(), KNOWN) if config_file else {}
    return options | {name: value for name, value in given.items() if value is not None}


def is_repeated(options: dict[str, Any]) -> bool:
    """Whether its folder holds a run that was asked for in just the same way. Continuing it then checks the log."""
    if not ((path := Path(options["out"]).expanduser()) / RECORD).exists() or isinstance(
        options.get("encoder"), nn.Module
    ):
        return False
    run, reading = Run.open(path), ReadOptions(**{name: options[name] for name in READING if name in options})
    reading = replace(reading, sample=reading.sample or run.data.options.get("sample"))
    read_alike = isinstance(options.get("dataset"), Dataset) or reading == ReadOptions(**run.data.options)
    asked = Config.of({name: x for name, x in options.items() if name in OPTIONS})
    return read_alike and asked == run.config and not (run.origin or "from_run" in options)


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """What a call asks for, before its log is read."""

    config: Config
    asked: Config  # For the record: without what was only decided for its origin.
    source: Any  # A dataset, its path or paths, or a frame.
    reading: dict[str, Any]
    out: Path | None
    encoder: nn.Module | None  # A custom one.
    previous: Run | None  # The run that is continued, with any new settings.
    origin: Run | None = None  # The run that a new one starts from.

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Job":
        """Check all that can be checked without the data."""
        options = dict(options)
        source, out, resume = (options.pop(name, None) for name in ("dataset", "out", "resume"))
        start, unfinished = options.pop("from_run", None), bool(options.pop("unfinished", False))
        reading = {name: options.pop(name) for name in READING if name in options}
        encoder = options["encoder"] if isinstance(options.get("encoder"), nn.Module) else None
        if encoder is not None:
            options["encoder"] = "custom"
        path = None if out is None else Path(out).expanduser()
        if path is not None:
            check_out(path, resume=bool(resume))
        elif resume:
            raise ConfigError("--resume needs --out, the folder of the run to continue.")
        previous = resumed(Run.open(path), options) if path is not None and (path / RECORD).exists() else None
        origin = None if start is None else origin_of(start, path, previous, unfinished)
        config = previous.config if previous else Config.of(inherited(origin, options) if origin else options)
        if config["encoder"] == "custom" and encoder is None:
            raise ConfigError("A custom encoder is Python code: pass it as offrl.train(..., encoder=YourEncoder()).")
        if config["tensorboard"]:
            require("tensorboard", extra="tensorboard", purpose="--tensorboard")
        return cls(
            config=config,
            asked=asked(origin, config, options) if origin else config,
            source=source,
            reading=reading,
            out=path,
            encoder=encoder,
            previous=previous,
            origin=origin,
        )

    def read(self) -> Dataset:
        source, reading = self.source, self.reading
        if isinstance(source, Dataset):
            if reading:
                raise ConfigError(f"{', '.join(reading)} applies when a file is read. Pass it to load_dataset.")
            return source
        earlier = self.previous or self.origin
        like = earlier.architecture.schema if earlier else None
        if earlier:
            source = earlier.data.sources if source is None else source
            reading = earlier.data.reading_with(reading, files_of(source or None) if not is_frame(source) else ())
        if self.previous:
            reading = {"sample": self.previous.data.options.get("sample"), **reading}
        if not is_frame(source) and not source:
            raise ConfigError("There is nothing to train on. Give --dataset PATH.")
        return read_dataset(source, ReadOptions(**reading), like=like, same=bool(self.previous))


def prepare(
    jobs: Sequence[Job], scorer: Scorer | None, processes: ProcessGroup, *, quiet: bool
) -> tuple[list[Run], Dataset]:
    """Read the log that the jobs share, and plan or check each one's run. A mistake leaves nothing on disk."""
    for job in jobs:
        finished = job.previous and job.previous.saved_steps() >= job.previous.plan.steps
        if job.config["eval_every"] and scorer is None and not finished:
            raise ConfigError("eval_every needs score, a function that rates a policy.")
    data = next((job for job in jobs if job.previous), jobs[0]).read()
    for warning in () if quiet else data.warnings:
        logger.warning("%s", warning)
    if len({job.config["per"] for job in jobs}) > 1:
        raise ConfigError("The runs of a sweep share one --per. Sweep each apart.")
    runs = {}
    for job in jobs:
        if job.previous:
            runs[job], data = continued(job.previous, data)
    if new := [job for job in jobs if job not in runs]:
        data = discounted(_in_own_schema(new[0], data), new[0].config["per"])
        for job in new:
            check_discount(data, job.config["gamma"], given="gamma" in job.asked.given, per=job.config["per"])
        record = DataRecord.of(data)
        runs |= {job: _new_run(job, data, record, scorer, processes) for job in new}
    for run in runs.values():
        _check(run, data, processes)
    if new:
        run, encoder = runs[new[0]], new[0].encoder
        if encoder is not None or run.plan.eval_every:
            untrained = run.serve(initial_model(run, encoder))
            if scorer and run.plan.eval_every and not quiet:
                scorer.make(run, data, untrained)
        if run.plan.forbid and not quiet:
            announce(run.data.breaches)
        if run.origin and not quiet:
            announce_start(run)
    return [runs[job] for job in jobs], data


def stored(job: Job, run: Run, data: Dataset) -> Run:
    """``run`` in its folder, with the fingerprints of its episodes."""
    if job.previous and (run.saved_steps() >= run.plan.steps or (run.path / FINGERPRINTS).exists()):
        return run
    with claim(job.out) as path:
        check_out(path, resume=bool(job.previous))
        (run := replace(run, path=path)).save()
        (remembered(run, data) if run.origin else Fingerprints.of(data)).write(path)
    return run


def _in_own_schema(job: Job, data: Dataset) -> Dataset:
    rules, origin = job.config["forbid"], job.origin
    data = widened(origin, data) if origin else data
    if rules:
        check_rules(data, rules)
    if any(feature.levels for feature in data.schema.leaves[0].features):
        return with_kept_levels(data, rules, origin.architecture.schema if origin else None)
    return data


def _new_run(job: Job, data: Dataset, record: DataRecord, scorer: Scorer | None, processes: ProcessGroup) -> Run:
    plan, episodes = resolve(job.config, data, processes), data.store.num_episodes
    record, facts = replace(record, held_out=held_out(data.clusters, plan.holdout, plan.split_seed).tolist()), {}
    if plan.folds and data.num_clusters < episodes:
        record = replace(record, folds=into_folds(data.clusters, plan.folds, plan.split_seed).tolist())
    if plan.limit:  # A later log may lack a label.
        data.amounts(Limit.of(plan.limit).expression, strict=not job.origin)
    if plan.forbid:
        check_choices(data, plan.forbid)
        record = replace(record, breaches=breaches(data, [x for x in plan.forbid if x not in stage_rules(data.schema)]))
    if job.origin:
        record, facts = descended(job.origin, plan, data, record), drift(job.origin, data)
    shape = plan_network(plan, data.select(others(episodes, record.held_out)))
    versions = {name: version(name) for name in ("torch", "numpy", "numba")}
    return Run(
        path=job.out or new_name(),
        config=job.asked,
        plan=plan,
        architecture=replace(shape, factors=job.origin.architecture.factors) if job.origin else shape,
        data=record,
        versions={"offrl": __version__, "python": platform.python_version(), **versions},
        score_flags=scorer.flags if scorer and plan.eval_every else [],
        origin=str(Path(job.origin.name).resolve()) if job.origin else "",
        drift=facts,
        started=time.time(),
    )


def _check(run: Run, data: Dataset, processes: ProcessGroup) -> None:
    plan, device = run.plan, processes.device
    size = 1 if shares_models(plan) else processes.size
    if plan.augment:
        board_augment(run.architecture.schema, plan.channels)  # It refuses what is no board.
    if plan.limit:
        check_limit(run, data)
    if plan.batch_size % size:
        raise ConfigError(f"--batch-size {plan.batch_size} is shared among {size} processes, so it must be a multiple.")
    need = 0 if plan.encoder == "custom" else run.architecture.training_bytes(plan.batch_size // size)
    if need > (free := free_bytes(device)):
        raise ConfigError(
            f"Training {run.architecture.count_weights():,} weights at batch size {plan.batch_size // size:,} needs "
            f"about {need / 1e9:,.1f} GB of memory, and {device} has {free / 1e9:,.1f} GB. "
            "Lower --hidden, --ensemble, --quantiles or --batch-size."
        )
    settings = [getattr(plan, name) for name in OPTIONS if name not in OPERATIONAL]
    if not processes.agree(zlib.crc32(repr((run.data.fingerprint, settings)).encode())):
        raise RunError("The processes have different data or settings. Give each the same log, options and run folder.")
