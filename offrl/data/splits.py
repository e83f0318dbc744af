"""Which episodes a model may learn from. A split gives each episode a fold, and a model leaves one fold out."""

import numpy as np

from offrl.data.store import Indices
from offrl.errors import ConfigError

Split = Indices
"""``[E]`` the fold of each episode, from 0."""


def into_folds(episodes: int, folds: int, seed: int | np.random.Generator | None) -> Split:
    """Of equal size. Without a seed, the episodes take turns."""
    return (np.arange(episodes) if seed is None else np.random.default_rng(seed).permutation(episodes)) % folds


def held_out(episodes: int, share: float, seed: int) -> Indices:
    """The episodes of one fold that holds that share of them, ascending."""
    held = max(round(episodes * share), 1) if share else 0
    if held >= episodes:
        raise ConfigError(f"--holdout {share} leaves none of the {episodes} episodes to train on. Lower it.")
    return np.sort(np.random.default_rng(seed).permutation(episodes)[:held])


def others(episodes: int, left_out: list[int]) -> Indices:
    """The episodes that a model learns from."""
    return np.setdiff1d(np.arange(episodes), left_out)
