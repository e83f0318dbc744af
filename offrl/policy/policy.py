"""A trained policy, for raw observations."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offrl.data.columns import is_frame
from offrl.errors import ConfigError, DatasetError
from offrl.policy.actor import Actor
from offrl.policy.observations import checked, checked_mask, leaves_of, mask_in, unpadded, with_index
from offrl.policy.oddities import UNMASKED, warn_of_oddities
from offrl.policy.readout import Readout
from offrl.replay.transitions import PolicyInput

logger = logging.getLogger(__name__)

CHUNK_VALUES = 2**22


class Policy:
    """What ``train`` and ``load_policy`` return.

    Observations are a batch ``[B, ...]``, or a dict, tuple or TensorDict of batches. A policy with a
    window takes ``[B, W, ...]``, oldest first, and a ``[B, W]`` ``padding_mask`` that is true before the
    episode's start, or the two together as a padded view gives them; its ``actor`` keeps both. A data
    frame's columns are matched by name. Tensors are answered with tensors, and all else with NumPy arrays.

    Attributes:
        num_actions: The length of every ``A`` axis.
        action_base: The log's number for the first action.
        action_names: The log's names for the actions, if it has any.
        feature_names: The columns of an observation in order, if the log named them.
        window: How many steps the policy sees.
        gamma: The discount of its values.
        uses_masks: Whether it was trained with action masks.
    """

    def __init__(self, readout: Readout, *, gamma: float) -> None:
        self.readout, self.gamma = readout.eval().requires_grad_(False), gamma
        self.architecture = readout.network.architecture
        self.schema = schema = self.architecture.schema
        self.num_actions, self.window, self.uses_masks = schema.actions.count, self.architecture.window, schema.masked
        self.action_base, self.action_names = schema.actions.base, schema.actions.names
        self.feature_names = schema.feature_names

    def predict(self, observations: Any, action_mask: Any = None, *, padding_mask: Any = None) -> Any:
        """``[B]`` actions in the log's own numbering. ``action_mask`` is ``[B, A]``, true where allowed."""
        return self._answer(self._labelled, observations, padding_mask, action_mask, acts=True)

    def decide(self, frame: Any, action_mask: Any = None) -> Any:
        """For a pandas or Polars frame of raw rows, one of the same kind and index with the decisions.

        It has the action's columns, under the log's names and with its labels, and the decision's expected return
        as ``value``. Features and masks are found by name, and other columns are ignored.
        """
        if not is_frame(frame):
            raise DatasetError(f"decide takes a data frame, got {type(frame).__name__}. For arrays, use predict.")
        if self.window > 1:
            raise ConfigError(
                f"The policy looks back over {self.window} rows, so one row is not enough. "
                "Use `offrl predict`, which follows each episode, or policy.actor()."
            )
        frame = frame.collect() if hasattr(type(frame), "collect") else frame
        rows = with_index(frame)
        if action_mask is None:
            action_mask = mask_in(rows, dict(self.schema.pins).get("action_mask", ""))
        answers = self._answer(self._valued, rows, None, action_mask, acts=True)
        columns = {name: labels[answers[:, 0].astype(int)] for name, labels in self.schema.actions.by_column().items()}
        if self.readout.network.head is not None:
            columns["expected_value" if "value" in columns else "value"] = answers[:, 1]
        if hasattr(type(frame), "iloc"):
            return type(frame)(columns, index=frame.index)
        return type(frame)({name: x.tolist() if x.dtype == object else x for name, x in columns.items()})

    def q_values(self, observations: Any, *, padding_mask: Any = None) -> Any:
        """``[B, A]`` expected returns."""
        return self._values(self.readout.q_values, observations, padding_mask)

    def quantiles(self, observations: Any, *, padding_mask: Any = None) -> Any:
        """``[B, A, N]`` quantiles of the return, ascending, at the levels ``(i + 0.5) / N``."""
        return self._values(self.readout.quantiles, observations, padding_mask)

    def actor(self) -> Actor:
        """An actor for one episode at a time."""
        return Actor(self.readout)

    def _labelled(self, given: PolicyInput) -> Tensor:
        return torch.from_numpy(self.schema.actions.answers)[self.readout.action(given)]

    def _valued(self, given: PolicyInput) -> Tensor:
        """``[B, 2]``: each row's action, and its value if there is one."""
        features = self.readout.features(given)
        action = self.readout.rule.choose(self.readout.network, features, self.readout.allowed(given))[:, None]
        value = action if self.readout.network.head is None else self.readout.q_values(features).gather(1, action)
        return torch.cat([action.float(), value.float()], 1)

    def _values(self, read: Callable[[Tensor], Tensor], observations: Any, padding_mask: Any) -> Any:
        if self.readout.network.head is None:
            raise ConfigError("A bc policy only clones the log and has no values. Train another algo for them.")
        return self._answer(lambda batch: read(self.readout.features(batch)), observations, padding_mask, None)

    def _answer(
        self,
        read: Callable[[PolicyInput], Tensor],
        observations: Any,
        padding_mask: Any,
        action_mask: Any,
        acts: bool = False,
    ) -> Any:
        plan = self.architecture
        given = leaves_of(observations, plan.fields)
        given, padding_mask = unpadded(given, padding_mask)
        leading: tuple[str | int, ...] = ("B",) if self.window == 1 else ("B", self.window)
        advice = "For one observation at a time, use policy.actor()."
        leaves = [checked(leaf, field, leading, advice) for leaf, field in zip(given, plan.fields, strict=True)]
        rows = len(leaves[0])
        if any(len(leaf) != rows for leaf in leaves):
            raise DatasetError(f"The observation's parts have {[len(leaf) for leaf in leaves]} rows.")
        padding = self._padding(padding_mask, rows)
        mask = None if action_mask is None else checked_mask(action_mask, (rows, self.num_actions))
        if acts:
            self.readout.bans.checked(PolicyInput(tuple(leaves), padding, mask), "row {:,} (counting from 0)".format)
        if acts and mask is None and self.uses_masks:
            logger.warning(UNMASKED)
        for leaf, values in zip(plan.fields, leaves, strict=True):
            warn_of_oddities(leaf, (values if padding is None else values[~padding]).numpy())
        # In chunks, so that a whole log can be passed at once.
        inputs = self.window * sum(math.prod(field.shape) for field in plan.fields)
        size = max(CHUNK_VALUES // (plan.members * (inputs + sum(plan.hidden) + plan.actions * plan.outputs)), 1)
        answers = []
        for start in range(0, max(rows, 1), size):
            masks = [None if x is None else x[start : start + size] for x in (padding, mask)]
            answers.append(read(PolicyInput(tuple(leaf[start : start + size] for leaf in leaves), *masks)))
        answer = torch.cat(answers)
        return answer.to(given[0].device) if isinstance(given[0], Tensor) else answer.numpy()

    def _padding(self, padding: Tensor | None, rows: int) -> Tensor | None:
        if padding is None:
            return None if self.window == 1 else torch.zeros(rows, self.window, dtype=torch.bool)
        if self.window == 1 or padding.shape != (rows, self.window):
            raise DatasetError(
                f"padding_mask has shape {list(padding.shape)}; it must be [B, W] and goes with a window "
                f"above 1. Here B is {rows} and the window is {self.window}."
            )
        return padding
