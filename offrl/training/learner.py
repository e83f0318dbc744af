"""One network in training: its objective, its optimiser and its rows, with the state that resumes it."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from offrl.config.options import Plan
from offrl.data.store import Floats, Indices, Store, spread
from offrl.models.layers import grid
from offrl.models.model import Model, Network
from offrl.policy.rule import plan_rule
from offrl.replay.augment import board_augment
from offrl.replay.sampler import Source, resampled
from offrl.replay.transitions import Transitions
from offrl.runtime.kernels.reference import Adam
from offrl.runtime.population import FlatWeights
from offrl.runtime.processes import ProcessGroup
from offrl.runtime.step import Step
from offrl.training.objective import Objective
from offrl.training.prospects import prospects, some_starts

# Weights times rows of a batch, below which one model gains too little from a second thread.
THREADED_WORK = 2**26
COPIES = 4  # Of a weighted step on average, in the list that batches are drawn from.
# The options that reach a step only as the values of tensors, or not at all.
OWN_OPTIONS = (
    *("seed", "split_seed", "holdout", "folds", "steps", "lr", "polyak", "weight_decay"),
    *(
        "cql_weight",
        "behavior_weight",
        "pessimism",
        "risk",
        "risk_weight",
        "cloning_weight",
        "lapse",
        "lasso",
        "price",
        "tune",
    ),
    "adjust",
)


class Learner:
    """Trains ``online`` on those ``episodes`` of the store, and sees no other. It draws steps by their ``weights``."""

    def __init__(
        self,
        plan: Plan,
        online: Network,
        store: Store,
        episodes: Indices,
        device: torch.device,
        weights: Floats | None = None,
    ) -> None:
        self.plan, self.architecture, lengths = plan, online.architecture, store.lengths[episodes]
        online.train().encoder.fit(store.take(episodes, lengths))
        rows = spread(store.offsets[episodes], lengths)
        rows = rows if weights is None else resampled(rows, weights, COPIES * len(rows))
        self.source = Source(plan.seed, rows.astype(np.int32), self.architecture.center, self.architecture.scale)
        self.augment = board_augment(self.architecture.schema, plan.channels) if plan.augment else None
        self.stocks, self._starts = bool(self.architecture.utility), some_starts(store, episodes, self.architecture)
        self.noise = online.head.draws if online.head else 0
        self.adam = Adam(plan.lr, plan.steps, plan.polyak, plan.weight_decay)
        target = copy.deepcopy(online.to(device))
        self.weights = FlatWeights(online, target)
        self.objective = Objective(online, target, plan_rule(plan, online).to(device), plan)
        self.names = self.objective.names
        self.totals = torch.zeros(len(self.names), device=device)

    @staticmethod
    def step(learners: Sequence["Learner"], transitions: Transitions, processes: ProcessGroup) -> Step:
        return Step(learners, transitions, processes)

    @property
    def shape(self) -> Hashable:
        """Equal for learners that can share a step: their layers, batches and terms are alike."""
        plan, sizes = self.plan, self.architecture
        shared = tuple(value for name, value in vars(plan).items() if name not in OWN_OPTIONS)
        terms = plan.cql_weight > 0, plan.pessimism > 0, plan.lasso > 0, plan.risk == "mean"
        # Of a column's encoding, only whether it has knots shows in the shapes.
        leaves = [(replace(x, encodings=()), *(bool(each.knots) for each in x.encodings)) for x in sizes.fields]
        unscaled = replace(sizes, center=0, scale=1, support=(0, 0), limits=(0, 0), cost=sizes.cost and (0, 1))
        return shared, terms, *leaves, replace(unscaled, schema=replace(sizes.schema, leaves=()))

    @property
    def is_large(self) -> bool:
        """Whether it gains from several threads."""
        images = any(x.grid_axis is not None and min(grid(x)[1:3]) >= 20 for x in self.architecture.fields)
        large = images or self.plan.encoder == "custom"
        return large or self.architecture.count_weights() * self.plan.batch_size >= THREADED_WORK

    def is_finite(self) -> bool:
        return bool(self.totals.isfinite().all() and self.weights.state.isfinite().all())

    def snapshot(self) -> Model:
        """A copy of the online network on the CPU."""
        model = copy.deepcopy(self.objective.online).cpu()
        if self._starts:
            model.prospects = prospects(model.eval(), plan_rule(self.plan, model), self._starts)
        return model

    def state(self) -> dict[str, Tensor]:
        """Views of all that an update reads and changes, by name."""
        _, target, first, second = self.weights.state
        adam = {"adam.first": first, "adam.second": second, "count": self.weights.count}
        if self._starts and self.weights.count:
            self.objective.online.prospects.copy_(self.snapshot().prospects)
        return {**self.objective.online.state_dict(prefix="online."), "target": target, **adam, "totals": self.totals}
