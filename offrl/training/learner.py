"""The networks, sampler and optimiser of one run, put together, with the state that resumes them."""

import copy

from torch import Tensor, nn

from offrl.data.store import Store
from offrl.errors import ConfigError
from offrl.kernels.reference import Adam
from offrl.models.network import Architecture, Network
from offrl.replay.sampler import Sampler
from offrl.replay.transitions import Transitions
from offrl.training.hardware import free_bytes
from offrl.training.objective import Objective
from offrl.training.plan import Plan
from offrl.training.planning import plan_augment, plan_rule
from offrl.training.scales import fit_scalers
from offrl.training.step import Step
from offrl.training.weights import Weights
from offrl.training.world import World

# The share of a GPU's free memory that a log may take.
RESIDENT_SHARE = 0.6


class Learner:
    """Draws its first weights from torch's global generator."""

    def __init__(
        self, plan: Plan, architecture: Architecture, store: Store, world: World, encoder: nn.Module | None = None
    ) -> None:
        self.plan, self.world = plan, world
        try:
            online = Network(architecture, copy.deepcopy(encoder)).train()
        except (RuntimeError, TypeError, ValueError) as error:
            if encoder is None:
                raise
            shapes = ", ".join(str(list(field.shape)) for field in architecture.fields)
            raise ConfigError(f"The encoder fails on a batch of observations of shape {shapes}: {error}") from error
        fit_scalers(online.encoder, store)
        target = copy.deepcopy(online.to(world.device))
        self.weights = Weights(online, target)
        self.objective = Objective(
            online,
            target,
            plan_rule(plan),
            kappa=plan.kappa,
            cql_weight=plan.cql_weight,
            bfloat16=plan.precision == "bfloat16",
        )
        units = {"center": architecture.center, "scale": architecture.scale}
        self.sampler = Sampler(
            Transitions(store, gamma=plan.gamma, n_step=plan.n_step, window=plan.window, **units),
            batch_size=plan.batch_size,
            seed=plan.seed,
            noise=online.head.draws if online.head else 0,
            augment=plan_augment(plan, architecture),
            rank=world.rank,
            ranks=world.size,
        )

    def step(self, *, capture: bool = True) -> Step:
        """Prepare the update. Load any saved state first."""
        plan, world = self.plan, self.world
        size = sum(column.nbytes for column in self.sampler.buffers())
        if world.device.type == "cuda" and size < RESIDENT_SHARE * free_bytes(world.device):
            self.sampler.to(world.device)
        return Step(
            self.objective,
            self.weights,
            self.sampler,
            Adam(plan.lr, plan.steps, plan.polyak, plan.weight_decay),
            compile=plan.compile,
            capture=capture,
            share=world.average if world.size > 1 else None,
        )

    def snapshot(self) -> Network:
        """A copy of the online network on the CPU."""
        return copy.deepcopy(self.objective.online).cpu()

    def state(self) -> dict[str, Tensor]:
        """Views of all that an update reads and changes, by name."""
        online = self.objective.online.state_dict(prefix="online.")
        _, target, first, second = self.weights.state
        return {**online, "target": target, "adam.first": first, "adam.second": second, "count": self.weights.count}
