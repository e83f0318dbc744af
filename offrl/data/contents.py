"""Episodes as a store, with the schema that describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from offrl.data.actions import Actions
from offrl.data.cache import Cache
from offrl.data.cells import Array
from offrl.data.columns import Column, is_large
from offrl.data.context import NO_CONTEXT, Context
from offrl.data.episodes.steps import Episodes
from offrl.data.limits import MAX_STATES
from offrl.data.log import Places, Use
from offrl.data.names import MissingFieldError, listing
from offrl.data.schema import CONSTANT, Key, Leaf, Schema
from offrl.data.scratch import loaded
from offrl.data.store import Flags, Indices, Store

# What the contents take over from the episodes as it is.
_SHARED = ("has_final", "unmeasured", "file_rows", "layout", "is_table", "env_id", "env_setup", "kept", "uses")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Contents:
    """All that was read from a log."""

    logged: Store  # Every logged step, even a last one that lacks the next observation that it needs.
    has_final: Flags  # For each logged episode, whether the row after its last step is its final observation.
    unmeasured: Flags  # For each, whether its record stops without the last step's outcome.
    context: Context
    file_rows: Indices  # For each logged step, its row in its file, counting on through a file's groups.
    schema: Schema
    layout: str
    is_table: bool
    env_id: str | None
    env_setup: str | None
    kept: Mapping[str, Array]  # For each logged step, the other columns that were asked for.
    uses: Mapping[str, Use]  # Of every column of a table, or of the arrays that were read.
    warnings: list[str]


def assemble(episodes: Episodes, cache: Cache | None) -> Contents:
    """Read the observations, into memory or, if they are large, through the ``cache``."""
    columns, taken = episodes.observations, episodes.actions
    cache = cache if is_large(columns.values()) else None
    store = Store(
        observations={key: cache.mapped(key, leaf) if cache else loaded(leaf) for key, leaf in columns.items()},
        action_masks=episodes.action_masks,
        actions=taken.values,
        rewards=episodes.rewards,
        terminated=episodes.terminated,
        action_probs=episodes.action_probs,
        offsets=np.concatenate([[0], np.cumsum(episodes.lengths)]),
        first_rows=episodes.first_rows,
    )
    count = taken.count or int(taken.values.max()) + 1
    labels = taken.labels
    if labels and labels == tuple((index,) for index in range(count)) and not isinstance(labels[0][0], bool):
        labels = None
    elif labels:  # --num-actions may count some that have no name.
        labels = (*labels, *((f"action {index}",) * len(labels[0]) for index in range(len(labels), count)))[:count]
    actions = Actions(count=count, base=0 if labels else taken.base or 0, labels=labels, columns=taken.columns)
    leaves = tuple(_leaf(key, column, store, episodes.num_states.get(key, 0)) for key, column in columns.items())
    schema = Schema(leaves=leaves, actions=actions, masked=store.action_masks is not None)
    lasts = store.offsets[1:] - 1
    lost = lasts[~(episodes.has_final | store.terminated[lasts])]
    if len(lost) == len(store.actions):
        raise MissingFieldError(
            "There are no usable transitions: every episode is one step that neither terminates nor has a "
            "next observation. Add next_observations, or flag those steps in terminals. If each row is a whole "
            "episode, give --one-step."
        )
    counts = np.bincount(store.actions, minlength=count) - np.bincount(store.actions[lost], minlength=count)
    warnings = [*episodes.warnings, *_doubts_about_actions(counts, actions, taken.base is not None)]
    for key, leaf in store.observations.items():
        warnings += _doubts_about_leaf(columns[key], leaf)
    if np.count_nonzero(store.rewards) == np.count_nonzero(store.rewards[lost]):
        warnings.append("Every usable reward is 0, so no policy is better than another.")
    carried = {name: getattr(episodes, name) for name in _SHARED}
    context = Context.of(episodes.context, store, episodes.file_rows) if episodes.context else NO_CONTEXT
    store = replace(store, gaps=context.gaps(store), gammas=context.gammas())
    return Contents(logged=store, schema=schema, context=context, warnings=warnings, **carried)


def _leaf(key: Key, column: Column, store: Store, declared: int) -> Leaf:
    """One small integer that is never negative is the number of a state."""
    rows, states = store.observations[key], None
    if rows.ndim == 1 and rows.dtype.kind == "i":
        if 0 < declared <= MAX_STATES:
            remedy = f"The file declares {declared:,} states: correct that, or the values."
            Places(None, store.first_rows).check(column.name, rows, remedy, 0, declared - 1, whole=True)
            states = declared
        elif rows.min() >= 0 and rows.max() < MAX_STATES:
            states = int(rows.max()) + 1
    return Leaf(key=key, shape=rows.shape[1:], dtype=rows.dtype.name, states=states, features=column.features)


def _doubts_about_actions(counts: Indices, actions: Actions, base_known: bool) -> list[str]:
    unseen = np.flatnonzero(counts == 0)
    if not len(unseen):
        return ["There is only one action. If there are others, give --num-actions."] * (len(counts) == 1)
    from_one = unseen[0] == 0 and not (base_known or actions.labels)
    hint = " If actions are numbered from 1, give --action-base 1." if from_one else ""
    return [
        f"{len(unseen):,} of the {len(counts):,} actions never occur in the log, so nothing can be learnt "
        f"about them: action {listing(actions.titles[index] for index in unseen)}.{hint}"
    ]


def _doubts_about_leaf(column: Column, leaf: Array) -> list[str]:
    """Constant features. In an image, a border that never changes is normal."""
    if leaf.ndim > 2 or column.features == (CONSTANT,):
        return []
    constant = np.ones(leaf[0].size, np.bool_)
    first, step = leaf[:1].reshape(1, -1), max(1, 2**16 // len(constant))
    for start in range(0, len(leaf), step):
        rows = leaf[start : start + step].reshape(-1, len(constant))
        constant[constant] = (rows[:, constant] == first[:, constant]).all(axis=0)
        if not constant.any():
            return []
    places = np.flatnonzero(constant)
    if column.features:
        names = listing(column.features[place].name for place in places)
        return [f"The feature {names} is constant, which tells a policy nothing."]
    where = "" if constant.all() else f" in column {listing(places)}"
    return [f"{column.name} is constant{where}, which tells a policy nothing."]
