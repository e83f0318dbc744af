"""A log as the transitions that a plan learns from."""

from collections.abc import Callable
from functools import cache

from offrl.config.limit import Limit
from offrl.config.options import Plan
from offrl.data.dataset import Dataset
from offrl.policy.compliance import permitted
from offrl.replay.transitions import Transitions


def feeder(data: Dataset) -> Callable[[Plan], Transitions]:
    """Plans that need the same transitions share them."""

    @cache
    def built(gamma: float, n_step: int, window: int, forbid: tuple[str, ...], limit: Limit | None) -> Transitions:
        costs = None if limit is None else limit.sign * data.amounts(limit.expression)
        allowed = permitted(data, forbid)
        return Transitions(data.store, gamma=gamma, n_step=n_step, window=window, permitted=allowed, costs=costs)

    return lambda x: built(x.gamma, x.n_step, x.window, x.forbid, Limit.of(x.limit) if x.limit else None)
