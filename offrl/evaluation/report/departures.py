"""The policy at the log's own steps: where it would act otherwise, and whether its quantiles fit what followed."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from offrl.data.dataset import Dataset
from offrl.evaluation.logs import batches
from offrl.evaluation.online.calibration import Calibration, calibrate
from offrl.policy.policy import Policy
from offrl.replay.transitions import Transitions
from offrl.training.presets import DISTRIBUTIONAL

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


def study(policy: Policy, data: Dataset) -> tuple[Departures, Calibration | None]:
    """A log has no returns of the policy's, so the quantiles meet each real reward plus the forecast after it."""
    plan, transitions = policy.architecture, Transitions(data.store, gamma=policy.gamma, window=policy.window)
    order = np.sort(np.random.default_rng(0).permutation(len(data))[:STEPS])
    chosen, advantages, quantiles, targets = [], [], [], []
    for index in batches(policy, order):
        batch, rows = transitions(index), torch.arange(len(index))
        now = policy.readout(batch.before)
        chosen.append(now.action)
        if plan.head is not None:
            advantages.append(now.q_values[rows, now.action] - now.q_values[rows, batch.action])
        if plan.head in DISTRIBUTIONAL:
            then = policy.readout(batch.after)
            quantiles.append(now.quantiles[rows, batch.action])
            discount = (batch.discount * ~batch.terminated)[:, None]
            targets.append(batch.reward[:, None] + discount * then.quantiles[rows, then.action])
    departures = Departures(
        labels=list(policy.schema.actions.titles),
        logged=data.store.actions[order],
        chosen=torch.cat(chosen).numpy(),
        advantage=torch.cat(advantages).numpy() if advantages else None,
    )
    if not quantiles:
        return departures, None
    basis = "each logged reward plus the forecast after it (a one-step check, which errors that add up can pass)"
    return departures, calibrate(torch.cat(quantiles).numpy(), torch.cat(targets).numpy(), plan.scale, basis)
