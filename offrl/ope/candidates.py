"""What is judged: a trained policy, a function or a column. Each gives chances of actions at the logged steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from offrl.config.periods import DAYS
from offrl.config.risk import MEAN, Risk
from offrl.data.store import Floats, Indices, Matrix, Store
from offrl.ope.constants import FEW
from offrl.ope.rows import LogRows
from offrl.policy.policy import Policy


class Choices(NamedTuple):
    chances: Matrix  # [N, A], by a model that did not learn from the step, where there is one.
    served: Matrix | None = None  # [N, A], by the served policy, where that differs.
    forecasts: Floats | None = None  # [2, M], the served policy's own values of its action and of the logged one.
    folds: int = 0
    # [M] or [M, K], the own forecasts of the models in ``chances``, if they cannot flatter.
    values: Floats | None = None


@dataclass(frozen=True, kw_only=True)
class Candidate:
    choose: Callable[[LogRows], Choices]
    window: int = 1
    uses_masks: bool = False
    trained_on: bool = False  # Whether it chooses for episodes that it learnt from.
    selection_bias: float = 0.0  # How far its value is raised by having been chosen among others on these episodes.
    risk: Risk = MEAN  # What it is judged by.
    spread: float = 1.0  # The unit of a mean beside a chance.
    carries: bool = False  # Whether it acts on what its episode has earned, or on how far that has come.
    # From ``[R]`` of the log's rows to the ``[R, K]`` quantiles that it forecasts for its action, if it does.
    quantiles: Callable[[LogRows, Indices], Matrix] | None = None

    def needs_earned(self, store: Store) -> bool:
        """Whether the estimator's state must hold that."""
        return self.carries or (self.risk.kind != "mean" and bool(store.rewards[~store.terminated].any()))


def trained(policy: Policy, folds: Sequence[tuple[Policy, Indices]] = (), *, trained_on: bool = False) -> Candidate:
    """Each of ``folds`` is a model, and the first rows of the episodes for which it chooses in the policy's place."""

    def choose(log: LogRows) -> Choices:
        served, forecasts = _ask(policy, log, np.arange(len(log.rows)))
        # Values that were learnt from these episodes, or at another discount, could flatter the policy.
        fair = not trained_on and (log.gamma, log.store.period) == (policy.gamma, DAYS.get(policy.per))
        chosen, values = served.copy(), forecasts[0].copy() if forecasts is not None and fair else None
        for model, first_rows in folds:
            at = np.flatnonzero(log.of_episodes(first_rows))
            chosen[at], own = _ask(model, log, at)
            if values is not None and own is not None:
                values[at] = own[0]
        chosen, served = chosen[: log.acted], served[: log.acted]
        if values is not None and policy.risk.kind == "target" and policy.readout.has_ranges:
            values = np.column_stack(
                [values, _chance_terms(log, quantiles(log, np.arange(len(log.rows))), policy.risk)]
            )
        sure = np.eye(policy.num_actions, dtype=np.float32)
        return Choices(sure[chosen], sure[served] if (chosen != served).any() else None, forecasts, len(folds), values)

    @torch.no_grad()
    def quantiles(log: LogRows, at: Indices) -> Matrix:
        owners, found = np.zeros(len(log.rows), np.int64), np.empty((len(at), policy.architecture.outputs), np.float32)
        for place, (_, first_rows) in enumerate(folds, 1):
            owners[log.of_episodes(first_rows)] = place
        for place, model in enumerate([policy, *(x for x, _ in folds)]):
            if (own := owners[at] == place).any():
                found[own] = torch.cat([model.readout.taken(x) for _, x in model.batches(log.store, at[own], log)])
        return found

    return Candidate(
        choose=choose,
        window=policy.window,
        uses_masks=policy.uses_masks,
        trained_on=trained_on,
        risk=policy.risk,
        spread=policy.architecture.scale,
        carries=bool(policy.tracker.needed),
        quantiles=quantiles if policy.readout.has_ranges else None,
    )


def _chance_terms(log: LogRows, quantiles: Matrix, risk: Risk) -> Floats:
    """``[M, K]`` functions of the forecast chance of the target, for each part of an episode.

    That forecast errs by how open the outcome is and how few steps are left, which no smooth state follows.
    """
    chance = (log.earned[:, None] + log.decay[:, None] * quantiles >= risk.level).mean(1, keepdims=True)
    bands = np.maximum(1 - 4 * np.abs(chance - np.linspace(0, 1, 5)), 0)
    parts = np.eye(FEW)[FEW * np.searchsorted(np.sort(log.steps), log.steps) // len(log.steps)]
    return np.reshape(bands[:, :, None] * parts[:, None], (len(bands), -1))


def given(chances: Callable[[Indices], Matrix]) -> Candidate:
    """From a function of ``[N]`` rows of the observations."""
    return Candidate(choose=lambda log: Choices(chances(log.rows[: log.acted])))


@torch.no_grad()
def _ask(policy: Policy, log: LogRows, at: Indices) -> tuple[Indices, Floats | None]:
    """The policy's actions at those rows, and its values of them and of the logged ones."""
    readout, chosen, forecasts = policy.readout, np.empty(len(log.rows), np.int64), np.empty((len(log.rows), 2))
    logged = np.pad(log.store.actions, (0, len(log.cut)))
    for index, seen in policy.batches(log.store, at, log):
        features = readout.features(seen)
        chosen[index] = readout.rule.choose(readout.network, features, readout.allowed(seen)).numpy()
        if readout.forecasts:
            actions = np.stack([chosen[index], logged[index]], 1)
            forecasts[index] = np.take_along_axis(readout.q_values(features, seen).numpy(), actions, 1)
    return chosen[at], forecasts[at].T if readout.forecasts else None
