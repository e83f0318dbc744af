"""Distributions to losses. ``B`` is batch, ``A`` actions, ``N`` quantiles and ``M`` target samples."""

import torch
from torch import Tensor

from offrl.runtime.kernels.ops import quantile_huber

__all__ = [
    "compute_huber_loss",
    "compute_quantile_huber_loss",
    "compute_quantile_loss",
    "compute_reduce",
    "pick_quantile_value_by_action",
    "pick_value_by_action",
]


def compute_huber_loss(y: Tensor, target: Tensor, beta: float = 1.0) -> Tensor:
    """Elementwise, with ``d = target - y``: ``d² / 2`` below ``beta``, else ``beta (|d| - beta / 2)``.

    The two have the same number of axes, and an axis of size 1 broadcasts.
    """
    if not beta >= 0:
        raise ValueError(f"beta must not be negative, got {beta}")
    if y.ndim != target.ndim and y.ndim and target.ndim:
        raise ValueError(f"y and target must have as many axes, got {list(y.shape)} and {list(target.shape)}")
    if beta > 0 and y.shape == target.shape and y.dtype == target.dtype and y.is_floating_point():
        return torch.nn.functional.huber_loss(y, target, reduction="none", delta=beta)
    error = target - y
    clipped = error.clamp(-beta, beta)
    return clipped * (error - clipped / 2)


def compute_quantile_huber_loss(y: Tensor, target: Tensor, taus: Tensor, *, kappa: float = 1.0) -> Tensor:
    """Quantile Huber loss (Dabney et al. 2018, eq. 10), not divided by ``kappa``.

    Args:
        y: ``[B, 1, N]`` predicted quantiles.
        target: ``[B, M, 1]`` samples of the target. They get no gradient.
        taus: ``[B or 1, 1, N]`` level of each predicted quantile.
        kappa: The error at which the penalty turns from quadratic to linear; 0 is the plain quantile loss.

    Returns:
        ``[B]`` losses, summed over ``N`` and averaged over ``M``.
    """
    if y.ndim == target.ndim == 3 and y.shape[1] > 1 and y.shape[2] == target.shape[1] == 1:
        raise ValueError(
            f"y must have shape [B, 1, N] and target [B, M, 1], got {list(y.shape)} and {list(target.shape)}. "
            "Swap their last two axes: pass y.mT and target.mT, with taus as [B or 1, 1, N]."
        )
    expect("y", y, "[B, 1, N]", (None, 1, None))
    rows, _, width = y.shape
    expect("target", target, "[B, M, 1]", (rows, None, 1))
    expect("taus", taus, "[B or 1, 1, N]", (rows, 1, width), (1, 1, width))
    if not kappa >= 0:
        raise ValueError(f"kappa must not be negative, got {kappa}")
    if not target.shape[1]:
        raise ValueError("target must hold at least one sample per row, got none")
    return quantile_huber(y.squeeze(1), target.squeeze(2), taus.squeeze(1), kappa)


def compute_quantile_loss(
    quantiles: Tensor,
    rewards: Tensor,
    target: Tensor,
    terminals: Tensor,
    taus: Tensor,
    gamma: float | Tensor,
    *,
    kappa: float = 1.0,
) -> Tensor:
    """The quantile Huber loss against ``rewards + gamma * target * (1 - terminals)``.

    Args:
        quantiles: ``[B, N]`` predicted quantiles.
        rewards: ``[B]`` or ``[B, 1]``.
        target: ``[B, M]`` samples of the next state's return. A terminal row's may be infinite.
        terminals: ``[B]`` or ``[B, 1]`` flags, bool or numeric.
        taus: ``[B or 1, N]`` level of each predicted quantile.
        gamma: One discount, or one per row.
        kappa: As in ``compute_quantile_huber_loss``.

    Returns:
        ``[B]`` losses.
    """
    expect("quantiles", quantiles, "[B, N]", (None, None))
    rows, width = quantiles.shape
    expect("taus", taus, "[B or 1, N]", (rows, width), (1, width))
    expect("target", target, "[B, M]", (rows, None))
    samples = bellman_target(rewards, target, terminals, gamma)
    return compute_quantile_huber_loss(quantiles.unsqueeze(1), samples.unsqueeze(2), taus.unsqueeze(1), kappa=kappa)


def compute_reduce(value: Tensor, reduction_type: str) -> Tensor:
    """``"mean"``, ``"sum"``, or ``"none"``, which gives the column ``[-1, 1]``."""
    if reduction_type == "mean":
        return value.mean()
    if reduction_type == "sum":
        return value.sum()
    if reduction_type == "none":
        return value.reshape(-1, 1)
    raise ValueError(f"reduction_type must be 'mean', 'sum' or 'none', got {reduction_type!r}")


def bellman_target(rewards: Tensor, target: Tensor, terminals: Tensor, gamma: float | Tensor) -> Tensor:
    """``[B, M]`` samples of ``rewards + gamma * target * (1 - terminals)``, without a gradient."""
    rows = target.shape[0]
    terminals = column("terminals", terminals, rows)
    if isinstance(gamma, Tensor) and gamma.ndim:
        gamma = column("gamma", gamma, rows)
    future = gamma * target.detach()
    if terminals.is_floating_point():
        future = future * (1 - terminals)
    # Selected, since zero times an infinite target is NaN.
    future = torch.where(terminals if terminals.dtype == torch.bool else terminals == 1, 0, future)
    return (column("rewards", rewards, rows) + future).detach()


def pick_value_by_action(values: Tensor, action: Tensor, keepdim: bool = False) -> Tensor:
    """``[B, A]`` values and ``[B]`` or ``[B, 1]`` actions give ``[B]``, or ``[B, 1]``."""
    expect("values", values, "[B, A]", (None, None))
    picked = values.gather(1, column("action", action, values.shape[0]).long())
    return picked if keepdim else picked.squeeze(1)


def pick_quantile_value_by_action(values: Tensor, action: Tensor, keepdim: bool = False) -> Tensor:
    """``[B, A, N]`` quantiles and ``[B]`` or ``[B, 1]`` actions give ``[B, N]``, or ``[B, 1, N]``."""
    expect("values", values, "[B, A, N]", (None, None, None))
    index = column("action", action, values.shape[0]).long().unsqueeze(2)
    picked = values.gather(1, index.expand(-1, 1, values.shape[2]))
    return picked if keepdim else picked.squeeze(1)


def project(values: Tensor, probabilities: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Share each atom's mass between its two neighbours on an even grid (Bellemare et al. 2017, eq. 7).

    ``values`` and ``probabilities`` are ``[B, N]``; so is the result, on ``N`` atoms from ``low`` to ``high``.
    """
    atoms = values.shape[1]
    place = (values.clamp(low, high) - low) * ((atoms - 1) / (high - low))
    below = place.long().clamp(0, atoms - 2)
    above = probabilities * (place - below)
    return torch.zeros_like(above).scatter_add(1, below, probabilities - above).scatter_add(1, below + 1, above)


def expect(name: str, tensor: Tensor, form: str, *shapes: tuple[int | None, ...]) -> None:
    """Raise unless ``tensor`` has one of ``shapes``, in which None is any size."""
    found = tensor.shape
    for shape in shapes:
        if len(shape) == len(found) and all(a is None or a == b for a, b in zip(shape, found, strict=True)):
            return
    sizes = " or ".join("[" + ", ".join("any" if n is None else str(n) for n in shape) + "]" for shape in shapes)
    raise ValueError(f"{name} must have shape {form}, here {sizes}; got {list(found)}")


def column(name: str, tensor: Tensor, rows: int) -> Tensor:
    """One value per row, given as ``[B]`` or ``[B, 1]``, as ``[B, 1]``."""
    expect(name, tensor, "[B] or [B, 1]", (rows,), (rows, 1))
    return tensor.reshape(rows, 1)
