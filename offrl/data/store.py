"""The one form that every layout is read into: flat columns and episode offsets."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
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
    gaps: Floats | None = None  # [N], the time until the next step: days, or the units of a time that is no date.
    period: float | None = None  # In the same units, what gamma is for. None for a step.
    gammas: Floats | None = None  # [N], each step's own discount, in place of gamma.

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

    @cached_property
    def outcomes(self) -> Matrix:
        """``[R, 3]`` the action, the reward and the gap of the step in each row of the observations, or else zeros."""
        rows, gaps = self.rows, np.zeros(len(self.actions)) if self.gaps is None else np.nan_to_num(self.gaps)
        outcomes = np.zeros((len(next(iter(self.observations.values()))), 3), np.float32)
        outcomes[rows] = np.column_stack([self.actions, self.rewards, gaps])
        return outcomes

    def discounts(self, gamma: float) -> Floats:
        """``[N]`` how much less the next step counts, whether or not there is one."""
        if self.gammas is not None:
            return self.gammas
        if self.period is None or self.gaps is None:
            return np.full(len(self.actions), float(gamma))
        return np.asarray(float(gamma) ** (self.gaps / self.period))

    def progress(self, gamma: float) -> Floats:
        """``[R, 3]`` at each row of the observations: the step, the discounted rewards so far, and the discount."""
        discounts, steps, rows = self.discounts(gamma), self.steps, self.rows
        decay = decays(discounts, steps)
        totals, span = decay * self.rewards, 1
        while len(index := np.flatnonzero(steps >= span)):  # Each pass doubles the rewards summed.
            totals[index] += totals[index - span]
            span *= 2
        found, going = np.tile([0.0, 0.0, 1.0], (len(next(iter(self.observations.values()))) + 1, 1)), ~self.terminated
        found[rows[going] + 1] = np.column_stack([steps + 1, totals, decay * discounts])[going]
        found[self.first_rows] = 0, 0, 1
        return found[:-1]

    def usual_discount(self, gamma: float) -> float:
        """That of an average step."""
        return gamma if self.gammas is None and self.period is None else float(self.discounts(gamma).mean())

    def returns_to_go(self, discounts: Floats, after_cut: Callable[[Floats, Floats], float]) -> Floats:
        """``[N]`` returns from each transition, with those ``[N]`` discounts.

        ``after_cut`` gives the value at which cut-off episodes go on, from the sums and from its weight in each.
        """
        total, carried = self.rewards.astype(np.float64), discounts * ~self.terminated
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
            gaps=None if self.gaps is None else self.gaps[index],
            gammas=None if self.gammas is None else self.gammas[index],
            offsets=np.concatenate([[0], np.cumsum(lengths)]),
            first_rows=self.first_rows[episodes],
        )


def decays(discounts: Floats, steps: Indices) -> Floats:
    """``[N]`` products of the discounts of each episode's earlier ``steps``."""
    if len(discounts) and not np.ptp(discounts):
        return np.asarray(discounts[0] ** steps.astype(np.float64))
    products, span = np.where(steps > 0, np.roll(discounts, 1), 1), 1
    while len(index := np.flatnonzero(steps > span)):  # Each pass doubles the steps covered.
        products[index] *= products[index - span]
        span *= 2
    return products


def highest_return(rewards: NDArray[Any], terminated: Flags, discounts: Floats, longest: float = math.inf) -> float:
    """The most that any sequence of these steps can return, if those that are not discounted are at most so many."""
    last, step = (float(rewards[rows].max(initial=-math.inf)) for rows in (terminated, ~terminated))
    going = discounts[~terminated]
    discount = float(going.max(initial=0) if step > 0 else going.min(initial=1))
    if discount < 1:
        return max(last, step / (1 - discount))
    return (
        max(last, (step * longest if step else 0) + max(last, 0)) if step >= 0 or longest < math.inf else max(last, 0)
    )


def spread(starts: Indices, lengths: Indices) -> Indices:
    """The ranges with those starts and lengths, end to end."""
    shifts: Indices = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    shifts += np.arange(len(shifts))
    return shifts
