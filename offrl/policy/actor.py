"""Acting step by step."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from offrl.policy.observations import checked, checked_mask, leaves_of
from offrl.policy.readout import Readout
from offrl.replay.transitions import PolicyInput


class Actor:
    """Keeps the recent observations of one episode, for a policy that was trained with a window."""

    def __init__(self, readout: Readout, action_base: int) -> None:
        self._readout, self._action_base = readout, action_base
        self._history: deque[list[Tensor]] = deque(maxlen=readout.network.architecture.window)

    def reset(self) -> None:
        """Forget the episode. Call this before each new one."""
        self._history.clear()

    def act(self, observation: Any, action_mask: Any = None) -> int:
        """The action for one observation, in the log's own numbering. ``action_mask`` is ``[A]``."""
        return int(self._readout.action(self._observe(observation, action_mask))) + self._action_base

    def _observe(self, observation: Any, action_mask: Any) -> PolicyInput:
        architecture = self._readout.network.architecture
        given = zip(leaves_of(observation, architecture.fields), architecture.fields, strict=True)
        leaves = [checked(leaf, field, ()) for leaf, field in given]
        mask = None if action_mask is None else checked_mask(action_mask, (architecture.actions,))[None]
        self._history.append(leaves)
        last = torch.tensor([len(self._history) - 1])
        return PolicyInput.at(map(torch.stack, zip(*self._history, strict=True)), last, last, architecture.window, mask)
