"""Reading a log for a policy that is already trained, and choosing the episodes that can judge it."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from offrl.data.dataset import Dataset
from offrl.data.loading import Source, read_dataset
from offrl.data.options import ReadOptions
from offrl.errors import ConfigError
from offrl.policy.oddities import warn_of_oddities
from offrl.policy.policy import Policy
from offrl.training.runs.run import Run, RunPolicy

logger = logging.getLogger(__name__)

FEWEST_SHARED = 20  # Held-out episodes that several runs must have in common.
BATCH_VALUES = 2**22


@dataclass(frozen=True, kw_only=True, eq=False)
class Logged:
    """The episodes of a log that judge a run."""

    data: Dataset  # The whole log, aligned with the run.
    episodes: NDArray[np.int64] | None  # None for all.
    trained_on: bool

    @property
    def chosen(self) -> Dataset:
        return self.data if self.episodes is None else self.data.select(self.episodes)

    def describe(self) -> str:
        log = file_names(self.data.sources) or "the log"
        if self.episodes is None:
            return f"all {len(self.data.store.first_rows):,} episodes of {log}"
        return f"{len(self.episodes):,} held-out episodes of {log}"


def file_names(sources: Sequence[str]) -> str:
    return ", ".join(Path(source).name for source in sources[:3]) + f" and {len(sources) - 3:,} more" * (
        len(sources) > 3
    )


def run_of(policy: Policy) -> Run:
    assert isinstance(policy, RunPolicy)
    return policy.run


def read_log(
    run: Run, source: Dataset | Source, reading: Mapping[str, Any], keep: Collection[str] | None = None
) -> Dataset:
    """A log, read with the run's own reading options unless ``reading`` gives others."""
    if isinstance(source, Dataset):
        if reading:
            raise ConfigError(f"{', '.join(reading)} applies when a file is read. Pass it to load_dataset.")
        return source
    from_one = run.architecture.schema.actions.base == 1
    options: dict[str, Any] = ({"action_base": 1} if from_one else {}) | run.data.reading_with(reading)
    if remembered := {name: value for name, value in options.items() if value != reading.get(name)}:
        logger.info("Reading as in training, with %s.", ", ".join(f"{name}={v}" for name, v in remembered.items()))
    data = read_dataset(source, ReadOptions(**options), like=run.architecture.schema, keep=keep)
    for warning in data.warnings:
        logger.warning("%s", warning)
    return data


def align(data: Dataset, policy: Policy) -> Dataset:
    """``data`` as the policy's run has it, with warnings about rows unlike any in training."""
    data = run_of(policy).aligned(data)
    for leaf, rows in zip(policy.schema.leaves, data.logged.observations.values(), strict=True):
        warn_of_oddities(leaf, rows)
        if leaf.grid_axis is not None and (rows.dtype == np.uint8) != (leaf.dtype == "uint8"):
            logger.warning("%s is %s, and was %s in training: check its scale.", leaf.label, rows.dtype, leaf.dtype)
    return data


def choose_episodes(policies: Sequence[Policy], data: Dataset, *, held_out: bool) -> list[Logged]:
    """The same episodes for each run: all, or with ``held_out`` those that none trained on, if there are enough."""
    runs = [run_of(policy) for policy in policies]
    logs = [align(data, policy) for policy in policies]
    owned = [log.fingerprint() == run.data.fingerprint for run, log in zip(runs, logs, strict=True)]
    owners = list(compress(runs, owned))
    episodes = None
    if held_out:
        if not owners:
            raise ConfigError("--held-out needs the very log that was trained on. For another log, leave it out.")
        each = [set(run.data.held_out) for run in owners]
        shared = set.intersection(*each)
        if shared and len(shared) >= min(FEWEST_SHARED, *map(len, each)):
            episodes = np.array(sorted(shared), np.int64)
        elif all(each):
            logger.warning("The runs share only %d held-out episodes; one --seed and --holdout share all.", len(shared))
    chosen = []
    for run, log, same in zip(runs, logs, owned, strict=True):
        # A file that was trained on, now beside others, changed or read another way.
        related = not same and not set(run.data.sources).isdisjoint(data.sources)
        if related:
            logger.warning("%s was trained on a file of this log, so its episodes count as trained on.", run.name)
        elif same and episodes is None:
            remedy = "--held-out uses only the others" if run.data.held_out else "--holdout in training keeps some out"
            advice = "Give a fresh log as --dataset" if held_out and run.data.held_out else remedy
            logger.warning("%s was trained on these episodes, which can flatter it. %s.", run.name, advice)
        chosen.append(Logged(data=log, episodes=episodes, trained_on=related or (same and episodes is None)))
    return chosen


def batches(policy: Policy, order: NDArray[np.int64]) -> Iterator[torch.Tensor]:
    """``order`` in pieces for which the policy's network needs little memory."""
    plan = policy.architecture
    inputs = plan.window * sum(int(np.prod(field.shape)) for field in plan.fields)
    values = plan.members * (inputs + plan.window * sum(plan.hidden) + plan.actions * plan.outputs)
    yield from torch.from_numpy(order).split(max(BATCH_VALUES // values, 1))
