"""Rollouts of parallel environments, as transitions and as minibatches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from tensordict import TensorDict


def transition_view(rollout: TensorDict, flatten: bool = False) -> TensorDict:
    """Drop the last slot of ``[envs, T + 1]``, which holds the final observation and otherwise padding.

    Every key is kept, and a ``value`` gains ``next_value``: the same column one step on.

    Returns:
        ``[envs, T]`` sharing memory with ``rollout``, or ``[envs * T]`` if ``flatten``, which may copy.
    """
    if rollout.ndim != 2 or rollout.shape[1] < 1:
        raise ValueError(f"rollout must have the batch size [envs, T + 1], got {list(rollout.shape)}")
    view = rollout[:, :-1].copy()  # Shallow: it only frees the view from a lock on the rollout.
    if (value := rollout.get("value", None)) is not None:
        view["next_value"] = value[:, 1:]
    return view.flatten(0, 1) if flatten else view


def iterate_minibatches(
    rollout: TensorDict,
    batch_size: int,
    device: torch.device | str | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Iterator[TensorDict]:
    """Every row once, shuffled, in batches of ``batch_size`` and a shorter last one.

    All batch axes are merged, so ``[envs, T]`` has ``envs * T`` rows. Only a batch moves to ``device``.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    if not rollout.ndim:
        raise ValueError("rollout must have a batch size, such as [rows] or [envs, T], got []")
    rows = rollout.flatten() if rollout.ndim > 1 else rollout
    order = torch.randperm(len(rows), generator=generator, device=generator.device if generator else "cpu")
    order = order.cpu()  # Indices on the host reach leaves on any device.
    batches = (rows[order[start : start + batch_size]] for start in range(0, len(rows), batch_size))
    return batches if device is None else (batch.to(device) for batch in batches)
