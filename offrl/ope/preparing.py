"""Which steps are judged: a log cut to a size that can be afforded."""

import math

import numpy as np

from offrl.data.dataset import Dataset


def sample(data: Dataset, *, steps: int, values: int, seed: int) -> Dataset:
    """Random whole episodes, of about ``steps`` steps and ``values`` observed numbers at most."""
    size = sum(math.prod(leaf.shape) for leaf in data.schema.leaves)
    budget, lengths = max(min(steps, values // size), 100), data.store.lengths
    if len(data) <= budget:
        return data
    order = np.random.default_rng(seed).permutation(len(lengths))
    # Episodes too long for twenty to fit are cut short, since an interval needs many of them.
    longest = budget // min(20, len(lengths))
    count = np.searchsorted(np.minimum(lengths[order], longest).cumsum(), budget, side="right")
    chosen = data.episode_numbers[np.sort(order[:count])]
    return data.take(chosen, np.minimum(data.logged.lengths[chosen], longest))
