"""What is judged: a trained policy, a function or a column. Each gives chances of actions at the logged steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from offrl.evaluation.offline.points import Floats, Indices, Matrix, Points, chunks
from offrl.policy.policy import Policy
from offrl.replay.transitions import Transitions


class Choices(NamedTuple):
    chances: Matrix  # [N, A], by a model that did not learn from the step, where there is one.
    served: Matrix | None = None  # [N, A], by the served policy, where that differs.
    forecasts: Floats | None = None  # [2, M], the served policy's own values of its action and of the logged one.
    folds: int = 0
    values: Floats | None = None  # [M], the own values of the models in ``chances``, if they cannot flatter.


@dataclass(frozen=True, kw_only=True)
class Candidate:
    choose: Callable[[Points], Choices]
    window: int = 1
    uses_masks: bool = False
    trained_on: bool = False  # Whether it chooses for episodes that it learnt from.
    flattery: float = 0.0  # How far its value is raised by having been chosen among others on these episodes.


def trained(policy: Policy, folds: Sequence[tuple[Policy, Indices]] = (), *, trained_on: bool = False) -> Candidate:
    """Each of ``folds`` is a model, and the first rows of the episodes for which it chooses in the policy's place."""

    def choose(points: Points) -> Choices:
        served, forecasts = _ask(policy, points, np.arange(len(points.rows)))
        # Values that were learnt from these episodes, or at another discount, could flatter the policy.
        fair = not trained_on and points.gamma == policy.gamma
        chosen, values = served.copy(), forecasts[0].copy() if forecasts is not None and fair else None
        for model, first_rows in folds:
            at = np.flatnonzero(np.isin(points.store.first_rows, first_rows)[points.episodes])
            chosen[at], own = _ask(model, points, at)
            if values is not None and own is not None:
                values[at] = own[0]
        chosen, served = chosen[: points.acted], served[: points.acted]
        sure = np.eye(policy.num_actions, dtype=np.float32)
        return Choices(sure[chosen], sure[served] if (chosen != served).any() else None, forecasts, len(folds), values)

    return Candidate(choose=choose, window=policy.window, uses_masks=policy.uses_masks, trained_on=trained_on)


def given(chances: Callable[[Indices], Matrix]) -> Candidate:
    """From a function of ``[N]`` rows of the observations."""
    return Candidate(choose=lambda points: Choices(chances(points.rows[: points.acted])))


@torch.no_grad()
def _ask(policy: Policy, points: Points, at: Indices) -> tuple[Indices, Floats | None]:
    """The policy's actions at those points, and its values of them and of the logged ones."""
    readout, plan, store = policy.readout, policy.architecture, points.store
    transitions = Transitions(store, window=policy.window)
    inputs = policy.window * sum(field.states or math.prod(field.shape) for field in plan.fields)
    columns = torch.from_numpy(
        np.stack([points.rows, points.steps, np.pad(store.actions, (0, len(points.cut)))])[:, at]
    )
    chosen, forecasts = torch.empty(len(at), dtype=torch.int64), torch.empty(len(at), 2, dtype=torch.float64)
    for part in chunks(len(at), plan.members * (inputs + sum(plan.hidden) + plan.actions * plan.outputs)):
        row, step, logged = columns[:, part]
        seen = transitions.policy_input(row, step)
        features = readout.features(seen)
        chosen[part] = readout.rule.choose(readout.network, features, readout.allowed(seen))
        if plan.head is not None:
            forecasts[part] = readout.q_values(features).gather(1, torch.stack([chosen[part], logged], 1))
    return chosen.numpy(), None if plan.head is None else forecasts.T.numpy()
