"""A new run that starts from an old one: its options, its schema, its weights, and what those have learnt from.

A model may judge only episodes that neither it nor its starting weights have seen. So each fold starts from the old
run's matching fold, and an episode that is known again stays on the side of the split where it was.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offrl.config.config import Config, checked_option, flag, shown
from offrl.config.options import OPERATIONAL, OPTIONS, UNUSED, Plan
from offrl.config.presets import PRESETS
from offrl.data import splits
from offrl.data.cells import Cells
from offrl.data.dataset import Dataset, aligned
from offrl.data.names import listing, plain, split_names
from offrl.data.schema import Feature, Leaf, feature_order
from offrl.data.store import Indices
from offrl.data.tables.stages import stage_rules
from offrl.errors import ConfigError, DatasetError, RunError
from offrl.runs.backfill import fingerprints_of
from offrl.runs.fingerprints import Fingerprints
from offrl.runs.folder import FINGERPRINTS
from offrl.runs.opening import open_trained, trained_folds
from offrl.runs.run import DataRecord, Run

logger = logging.getLogger(__name__)

# Weights fit only a network that is alike in these.
SHAPING = (
    "algo",
    "hidden",
    "quantiles",
    "window",
    "history",
    "ensemble",
    "encoder",
    "layer_norm",
    "dueling",
    "channels",
)
# These belong to one call, or to the machine that it ran on.
NOT_INHERITED = (*OPERATIONAL, "compile", "eval_every", "tune", "adjust")


def origin_of(path: str | os.PathLike[str], out: Path | None, previous: Run | None, unfinished: bool) -> Run | None:
    """The run to start from, unless the new one has already begun."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"from_run must be the path of a run, got {type(path).__name__}.")
    if previous:
        if str(Path(path).expanduser().resolve()) != previous.origin:
            raise RunError(f"{out} did not start from {path}. Choose another --out, or leave --from out to resume it.")
        return None
    origin = open_trained(path, unfinished=unfinished)
    if out and out.resolve().is_relative_to(origin.path.resolve()):
        raise RunError(f"{out} lies inside {origin.path}, which --from leaves untouched. Choose another --out.")
    return origin


def inherited(old: Run, options: Mapping[str, Any]) -> dict[str, Any]:
    """All that was decided for the old run, under the ``options`` that are given now."""
    decided = {name: value for name, value in asdict(old.plan).items() if value != UNUSED.get(name)}
    if PRESETS[old.plan.algo].solved and "algo" not in old.config.given:  # It has no weights to keep, so tune afresh.
        decided = {name: value for name, value in decided.items() if name in (*old.config.given, "folds", "holdout")}
    for name in (name for name in SHAPING if name in options and name in decided):
        if checked_option(name, options[name]) != decided[name]:
            raise ConfigError(
                f"The weights of {old.path} are for {flag(name)} {shown(decided[name])}. Leave {flag(name)} out, or "
                "train without --from."
            )
    if options.get("tune"):  # What the old run was not told is chosen afresh, within the shape of its weights.
        decided = {name: value for name, value in decided.items() if name in (*SHAPING, *old.config.given)}
    afresh = {*NOT_INHERITED, *({"price"} - old.config.given.keys())}
    if _changes_advantage(old, options):
        afresh |= {"advantage", "lapse", "behavior_weight", "steps", "polyak"} - old.config.given.keys()
    if options.keys() & {"steps", "gamma", "per", "n_step"} and "polyak" not in old.config.given:
        afresh.add("polyak")
    if options.keys() & {"folds", "holdout", "eval_every"} or not (old.path / FINGERPRINTS).exists():
        afresh |= {"folds", "holdout"}
    rules = checked_option("forbid", options.get("forbid", old.plan.forbid))
    for rule in (rule for rule in old.plan.forbid if rule not in (*rules, *stage_rules(old.architecture.schema))):
        logger.warning("--forbid replaces the rules of %s, so %r no longer holds.", old.path, rule)
    return {name: value for name, value in decided.items() if name not in afresh} | dict(options)


def _changes_advantage(old: Run, options: Mapping[str, Any]) -> bool:
    """Whether one of the two runs solves for an advantage and the other cannot, so that their settings differ."""
    given = Config({name: checked_option(name, x) for name, x in options.items() if name in OPTIONS})
    if "advantage" in options:
        return bool(given["advantage"] == "none") != (old.plan.advantage == "none")
    return old.plan.advantage != "none" and bool(given.against_advantage)


def asked(old: Run, config: Config, options: Mapping[str, Any]) -> Config:
    """The part of ``config`` that was given, now or for the old run, or that the weights fix."""
    return Config({name: x for name, x in config.given.items() if name in (*SHAPING, *old.config.given, *options)})


def widened(old: Run, data: Dataset) -> Dataset:
    """``data`` in the old run's schema. New categories and actions follow the old ones, which keep their numbers."""
    schema, found, renamed = old.architecture.schema, {x.key: x for x in data.schema.leaves}, old.data.renames(data)
    listed = split_names((data.options.field or {}).get("observation", "")) if renamed and data.is_table else []
    if max(len(listed), len(data.feature_names)) > len(schema.feature_names) > 0:
        logger.warning(
            "--from keeps the features of %s: %s. To use others, train without it.",
            old.path,
            listing(schema.feature_names, 40),
        )
    leaves = tuple(_wider_leaf(leaf, found.get(leaf.key, leaf), renamed) for leaf in schema.leaves)
    actions = data.schema.actions
    if data.options.action_base is not None:  # As `Run.aligned` has it.
        actions = replace(actions, base=schema.actions.base)
    if schema.actions.labels and not (schema.actions.names or schema.actions.one_hot or actions.labels):
        # Labels such as 0 and 2 were read as counting from 0, which would make up an action 1.
        taken, places = np.unique(data.logged.actions, return_inverse=True)
        actions = replace(actions, count=len(taken), labels=tuple((actions.base + x,) for x in taken.tolist()))
        data = replace(data, logged=replace(data.logged, actions=places))
    schema = replace(schema, leaves=leaves, actions=schema.actions.with_those_of(actions))
    return aligned(replace(data, schema=replace(data.schema, actions=actions)), schema, renamed=renamed)


def _wider_leaf(leaf: Leaf, found: Leaf, renamed: bool) -> Leaf:
    features = leaf.features
    if features and found.features:
        order = feature_order([x.name for x in found.features], [x.name for x in features], renamed=renamed)
        pairs = list(zip(features, (found.features[place] for place in order), strict=True))
        if moved := [f"{now.name} as {before.name}" for before, now in pairs if plain(now.name) != plain(before.name)]:
            logger.warning("--from keeps the features, so it reads %s. For others, train without it.", listing(moved))
        features = tuple(_wider_feature(*pair) for pair in pairs)
    states = None if leaf.states is None else max(leaf.states, found.states or 0)
    dtype = found.dtype if found.dtype.startswith("float") and not leaf.dtype.startswith("float") else leaf.dtype
    return Leaf(key=leaf.key, shape=leaf.shape, dtype=leaf.dtype if states else dtype, states=states, features=features)


def _wider_feature(feature: Feature, found: Feature) -> Feature:
    if bool(feature.levels) != bool(found.levels):
        kinds = ["categories" if x.levels else "numbers" for x in (feature, found)]
        raise DatasetError(f"{feature.name} held {kinds[0]}, and now holds {kinds[1]}. Read both logs alike.")
    if not feature.levels:
        return replace(feature, missing=feature.missing or found.missing, format=found.format or feature.format)
    codes = feature.encode(Cells("", np.arange(len(found.levels)), found.levels))
    new = (level for level, code in zip(found.levels, codes, strict=True) if code == len(feature.levels))
    levels = (*feature.levels, *new)
    spellings = {*feature.spellings, *found.spellings, *found.levels} - {*levels}
    return replace(feature, levels=levels, spellings=tuple(sorted(spellings)))


class SharedEpisodes(NamedTuple):
    """What a new log has in common with all that an old run remembers."""

    found: Indices  # [E] the old episode that each new one is, or -1.
    earlier: Indices  # The old episodes with steps that the new log lacks.
    seen: Fingerprints  # The new log's episodes, and then those steps.


def shared_episodes(old: Run, plan: Plan, data: Dataset) -> SharedEpisodes | None:
    """None if the old run's episodes are not known."""
    if (before := fingerprints_of(old)) is None:
        return None
    # Where the old split goes on, taking a look-alike for an old episode does no harm, and missing one would.
    related = bool(_matching_folds(old, plan) or (plan.holdout and old.data.held_out))
    now, then = Fingerprints.of(data), Fingerprints.of(data, old.architecture.schema)
    found = before.find(then, related=related or not set(old.data.sources).isdisjoint(data.sources))
    owners = np.repeat(np.arange(len(before.lengths)), before.lengths)
    gone = ~np.isin(owners, found) | ~np.isin(before.decisions, then.decisions)
    earlier, lengths = np.unique(owners[gone], return_counts=True)
    decisions, steps = np.append(now.decisions, before.decisions[gone]), np.append(now.steps, before.steps[gone])
    return SharedEpisodes(found, earlier, Fingerprints(decisions, steps, np.append(now.lengths, lengths)))


def descended(old: Run, plan: Plan, data: Dataset, record: DataRecord) -> DataRecord:
    """``record`` with a split of the episodes that the old weights do not spoil."""
    count, shared = data.store.num_episodes, shared_episodes(old, plan, data)
    if shared is None and plan.holdout:
        raise ConfigError(
            f"{old.path} has no record of its episodes, and its log cannot be read as it was, so none can be held out "
            "from its weights. Give --folds 4, or --holdout 0."
        )
    if shared is None:
        logger.warning("%s has no record of its episodes. Any that only it learnt from will go unnoticed.", old.path)
        return record
    sources, clusters = np.concatenate([shared.found, shared.earlier]), data.clusters
    # A new episode goes where the known ones of its cluster are.
    known = np.full(data.num_clusters, -1)
    known[clusters[shared.found >= 0]] = shared.found[shared.found >= 0]
    sources[:count] = np.where(shared.found < 0, known[clusters], shared.found)
    if plan.folds:
        every = np.append(clusters, data.num_clusters + np.arange(len(shared.earlier)))
        assigned, twins = splits.into_folds(every, plan.folds, plan.split_seed), _matching_folds(old, plan)
        for fold, twin in enumerate(twins):
            assigned[np.isin(sources, twin.data.unseen)] = fold
        if not twins:
            logger.info("%s has no %d folds to match, so the new run's folds start from nothing.", old.path, plan.folds)
        if len(np.unique(assigned[:count])) < plan.folds:
            raise ConfigError(f"The log has too few episodes for the {plan.folds} folds. Give --folds 0.")
        record = replace(record, folds=assigned.tolist(), fold_origins=[str(x.path.resolve()) for x in twins])
    unseen = np.flatnonzero(np.isin(sources, old.data.unseen)) if not plan.folds else np.empty(0, np.int64)
    held_out = unseen[unseen < count] if plan.holdout else unseen[:0]
    if plan.holdout and np.count_nonzero(known < 0) > 1:
        fresh = np.flatnonzero(sources[:count] < 0)
        spared = splits.held_out(data.select(fresh).clusters, plan.holdout, plan.split_seed)
        held_out = np.union1d(held_out, fresh[spared])
    if plan.holdout and not 0 < len(held_out) < count:
        raise ConfigError(
            f"--holdout needs episodes that {old.path} did not learn from, and others to train on, and this log does "
            "not have both. Give --folds 4, or --holdout 0."
        )
    return replace(record, held_out=held_out.tolist(), earlier_held_out=unseen[unseen >= count].tolist())


def _matching_folds(old: Run, plan: Plan) -> list[Run]:
    return trained_folds(old) if old.plan.folds == plan.folds else []


def remembered(run: Run, data: Dataset) -> Fingerprints:
    """The episodes of the run's log, and then any others that the runs before it knew."""
    shared = shared_episodes(Run.open(run.origin), run.plan, data)
    return shared.seen if shared else Fingerprints.of(data)
