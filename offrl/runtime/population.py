"""Many models as one: which can share a step, and the gradient of them all."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from offrl.config.options import Plan
from offrl.models.network import Architecture
from offrl.replay.sampler import Draw, Sampler, refilled, tensors
from offrl.runtime.kernels.ops import training_step
from offrl.runtime.weights import ALIGNMENT, padding, trainable
from offrl.training.learner import Learner

# The options that reach a step only as the values of tensors, or not at all.
OWN_OPTIONS = (
    *("seed", "split_seed", "holdout", "folds", "steps", "lr", "polyak", "weight_decay"),
    *("cql_weight", "behavior_weight", "pessimism", "risk", "cloning_weight", "lapse", "lasso", "price", "tune"),
)


def step_shape(plan: Plan, architecture: Architecture) -> Hashable:
    """Equal for models that can share a step: their layers, batches and terms are alike."""
    shared = tuple(value for name, value in vars(plan).items() if name not in OWN_OPTIONS)
    terms = plan.cql_weight > 0, plan.pessimism > 0, plan.lasso > 0, plan.risk == "mean"
    # Of a column's encoding, only whether it has knots shows in the shapes.
    leaves = [(replace(x, encodings=()), *(bool(each.knots) for each in x.encodings)) for x in architecture.fields]
    schema = replace(architecture.schema, leaves=())
    return (
        shared,
        terms,
        *leaves,
        replace(architecture, schema=schema, center=0, scale=1, support=(0, 0), limits=(0, 0)),
    )


class Population(nn.Module):
    """``M`` learners of one shape. Calling it gives ``[M, P + T]``: each one's flat gradient, then its loss terms.

    It maps the first learner's objective over the tensors of them all, so no layer or head knows of it.
    The learners' weights, counts and totals become views of its own.

    Args:
        example: What the sampler draws. A call takes the tensors of such a draw.
        sampler: If it is given, a call takes a batch's number instead.
    """

    zeros: Tensor

    def __init__(self, learners: Sequence[Learner], example: Draw, sampler: Sampler | None) -> None:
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
