"""Plain torch forms of every kernel: what the fast ones are tested against, and the fallback."""

from typing import NamedTuple

import torch
from torch import Tensor


class Adam(NamedTuple):
    """Adam with decoupled weight decay, at a rate that falls linearly to 0 over ``steps``."""

    lr: float
    steps: int
    polyak: float  # How far the target moves towards the weights at each update.
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8


def quantile_huber(quantiles: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> Tensor:
    """``[B, N]``, ``[B, M]`` and ``[B or 1, N]`` give ``[B]`` losses (Dabney et al. 2018, eq. 10)."""
    error = targets[:, :, None] - quantiles[:, None, :]  # [B, M, N]
    weight = torch.where(error < 0, 1 - taus[:, None, :], taus[:, None, :])
    if kappa == 0:
        return (weight * error.abs()).sum(2).mean(1)
    clipped = error.clamp(-kappa, kappa)
    return (weight * clipped * (error - clipped / 2)).sum(2).mean(1)


def quantile_huber_gradient(quantiles: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> Tensor:
    """The ``[B, N]`` gradient of each row's ``quantile_huber`` in its quantiles."""
    error = targets[:, :, None] - quantiles[:, None, :]
    weight = torch.where(error < 0, 1 - taus[:, None, :], taus[:, None, :])
    return -(weight * (error.clamp(-kappa, kappa) if kappa else error.sign())).mean(1)


def picked_linear(features: Tensor, weight: Tensor, action: Tensor) -> Tensor:
    """``[B, H]``, ``[A, N, H]`` and ``[B]`` give ``[B, N]``: each row through its action's matrix."""
    return torch.einsum("bh,bnh->bn", features, weight[action])


def adam(state: Tensor, gradient: Tensor, count: Tensor, settings: Adam) -> None:
    """One update, in place. ``state`` is ``[4, P]``: weights, target, first and second moments.

    ``count`` is a scalar, the number of updates made before this one.
    """
    weights, target, first, second = state
    rate = settings.lr * (1 - count / settings.steps)
    first.lerp_(gradient, 1 - settings.beta1)
    second.lerp_(gradient * gradient, 1 - settings.beta2)
    mean = first / (1 - settings.beta1 ** (count + 1))
    spread = (second / (1 - settings.beta2 ** (count + 1))).sqrt()
    weights -= rate * (mean / (spread + settings.epsilon) + settings.weight_decay * weights)
    target.lerp_(weights, settings.polyak)
