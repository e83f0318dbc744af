"""Acting step by step."""

import logging
from collections import deque
from typing import Any

import torch
from torch import Tensor

from offrl.policy.input_warnings import UNMASKED, input_warnings
from offrl.policy.observations import checked, checked_mask, leaves_of
from offrl.policy.readout import Readout
from offrl.replay.transitions import PolicyInput

logger = logging.getLogger(__name__)


class Actor:
    """Keeps the recent observations of one episode, for a policy that was trained with a window."""

    def __init__(self, readout: Readout) -> None:
        self._readout, self._answers = readout, readout.network.architecture.schema.actions.answers.tolist()
        self._said: set[str] = set()  # Each warning is given once, and not at every step.
        self._history: deque[list[Tensor]] = deque(maxlen=readout.network.architecture.window)

    def reset(self) -> None:
        """Forget the episode. Call this before each new one."""
        self._history.clear()

    def act(self, observation: Any, action_mask: Any = None) -> int:
        """The action for one observation, in the log's own numbering. ``action_mask`` is ``[A]``."""
        action: int = self._answers[int(self._readout.action(self._observe(observation, action_mask)))]
        return action

    def _observe(self, observation: Any, action_mask: Any) -> PolicyInput:
        architecture = self._readout.network.architecture
        given = zip(leaves_of(observation, architecture.fields), self._readout.fields, strict=True)
        leaves = [checked(leaf, field, ()) for leaf, field in given]
        mask = None if action_mask is None else checked_mask(action_mask, (architecture.actions,))[None]
        warnings = {"masks": UNMASKED} if mask is None and architecture.schema.masked else {}
        for leaf, field in zip(leaves, architecture.fields, strict=True):
            warnings |= input_warnings(field, leaf.numpy())
        for subject in warnings.keys() - self._said:
            logger.warning("%s", warnings[subject])
            self._said.add(subject)
        self._history.append(leaves)
        last = torch.tensor([len(self._history) - 1])
        return PolicyInput.at(map(torch.stack, zip(*self._history, strict=True)), last, last, architecture.window, mask)
