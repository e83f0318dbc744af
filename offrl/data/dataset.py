"""A validated log of decisions."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from offrl.data.cells import Array, Cells
from offrl.data.censoring import Censoring, has_deadline
from offrl.data.contents import Contents, assemble
from offrl.data.episodes.steps import cut_episodes
from offrl.data.layouts.arrays import read_arrays
from offrl.data.lookup import Lookup
from offrl.data.names import listing
from offrl.data.options import ReadOptions
from offrl.data.schema import Key, Schema, Stored, align
from offrl.data.store import Indices, Store, decays, spread
from offrl.errors import DatasetError

if TYPE_CHECKING:  # torch takes longer to import than most files take to read.
    from tensordict import TensorDict

    from offrl.specs import CompositeSpec

_HASHED_BYTES = 2**25


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Dataset(Contents):
    """Episodes of observations, discrete actions and rewards. Its length is the number of transitions.

    Make one with ``offrl.load_dataset`` or ``Dataset.from_arrays``.
    """

    sources: tuple[str, ...]
    options: ReadOptions  # Those that were given, and the roles that were guessed from a table's content.
    lookup: Lookup
    censoring: Censoring | None  # None to learn from the store as it is.

    @classmethod
    def from_arrays(
        cls,
        *,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminals: Any,
        timeouts: Any = None,
        next_observations: Any = None,
        action_probs: Any = None,
        action_masks: Any = None,
        env_id: str | None = None,
        **options: Any,
    ) -> "Dataset":
        """A dataset from arrays, tensors or lists with one row a step, as in a flat file.

        Observations may be a data frame, or a dict or tuple of arrays. They are not copied if they need no
        conversion. ``options`` are the reading options, such as ``num_actions``.
        """
        log = read_arrays(
            observation=("observations", observations),
            action=("actions", actions),
            reward=("rewards", rewards),
            terminated=("terminals", terminals),
            truncated=("timeouts", timeouts),
            next_observation=("next_observations", next_observations),
            action_prob=("action_probs", action_probs),
            action_mask=("action_masks", action_masks),
        )
        reading = ReadOptions(**options)
        contents = assemble(cut_episodes(replace(log, env_id=env_id), reading, None), None)
        lookup, censoring = Lookup(contents), Censoring(contents)
        return cls(**vars(contents), sources=(), options=reading, lookup=lookup, censoring=censoring)

    def __len__(self) -> int:
        return int(self._usable.sum())

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} transitions, {self.num_episodes:,} episodes, {self.num_actions} actions)"

    @property
    def num_episodes(self) -> int:
        """Logged episodes. The store lacks any whose only step was left out."""
        return len(self.has_final)

    @cached_property
    def _usable(self) -> Indices:
        """The transitions in each logged episode."""
        return self.logged.lengths - ~(self.has_final | self.logged.terminated[self.logged.offsets[1:] - 1])

    @cached_property
    def episode_numbers(self) -> Indices:
        """The logged episode that each of the store's episodes is."""
        return np.flatnonzero(self._usable)

    @cached_property
    def store(self) -> Store:
        """The transitions that a learner can use."""
        if len(self) == len(self.logged.actions):
            return self.logged
        return self.logged.take(self.episode_numbers, self._usable[self.episode_numbers])

    @cached_property
    def clusters(self) -> Indices:
        """``[E]`` from 0. Those of the store's episodes that share a number are not independent."""
        firsts = self.store.first_rows
        return self.context.clusters(firsts) if self.context.columns else np.arange(len(firsts))

    @property
    def num_clusters(self) -> int:
        return int(self.clusters.max()) + 1

    @cached_property
    def learnable(self) -> "Dataset":
        """What a model learns from. Its store's episodes are some of this one's."""
        return self.evenly_cut(deadline=has_deadline(self.logged)) if self.censoring else self

    def evenly_cut(self, *, deadline: bool) -> "Dataset":
        """With its episodes' ends such that those which were cut off bias nothing.

        Under a ``deadline``, the longest episodes terminate if their outcome is known.
        """
        logged, lasts = self.logged, self.logged.offsets[1:] - 1
        terminated, has_final, probs = logged.terminated.copy(), self.has_final, logged.action_probs
        if self.censoring:
            dropped = self.censoring.dropped(logged.rows[lasts])
            terminated[lasts[dropped]], has_final = False, has_final & ~dropped
            if probs is not None and (balance := self.censoring.balance(logged.rows)) is not None:
                probs = np.minimum(probs / balance, 1).astype(np.float32)  # Among the steps that are kept.
        if deadline:
            terminated[lasts[(logged.lengths == logged.lengths.max()) & ~self.unmeasured]] = True
        if probs is logged.action_probs and np.array_equal(terminated, logged.terminated):
            return self
        even = replace(self, logged=replace(logged, terminated=terminated, action_probs=probs), has_final=has_final)
        return even if len(even) else self

    @property
    def num_actions(self) -> int:
        return self.schema.actions.count

    @property
    def action_base(self) -> int:
        return self.schema.actions.base

    @property
    def action_names(self) -> tuple[str, ...] | None:
        return self.schema.actions.names

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.schema.feature_names

    @property
    def spec(self) -> "CompositeSpec":
        """What ``transitions()`` holds under ``observation``, ``action`` and ``reward``."""
        return self.schema.spec

    def transitions(self) -> "TensorDict":
        """A copy of every transition, unscaled and in file order. Observations are held twice.

        After a termination, ``next_observation`` is the final observation if it was logged, else zeros.
        """
        import torch
        from tensordict import TensorDict

        store, rows = self.store, self.store.rows
        unknown = (store.offsets[1:] - 1)[~self.has_final[self.episode_numbers]]
        unknown = unknown[store.terminated[unknown]]
        next_rows = rows + 1
        next_rows[unknown] -= 1
        fields: dict[Key, Array] = {
            ("action",): store.actions.copy(),
            ("reward",): store.rewards.copy(),
            ("terminated",): store.terminated.copy(),
            ("episode",): np.repeat(self.episode_numbers, store.lengths),
            ("step",): store.steps,
        }
        observed = {("observation", *key): leaf for key, leaf in store.observations.items()}
        if store.action_masks is not None:
            observed["action_mask",] = store.action_masks
        if store.action_probs is not None:
            fields["action_prob",] = store.action_probs.copy()
        for (role, *key), leaf in observed.items():
            fields[role, *key], fields[f"next_{role}", *key] = leaf[rows], leaf[next_rows]
            fields[f"next_{role}", *key][unknown] = role == "action_mask"
        return TensorDict({key: torch.from_numpy(array) for key, array in fields.items()}, [len(self)])

    def select(self, episodes: ArrayLike) -> "Dataset":
        """Those of the store's episodes, in that order, sharing this dataset's observations."""
        index = np.asarray(episodes)
        chosen = self.episode_numbers[index if index.size else index.astype(np.int64)]
        return self.take(chosen, self.logged.lengths[chosen])

    def take(self, chosen: Indices, lengths: Indices) -> "Dataset":
        """The first ``lengths`` steps of those logged episodes."""
        shortened, rows = lengths < self.logged.lengths[chosen], spread(self.logged.offsets[chosen], lengths)
        return replace(
            self,
            logged=self.logged.take(chosen, lengths),
            has_final=self.has_final[chosen] | shortened,
            unmeasured=self.unmeasured[chosen] & ~shortened,
            file_rows=self.file_rows[rows],
            kept={name: column[rows] for name, column in self.kept.items()},
        )

    def amounts(self, expression: str, store: Store | None = None, *, strict: bool = False) -> NDArray[np.float64]:
        """``[N]`` a column or an expression at each transition, or at those of a ``store`` made from this dataset.

        An empty cell counts as 0. A label that the log lacks is a warning, since a later log may lack a rare one.
        Be ``strict`` where a run first takes the expression: it is then an error, as it is in a rule.
        """
        amounts = self.lookup.amounts(expression, store := store or self.store, strict=strict)
        # A row of stages has one of each outcome, which comes at its end.
        once = self.options.stage and not {"action", "decision"} & {*re.findall(r"\w+", expression.casefold())}
        return amounts * store.terminated if once else amounts

    def at_starts(self, column: str, store: Store | None = None) -> Cells:
        """``[E]`` a column at the first step of each of the store's episodes."""
        return self.lookup.cells(column, (store or self.store).first_rows)

    def returns(self, gamma: float | None = None) -> NDArray[np.float64]:
        """The return of each of the store's episodes, with the reward of a left-out last step."""
        logged = self.logged
        discounts = 1.0 if gamma is None else decays(logged.discounts(gamma), logged.steps)
        sums = np.add.reduceat(logged.rewards.astype(np.float64) * discounts, logged.offsets[:-1])
        return sums[self.episode_numbers]

    def fingerprint(self) -> str:
        """A digest of the transitions. Large observations are represented by evenly spaced rows."""
        store, digest = self.store, hashlib.sha256(str(self.num_actions).encode())
        rows, going = store.rows, ~store.terminated
        for array in (store.actions, store.rewards, store.terminated, store.offsets, store.action_probs):
            digest.update(b"-" if array is None else np.ascontiguousarray(array).data)
        digest.update(b"" if store.gammas is None else store.gammas.tobytes())
        masks = [] if store.action_masks is None else [(("action mask",), store.action_masks)]
        for key, leaf in [*sorted(store.observations.items()), *masks]:
            every = slice(None, None, 1 + len(rows) * leaf[:1].nbytes // _HASHED_BYTES)
            digest.update(repr((key, leaf.shape[1:], leaf.dtype.name)).encode())
            digest.update(leaf[rows[every]].tobytes())
            digest.update(leaf[rows[every][going[every]] + 1].tobytes())
        return digest.hexdigest()


def aligned(data: Dataset, schema: Schema, *, renamed: bool = False) -> Dataset:
    """``data`` with the schema's leaves, features and numbers for the actions, or an error that says what differs."""
    logged, found, observations = data.logged, {leaf.key: leaf for leaf in data.schema.leaves}, {}
    for leaf in schema.leaves:
        if leaf.key not in found:
            raise DatasetError(
                f"The policy takes {leaf.label}, but the log has {listing(other.label for other in found.values())}. "
                "Give a log with the fields that it was trained on."
            )
        observations[leaf.key] = align(leaf, Stored(found[leaf.key], logged.observations[leaf.key], renamed))
    actions = data.schema.actions
    numbers = schema.actions.numbers_of(actions)
    if data.schema.masked and numbers.tolist() != list(range(schema.actions.count)):
        raise DatasetError(
            f"The policy has {schema.actions.count} actions, but the log has {actions.count}, or has them in another "
            f"order. Its masks must be over the policy's actions: {listing(schema.actions.titles)}."
        )
    logged = replace(logged, observations=observations, actions=numbers[logged.actions])
    return replace(data, logged=logged, schema=replace(data.schema, leaves=schema.leaves, actions=schema.actions))
