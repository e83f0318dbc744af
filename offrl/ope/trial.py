"""A randomised trial of a policy: how large it must be, and the comparison of its arms, which may be made every week.

The interval is a confidence sequence (Robbins 1970; Waudby-Smith et al. 2024), and so holds at all looks together.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.special import ndtr, ndtri  # type: ignore[import-untyped, unused-ignore]

from offrl.data.store import Flags, Floats, Indices
from offrl.intervals import Uncertain
from offrl.ope.constants import FEWEST
from offrl.ope.rows import LogRows
from offrl.printing import rounded_up

TRIAL_STEPS = 200  # The interval is narrowest at eight times as many decisions, and a fifth wider at 300,000.


def boundary(steps: float) -> float:
    """The standard errors on each side, after so many decisions. It is never below 3."""
    size = steps / TRIAL_STEPS
    return math.sqrt((1 + 1 / size) * math.log((1 + size) / 0.05**2))


def level(steps: float, tests: int = 1) -> float:
    """That of one interval of the sequence, or of one of several sequences that must hold together."""
    return 1 - max(2 * float(ndtr(-boundary(steps))) / tests, 1e-12)


def episodes_needed(log: LogRows, gain: float, returns: Floats, variance: float) -> int | None:
    """In two equal arms, for a four in five chance of ``better``. ``variance`` is that of the policy's return."""
    if gain <= 0:
        return None
    usual = float(log.shares @ np.square(returns - log.shares @ returns))
    # Episodes of one cluster tell less than as many apart.
    clustered = np.square(np.bincount(log.clusters, parts := log.shares * (returns - log.shares @ returns))).sum()
    noise = 2 * (usual + variance) * max(clustered / (np.square(parts).sum() or 1), 1) / gain**2
    needed, length = float(TRIAL_STEPS), log.store.lengths.mean()
    for _ in range(FEWEST):  # The boundary depends a little on the size.
        needed = math.sqrt(needed * max(noise * (boundary(needed * length) + ndtri(0.8)) ** 2, 1))
    return rounded_up(max(needed, 4 * FEWEST * log.counted / len(np.unique(log.clusters[log.shares > 0]))))


def compare(
    returns: Floats, treated: Flags, weights: Floats, strata: Indices, clusters: Indices
) -> tuple[Uncertain, Uncertain]:
    """The policy's mean ``[E]`` return, and the control's.

    Arms are compared within ``strata``, the times at which episodes began, so the share may change as the trial goes.
    """
    totals = np.bincount(strata, weights)
    shares = (np.bincount(strata, weights * treated) / np.where(totals > 0, totals, 1))[strata]
    arms = [weights * treated * (1 - shares), weights * ~treated * shares]
    means = (np.bincount(strata, weights * returns) / np.where(totals > 0, totals, 1))[strata]
    gain = (arms[0] - arms[1]) @ returns / arms[0].sum()
    residuals = returns - means - gain * (treated - shares)
    level = (arms[0] + arms[1]) * (means - np.average(means, weights=arms[0] + arms[1])) / 2
    # Each stratum's mean absorbs a part of the noise.
    count, means_taken = int(np.count_nonzero(weights)), int(np.count_nonzero(totals)) + 1
    residuals *= math.sqrt(count / max(count - means_taken, 1))
    found = [Uncertain.of(x @ returns / x.sum(), (x * residuals + level) / x.sum(), clusters) for x in arms]
    # An arm that has not yet met a rare outcome looks steadier than it is. The pooled noise knows better.
    pooled = np.average(np.square(residuals), weights=weights)
    lacking = [max(np.square(x) @ (pooled - np.square(residuals)), 0) / x.sum() ** 2 for x in arms]
    return replace(found[0], variance=lacking[0]), replace(found[1], variance=lacking[1])
