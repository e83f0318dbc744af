"""Acting step by step."""

from typing import Any

import torch
from torch import Tensor

from offrl.policy.observations import checked, checked_mask, leaves_of
from offrl.policy.readout import Readout
from offrl.replay.transitions import PolicyInput
from offrl.replay.views import PaddedRollingWindow


class Actor:
    """Keeps the recent observations of one episode, for a policy that was trained with a window."""

    def __init__(self, readout: Readout, action_base: int) -> None:
        self._readout, self._action_base = readout, action_base
        self._history: list[Tensor] = []  # For each leaf, [1, T, ...] with T at most the window.

    def reset(self) -> None:
        """Forget the episode. Call this before each new one."""
        self._history = []

    def act(self, observation: Any, action_mask: Any = None) -> int:
        """The action for one observation, in the log's own numbering. ``action_mask`` is ``[A]``."""
        return int(self._readout.action(self._observe(observation, action_mask))) + self._action_base

    def _observe(self, observation: Any, action_mask: Any) -> PolicyInput:
        plan = self._readout.network.architecture
        given = zip(leaves_of(observation, plan.fields), plan.fields, strict=True)
        leaves = [checked(leaf, field, ())[None] for leaf, field in given]
        mask = None if action_mask is None else checked_mask(action_mask, (plan.actions,))[None]
        if plan.window == 1:
            return PolicyInput(tuple(leaves), None, mask)
        past = self._history or [leaf[:, None][:, :0] for leaf in leaves]
        pairs = zip(past, leaves, strict=True)
        self._history = [torch.cat([old[:, 1 - plan.window :], new[:, None]], 1) for old, new in pairs]
        windows = [PaddedRollingWindow.apply_last(leaf, plan.window) for leaf in self._history]
        return PolicyInput(tuple(window["inputs"] for window in windows), windows[0]["padding_mask"], mask)
