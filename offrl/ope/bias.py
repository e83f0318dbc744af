"""How far the estimate may be off however long the log is.

It misses by the sum, over states, of the expected error there times the weight that is misplaced there. Noise cancels
under any weights, so only errors that like steps share can turn wrong weights into a wrong value.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from offrl.data.store import Floats, Indices, Matrix
from offrl.ope.constants import FEW, SAMPLE, UNSEEN
from offrl.ope.rows import chunks


@dataclass(frozen=True, kw_only=True, eq=False)
class Neighbours:
    """A sample of a policy's steps, each with the nearest that it would take in other episodes."""

    steps: Indices  # [S]
    shares: Floats  # [S], of the policy's weight. They sum to 1.
    nearest: Indices  # [S, K]
    ratios: Floats  # [S, K]

    @classmethod
    def of(cls, features: Matrix, clusters: Indices, weights: Floats, ratios: Floats) -> "Neighbours":
        """From the rows' features and clusters, and the steps' ``[N]`` weights and ratios."""
        sizes, asked = np.abs(weights).cumsum(), SAMPLE // 10
        steps, counts = np.unique(sizes.searchsorted(np.arange(0.5, asked) / asked * sizes[-1]), return_counts=True)
        others = np.random.default_rng(0).permutation(np.flatnonzero(weights))[: SAMPLE // 2]
        places, found = torch.from_numpy(features[others]), []
        for part in chunks(len(steps), len(others)):
            distances = torch.cdist(torch.from_numpy(features[steps[part]]), places)
            distances.masked_fill_(torch.from_numpy(clusters[steps[part], None] == clusters[others]), torch.inf)
            found.append(distances.topk(min(FEW, len(others)), largest=False).indices.numpy())
        nearest = others[np.concatenate(found)]
        return cls(steps=steps, shares=counts / asked, nearest=nearest, ratios=ratios[nearest])

    def misfit(self, errors: Floats) -> float:
        """The mean of the ``[N]`` errors, each signed as its neighbours' are, less its standard error. At least 0."""
        terms = self.shares * errors[self.steps] * np.sign((self.ratios * errors[self.nearest]).sum(1))
        return max(float(terms.sum() - np.linalg.norm(terms)), 0.0)


def unseen_bias(visits: Floats, ratios: Floats, errors: Floats) -> float:
    """From images, neither wrong weights nor shared errors show. So all that the values fail to foresee may be bias.

    Only a step that follows a departure from the log can have a wrong weight. It is as if each step had the same
    chance to depart, and to end the episode.
    """
    departing = 1 - np.abs(visits) @ np.minimum(ratios, 1) / np.abs(visits).sum()
    departed = 1 - 1 / (1 + max(visits.sum() - 1, 0) * departing)
    return float(UNSEEN * departed * math.sqrt(np.abs(visits * ratios) @ np.square(errors)))
