"""The part of a fit's errors that is not noise: the part that like steps of other episodes share.

An estimate misses by the sum, over states, of the expected error there times the weight that is misplaced
there. Noise cancels under any weights, so only this part can turn wrong weights into a wrong value.
"""

from dataclasses import dataclass

import numpy as np
import torch

from offrl.data.store import Floats, Indices, Matrix
from offrl.ope.rows import chunks

ASKED, SEARCHED, NEIGHBOURS = 2_000, 10_000, 8  # Steps.


@dataclass(frozen=True, kw_only=True, eq=False)
class Neighbours:
    """A sample of a policy's steps, each with the nearest that it would take in other episodes."""

    steps: Indices  # [S]
    shares: Floats  # [S], of the policy's weight. They sum to 1.
    nearest: Indices  # [S, K]
    ratios: Floats  # [S, K]

    @classmethod
    def of(cls, features: Matrix, episodes: Indices, weights: Floats, ratios: Floats) -> "Neighbours":
        """From the rows' features and episodes, and the steps' ``[N]`` weights and ratios."""
        sizes = np.abs(weights).cumsum()
        steps, counts = np.unique(sizes.searchsorted(np.arange(0.5, ASKED) / ASKED * sizes[-1]), return_counts=True)
        others = np.random.default_rng(0).permutation(np.flatnonzero(ratios))[:SEARCHED]
        places, found = torch.from_numpy(features[others]), []
        for part in chunks(len(steps), len(others)):
            distances = torch.cdist(torch.from_numpy(features[steps[part]]), places)
            distances.masked_fill_(torch.from_numpy(episodes[steps[part], None] == episodes[others]), torch.inf)
            found.append(distances.topk(min(NEIGHBOURS, len(others)), largest=False).indices.numpy())
        nearest = others[np.concatenate(found)]
        return cls(steps=steps, shares=counts / ASKED, nearest=nearest, ratios=ratios[nearest])

    def misfit(self, errors: Floats) -> float:
        """The mean of the ``[N]`` errors, each signed as its neighbours' are, less its standard error. At least 0."""
        terms = self.shares * errors[self.steps] * np.sign((self.ratios * errors[self.nearest]).sum(1))
        return max(float(terms.sum() - np.linalg.norm(terms)), 0.0)
