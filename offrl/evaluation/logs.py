"""Reading a log for a policy that is already trained, and choosing the episodes that can judge it."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from offrl.data.actions import Actions
from offrl.data.dataset import Dataset
from offrl.data.finding import Source, files_of
from offrl.data.loading import read_dataset
from offrl.data.names import listing
from offrl.data.options import ReadOptions
from offrl.data.schema import Schema
from offrl.data.store import Flags
from offrl.data.tables.large import large_size, usual_share
from offrl.data.tables.table import Table
from offrl.errors import ConfigError
from offrl.models.transfer import with_actions
from offrl.ope.candidates import Candidate, trained
from offrl.policy.input_warnings import warn_of_inputs
from offrl.policy.policy import Policy
from offrl.runs.backfill import fingerprints_of
from offrl.runs.fingerprints import Fingerprints
from offrl.runs.opening import trained_folds
from offrl.runs.run import Run, RunPolicy

logger = logging.getLogger(__name__)

FEWEST_SHARED = 20  # Held-out episodes that several runs must have in common.


@dataclass(frozen=True, kw_only=True, eq=False)
class Logged:
    """The episodes of a log that judge a policy."""

    data: Dataset  # The whole log, aligned with the run if there is one.
    candidate: Candidate
    policy: Policy | None = None  # The run's, with any actions that only this log has.
    episodes: NDArray[np.int64] | None = None  # None for all.
    overlap: float = 0.0  # The share of the whole log's episodes that the policy learnt from.
    # The fold models that choose in its place on those, each with the first rows of its episodes.
    models: Sequence[tuple[Policy, NDArray[np.int64]]] = ()
    left_out: int = 0  # Episodes that were asked for, and are not judged since a run learnt from them.

    @property
    def chosen(self) -> Dataset:
        return self.data if self.episodes is None else self.data.select(self.episodes)

    def describe(self) -> str:
        log, usable = file_names(self.data.sources) or "the log", self.data.store.num_episodes
        if self.episodes is not None:
            return f"{len(self.episodes):,} held-out episodes of {log}"
        if abs(self.data.options.sample or 1) < 1:
            return f"a sample of {usable:,} episodes of {log}"
        return f"all {usable:,} episodes of {log}" + " that have a whole step" * (usable < self.data.num_episodes)

    def notes(self) -> list[str]:
        total, short = self.data.num_episodes, self.data.num_episodes - self.data.store.num_episodes
        level = self.policy.readout.rule.level if self.policy else 1
        notes = {
            **sample_note(self.data),
            f"The policy acts on cvar:{level:g} one step at a time, and is judged by its mean. For a risk over whole "
            "episodes, train with --risk.": level < 1,
            f"The policy learnt from {self.overlap:.0%} of these episodes. Each of those judges the one of its "
            f"{len(self.models)} fold models that did not.": self.models and self.overlap,
            f"{self.left_out:,} of the log's episodes are left out, because they were trained on.": self.left_out,
            f"{short:,} of the log's {total:,} episodes stop after one row, with no next observation, so they show "
            "only how episodes start.": short,
        }
        return [note for note, applies in notes.items() if applies]


def sample_note(data: Dataset) -> dict[str, Any]:
    """With whether it applies."""
    share = abs(data.options.sample or 1)
    return {f"The log here is a random {100 * share:.2g}% of the table's episodes. See --sample.": share < 1}


def file_names(sources: Sequence[str]) -> str:
    return ", ".join(Path(source).name for source in sources[:3]) + f" and {len(sources) - 3:,} more" * (
        len(sources) > 3
    )


def run_of(policy: Policy) -> Run:
    assert isinstance(policy, RunPolicy)
    return policy.run


def read_log(
    run: Run | None,
    source: Dataset | Source,
    reading: Mapping[str, Any],
    keep: Collection[str] | None = None,
    like: Schema | None = None,
    tables: dict[Path, Table] | None = None,
) -> Dataset:
    """A log, read with any run's own reading options unless ``reading`` gives others."""
    if isinstance(source, Dataset):
        if reading:
            raise ConfigError(f"{', '.join(reading)} applies when a file is read. Pass it to load_dataset.")
        return source
    options, like = dict(reading), like or (run.architecture.schema if run else None)
    if run and like:
        options = ({"action_base": 1} if like.actions.base == 1 else {}) | run.data.reading_with(
            reading, files_of(source)
        )
    if remembered := {name: value for name, value in options.items() if value != reading.get(name)}:
        roles = remembered.pop("field", {})
        logger.info("Reading as in training, with %s.", " ".join(f"{k}={v}" for k, v in (roles | remembered).items()))
    own = bool(run and run.data.is_from(files_of(source)))  # Sampled only as it was then.
    data = read_dataset(source, ReadOptions(**options), like=like, whole=own, keep=keep, tables=tables)
    for warning in data.warnings:
        logger.warning("%s", warning)
    return data


def align(data: Dataset, policy: Policy) -> Dataset:
    """``data`` as the policy's run has it, with warnings about rows unlike any in training."""
    data = run_of(policy).aligned(data)
    for leaf, rows in zip(policy.schema.leaves, data.logged.observations.values(), strict=True):
        warn_of_inputs(leaf, rows)
        if leaf.grid_axis is not None and (rows.dtype == np.uint8) != (leaf.dtype == "uint8"):
            logger.warning("%s is %s, and was %s in training: check its scale.", leaf.label, rows.dtype, leaf.dtype)
    return data


def other_sample(runs: Sequence[Run]) -> float | None:
    """If the runs learnt from one sample: a larger one than they held out, with none of its episodes.

    There is none if it would share their clusters, or if an earlier run may have learnt from it.
    """
    first = runs[0].data
    if abs(share := first.options.get("sample") or 1) == 1:
        return None
    if any(run.origin or run.data.fingerprint != first.fingerprint for run in runs):
        return None
    size = large_size(list(map(Path, first.sources)))
    other = min(1 - abs(share), usual_share(size) / 3 if size else 1)  # An estimate takes more memory a row.
    if other <= abs(share) * min(1 if run.plan.folds else run.plan.holdout for run in runs):
        return None
    # Reading its own sample also shows that the table has not changed.
    return None if runs[0].dataset().context.names("cluster") else math.copysign(other, -share)


def choose_episodes(policies: Sequence[Policy], data: Dataset, *, held_out: bool, unseen: bool = False) -> list[Logged]:
    """The same episodes for each run: those that each either never saw or has a fold for, if there are enough.

    If all are known to be ``unseen``, none is taken for a learnt one that it resembles.
    """
    runs, policies = list(map(run_of, policies)), [_with_new_actions(policy, data) for policy in policies]
    logs = [align(data, policy) for policy in policies]
    owned = [log.fingerprint() == run.data.fingerprint for run, log in zip(runs, logs, strict=True)]
    if held_out and not (unseen or any(owned)):
        raise ConfigError("--held-out needs the very log that was trained on. For another log, leave it out.")
    nothing = Overlap(np.zeros(data.store.num_episodes, np.bool_), [])
    overlaps = [nothing if unseen else overlap(*each) for each in zip(runs, logs, owned, strict=True)]
    # A run that leaves no episode would leave none for the others, so it is judged on what it learnt from.
    usable = [~found.in_sample for found in overlaps if not found.in_sample.all()]
    shared, episodes = np.flatnonzero(np.all(usable, 0)), None
    if usable and len(shared) < len(usable[0]):
        if len(shared) and len(shared) >= min(FEWEST_SHARED, *(int(x.sum()) for x in usable)):
            episodes = shared
        else:
            logger.warning("The runs share only %d held-out episodes; one --seed and --holdout share all.", len(shared))
    chosen, judged = [], slice(None) if episodes is None else episodes
    for policy, run, log, found in zip(policies, runs, logs, overlaps, strict=True):
        if trained_on := bool(found.in_sample[judged].any()):
            logger.warning(
                "%s was trained on these episodes, which can flatter it. Give a fresh log as --dataset.", run.name
            )
        folds = [(_twin(fold, policy, k), log.store.first_rows[own]) for k, (fold, own) in enumerate(found.folds)]
        selection_bias = run.tuning.get("selection_bias", 0.0) * float(found.learnt[judged].mean())
        logged = Logged(
            data=log,
            policy=policy,
            candidate=replace(trained(policy, folds, trained_on=trained_on), selection_bias=selection_bias),
            episodes=episodes,
            overlap=float(found.learnt[judged if held_out else slice(None)].mean()),
            models=folds,
            left_out=0 if held_out or episodes is None else len(found.learnt) - len(episodes),
        )
        chosen.append(logged)
    return chosen


def all_actions(policy: Policy, data: Dataset) -> Actions:
    """The policy's, and then any that a later table brings. With none in common, it is a log of another task."""
    known, found = policy.schema.actions, data.schema.actions
    actions = known.with_those_of(found) if data.schema.pins or found.names else known
    return actions if actions.count - known.count < found.count else known


def _with_new_actions(policy: Policy, data: Dataset) -> Policy:
    """They count as the log's, and the policy never chooses one."""
    if (actions := all_actions(policy, data)) == (known := policy.schema.actions):
        return policy
    logger.warning("%s does not know the log's action %s.", run_of(policy).name, listing(actions.titles[known.count :]))
    network = with_actions(policy.readout.network, actions)
    run = replace(run_of(policy), architecture=network.architecture)
    return RunPolicy(policy.readout.with_parts(network, known=known.count), run)


def _twin(fold: Run, policy: Policy, place: int) -> Policy:
    """The fold's model, with the same risk and actions as ``policy``, and a price at which it spends as much."""
    network, readout = fold.policy().readout.network, policy.readout
    network = network if readout.known is None else with_actions(network, policy.schema.actions)
    prices = run_of(policy).budget.get("fold_prices")
    rule = readout.rule.at_price(prices[place]) if prices else readout.rule
    return Policy(readout.with_parts(network, rule), gamma=policy.gamma, per=policy.per)


class Overlap(NamedTuple):
    learnt: Flags  # [E], whole or in part.
    folds: list[tuple[Run, Flags]]  # Each with those of them that it did not learn from.

    @property
    def in_sample(self) -> Flags:
        """``[E]`` the episodes that no model is innocent of."""
        return np.zeros_like(self.learnt) if self.folds else self.learnt


def overlap(run: Run, log: Dataset, same: bool) -> Overlap:
    """``log`` is aligned with the run, and ``same`` says that it is the very log that was trained on."""
    count, related = log.store.num_episodes, not set(run.data.sources).isdisjoint(log.sources)
    if same:
        found = np.arange(count)
    elif seen := fingerprints_of(run):
        found = seen.find(Fingerprints.of(log), related=related)
    else:
        logger.warning(
            "%s has no record of its episodes, and its log cannot be read as it was. %s",
            run.name,
            "It was trained on a file of this log, so all count as trained on."
            if related
            else "Any that recur here go unnoticed.",
        )
        return Overlap(np.full(count, related), [])
    learnt = (found >= 0) & ~np.isin(found, run.data.unseen)
    folds = trained_folds(run) if learnt.any() else []
    return Overlap(learnt, [(fold, np.isin(found, fold.data.unseen)) for fold in folds])
