"""Many models as one: their weights in one block of memory, and the gradient of them all."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from offrl.config.options import Plan
from offrl.replay.augment import Augment
from offrl.replay.sampler import Draw, Sampler, Source, refilled, tensors
from offrl.runtime.kernels.ops import training_step
from offrl.runtime.kernels.reference import Adam

ALIGNMENT = 16  # Values. Matrix products are fastest on aligned weights.


class FlatWeights:
    """Makes both networks' parameters views of ``state``, so that one kernel can update them all.

    Attributes:
        state: ``[4, P]``: the weights, the target's, and Adam's two moments.
        count: The number of updates so far, as a scalar on the same device.
    """

    def __init__(self, online: nn.Module, target: nn.Module) -> None:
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


class Trainable(Protocol):
    """What a step needs of one model. The objective gives a batch's loss and its terms, and has an ``online`` part."""

    plan: Plan
    objective: Any
    weights: FlatWeights
    totals: Tensor  # The sum of each of the objective's terms, since it was last zeroed.
    adam: Adam
    source: Source
    augment: Augment | None
    stocks: bool  # Whether each step needs a stock.
    noise: int  # The uniform numbers that it needs for a batch.


class Population(nn.Module):
    """``M`` learners of one shape. Calling it gives ``[M, P + T]``: each one's flat gradient, then its loss terms.

    It maps the first learner's objective over the tensors of them all, so no layer or head knows of it.
    The learners' weights, counts and totals become views of its own.

    Args:
        example: What the sampler draws. A call takes the tensors of such a draw.
        sampler: If it is given, a call takes a batch's number instead.
    """

    zeros: Tensor

    def __init__(self, learners: Sequence[Trainable], example: Draw, sampler: Sampler | None) -> None:
        super().__init__()
        self.objective, self.example, self.sampler = learners[0].objective, example, sampler
        self.state = torch.stack([learner.weights.state for learner in learners])
        self.count = learners[0].weights.count.clone()
        self.totals = torch.stack([learner.totals for learner in learners])
        for learner, state, totals in zip(learners, self.state, self.totals, strict=True):
            learner.weights.move_to(state, self.count)
            learner.totals = totals
        self.register_buffer("zeros", self.state.new_zeros(len(learners), ALIGNMENT))
        # By its name in the objective, each tensor in which the members differ, with an axis for them in front.
        self.names: list[str] = []
        self.stacked = nn.ParameterList()
        if len(learners) > 1:
            self._stack([dict(chain(x.objective.named_parameters(), x.objective.named_buffers())) for x in learners])

    def _stack(self, members: list[dict[str, Tensor]]) -> None:
        for name, first in members[0].items():
            if isinstance(first, nn.Parameter):  # Each member's lies at the same place in its row of the state.
                stack = first.detach().as_strided((len(members), *first.shape), (self.state.stride(0), *first.stride()))
            elif all(torch.equal(first, member[name]) for member in members):
                continue
            else:
                stack = torch.stack([member[name] for member in members])
            self.names.append(name)
            self.stacked.append(nn.Parameter(stack, first.requires_grad))

    def forward(self, *arguments: Tensor) -> Tensor:
        draw = tensors(self.sampler(*arguments)) if self.sampler else arguments
        with torch.enable_grad(), training_step():
            if self.names:
                loss, terms = torch.vmap(self._member)(list(self.stacked), *draw)
            else:
                loss, terms = self.objective.forward(*refilled(self.example, (x[0] for x in draw)))
            parameters = trainable(self.stacked if self.names else self.objective.online)
            gradients = torch.autograd.grad(loss, parameters, torch.ones_like(loss), materialize_grads=True)
        parts = []
        for gradient in gradients:
            parts.append(gradient.reshape(len(self.zeros), -1))
            if short := padding(parts[-1].shape[1]):
                parts.append(self.zeros[:, :short])
        return torch.cat([*parts, terms.view(len(self.zeros), -1)], 1)

    def _member(self, own: list[Tensor], *draw: Tensor) -> tuple[Tensor, Tensor]:
        named = dict(zip(self.names, own, strict=True))
        loss, terms = torch.func.functional_call(self.objective, named, refilled(self.example, draw))
        return loss, terms
