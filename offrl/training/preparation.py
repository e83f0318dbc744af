"""From jobs and their log to the members that train: a new run is planned, and an old one checked."""

import logging
import platform
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from torch import nn

from offrl import __version__
from offrl.data.dataset import Dataset
from offrl.errors import ConfigError
from offrl.models.network import Network
from offrl.policy.compliance import announce, breaches, check_choices, check_rules
from offrl.runs.data_record import DataRecord
from offrl.runs.drift import announce_start, drift
from offrl.runs.lineage import descended, widened
from offrl.runs.resuming import continued
from offrl.runs.run import Run
from offrl.runtime.hardware import check_fits
from offrl.runtime.processes import ProcessGroup
from offrl.training.architecture import plan_augment, plan_network
from offrl.training.defaults import decide, split
from offrl.training.job import Job
from offrl.training.levels import with_kept_levels
from offrl.training.member import Fold, Member, Scorer
from offrl.training.search.rounds import searched

logger = logging.getLogger(__name__)


def check_scorer(job: Job, scorer: Scorer | None) -> None:
    finished = job.previous and job.previous.saved_steps() >= job.previous.plan.steps
    if job.config["eval_every"] and scorer is None and not finished:
        raise ConfigError("eval_every needs score, a function that rates a policy.")


def enrol(
    jobs: Sequence[Job], scorer: Scorer | None, processes: ProcessGroup, *, quiet: bool
) -> tuple[list[Member], Dataset]:
    """Read the log that the jobs share, search for what they left open, and make a member of each."""
    data = next((job for job in jobs if job.previous), jobs[0]).read()
    for warning in () if quiet else data.warnings:
        logger.warning("%s", warning)
    runs = {}
    for index, job in enumerate(jobs):
        if job.previous:
            runs[index], data = continued(job.previous, data)
    if new := [index for index in range(len(jobs)) if index not in runs]:
        if origin := jobs[new[0]].origin:
            data = widened(origin, data)
        rules = jobs[new[0]].config["forbid"]
        check_rules(data, rules)
        data = with_kept_levels(data, rules, origin.architecture.schema if origin else None)
        record = DataRecord.of(data, np.empty(0, np.int64))
        runs |= {index: _new_run(jobs[index], data, record, scorer, processes) for index in new}
        if not quiet:
            announce(runs[new[0]].data.breaches)
            announce_start(runs[new[0]])
    for index, job in enumerate(jobs):
        run = runs[index]
        plan_augment(run.plan, run.architecture)  # It refuses what is no board.
        if job.encoder is None:
            check_fits(run.architecture, run.plan.batch_size // processes.size, processes.device)
        if scorer and run.plan.eval_every and run.plan.tune and not run.tuning:  # Fail before the search, not after.
            scorer.make(run, data, run.serve(Network(run.architecture)))
    members = []
    for index, job in enumerate(jobs):
        run = searched(runs[index], data, processes, named=bool(job.out), begun=bool(job.previous), quiet=quiet)
        out, begun = (job.out, bool(job.previous)) if run is runs[index] else (run.path, True)
        members.append(member_of(run, out, data, begun=begun, encoder=job.encoder, scorer=scorer))
    return members, data


def member_of(
    run: Run, out: Path | None, data: Dataset, *, begun: bool, encoder: nn.Module | None, scorer: Scorer | None
) -> Member:
    member = Member(run, out, begun=begun, encoder=encoder, scorer=scorer)
    member.folds = [Fold(member, fold, len(data.store.first_rows)) for fold in range(run.plan.folds)]
    return member


def _new_run(job: Job, data: Dataset, record: DataRecord, scorer: Scorer | None, processes: ProcessGroup) -> Run:
    plan = decide(job.config, data, processes)
    check_choices(data, plan.forbid)
    record = replace(record, breaches=breaches(data, plan.forbid))
    trained_on, held_out = split(len(data.store.first_rows), plan.holdout, plan.split_seed)
    record, facts = replace(record, held_out=held_out.tolist()), {}
    if job.origin:
        record, facts = descended(job.origin, plan, data, record), drift(job.origin, data)
        trained_on = np.setdiff1d(np.arange(len(data.store.first_rows)), record.held_out)
    versions = {name: version(name) for name in ("torch", "numpy", "numba")}
    return Run(
        path=job.out or Path(),
        config=job.asked,
        plan=plan,
        architecture=plan_network(plan, data.select(trained_on)),
        data=record,
        versions={"offrl": __version__, "python": platform.python_version(), **versions},
        score_flags=scorer.flags if scorer and plan.eval_every else [],
        origin=str(Path(job.origin.name).resolve()) if job.origin else "",
        drift=facts,
        started=time.time(),
    )
