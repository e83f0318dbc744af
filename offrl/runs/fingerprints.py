"""The episodes that a run learnt from, as digests of their steps, by which they are known again in any file.

Content alone can mislead: in a small world, fresh episodes repeat old ones by chance. How often the training
log repeats itself says how often that happens, and only more than that counts as overlap.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from offrl.data.dataset import Dataset
from offrl.data.schema import Schema
from offrl.data.store import Indices
from offrl.errors import RunError
from offrl.files import atomic_path
from offrl.runs.folder import FINGERPRINTS

Digests = NDArray[np.uint64]

DIGESTED = 256  # The most numbers of one observation.
CHUNK_ROWS = 2**14
LONGEST = 64  # Steps in a row that are compared.


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """The ``N`` logged steps of a store's ``E`` episodes."""

    decisions: Digests  # [N], of the observation and the action.
    steps: Digests  # [N], of those and the reward.
    lengths: Indices  # [E]

    @classmethod
    def of(cls, data: Dataset, schema: Schema | None = None) -> "Fingerprints":
        """Labels that the ``schema`` lacks count as one. So a run knows its episodes after more labels have come."""
        levels = {
            x.key: [len(y.levels) or np.inf for y in x.features] for x in (schema or data.schema).leaves if x.is_mixed
        }
        numbers = data.episode_numbers
        logged = data.logged.take(numbers, data.logged.lengths[numbers])
        digests, rows = _mixed(logged.actions.astype(np.uint64)), logged.rows
        for key, leaf in sorted(logged.observations.items()):
            flat = leaf.reshape(len(leaf), -1)
            every = slice(None, None, math.ceil(flat.shape[1] / DIGESTED))
            some = flat[:, every]
            places = _mixed(np.arange(some.shape[1], dtype=np.uint64))
            for start in range(0, len(rows), CHUNK_ROWS):
                part = slice(start, start + CHUNK_ROWS)
                values = some[rows[part]]
                values = np.where(values >= levels[key][every], -1, values) if key in levels else values
                digests[part] = _mixed(digests[part] + _mixed(_bits(values) + places).sum(1))
        return cls(digests, _mixed(digests + _bits(logged.rewards)), logged.lengths)

    @classmethod
    def read(cls, folder: Path) -> "Fingerprints":
        try:
            return cls(**load_file(folder / FINGERPRINTS))
        except (OSError, SafetensorError, TypeError) as error:
            raise RunError(
                f"{folder / FINGERPRINTS} is damaged ({error}). Copy the run again, or delete that file."
            ) from error

    def write(self, folder: Path) -> None:
        with atomic_path(folder / FINGERPRINTS) as scratch:
            scratch.write_bytes(save({name: np.ascontiguousarray(x) for name, x in vars(self).items()}))

    def find(self, other: "Fingerprints", *, related: bool = False) -> Indices:
        """For each of the other log's episodes, the one here that it is, in whole or in part, or else -1.

        ``related`` says that the other log is known to come from this one, as when it has the same path.
        """
        found = np.full(len(other.lengths), -1)
        for runs, (theirs, holders) in zip(self._runs(), other._runs(), strict=True):
            digests, owners = _once_each(*runs)
            distinct, first, counts = np.unique(digests, return_index=True, return_counts=True)
            if not len(distinct):
                continue
            # Leaving each episode out in turn: one that shares a run with just one other would seem to be that one.
            chance = len(np.unique(owners[np.repeat(counts, counts) == 2])) / len(self.lengths)
            place = np.searchsorted(distinct, theirs).clip(max=len(distinct) - 1)
            hit = (distinct[place] == theirs) & (counts[place] == 1)
            episodes, sources = _commonest(holders[hit], owners[first[place[hit]]])
            expected = chance * len(found)
            spread = math.sqrt(expected * (1 - chance) * (1 + 2 * len(found) / len(self.lengths)))
            known = len(np.unique(owners[first[counts == 1]])) / len(self.lengths)
            if len(episodes) > expected + 4 * spread + min(4, len(found) // 2):
                related, new = True, found[episodes] < 0
                found[episodes[new]] = sources[new]
            if known - chance > 0.95:
                break
        mine, theirs = self._wholes(), other._wholes()
        if related or np.array_equal(np.sort(mine), np.sort(theirs)):
            free, open_ = np.setdiff1d(np.arange(len(mine)), found), np.flatnonzero(found < 0)
            _, here, there = np.intersect1d(_numbered(mine[free]), _numbered(theirs[open_]), return_indices=True)
            found[open_[there]] = free[here]
        return found

    @property
    def _owners(self) -> Indices:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def _runs(self) -> Iterator[tuple[Digests, Indices]]:
        """Digests of ever longer runs of steps, each with its episode. The last runs go across episodes."""
        owners, digests, span = self._owners, self.steps, 1
        yield self.decisions, owners  # Without rewards, which a later export may have corrected.
        while span < LONGEST:
            inside = owners[: len(digests)] == owners[span - 1 :]
            yield digests[inside], owners[: len(digests)][inside]
            digests, span = _mixed(_mixed(digests[:-span]) + digests[span:]), 2 * span
        # Each run is known once by its first step and once by its last, so that both ends of a slice are found.
        yield np.concatenate([digests, _mixed(digests)]), np.concatenate([owners[: len(digests)], owners[span - 1 :]])

    def _wholes(self) -> Digests:
        starts = self.lengths.cumsum() - self.lengths
        steps = np.arange(len(self.decisions)) - np.repeat(starts, self.lengths)
        return np.add.reduceat(_mixed(self.steps + steps.astype(np.uint64)), starts)


def _bits(values: NDArray[np.generic]) -> Digests:
    """The same for equal numbers of any type, and for all NaNs."""
    floats = values.astype(np.float32) + np.float32(0)
    return np.where(np.isnan(floats), np.float32(np.inf), floats).view(np.uint32).astype(np.uint64)


def _mixed(digests: Digests) -> Digests:
    """Each bit comes to depend on all the others."""
    for _ in range(2):
        digests = (digests + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        digests ^= digests >> np.uint64(32)
    return digests


def _once_each(digests: Digests, owners: Indices) -> tuple[Digests, Indices]:
    """Sorted by digest, without an episode's repeats of itself."""
    order = np.lexsort((owners, digests))
    digests, owners = digests[order], owners[order]
    new = np.concatenate([[True], (digests[1:] != digests[:-1]) | (owners[1:] != owners[:-1])])[: len(order)]
    return digests[new], owners[new]


def _commonest(voters: Indices, votes: Indices) -> tuple[Indices, Indices]:
    """The distinct voters, and what each voted for most."""
    base = votes.max(initial=0) + 1
    pairs, counts = np.unique(voters * base + votes, return_counts=True)
    pairs = pairs[np.argsort(-counts, kind="stable")]
    distinct, first = np.unique(pairs // base, return_index=True)
    return distinct, pairs[first] % base


def _numbered(digests: Digests) -> Digests:
    """Equal digests told apart by their order, so that they match one to one."""
    order = digests.argsort(kind="stable")
    ranks = np.empty(len(order), np.uint64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(digests[order], digests[order])
    return _mixed(digests + ranks)
