"""Reading a log for a policy that is already trained, and choosing the episodes that can judge it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from offrl.data.dataset import Dataset
from offrl.data.loading import load_dataset
from offrl.data.sources import Paths
from offrl.errors import ConfigError, DatasetError
from offrl.evaluation.offline.preparing import adapt
from offrl.policy.observations import checked, label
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


def read_log(run: Run, source: Dataset | Paths, reading: Mapping[str, Any]) -> Dataset:
    """A log, read with the run's own reading options unless ``reading`` gives others."""
    if isinstance(source, Dataset):
        if reading:
            raise ConfigError(f"{', '.join(reading)} applies when a file is read. Pass it to load_dataset.")
        return source
    options: dict[str, Any] = ({"action_base": 1} if run.data.action_base == 1 else {}) | run.data.reading_with(reading)
    if remembered := {name: value for name, value in options.items() if value != reading.get(name)}:
        logger.info("Reading as in training, with %s.", ", ".join(f"{name}={v}" for name, v in remembered.items()))
    data = load_dataset(source, **options)
    for warning in data.warnings:
        logger.warning("%s", warning)
    return data


def align(data: Dataset, policy: Policy) -> Dataset:
    """``data`` with the policy's observation parts and its numbers for the actions, or an error."""
    data = run_of(policy).data.matched(data)
    names, known = data.action_names, policy.action_names
    if names is not None:
        if known is None:
            raise DatasetError("The log names its actions, and the policy's log numbered them. Number them alike.")
        spelling = {name.casefold(): name for name in known}
        names = tuple(spelling.get(name.casefold(), name) for name in names)
        if names != known and data.logged.action_masks is not None:
            raise DatasetError(f"The log's masks must be over the policy's actions in order: {', '.join(known)}.")
    # Once it is known where each log starts counting, their actions are matched in order.
    base = data.action_base if data.options.action_base is None else policy.action_base
    data = adapt(replace(data, action_names=names, action_base=base), policy)
    fields = policy.architecture.fields
    for field, leaf in zip(fields, data.logged.observations.values(), strict=True):
        if field.states is not None:
            checked(leaf, field, ("B",))
        elif field.grid_axis is not None and (leaf.dtype == np.uint8) != (field.dtype == "uint8"):
            logger.warning("%s is %s, and was %s in training: check its scale.", label(field), leaf.dtype, field.dtype)
    states = {field.key: field.states for field in fields if field.states is not None}
    return replace(data, num_states=states, action_names=known)


def choose_episodes(policies: Sequence[Policy], data: Dataset, *, held_out: bool) -> list[Logged]:
    """The same episodes for each run: all, or with ``held_out`` those that none trained on, if there are enough."""
    runs = [run_of(policy) for policy in policies]
    owned = [run.data.matched(data).fingerprint() == run.data.fingerprint for run in runs]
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
    for run, policy, same in zip(runs, policies, owned, strict=True):
        # A file that was trained on, now beside others, changed or read another way.
        related = not same and not set(run.data.sources).isdisjoint(data.sources)
        if related:
            logger.warning("%s was trained on a file of this log, so its episodes count as trained on.", run.name)
        elif same and episodes is None:
            remedy = "--held-out uses only the others" if run.data.held_out else "--holdout in training keeps some out"
            advice = "Give a fresh log as --dataset" if held_out and run.data.held_out else remedy
            logger.warning("%s was trained on these episodes, which can flatter it. %s.", run.name, advice)
        chosen.append(
            Logged(data=align(data, policy), episodes=episodes, trained_on=related or (same and episodes is None))
        )
    return chosen


def batches(policy: Policy, order: NDArray[np.int64]) -> Iterator[torch.Tensor]:
    """``order`` in pieces for which the policy's network needs little memory."""
    plan = policy.architecture
    inputs = plan.window * sum(int(np.prod(field.shape)) for field in plan.fields)
    values = plan.members * (inputs + plan.window * sum(plan.hidden) + plan.actions * plan.outputs)
    yield from torch.from_numpy(order).split(max(BATCH_VALUES // values, 1))
