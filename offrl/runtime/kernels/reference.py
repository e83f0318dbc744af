"""Plain torch forms of every kernel: what the fast ones are tested against, and the fallback."""

from typing import NamedTuple

import torch
from torch import Tensor

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8  # Adam's.
NORM_EPSILON = 1e-5


class Adam(NamedTuple):
    """Adam with decoupled weight decay, at a rate that falls linearly to 0 over ``steps``."""

    lr: float
    steps: int
    polyak: float  # How far the target moves towards the weights at each update.
    weight_decay: float = 0.0


def dense(x: Tensor, weight: Tensor, bias: Tensor, norm: bool, relu: bool) -> Tensor:
    """``[E, B, K]``, ``[E, K, N]`` and ``[E, 1, N]`` give ``[E, B, N]``, then layer norm and ReLU if asked."""
    x = torch.baddbmm(bias, x, weight)
    if norm:
        x = torch.layer_norm(x, x.shape[-1:], eps=NORM_EPSILON)
    return x.relu_() if relu else x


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


def picked_linear(features: Tensor, weight: Tensor, bias: Tensor, action: Tensor) -> Tensor:
    """``[E, B, H]``, ``[E, A, N, H]``, ``[E, A, N]`` and ``[E, B]`` give ``[E, B, N]``: each row's own action."""
    index = torch.arange(len(action))[:, None], action
    return torch.einsum("ebh,ebnh->ebn", features, weight[index]) + bias[index]


def adam(state: Tensor, gradient: Tensor, count: Tensor, settings: Tensor) -> None:
    """One update of ``M`` members, in place.

    Args:
        state: ``[M, 4, P]``: the weights, the target's, and the first and second moments.
        gradient: ``[M, P]``. Any further columns are ignored.
        count: A scalar, the number of updates made before this one.
        settings: ``[M, 4]``, each member's ``Adam``.
    """
    weights, target, first, second = state.unbind(1)
    gradient = gradient[:, : state.shape[2]]
    lr, steps, polyak, weight_decay = settings.to(state.dtype).T[..., None]
    first.lerp_(gradient, 1 - BETA1)
    second.lerp_(gradient * gradient, 1 - BETA2)
    mean = first / (1 - BETA1 ** (count + 1))
    spread = (second / (1 - BETA2 ** (count + 1))).sqrt()
    weights -= lr * (1 - count / steps) * (mean / (spread + EPSILON) + weight_decay * weights)
    target.lerp_(weights, polyak)
