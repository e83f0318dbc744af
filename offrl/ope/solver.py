"""One weighted least-squares temporal-difference solve (Bradtke and Barto 1996), and its dual.

The solve gives the policy's values. The dual gives the weight of each logged step in the estimate: how often
the policy would take such a step. The estimate is right if the basis can express either (Uehara et al. 2020).
"""

from dataclasses import dataclass

import numpy as np

from offrl.data.store import Floats, Indices
from offrl.ope.basis import Basis, Features
from offrl.ope.rows import LogRows

LONGEST = 25  # Times the longest logged episode. A policy that seems to go on longer is taken never to end.


@dataclass(frozen=True, kw_only=True, eq=False)
class Solution:
    """All that does not depend on the rewards, so that any reward column costs only a few sums more."""

    log: LogRows
    basis: Basis
    ratios: Floats  # [N], how much likelier the policy is than the behaviour policy to take each step.
    inverse: Floats  # [F, F], of the temporal-difference matrix.
    leverages: Floats  # [N], the share of each step's fitted value that is its own target.

    def values(self, rewards: Floats) -> Floats:
        """``[M]``."""
        return self.basis.at(self.inverse @ self.basis.total(self.ratios * rewards, np.arange(len(rewards))))

    def errors(self, rewards: Floats, values: Floats) -> Floats:
        """``[N]``: reward + discount * next value - value."""
        return rewards + self.log.discounts * values[self.log.following] - values[: len(rewards)]

    def visits(self, shares: Floats, starts: Indices) -> Floats:
        """``[N]`` the policy's discounted visits that each row stands for, if it begins at ``starts`` so often."""
        return self.basis.at(self.basis.total(shares, starts) @ self.inverse)[: len(self.ratios)]


def solve(log: LogRows, basis: Basis, ratios: Floats, penalty: float) -> Solution | None:
    """None if the policy's return does not settle.

    No pattern in the values can outlast an episode, so one that seems to is noise. With features, a ``penalty``
    of 1 halves the patterns that last as long as an episode does, and all but removes those that seem to last longer.
    """
    used = np.flatnonzero(ratios)
    gram = basis.products(ratios[used], used, used)
    system = gram - basis.products((ratios * log.discounts)[used], used, log.following[used])
    # The constant goes free: a penalty on it would pull the values to zero, as an early end would.
    penalised = np.diag(np.arange(basis.size) > 0) * isinstance(basis, Features)
    metric = np.linalg.inv(gram + penalised).astype(np.float64)
    try:
        if isinstance(basis, Features):
            # The penalty is on the values, and not in the system, which a ridge could bring nearer to singular.
            lasting = ratios.sum() * (1 - ratios @ log.discounts / ratios.sum()) ** 2
            inverse = np.linalg.solve(system.T @ metric @ system + penalty * lasting * penalised, system.T @ metric)
        else:
            inverse = np.linalg.inv(system)
    except np.linalg.LinAlgError:
        return None
    leverages = np.zeros(len(ratios))
    leverages[used] = ratios[used] * basis.lengths(metric, used)
    solution = Solution(log=log, basis=basis, ratios=ratios, inverse=inverse, leverages=leverages)
    if log.gamma < 1:
        return solution
    lengths = solution.values(np.ones(len(ratios)))[log.starts]
    ends = (log.store.terminated & (ratios > 0)).any()
    return solution if ends and np.abs(lengths).mean() < LONGEST * log.store.lengths.max() else None
