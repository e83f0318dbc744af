"""Acting step by step."""

import logging
import math
from collections import deque
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from offrl.errors import ConfigError
from offrl.policy.input_warnings import UNMASKED, input_warnings
from offrl.policy.observations import checked, checked_mask, checked_past, leaves_of
from offrl.policy.progress import Tracker
from offrl.replay.transitions import PolicyInput

logger = logging.getLogger(__name__)


class Actor:
    """Keeps the recent steps of one episode, and what it has earned, for a policy that needs them."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._progress, readout = tracker, tracker.assembled(1, {})[0], tracker.readout
        self._readout, self._answers = readout, readout.network.architecture.schema.actions.answers.tolist()
        self._said: set[str] = set()  # Each warning is given once, and not at every step.
        self._history: deque[list[Tensor]] = deque(maxlen=readout.network.architecture.window)
        self._outcomes: deque[list[float]] = deque(maxlen=readout.network.architecture.window)

    def reset(self) -> None:
        """Forget the episode. Call this before each new one."""
        self._history.clear()
        self._outcomes.clear()
        self._progress = self._tracker.assembled(1, {})[0]

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        *,
        reward: float | None = None,
        gap: float | timedelta | None = None,
        action: float | str | None = None,
        discount: float | None = None,
    ) -> int:
        """The action for one observation, in the log's own numbering. ``action_mask`` is ``[A]``.

        After an episode's first step, a policy with a history needs the last step's ``reward``, and the ``gap`` since
        it if the log had times. Give its ``action`` too, if another was taken than the one recommended.
        A policy with a risk needs the ``reward`` too, and the ``gap`` or the step's ``discount`` if the log had them.
        """
        gap = gap / timedelta(days=1) if isinstance(gap, timedelta) else gap
        progress = self._moved(reward, gap, discount) if self._outcomes else self._progress
        if (past := self._readout.network.architecture.past) and self._outcomes:
            if reward is None or (past.clock and gap is None):
                needed = "reward= and gap=, the time since it" if past.clock else "reward="
                raise ConfigError(
                    f"The policy looks back, so give the last step's {needed}. For a new episode, reset()."
                )
            taken = self._answers[int(self._outcomes[-1][0])] if action is None else action
            actions, padding = self._readout.network.architecture.schema.actions, torch.zeros(1, 2, dtype=torch.bool)
            taken = self._answers[actions.numbers_in([[taken]], "action is")[0]] if isinstance(taken, str) else taken
            self._outcomes[-1] = checked_past([[[taken, reward, gap or 0]]], padding, actions)[0, 0].tolist()
        chosen = int(self._readout.action(self._observe(observation, action_mask)._replace(progress=progress[None])))
        self._outcomes[-1][0], self._progress = chosen, progress
        answer: int = self._answers[chosen]
        return answer

    def _moved(self, reward: float | None, gap: float | None, discount: float | None) -> Tensor:
        tracker, timed = self._tracker, "discount" in self._tracker.needed
        asked = {
            "reward": (reward, "earned" in tracker.needed, -math.inf, math.inf),
            "gap": (gap, timed and tracker.per != "column", 0, math.inf),
            "discount": (discount, timed and tracker.per == "column", 0, 1),
        }
        for name, (value, needed, low, high) in asked.items():
            if needed and (value is None or not (math.isfinite(value) and low <= value <= high)):
                raise ConfigError(
                    f"The policy acts on a risk over the whole episode, so give the last step's {name}=; "
                    f"got {value!r}. For a new episode, reset()."
                )
        return tracker.after(self._progress, float(reward or 0), gap, discount) if tracker.needed else self._progress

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
        self._outcomes.append([0.0, 0.0, 0.0])
        last, stacked = torch.tensor([len(self._history) - 1]), map(torch.stack, zip(*self._history, strict=True))
        outcomes = torch.tensor(list(self._outcomes)) if architecture.past else None
        return PolicyInput.at(stacked, last, last, architecture.window, mask, outcomes)
