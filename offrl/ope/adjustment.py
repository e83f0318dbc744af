"""The weights with which a learner sees the log as if the actions had depended only on what the policy sees."""

from dataclasses import replace

import numpy as np
import torch

from offrl.data.dataset import Dataset
from offrl.data.store import Floats, Matrix
from offrl.errors import DatasetError
from offrl.ope import history
from offrl.ope.chances import believable
from offrl.ope.constants import SAMPLE, WIDEST
from offrl.ope.inputs import action_codes, confounders, encode, is_pictured
from offrl.ope.propensities import learnt_propensities
from offrl.ope.relevance import beyond
from offrl.ope.rows import LogRows, sample
from offrl.ope.state import State
from offrl.runtime.hardware import threads


@threads(1)
def adjustment(data: Dataset, window: int) -> Floats | None:
    """``[N]`` for the store's transitions. None if nothing that the policy lacks is seen to matter."""
    unseen, logged = _needs(sample(data, steps=5 * SAMPLE, values=SAMPLE * WIDEST, seed=0), window)
    if not (unseen or logged):
        return None
    log = LogRows.of(data, gamma=1)
    usual, steps = seen_propensities(log, data, window=window), (np.arange(log.acted), log.store.actions)
    extra = [x for name, x in _unseen(log, data).items() if name in unseen]
    full = seen_propensities(log, data, *extra, window=window) if extra else usual
    chances = np.asarray(log.store.action_probs if logged else full[steps])
    ratios = overlap(usual, full)[: log.acted] * usual[steps] / np.maximum(chances, 1e-12)
    return np.asarray(np.minimum(ratios, log.acted**0.5))


def seen_propensities(log: LogRows, data: Dataset, *extra: Matrix, window: int) -> Matrix:
    """``[M, A]``, given what the policy sees and any ``extra`` columns."""
    columns = np.hstack([encode(log, _as_seen(data), window).numbers, *extra])
    return learnt_propensities(log, torch.from_numpy(columns), data.num_actions, 0)[0]


def overlap(usual: Matrix, full: Matrix) -> Floats:
    """``[N]`` from the ``[N, A]`` chances without and with the context: near 0 where that rules an action out.

    Such steps cannot tell the action from the context (generalised overlap weights; Li and Li 2019).
    """
    possible = usual > 0
    return np.asarray(possible.sum(1) / (possible * usual / np.maximum(full, 1e-12)).sum(1, dtype=np.float64))


def _needs(data: Dataset, window: int) -> tuple[list[str], bool]:
    """The parts of the context that foretell the actions, and whether the logged chances foretell the outcomes."""
    log, chances = LogRows.of(data, gamma=1), data.store.action_probs
    # From an image the policy sees more than the estimator can, so nothing shows that the chances know more still.
    varied = chances is not None and np.ptp(chances) > 0 and not any(map(is_pictured, data.schema.leaves))
    if not ((unseen := _unseen(log, data)) or varied):
        return [], False
    state, logged = State.of_present(log, _as_seen(data), window, 0), False
    if varied:
        steps, taken = np.arange(log.acted), action_codes(log)[log.store.actions]
        surprise = np.log(np.maximum(state.propensities[steps, log.store.actions], 1e-12) / chances)
        logged = state.foretells_outcomes(log, taken * surprise[:, None], log.store.actions)
    try:
        logged = logged and believable(log, state.inputs.numbers, state.propensities, data.schema.actions.titles)
    except DatasetError:  # It is for `offrl eval` to refuse them.
        logged = False
    return [name for name, x in unseen.items() if state.foretells_actions(log, x)], logged


def _as_seen(data: Dataset) -> Dataset:
    return replace(
        data,
        context=replace(data.context, columns={k: x for k, x in data.context.columns.items() if k[0] != "confounder"}),
    )


def _unseen(log: LogRows, data: Dataset) -> dict[str, Matrix]:
    """The ``[M, K]`` columns of the confounders, and of each part of the calendar."""
    columns, times = [x for _, x in confounders(log, data)], data.context.times(log.rows)
    parts = {"confounders": np.hstack(columns)} if columns else {}
    if times is None:
        return parts
    trend, routines = history.ramps(log, times), history.cycles(times, dated=data.context.dated)
    routines[history.DATES] = history.dates(log, times, dated=data.context.dated)
    return parts | {history.TIME: trend} | {name: beyond(log, x, trend) for name, x in routines.items()}
