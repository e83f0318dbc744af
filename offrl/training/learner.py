"""One model in training: its networks, its objective and its rows, with the state that resumes it."""

import copy

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from offrl.config.options import Plan
from offrl.data.store import Store, spread
from offrl.errors import ConfigError
from offrl.models.network import Architecture, Network
from offrl.models.transfer import carry
from offrl.replay.sampler import Source
from offrl.runtime.kernels.reference import Adam
from offrl.runtime.weights import FlatWeights
from offrl.training.architecture import plan_augment, plan_rule
from offrl.training.lookup import TableLearner
from offrl.training.objective import Objective
from offrl.training.scales import fit_scalers


class Learner:
    """Learns from those ``episodes`` of the store, and sees no other. It seeds torch's global generator.

    Its weights are carried over from ``start``, if that is given.

    Attributes:
        totals: The sum of each of the objective's terms, since it was last zeroed.
    """

    def __init__(
        self,
        plan: Plan,
        architecture: Architecture,
        store: Store,
        episodes: NDArray[np.int64],
        device: torch.device,
        encoder: nn.Module | None = None,
        start: Network | None = None,
    ) -> None:
        self.plan, self.architecture = plan, architecture
        torch.manual_seed(plan.seed)
        try:
            online = Network(architecture, copy.deepcopy(encoder)).train()
        except (RuntimeError, TypeError, ValueError) as error:
            if encoder is None:
                raise
            shapes = ", ".join(str(list(field.shape)) for field in architecture.fields)
            raise ConfigError(f"The encoder fails on a batch of observations of shape {shapes}: {error}") from error
        if start is not None:
            carry(start, online)
        lengths = store.lengths[episodes]
        fit_scalers(online.encoder, store.take(episodes, lengths))
        rows = spread(store.offsets[episodes], lengths).astype(np.int32)
        self.source = Source(plan.seed, rows, architecture.center, architecture.scale)
        self.augment = plan_augment(plan, architecture)
        self.adam = Adam(plan.lr, plan.steps, plan.polyak, plan.weight_decay)
        target = copy.deepcopy(online.to(device))
        self.weights = FlatWeights(online, target)
        self.objective = Objective(
            online,
            target,
            plan_rule(plan).to(device),
            kappa=plan.kappa,
            cql_weight=plan.cql_weight,
            cloning_weight=plan.cloning_weight,
            lasso=plan.lasso,
            lapse=plan.lapse,
            emphasis=plan.emphasis,
            price=plan.price,
            bfloat16=plan.precision == "bfloat16",
        )
        self.names = self.objective.names
        self.totals = torch.zeros(len(self.names), device=device)

    def is_finite(self) -> bool:
        return bool(self.totals.isfinite().all() and self.weights.state.isfinite().all())

    def snapshot(self) -> Network:
        """A copy of the online network on the CPU."""
        return copy.deepcopy(self.objective.online).cpu()

    def state(self) -> dict[str, Tensor]:
        """Views of all that an update reads and changes, by name."""
        _, target, first, second = self.weights.state
        adam = {"adam.first": first, "adam.second": second, "count": self.weights.count}
        return {**self.objective.online.state_dict(prefix="online."), "target": target, **adam, "totals": self.totals}


AnyLearner = Learner | TableLearner
