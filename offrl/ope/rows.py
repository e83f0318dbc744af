"""The rows at which a log's episodes called for a decision, and how much each counts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from offrl.data.dataset import Dataset
from offrl.data.store import Flags, Floats, Indices, Store, decays, highest_return
from offrl.intervals import Interval, Uncertain, effective_size
from offrl.ope.constants import FEW, FEWEST, FOLDS, LONGEST


@dataclass(frozen=True, kw_only=True, eq=False)
class LogRows:
    """``M`` rows: the store's ``N`` transitions, then the last observation of each episode that was cut off.

    The ``E`` episodes are the store's, then any that were cut off before their first transition.
    """

    store: Store
    gamma: float
    gammas: Floats  # [N], each transition's discount, even at a termination.
    timed: bool  # Whether episodes have a deadline, so that the step number is always part of the state.
    rows: Indices  # [M], of the store's observations.
    steps: Indices  # [M]
    episodes: Indices  # [M]
    previous: Indices  # [M], the row before; any, at an episode's start.
    following: Indices  # [N], the row that each transition leads to; any, after a termination.
    starts: Indices  # [E], each episode's first row.
    clusters: Indices  # [E], from 0.
    shares: Floats  # [E], of the starts that a value is the mean over. They sum to 1.
    counts: Floats  # [N], how much each transition counts as evidence.

    @classmethod
    def of(cls, data: Dataset, *, gamma: float, timed: bool = False) -> "LogRows":
        store, waiting = data.store, np.delete(data.logged.first_rows, data.episode_numbers)
        count, last = len(store.actions), store.offsets[1:] - 1
        cut, extra = last[~store.terminated[last]], np.arange(len(waiting))
        following = np.where(store.terminated, 0, np.arange(1, count + 1))
        following[cut] = count + np.arange(len(cut))
        firsts = np.append(store.first_rows, waiting)
        weights = data.context.weights(firsts)
        return cls(
            store=store,
            gamma=gamma,
            gammas=store.discounts(gamma),
            timed=timed,
            rows=np.concatenate([store.rows, store.rows[cut] + 1, waiting]),
            steps=np.concatenate([store.steps, store.steps[cut] + 1, 0 * extra]),
            episodes=np.concatenate([store.episodes, store.episodes[cut], store.num_episodes + extra]),
            previous=np.concatenate([np.arange(count) - 1, cut, 0 * extra]),
            following=following,
            starts=np.append(store.offsets[:-1], count + len(cut) + extra),
            clusters=data.context.clusters(firsts),
            shares=weights / weights.sum(),
            counts=weights[store.episodes],
        )

    def within(self, rows: Flags) -> "LogRows":
        """With only those of the ``[M]`` rows as starts and as evidence."""
        shares = self.shares * rows[self.starts]
        return replace(self, shares=shares / shares.sum(), counts=self.counts * rows[: self.acted])

    def of_episodes(self, first_rows: Indices) -> Flags:
        """``[M]`` whether each row's episode begins in one of those rows of the observations."""
        return np.isin(self.rows[self.starts], first_rows)[self.episodes]

    @property
    def acted(self) -> int:
        """``N``."""
        return len(self.following)

    @property
    def counted(self) -> int:
        """The episodes that a value is the mean over, less any without a transition."""
        return int(np.count_nonzero(self.shares[: self.store.num_episodes]))

    @property
    def cut(self) -> Indices:
        """The episodes that were cut off, in the order of their last rows."""
        return self.episodes[self.acted :]

    @cached_property
    def beginnings(self) -> Floats:
        """``[M]`` the share of the episodes that begin at each row."""
        return np.bincount(self.starts, self.shares, len(self.rows)).astype(np.float64)

    @cached_property
    def discounts(self) -> Floats:
        """``[N]`` the gammas, but 0 at a termination."""
        return np.where(self.store.terminated, 0.0, self.gammas)

    @cached_property
    def is_discounted(self) -> bool:
        return bool(self.gammas.min() < 1)

    @cached_property
    def decay(self) -> Floats:
        """``[M]`` the product of the earlier steps' gammas."""
        own, before = decays(self.gammas, self.steps[: self.acted]), self.previous[self.acted :]
        return np.append(own, np.where(self.steps[self.acted :] > 0, (own * self.gammas)[before], 1))

    @cached_property
    def earned(self) -> Floats:
        """``[M]`` the discounted sum of the earlier steps' rewards."""
        paid = self.decay[: self.acted] * self.store.rewards
        before = paid.cumsum() - paid
        own = before - before[self.store.offsets[:-1]][self.store.episodes]
        return np.append(own, self.per_episode(paid)[self.cut])

    @cached_property
    def folds(self) -> Indices:
        """``[M]`` from 0. The clusters take turns, unless they are too few: then stretches of rows do."""
        groups = self.clusters[self.episodes]
        return (groups if groups.max() >= FEWEST else np.arange(len(groups)) * FOLDS * FEWEST // len(groups)) % FOLDS

    def per_episode(self, terms: Floats) -> Floats:
        """``[N]`` to ``[E]`` sums."""
        return np.bincount(self.episodes[: self.acted], terms, len(self.starts)).astype(np.float64)

    def effective(self, weights: Floats) -> float:
        """The number of independent episodes that ``[N]`` weights are worth."""
        return effective_size(np.bincount(self.clusters, self.per_episode(np.abs(weights))).astype(np.float64))

    def returns(self, rewards: Floats, values: Floats | None = None) -> Floats:
        """``[E]`` discounted sums of ``[N]`` rewards, continued after a cut at the ``[M]`` values, if any."""
        returns = self.per_episode(self.decay[: self.acted] * rewards)
        if values is not None:
            returns[self.cut] += (self.decay * values)[self.acted :]
        return returns

    def average(self, values: Floats, influence: Floats) -> Uncertain:
        """The mean of ``[E]`` values, which were fitted to steps that had that ``[N]`` influence on it."""
        mean = float(self.shares @ values)
        return Uncertain.of(mean, self.shares * (values - mean) + self.per_episode(influence), self.clusters)


def chunks(count: int, width: int) -> Iterator[slice]:
    """``count`` rows of ``width`` numbers, in pieces that need little memory."""
    size = max(2**21 // max(width, 1), 16)
    return (slice(part * size, min((part + 1) * size, count)) for part in range(math.ceil(count / size)))


def possible(log: LogRows, rewards: Floats) -> Interval:
    """The least and the most that any sequence of the ``[N]`` rewards can return."""
    longest = int(log.store.lengths.max()) * (1 if log.timed else LONGEST)
    least, most = (highest_return(sign * rewards, log.store.terminated, log.gammas, longest) for sign in (-1, 1))
    return -least, most


def span(log: LogRows, rewards: Floats) -> float:
    """What a step that the log cannot vouch for may cost or gain: all that is usually earned, or a very bad episode."""
    returns = log.returns(rewards)
    endless = rewards.mean() / (1 - log.discounts.mean()) if log.is_discounted else 0
    return float(max(abs(returns.mean()), 2 * returns.std(), abs(endless), np.abs(rewards).mean())) or 1.0


def sample(data: Dataset, *, steps: int, values: int, seed: int) -> Dataset:
    """Random whole episodes, of about ``steps`` steps and ``values`` observed numbers at most."""
    # Several arrays hold a number for each step and action.
    size = max(sum(math.prod(leaf.shape) for leaf in data.schema.leaves), FEW * data.num_actions)
    budget, lengths = max(min(steps, values // size), FEWEST**2), data.store.lengths
    if len(data) <= budget:
        return data
    order = np.random.default_rng(seed).permutation(len(lengths))
    longest = budget // min(2 * FEWEST, len(lengths))  # Longer episodes are cut short, since an interval needs many.
    count = np.searchsorted(np.minimum(lengths[order], longest).cumsum(), budget, side="right")
    chosen = data.episode_numbers[np.sort(order[:count])]
    return data.take(chosen, np.minimum(data.logged.lengths[chosen], longest))
