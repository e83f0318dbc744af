"""The runs that a user names, opened for use. One whose training has not ended is refused."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from filecmp import cmp
from itertools import combinations
from pathlib import Path
from typing import Any

from torch import nn

from offrl.config.keywords import Location
from offrl.config.presets import PRESETS
from offrl.data.names import listing
from offrl.errors import ConfigError, RunError
from offrl.policy.policy import Policy
from offrl.runs.folder import BEST, FOLDS, LAST, RECORD, RUNS, read_facts
from offrl.runs.run import Run, RunPolicy

logger = logging.getLogger(__name__)
_REMEDY = "Restore it, or delete it and train it again with --resume."


def load_policy(
    run: str | os.PathLike[str],
    risk: str | None = None,
    *,
    risk_weight: float | None = None,
    encoder: nn.Module | None = None,
    unfinished: bool = False,
) -> Policy:
    """The policy of a run folder, or of its ``best.safetensors``, on the CPU.

    Args:
        risk: ``"mean"``, ``"cvar:LEVEL"`` or ``"target:RETURN"``, in place of the one that it was trained with.
        risk_weight: Likewise, the risk's weight beside the mean, for a run that was trained with a risk.
        encoder: A new instance of the custom encoder, if it was trained with one.
        unfinished: Take its last checkpoint even if its training has not ended.
    """
    return open_trained(run, unfinished=unfinished).policy(risk=risk, risk_weight=risk_weight, encoder=encoder)


def policy_of(policy: Policy | Location, options: dict[str, Any]) -> RunPolicy:
    """A policy or a run folder, at any risk in the ``options``. Those that are about it are taken out of them."""
    risk, unfinished = (
        {x: options.pop(x) for x in ("risk", "risk_weight") if x in options},
        options.pop("unfinished", False),
    )
    if isinstance(policy, str | os.PathLike):
        policy = load_policy(policy, **risk, unfinished=unfinished)
    elif isinstance(policy, RunPolicy) and risk:
        policy = policy.run.serve(policy.readout.network, **risk)
    if not isinstance(policy, RunPolicy):
        raise ConfigError(f"This takes a trained policy or a run folder, got {type(policy).__name__}.")
    return policy


def open_trained(path: str | os.PathLike[str] | None, *, unfinished: bool = False) -> Run:
    """A run's folder or one of its weight files, or else the run under ``runs/`` that was trained last."""
    run = Run.open(_trained_last() if path is None else path)
    if unfinished or not (run.path / run.checkpoint).is_file() or not (left := _left_to_do(run)):
        return run
    if not run.started:  # The release that stored it served it, and what a release stored goes on working.
        logger.warning("%s is unfinished: %s. To go on: %s", run.path, left, run.how_to_resume())
        return run
    raise RunError(
        f"{run.path} is unfinished: {left}. To go on: {run.how_to_resume()}\n"
        "To use it as it is, give --unfinished, or unfinished=True in Python."
    )


def open_runs(paths: Iterable[str], *, unfinished: bool = False) -> list[Run]:
    """Each path is a run, or a folder of runs. Beside two runs that can be used, a folder's others are left out."""
    runs: list[Run] = []
    for path in (Path(path).expanduser() for path in paths):
        inside = [] if (path / RECORD).exists() else sorted(record.parent for record in path.glob(f"*/{RECORD}"))
        runs += map(Run.open, inside) if inside else [open_trained(path, unfinished=unfinished)]
    lacking = {run.name: "it has no weights" for run in runs if not (run.path / run.checkpoint).is_file()}
    if not unfinished:
        lacking |= {x.name: left for x in runs if x.name not in lacking and x.started and (left := _left_to_do(x))}
    if len(runs) - len(lacking) < 2:
        return [open_trained(run.name, unfinished=unfinished) if run.name in lacking else run for run in runs]
    for name, reason in lacking.items():
        logger.warning("%s is left out, since %s: it diverged, was dropped or was interrupted.", name, reason)
    return [run for run in runs if run.name not in lacking]


def trained_folds(run: Run) -> list[Run]:
    """All of them, or none if they are not twins of the weights that were opened. One that is amiss is named."""
    if run.checkpoint != LAST:
        return []
    paths = [run.path / FOLDS / str(fold + 1) for fold in range(run.plan.folds)]
    if missing := [path for path in paths if not (path / LAST).is_file()]:
        if run.saved_steps() < run.plan.steps:
            return []
        raise RunError(f"The fold {listing(missing)} is missing. Restore it, or train it again: {run.how_to_resume()}")
    folds = list(map(Run.open, paths))
    for fold, other in combinations(folds, 2):
        # Not every checkpoint says whose it is, but no two networks come out alike.
        alike = not PRESETS[run.plan.algo].solved and cmp(fold.path / LAST, other.path / LAST, shallow=False)
        if alike or fold.data.held_out == other.data.held_out:
            raise RunError(f"One of the folds {fold.path} and {other.path} is a copy of the other. {_REMEDY}")
    if strange := [fold.path for fold in folds if fold.started != run.started]:
        raise RunError(f"The fold {listing(strange)} is another run's. {_REMEDY}")
    return folds if len({each.saved_steps() for each in (run, *folds)}) == 1 else []


def _left_to_do(run: Run) -> str:
    if run.checkpoint == BEST:
        return ""
    if (done := run.saved_steps()) < run.plan.steps:
        return f"it has made only {done:,} of its {run.plan.steps:,} updates"
    return "it has not been checked against its limit" if run.plan.limit and "cost" not in run.budget else ""


def _trained_last() -> Path:
    """By the time that each run stored, since a copy's files are newer than their contents."""
    times: dict[Path, tuple[float, bool, int]] = {}
    for folder in (record.parent for record in RUNS.glob(f"*/{RECORD}")):
        if (folder / LAST).is_file():
            facts = {}
            with suppress(RunError):  # Opening it will say what is wrong.
                facts = read_facts(folder / LAST)
            times[folder] = (
                facts.get("saved", 0),
                facts.get("folder") == folder.name,
                (folder / LAST).stat().st_mtime_ns,
            )
        else:
            with suppress(RunError):
                times[folder] = Run.open(folder).started, False, 0
    if not times:
        raise RunError(f"There is no run under {RUNS}/. Name one, or make one with `offrl train --dataset PATH`.")
    return max(times, key=times.__getitem__)
