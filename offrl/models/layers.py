"""Layers with a leading ensemble axis ``E``: all members run in one batched product."""

import torch
from torch import Tensor, nn

from offrl.runtime.kernels.ops import dense


def uniform(*shape: int, bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class Linear(nn.Module):
    """``[E or 1, B, inputs]`` to ``[E, B, outputs]``."""

    def __init__(self, members: int, inputs: int, outputs: int, *, gain: float = 1.0) -> None:
        super().__init__()
        self.members, self.layer_norm, self.relu = members, False, False
        self.weight = uniform(members, inputs, outputs, bound=gain * inputs**-0.5)
        self.bias = uniform(members, 1, outputs, bound=gain * inputs**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return dense(x.expand(self.members, -1, -1), self.weight, self.bias, norm=self.layer_norm, relu=self.relu)


class Dense(Linear):
    """A hidden layer: linear, normalised over its units if asked, then ReLU."""

    def __init__(self, members: int, inputs: int, outputs: int, *, layer_norm: bool) -> None:
        super().__init__(members, inputs, outputs)
        self.layer_norm, self.relu = layer_norm, True


class GRU(nn.Module):
    """``[E, B, W, size]`` to the last state, ``[E, B, size]``. Padded steps leave the state as it is."""

    def __init__(self, members: int, size: int) -> None:
        super().__init__()
        self.from_input = Linear(members, size, 3 * size)
        self.from_state = Linear(members, size, 3 * size)

    def forward(self, x: Tensor, padding_mask: Tensor) -> Tensor:
        gates = self.from_input(x.flatten(1, 2)).unflatten(1, x.shape[1:3])
        state = torch.zeros_like(x[:, :, 0])
        for gate, padded in zip(gates.unbind(2), padding_mask.unbind(1), strict=True):
            (reset, keep, new), remembered = gate.chunk(3, -1), self.from_state(state).chunk(3, -1)
            candidate = (new + (reset + remembered[0]).sigmoid() * remembered[2]).tanh()
            updated = candidate + (keep + remembered[1]).sigmoid() * (state - candidate)
            state = torch.where(padded[:, None], state, updated)
        return state
