"""The one form that every layout is read into: flat columns and episode offsets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offrl.data.schema import Key

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
Matrix = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True, eq=False)
class Store:
    """``N`` usable transitions in ``E`` episodes, over ``R`` rows of observations.

    Step ``t`` of episode ``e`` is transition ``offsets[e] + t``. Its observation is in row
    ``first_rows[e] + t`` and its next observation in the row after. After a termination that row
    means nothing, and may lie past the end. Every episode here has at least one transition.
    """

    observations: dict[Key, NDArray[Any]]  # [R, ...], C order, native bytes; may be memory-mapped.
    action_masks: NDArray[np.bool_] | None  # [R, A], true where allowed; all true where not logged.
    actions: Indices  # [N], numbered from 0.
    rewards: NDArray[np.float32]  # [N]
    terminated: NDArray[np.bool_]  # [N], true only on an episode's last transition.
    action_probs: NDArray[np.float32] | None  # [N]
    offsets: Indices  # [E + 1]
    first_rows: Indices  # [E]

    @property
    def lengths(self) -> Indices:
        """``[E]`` transitions in each episode."""
        return np.diff(self.offsets)

    @property
    def episodes(self) -> Indices:
        """``[N]`` each transition's episode."""
        return np.repeat(np.arange(len(self.first_rows)), self.lengths)

    @property
    def steps(self) -> Indices:
        """``[N]`` each transition's place in its episode."""
        return np.arange(len(self.actions)) - np.repeat(self.offsets[:-1], self.lengths)

    @property
    def rows(self) -> Indices:
        """``[N]`` the row of each transition's observation."""
        return spread(self.first_rows, self.lengths)

    @property
    def num_episodes(self) -> int:
        return len(self.first_rows)

    def returns_to_go(self, gamma: float, after_cut: Callable[[Floats, Floats], float]) -> Floats:
        """``[N]`` discounted returns from each transition.

        ``after_cut`` gives the value at which cut-off episodes go on, from the sums and from its weight in each.
        """
        total, carried = self.rewards.astype(np.float64), gamma * ~self.terminated * 1.0
        left, span = np.repeat(self.lengths, self.lengths) - self.steps, 1
        while len(index := np.flatnonzero(left > span)):  # Each pass doubles the rewards summed.
            total[index] += carried[index] * total[index + span]
            carried[index] *= carried[index + span]
            span *= 2
        return np.asarray(total + carried * after_cut(total, carried))

    def take(self, episodes: Indices, lengths: Indices) -> "Store":
        """The first ``lengths`` steps of those episodes, over the same observations and masks."""
        index = spread(self.offsets[episodes], lengths)
        return replace(
            self,
            actions=self.actions[index],
            rewards=self.rewards[index],
            terminated=self.terminated[index],
            action_probs=None if self.action_probs is None else self.action_probs[index],
            offsets=np.concatenate([[0], np.cumsum(lengths)]),
            first_rows=self.first_rows[episodes],
        )


def spread(starts: Indices, lengths: Indices) -> Indices:
    """The ranges with those starts and lengths, end to end."""
    shifts: Indices = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return np.arange(len(shifts)) + shifts
