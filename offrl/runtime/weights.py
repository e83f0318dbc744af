"""All that an update changes, in one block of memory."""

import torch
from torch import Tensor, nn

from offrl.models.network import Network

ALIGNMENT = 16  # Values. Matrix products are fastest on aligned weights.


class FlatWeights:
    """Makes both networks' parameters views of ``state``, so that one kernel can update them all.

    Attributes:
        state: ``[4, P]``: the weights, the target's, and Adam's two moments.
        count: The number of updates so far, as a scalar on the same device.
    """

    def __init__(self, online: Network, target: Network) -> None:
        self._parameters = trainable(online), trainable(target)
        parts = [nn.functional.pad(p.detach().flatten(), (0, padding(p.numel()))) for p in self._parameters[0]]
        self._sizes = list(map(len, parts))
        self.state = parts[0].new_zeros(4, sum(self._sizes))
        self.state[:2] = torch.cat(parts)
        self.move_to(self.state, torch.zeros((), dtype=torch.int64, device=self.state.device))
        target.requires_grad_(False).eval()
        # One set of statistics serves both, such as those of a custom encoder's batch norm.
        for source, module in zip(online.modules(), target.modules(), strict=True):
            for name, buffer in source.named_buffers(recurse=False):
                setattr(module, name, buffer)

    def move_to(self, state: Tensor, count: Tensor) -> None:
        """Live in these tensors from now on, such as a row of a population's. They must hold the right values."""
        self.state, self.count = state, count
        for parameters, row in zip(self._parameters, state, strict=False):
            for parameter, place in zip(parameters, row.split(self._sizes), strict=True):
                parameter.data = place[: parameter.numel()].view(parameter.shape)


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def padding(size: int) -> int:
    """The unused values that follow a parameter of this size in ``FlatWeights.state``."""
    return -size % ALIGNMENT
