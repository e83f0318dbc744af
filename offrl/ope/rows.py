"""The rows at which a log's episodes called for a decision, in a sample of a size that can be afforded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offrl.data.dataset import Dataset
from offrl.data.store import Floats, Indices, Store
from offrl.intervals import Interval

CHUNK_VALUES = 2**21


@dataclass(frozen=True, kw_only=True, eq=False)
class LogRows:
    """``M`` rows: the store's ``N`` transitions, then the final observation of each episode that was cut off."""

    store: Store
    gamma: float
    timed: bool  # Whether the step number is part of the state.
    rows: Indices  # [M], of the store's observations.
    steps: Indices  # [M]
    episodes: Indices  # [M]
    previous: Indices  # [M], the row before; any, at an episode's start.
    following: Indices  # [N], the row that each transition leads to; any, after a termination.

    @classmethod
    def of(cls, store: Store, *, gamma: float, timed: bool = False) -> "LogRows":
        count, last = len(store.actions), store.offsets[1:] - 1
        cut = last[~store.terminated[last]]
        rows, steps = (np.concatenate([column, column[cut] + 1]) for column in (store.rows, store.steps))
        following = np.where(store.terminated, 0, np.arange(1, count + 1))
        following[cut] = np.arange(count, len(rows))
        return cls(
            store=store,
            gamma=gamma,
            timed=timed,
            rows=rows,
            steps=steps,
            episodes=np.concatenate([store.episodes, store.episodes[cut]]),
            previous=np.concatenate([np.arange(count) - 1, cut]),
            following=following,
        )

    @property
    def acted(self) -> int:
        """``N``."""
        return len(self.following)

    @property
    def starts(self) -> Indices:
        """``[E]`` each episode's first row."""
        return self.store.offsets[:-1]

    @property
    def cut(self) -> Indices:
        """The episodes that were cut off, in the order of their final rows."""
        return self.episodes[self.acted :]

    @cached_property
    def discounts(self) -> Floats:
        """``[N]`` gamma, or 0 at a termination."""
        return np.where(self.store.terminated, 0.0, self.gamma)

    @cached_property
    def decay(self) -> Floats:
        """``[M]`` gamma to the power of the step number."""
        return self.gamma ** self.steps.astype(np.float64)

    def per_episode(self, terms: Floats) -> Floats:
        """``[N]`` to ``[E]`` sums."""
        return np.add.reduceat(terms, self.starts)

    def returns(self, rewards: Floats, values: Floats | None = None) -> Floats:
        """``[E]`` discounted sums of ``[N]`` rewards, continued after a cut at the ``[M]`` values, if any."""
        returns = self.per_episode(self.decay[: self.acted] * rewards)
        if values is not None:
            returns[self.cut] += (self.decay * values)[self.acted :]
        return returns


def chunks(count: int, width: int) -> Iterator[slice]:
    """``count`` rows of ``width`` numbers, in pieces that need little memory."""
    size = max(CHUNK_VALUES // max(width, 1), 16)
    return (slice(part * size, min((part + 1) * size, count)) for part in range(math.ceil(count / size)))


def possible(log: LogRows, rewards: Floats) -> Interval:
    """The least and the most that any sequence of the ``[N]`` rewards can return."""
    store, gamma = log.store, log.gamma
    longest = int(store.lengths.max()) * (1 if log.timed else 10)
    steps = 1 / (1 - gamma) if gamma < 1 else longest

    def most(rewards: Floats) -> float:
        last, step = (float(rewards[rows].max(initial=-math.inf)) for rows in (store.terminated, ~store.terminated))
        return max(last, step * steps + (max(last, 0) if gamma == 1 else 0))

    return -most(-rewards), most(rewards)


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
