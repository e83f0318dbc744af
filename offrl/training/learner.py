"""The networks, sampler and optimiser of one run, put together, with the state that resumes them."""

import copy

from torch import Tensor, nn

from offrl.data.store import Store
from offrl.errors import ConfigError
from offrl.kernels.reference import Adam
from offrl.models.network import Architecture, Network
from offrl.replay.sampler import Sampler
from offrl.replay.transitions import Transitions
from offrl.training.config import Config
from offrl.training.hardware import free_bytes
from offrl.training.objective import Objective
from offrl.training.planning import plan_augment, plan_rule
from offrl.training.scales import fit_scalers
from offrl.training.step import Step
from offrl.training.weights import Weights
from offrl.training.world import World

# The share of a GPU's free memory that a log may take.
RESIDENT_SHARE = 0.6


class Learner:
    """Draws its first weights from torch's global generator. ``config`` must be resolved."""

    def __init__(
        self, config: Config, plan: Architecture, store: Store, world: World, encoder: nn.Module | None = None
    ) -> None:
        assert config.batch_size is not None
        self.config, self.world = config, world
        try:
            online = Network(plan, copy.deepcopy(encoder)).train()
        except (RuntimeError, TypeError, ValueError) as error:
            if encoder is None:
                raise
            shapes = ", ".join(str(list(field.shape)) for field in plan.fields)
            raise ConfigError(f"The encoder fails on a batch of observations of shape {shapes}: {error}") from error
        fit_scalers(online.encoder, store)
        target = copy.deepcopy(online.to(world.device))
        self.weights = Weights(online, target)
        self.objective = Objective(
            online,
            target,
            plan_rule(config),
            kappa=config.kappa or 0.0,
            cql_weight=config.cql_weight,
            bfloat16=config.precision == "bfloat16",
        )
        self.sampler = Sampler(
            Transitions(
                store,
                gamma=config.gamma,
                n_step=config.n_step,
                window=config.window,
                center=plan.center,
                scale=plan.scale,
            ),
            batch_size=config.batch_size,
            seed=config.seed,
            noise=online.head.draws if online.head else 0,
            augment=plan_augment(config, plan),
            rank=world.rank,
            ranks=world.size,
        )

    def step(self, *, capture: bool = True) -> Step:
        """Prepare the update. Load any saved state first."""
        config, world = self.config, self.world
        assert config.steps is not None and config.polyak is not None
        size = sum(column.nbytes for column in self.sampler.buffers())
        if world.device.type == "cuda" and size < RESIDENT_SHARE * free_bytes(world.device):
            self.sampler.to(world.device)
        return Step(
            self.objective,
            self.weights,
            self.sampler,
            Adam(config.lr, config.steps, config.polyak, config.weight_decay),
            compile=bool(config.compile),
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
        return {
            **online,
            "target": target,
            "adam.first": first,
            "adam.second": second,
            "count": self.weights.count,
        }
