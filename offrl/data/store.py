"""The one form that every layout is read into: flat columns and episode offsets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offrl.schema import Key


@dataclass(frozen=True, kw_only=True, eq=False)
class Store:
    """``N`` usable transitions in ``E`` episodes, over ``R`` rows of observations.

    Step ``t`` of episode ``e`` is transition ``offsets[e] + t``. Its observation is in row
    ``first_rows[e] + t`` and its next observation in the row after. After a termination that row
    means nothing, and may lie past the end. Every episode here has at least one transition.
    """

    observations: dict[Key, NDArray[Any]]  # [R, ...], C order, native bytes; may be memory-mapped.
    action_masks: NDArray[np.bool_] | None  # [R, A], true where allowed; all true where not logged.
    actions: NDArray[np.int64]  # [N], numbered from 0.
    rewards: NDArray[np.float32]  # [N]
    terminated: NDArray[np.bool_]  # [N], true only on an episode's last transition.
    action_probs: NDArray[np.float32] | None  # [N]
    offsets: NDArray[np.int64]  # [E + 1]
    first_rows: NDArray[np.int64]  # [E]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """``[E]`` transitions in each episode."""
        return np.diff(self.offsets)

    @property
    def episodes(self) -> NDArray[np.int64]:
        """``[N]`` each transition's episode."""
        return np.repeat(np.arange(len(self.first_rows)), self.lengths)

    @property
    def steps(self) -> NDArray[np.int64]:
        """``[N]`` each transition's place in its episode."""
        return np.arange(len(self.actions)) - np.repeat(self.offsets[:-1], self.lengths)

    @property
    def rows(self) -> NDArray[np.int64]:
        """``[N]`` the row of each transition's observation."""
        return spread(self.first_rows, self.lengths)

    def take(self, episodes: NDArray[np.int64], lengths: NDArray[np.int64]) -> "Store":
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


def spread(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The ranges with those starts and lengths, end to end."""
    shifts: NDArray[np.int64] = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return np.arange(len(shifts)) + shifts
