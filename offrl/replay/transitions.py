"""Transitions by index, with windows and n-step returns that stay inside their episode."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from offrl.data.store import Indices, Store
from offrl.replay.views import WIDE_UNSIGNED, ViewRequirement, rolling_window


class PolicyInput(NamedTuple):
    """What a policy sees before it acts."""

    observation: tuple[Tensor, ...]  # Raw leaves, [B, ...] or with a window [B, W, ...].
    padding_mask: Tensor | None  # [B, W], true before the episode's start.
    action_mask: Tensor | None  # [B, A], true where allowed.
    past: Tensor | None = None  # [B, W - 1, 3], the earlier steps as ``Store.outcomes`` has them.
    progress: Tensor | None = None  # [B, 3], as ``Store.progress`` has it.

    @classmethod
    def at(
        cls,
        leaves: Iterable[Tensor],
        rows: Tensor,
        steps: Tensor,
        window: int,
        mask: Tensor | None,
        outcomes: Tensor | None,
    ) -> Self:
        """The windows that end at ``[B]`` ``rows`` of the leaves, each at that one of its episode's ``steps``."""
        view = ViewRequirement(window - 1)
        windows, paddings = zip(*(view.apply_at(x, rows, steps) for x in leaves), strict=True)
        past = None if outcomes is None else view.apply_at(outcomes, rows, steps)[0][:, :-1]
        return cls(tuple(x.double() if x.dtype in WIDE_UNSIGNED else x for x in windows), paddings[0], mask, past)

    @property
    def present(self) -> tuple[Tensor, ...]:
        """The leaves at the present step, as ``[B, ...]``."""
        return self.observation if self.padding_mask is None else tuple(x[:, -1] for x in self.observation)

    def rows(self, index: Tensor | slice) -> "PolicyInput":
        return PolicyInput(
            tuple(x[index] for x in self.observation), *(None if x is None else x[index] for x in self[1:])
        )


class Batch(NamedTuple):
    """``reward + discount * V(after)`` is the n-step target, without its second term where ``terminated``."""

    before: PolicyInput
    action: Tensor  # [B]
    reward: Tensor  # [B], the discounted sum of up to n rewards.
    discount: Tensor  # [B], the product of those steps' discounts.
    terminated: Tensor  # [B]
    after: PolicyInput
    cost: Tensor | None = None  # [B], summed and scaled as the reward is.
    permitted: Tensor | None = None  # [B, A], what the policy may choose before, if the log could choose more.
    chance: Tensor | None = None  # [B, 4]: two uniform numbers to draw a stock with, the step, and the next step.


class Transitions(nn.Module):
    """A store as tensors. It is a module so that ``to`` moves it and a compiler sees its columns as inputs."""

    links: Tensor  # [N, 5]: row, step, next row, next step and action. One gather fetches all five.
    returns: Tensor  # [N, 3]: reward, discount and terminated. Float64, so that a large centre cancels exactly.
    masks: Tensor | None
    permitted: Tensor | None
    costs: Tensor | None
    outcomes: Tensor | None

    def __init__(
        self,
        store: Store,
        *,
        gamma: float = 1.0,
        n_step: int = 1,
        window: int = 1,
        history: bool = False,
        permitted: NDArray[np.bool_] | None = None,
        costs: NDArray[np.float64] | None = None,
    ) -> None:
        """``permitted`` is ``[R, A]``: what the policy may choose, if that is less than the behaviour policy could.

        It replaces only the next step's mask, so a logged action that it forbids is still valued and cloned.
        """
        super().__init__()
        rows, steps = store.rows, store.steps
        span = np.minimum(np.repeat(store.lengths, store.lengths) - steps, n_step)
        if permitted is not None:  # A return stops short of a later action that the policy could not take.
            index, stops = np.arange(len(rows)), np.append(np.flatnonzero(~permitted[rows, store.actions]), len(rows))
            span = np.minimum(span, stops[np.searchsorted(stops, index, "right")] - index)
        terminated = store.terminated[np.arange(len(rows)) + span - 1]
        # After a termination there may be no row to read, and any valid one will do.
        ahead = np.where(terminated, 0, span)
        links = np.stack([rows, steps, rows + ahead, steps + ahead, store.actions], 1)
        summed = partial(_sums, discounts=torch.tensor(store.discounts(gamma)), span=torch.from_numpy(span))
        returns = np.stack([*summed(torch.tensor(store.rewards)), terminated], 1)
        self.register_buffer("links", torch.from_numpy(links))
        self.register_buffer("returns", torch.from_numpy(returns))
        self.register_buffer("costs", None if costs is None else summed(torch.tensor(costs))[0])
        self.register_buffer("outcomes", torch.from_numpy(store.outcomes) if history else None)
        self.window = window
        for name, masks in {"masks": store.action_masks, "permitted": permitted}.items():
            self.register_buffer(name, None if masks is None else _usable(masks))
        self.leaves = [f"leaf{index}" for index in range(len(store.observations))]
        for name, leaf in zip(self.leaves, store.observations.values(), strict=True):
            self.register_buffer(name, _share(leaf))

    def __len__(self) -> int:
        return len(self.links)

    def forward(self, index: Tensor, center: Tensor | float = 0.0, scale: Tensor | float = 1.0) -> Batch:
        """The ``[B]`` transitions at ``index``, with rewards whose returns are ``(return - center) / scale``."""
        row, step, next_row, next_step, action = self.links.index_select(0, index).T.contiguous()
        reward, discount, terminated = self.returns.index_select(0, index).T.contiguous()
        before, after = self._input(row, step), self._input(next_row, next_step)
        permitted = None
        if self.permitted is not None:
            permitted = self.permitted.index_select(0, row)
            after = after._replace(action_mask=self.permitted.index_select(0, next_row))
        reward = (reward - center * (1 - discount * (1 - terminated))) / scale
        cost = None if self.costs is None else (self.costs.index_select(0, index) / scale).float()
        return Batch(before, action, reward.float(), discount.float(), terminated > 0, after, cost, permitted)

    def _input(self, row: Tensor, step: Tensor) -> PolicyInput:
        """The windows that end at ``[B]`` observation rows, each at that ``step`` of its episode."""
        mask = None if self.masks is None else self.masks.index_select(0, row)
        return PolicyInput.at(
            (getattr(self, name) for name in self.leaves), row, step, self.window, mask, self.outcomes
        )


def logged_inputs(store: Store, rows: Indices, steps: Indices, window: int, *, history: bool = False) -> PolicyInput:
    """What a policy saw at ``[B]`` rows of the observations, each at that one of its episode's ``steps``."""
    mask = None if store.action_masks is None else _usable(store.action_masks[rows])
    leaves = map(_share, store.observations.values())
    outcomes = torch.from_numpy(store.outcomes) if history else None
    return PolicyInput.at(leaves, torch.from_numpy(rows), torch.from_numpy(steps), window, mask, outcomes)


def _usable(masks: NDArray[np.bool_]) -> Tensor:
    """A row that allows nothing tells us nothing, and the choice there must still be an action."""
    return _share(masks | ~masks.any(1, keepdims=True))


def _sums(rewards: Tensor, discounts: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
    """``[N]`` discounted sums of the ``span`` rewards that start at each transition, and the discounts after them."""
    size = int(span.max())
    ahead, later = (rolling_window(nn.functional.pad(x, (0, size - 1))[None], size)[0] for x in (rewards, discounts))
    total, decay = torch.zeros_like(discounts), torch.ones_like(discounts)
    for k in range(size):
        total += decay * ahead[:, k] * (k < span)
        decay *= torch.where(k < span, later[:, k], 1)
    return total, decay


def _share(array: NDArray[Any]) -> Tensor:
    with warnings.catch_warnings():  # A memory-mapped column is read-only, and is only read.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)
