"""All that an update changes, in one block of memory."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from offrl.models.network import Network

ALIGNMENT = 16  # Values. Matrix products are fastest on aligned weights.


class Weights:
    """Makes both networks' parameters views of ``state``, so that one kernel can update them all.

    Attributes:
        state: ``[4, P]``: the weights, the target's, and Adam's two moments.
        count: The number of updates so far, as a scalar on the same device.
    """

    def __init__(self, online: Network, target: Network) -> None:
        self.parameters = trainable(online)
        sizes = [p.numel() + -p.numel() % ALIGNMENT for p in self.parameters]
        self.state = self.parameters[0].new_zeros(4, sum(sizes))
        self.count = torch.zeros((), dtype=torch.int64, device=self.state.device)
        for network, row in zip((online, target), self.state, strict=False):
            for parameter, place in zip(trainable(network), row.split(sizes), strict=True):
                parameter.data = place[: parameter.numel()].view_as(parameter).copy_(parameter.detach())
        target.requires_grad_(False).eval()
        # One set of statistics serves both, such as those of a custom encoder's batch norm.
        for source, module in zip(online.modules(), target.modules(), strict=True):
            for name, buffer in source.named_buffers(recurse=False):
                setattr(module, name, buffer)


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Gradients in the order and at the alignment of ``Weights.state``."""
    parts = []
    for tensor in tensors:
        part, short = tensor.flatten(), -tensor.numel() % ALIGNMENT
        parts.append(nn.functional.pad(part, (0, short)) if short else part)
    return torch.cat(parts)
