"""The policy at the log's own steps: where it would act otherwise, and what it expects of an episode."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from offrl.data.dataset import Dataset
from offrl.ope.tails import LEVELS
from offrl.policy.policy import Policy

STEPS, CHANGES = 10_000, 8  # The most that are looked at, and the most that are listed.


class Departures(NamedTuple):
    steps: int  # Those of the log that were looked at.
    changed: int  # Those of them at which the policy would act otherwise.
    # Changes of action: from, to, their share of the steps, and the policy's own forecast of what they gain.
    commonest: list[tuple[str, str, float, float | None]]


def departures_of(policy: Policy, data: Dataset) -> Departures:
    order, titles, actions, values = _some(np.arange(len(data))), policy.schema.actions.titles, [], []
    for _, given in policy.batches(data.store, order):
        now = policy.readout(given)
        actions.append(now.action)
        values += [] if now.q_values is None else [now.q_values]
    logged, chosen = data.store.actions[order], torch.cat(actions).numpy()
    q_values = torch.cat(values).numpy() if values else None
    changes, commonest = Counter(sorted(pair for pair in zip(logged, chosen, strict=True) if pair[0] != pair[1])), []
    for (old, new), count in changes.most_common(CHANGES):
        steps = (logged == old) & (chosen == new)
        advantage = None if q_values is None else float((q_values[steps, new] - q_values[steps, old]).mean())
        commonest.append((titles[old], titles[new], count / len(order), advantage))
    return Departures(len(order), changes.total(), commonest)


def own_returns(policy: Policy, data: Dataset) -> list[float] | None:
    """Quantiles of a whole episode's return, as the policy forecasts it from the log's starts."""
    if not policy.readout.has_ranges:
        return None
    forecasts = [policy.readout.taken(given) for _, given in policy.batches(data.store, _some(data.store.offsets[:-1]))]
    return list(map(float, np.quantile(torch.cat(forecasts).numpy(), LEVELS, method="inverted_cdf")))


def _some(steps: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng(0).permutation(steps)[:STEPS])
