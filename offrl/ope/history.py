"""What else the behaviour policy and the outcomes may depend on: the episode's past, and the calendar.

All these columns are bounded, so that no trend is carried past the end of the log.
"""

import numpy as np

from offrl.data.cells import Array
from offrl.data.dates import DAY
from offrl.data.store import Flags, Floats, Indices, Matrix
from offrl.intervals import ROUNDING
from offrl.ope.constants import FADES, FEW, WIDTH
from offrl.ope.inputs import action_codes, group_means, standardised
from offrl.ope.rows import LogRows

STEP, TIME, ACTIONS, EARLIER = "the step", "a trend in time", "past actions", "earlier actions"
SURPRISES, STATES, DATES = "past rewards", "past states", "each date"
EARNED = "what was earned"
PAST = (ACTIONS, EARLIER, SURPRISES, STATES)


def past(log: LogRows, leading: Matrix, surprises: Matrix) -> dict[str, Matrix]:
    """Each part's ``[M, K]`` columns, from the present's first principal components and the ``[N]`` rewards' residuals.

    A reward shows what is hidden only by its surprise. The rest of it is the action's, and a policy that earns more
    does not thereby have better cases.
    """
    if not log.steps[: log.acted].any():
        return {}
    taken, expected = action_codes(log)[log.store.actions], standard_score(log.store.rewards) - surprises
    parts = {
        ACTIONS: [traces(log, taken, fade) for fade in fades(log, ACTIONS)],
        SURPRISES: [traces(log, surprises[:, None], fade) for fade in FADES],
        STATES: [traces(log, leading[: log.acted], FADES[1]), *(traces(log, expected[:, None], x) for x in FADES)],
        EARLIER: [traces(log, taken, fade) for fade in fades(log, EARLIER)],
    }
    return {name: standardised(np.hstack(each)) for name, each in parts.items() if each}


def earned(log: LogRows) -> Matrix:
    """``[M, K]`` its rank among the episodes at that step, early and late, and then itself and the discount."""
    sizes = np.bincount(log.steps)
    above = log.earned - (np.bincount(log.steps, log.earned) / sizes)[log.steps]
    spreads = np.sqrt(np.bincount(log.steps, np.square(above)) / sizes)[log.steps]
    ranks = (
        ramps(log, above / np.maximum(spreads, ROUNDING * (1 + np.abs(log.earned).max()))) * (log.steps > 0)[:, None]
    )
    lateness = np.searchsorted(np.sort(log.steps), log.steps)[:, None] / len(log.steps)
    return standardised(np.column_stack([ranks, ranks * lateness, log.earned, log.decay, log.steps == 0]))


def fades(log: LogRows, *parts: str) -> list[float]:
    """Those of the actions' summaries. No long episode follows a policy for long, so there the slowest is apart."""
    near = len(FADES) - (log.store.lengths.max() > FEW)
    return [*FADES[:near] * (ACTIONS in parts), *FADES[near:] * (EARLIER in parts)]


def days(times: Floats, *, dated: bool) -> Indices:
    """Plain numbers may count days."""
    return (times // DAY if dated else times // 1).astype(np.int64)


def cycles(times: Floats, *, dated: bool) -> dict[str, Matrix]:
    """``[M, K]`` flags for the places in each routine that the ``[M]`` times go round."""
    whole = days(times, dated=dated)
    places = {"the weekday": (whole % 7, 7)}
    if dated:
        dates = whole.astype("datetime64[D]")
        places["the hour"] = (times % DAY // (DAY // 12)).astype(np.int64), 1
        places["the day of the month"] = (dates - dates.astype("datetime64[M]")).astype(np.int64), 31
    return {
        name: 2 * (x[:, None] == np.unique(x)).astype(np.float32)
        for name, (x, period) in places.items()
        if np.ptp(whole) >= 2 * period and np.ptp(x)
    }


def dates(log: LogRows, times: Floats, *, dated: bool) -> Matrix:
    """What was done and earned at about the same time, and on the same day. It shows a campaign or a holiday."""
    edges = np.quantile(times, np.linspace(0, 1, len(times) // WIDTH + 2)[1:-1], method="lower")
    groups = [np.searchsorted(np.unique(edges), times, "right")]
    if dated and (times % DAY).any():
        groups.append(np.unique(times // DAY, return_inverse=True)[1])
    return np.hstack([group_means(log, x) for x in groups])


def standard_score(values: Array) -> Matrix:
    return np.asarray((values - values.mean(dtype=np.float64)) / (values.std(dtype=np.float64) or 1), np.float32)


def ramps(log: LogRows, values: Array) -> Matrix:
    """A trend in ``[M]`` values, as straight pieces that hold equally many transitions."""
    knots = np.unique(np.quantile(values[: log.acted], np.linspace(0, 1, FEW + 1), method="nearest"))
    return np.asarray(2 * np.clip((values[:, None] - knots[:-1]) / np.diff(knots), 0, 1) - 1, np.float32)


def traces(log: LogRows, columns: Matrix, fade: float) -> Matrix:
    """``[M, K]`` sums of the ``[N, K]`` columns over each row's earlier steps, the older the fainter."""
    totals, span = columns.copy(), 1
    while fade**span > 0.01 and len(index := np.flatnonzero(log.steps[: log.acted] >= span)):
        totals[index] += np.float32(fade**span) * totals[index - span]  # Each pass doubles the steps summed.
        span *= 2
    return np.asarray(totals[log.previous] * (log.steps > 0)[:, None])


def repeats(log: LogRows, chances: Matrix | Flags, fades: list[float]) -> Matrix:
    """``[N, K]``: how lately and how often the episode has had the action that the ``[N, A]`` chances now give.

    A treatment that has failed, or an offer that has tired a customer, matters most when it comes again.
    """
    totals, rows = np.zeros((log.acted, len(fades)), np.float32), np.arange(log.acted)
    for age in range(1, 2 * FEW + 1):
        rows = rows[log.steps[rows] >= age]
        totals[rows] += chances[rows, log.store.actions[rows - age], None] * np.power(fades, age - 1)
    return np.hstack([totals, np.minimum(2 * totals[:, -1:], 1), np.minimum(totals[:, -1:], 2)])
