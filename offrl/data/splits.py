"""Which episodes and rows a model learns from. A split gives each episode a fold, and a model leaves one out."""

import numpy as np

from offrl.data.store import Indices
from offrl.errors import ConfigError

Split = Indices
"""``[E]`` the fold of each episode, from 0."""


def into_folds(clusters: Indices, folds: int, seed: int | np.random.Generator) -> Split:
    """Each has as many of the ``[E]`` episodes' clusters, which are numbered from 0."""
    return np.random.default_rng(seed).permutation(int(clusters.max()) + 1)[clusters] % folds


def held_out(clusters: Indices, share: float, seed: int) -> Indices:
    """The episodes of one fold that holds that share of their clusters, ascending."""
    count = int(clusters.max()) + 1
    held = max(round(count * share), 1) if share else 0
    if held >= count:
        kind = "episodes" if count == len(clusters) else "clusters"
        raise ConfigError(f"--holdout {share} leaves none of the {count} {kind} to train on. Lower it.")
    return np.flatnonzero(np.isin(clusters, np.random.default_rng(seed).permutation(count)[:held]))


def others(episodes: int, left_out: list[int]) -> Indices:
    """The episodes that a model learns from."""
    return np.setdiff1d(np.arange(episodes), left_out)


def some_rows(count: int, most: int) -> Indices:
    """At most so many, a random one from each stretch. A fixed stride would keep to some steps of equal episodes."""
    stride = -(-count // max(most, 1))
    starts = np.arange(0, count, max(stride, 1))
    return starts if stride <= 1 else starts + np.random.default_rng(0).integers(np.minimum(count - starts, stride))
