"""How a return distribution is valued: by its mean, or by the mean of its worst share."""

import torch
from torch import Tensor


def cvar(quantiles: Tensor, level: float) -> Tensor:
    """The mean of the lowest ``level`` of ``[..., N]`` equally likely, ascending values.

    The quantile that straddles the level counts for the part of it that lies below.
    """
    count = quantiles.shape[-1]
    share = level * count
    weights = (share - torch.arange(float(count), device=quantiles.device)).clamp(0, 1) / share
    return (quantiles * weights).sum(-1)
