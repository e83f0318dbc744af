"""The policy at the log's own steps: where it would act otherwise, and what it expects of an episode."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from offrl.config.presets import DISTRIBUTIONAL
from offrl.data.dataset import Dataset
from offrl.ope.tails import LEVELS
from offrl.policy.policy import Policy

STEPS = 10_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Departures:
    """At ``B`` steps of the log. Actions are numbered from 0."""

    labels: list[str]  # [A]
    logged: NDArray[np.int64]  # [B]
    chosen: NDArray[np.int64]  # [B]
    advantage: NDArray[np.float32] | None  # [B], the policy's own forecast of what its action gains.

    def commonest(self, count: int) -> list[tuple[str, str, float, float | None]]:
        """Changes of action: from, to, their share of the steps and their mean advantage."""
        pairs = np.stack([self.logged, self.chosen], 1)
        distinct, counts = np.unique(pairs[self.logged != self.chosen], axis=0, return_counts=True)
        changes = []
        for old, new in distinct[np.argsort(-counts, kind="stable")[:count]]:
            steps = (self.logged == old) & (self.chosen == new)
            advantage = None if self.advantage is None else float(self.advantage[steps].mean())
            changes.append((self.labels[old], self.labels[new], float(steps.mean()), advantage))
        return changes


def departures_of(policy: Policy, data: Dataset) -> Departures:
    order, chosen, advantages = _some(np.arange(len(data))), [], []
    for index, given in policy.batches(data.store, order):
        now, rows = policy.readout(given), torch.arange(len(index))
        chosen.append(now.action)
        if now.q_values is not None:
            advantages.append(now.q_values[rows, now.action] - now.q_values[rows, data.store.actions[index]])
    return Departures(
        labels=list(policy.schema.actions.titles),
        logged=data.store.actions[order],
        chosen=torch.cat(chosen).numpy(),
        advantage=torch.cat(advantages).numpy() if advantages else None,
    )


def own_returns(policy: Policy, data: Dataset) -> list[float] | None:
    """Quantiles of a whole episode's return, as the policy forecasts it from the log's starts."""
    if policy.architecture.head not in DISTRIBUTIONAL:
        return None
    forecasts = []
    for index, given in policy.batches(data.store, _some(data.store.offsets[:-1])):
        now = policy.readout(given)
        forecasts.append(now.quantiles[torch.arange(len(index)), now.action])
    return list(map(float, np.quantile(torch.cat(forecasts).numpy(), LEVELS, method="inverted_cdf")))


def _some(steps: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng(0).permutation(steps)[:STEPS])
