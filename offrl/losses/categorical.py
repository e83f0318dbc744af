"""The projection that keeps a categorical distribution on its support."""

import torch
from torch import Tensor


def project(values: Tensor, probabilities: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Share each atom's mass between its two neighbours on an even grid (Bellemare et al. 2017, eq. 7).

    ``values`` and ``probabilities`` are ``[B, N]``; so is the result, on ``N`` atoms from ``low`` to ``high``.
    """
    atoms = values.shape[1]
    place = (values.clamp(low, high) - low) * ((atoms - 1) / (high - low))
    below = place.long().clamp(0, atoms - 2)
    above = probabilities * (place - below)
    return torch.zeros_like(above).scatter_add(1, below, probabilities - above).scatter_add(1, below + 1, above)
