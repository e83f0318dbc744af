"""The terms that are offered to a fit: ramps on the inputs that look most promising, and their products."""

from collections.abc import Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offrl.data.store import Floats, Indices, Matrix
from offrl.models.advantage import Terms
from offrl.ope.constants import SLIGHT

BINS = 16
SLOPES, SHAPED = 48, 12  # The inputs that get a slope, and of those the ones that get thresholds too.


class Ramp(NamedTuple):
    """It is 0 up to ``start`` and 1 from ``end`` on, in whichever direction that is."""

    column: int
    start: float
    end: float

    @property
    def reversed(self) -> "Ramp":
        return Ramp(self.column, self.end, self.start)


Term = tuple[Ramp, ...]  # The product of up to two. That of none is the constant.
Offer = dict[Term, float]  # With each one's prior chance to be a given effect.


class Inputs:
    """``[M, F]`` columns, of which the first ``N`` rows are steps, with each column's quantiles."""

    def __init__(self, values: Matrix, steps: int) -> None:
        self.values, sample = torch.from_numpy(values), values[: steps : steps // 20_000 + 1]
        levels = np.clip(np.linspace(0, 1, BINS + 1), 0.01, 0.99)
        self.knots = [np.unique(x) for x in np.quantile(sample, levels, 0, method="nearest").T]
        columns = np.ascontiguousarray(values[:steps].T)
        for place, column in enumerate(columns):  # A rare flag lies beyond the outer quantiles.
            if len(self.knots[place]) == 1:
                self.knots[place] = np.unique([column.min(), column.max()])
        self.bins = [
            (column > knots[:-1, None]).sum(0, dtype=np.uint8)
            for knots, column in zip(self.knots, columns, strict=True)
        ]

    def ranked(self, targets: Sequence[Floats], weights: Floats, groups: Indices) -> list[int]:
        """The columns that vary, by how clearly one threshold splits any ``[N]`` target, in one group or in all."""
        count, firsts, scores = int(groups.max()) + 1, groups * (BINS + 1), {}
        sizes = np.maximum(np.bincount(groups, weights), 1e-30)
        residuals = [weights * (x - (np.bincount(groups, weights * x) / sizes)[groups]) for x in targets]
        residuals = [x / (np.sqrt(np.square(x).sum() / weights.sum()) or 1) for x in residuals]
        for place in (place for place, knots in enumerate(self.knots) if len(knots) > 1):
            cells = firsts + self.bins[place]
            sums = np.stack([np.bincount(cells, x, count * (BINS + 1)) for x in (weights, *residuals)])
            below, *totals = sums.reshape(len(sums), count, -1).cumsum(2)
            squares = np.square(totals) / (1 + below * (1 - below / sizes[:, None]))
            scores[place] = max(squares.max() - 2 * np.log(count), (squares.sum(1).max() - count) / 2)
        return sorted(scores, key=lambda place: -scores[place])

    def sizes(self, spreads: Floats) -> list[int]:
        """Any input that best tells large cases from small ones, by the ``[N]`` sizes of their surprises."""
        ranked = self.ranked([spreads], np.ones(len(spreads)), np.zeros(len(spreads), np.int64))
        return [x for x in ranked[:1] if spreads.std() and abs(np.corrcoef(self.bins[x], spreads)[0, 1]) > SLIGHT]

    def ramps(self, column: int, stride: int = 1) -> list[Ramp]:
        """Between neighbours among every ``stride``-th of its quantiles."""
        knots = self.knots[column]
        knots = knots if len(knots) <= 1 + BINS // stride else np.unique([*knots[::stride], knots[-1]])
        return [Ramp(column, *ends) for ends in zip(knots[:-1].tolist(), knots[1:].tolist(), strict=True)]

    def slope(self, column: int) -> Ramp:
        return Ramp(column, *self.knots[column][[0, -1]].tolist())

    def for_values(self, ranked: Sequence[int]) -> list[Term]:
        ramps = [
            x for place, column in enumerate(ranked[:SLOPES]) for x in self.ramps(column, 2 if place < SHAPED else 8)
        ]
        pairs = combinations(map(self.slope, ranked[: 2 * SHAPED // 3]), 2)
        return [(), *((x,) for x in ramps), *pairs]

    def for_effects(self, ranked: Sequence[int], parents: Sequence[Ramp], sizes: Sequence[int] = ()) -> Offer:
        """Every input is as likely as any other. Pairs are made of the ``parents``.

        Effects are often in proportion to a case's size, so a slope on any input in ``sizes`` is likelier.
        """
        offer: Offer = {(self.slope(column),): 0.1 for column in sizes}
        for place, column in enumerate(ranked[:SLOPES]):
            forms = self._forms(column)[: None if place < SHAPED else 1]
            for terms, share in forms:
                for term in terms:
                    offer[term] = offer.get(term, 0) + share / (len(self.knots) * len(terms))
        pairs = [
            pair
            for one, other in combinations(parents, 2)
            for pair in product((one, one.reversed), (other, other.reversed))
        ]
        return offer | dict.fromkeys(pairs, 0.1 / max(len(pairs), 1))

    def _forms(self, column: int) -> list[tuple[list[Term], float]]:
        """A slope, thresholds, a slope over either half, and bands: each kind with its prior chance."""
        slope, steps, middle = self.slope(column), self.ramps(column), float(np.median(self.knots[column]))
        forms: list[tuple[list[Term], float]] = [([(slope,)], 0.3), ([(x,) for x in steps], 0.4)]
        if len(steps) > 1:
            edges = [steps[(len(steps) - 1) * eighths // 8] for eighths in (1, 2, 4, 6, 7)]
            bands: list[Term] = [(x, y.reversed) for x, y in zip(edges, edges[2:], strict=False) if x != y]
            forms += [([(slope._replace(start=middle),), (slope._replace(end=middle),)], 0.1), (bands, 0.1)]
        return forms


def as_tensors(terms: Sequence[Term]) -> Terms:
    rows = [
        [(x.column, 1 / (x.end - x.start), x.start / (x.start - x.end)) for x in term] + [(0, 0, 1)] * (2 - len(term))
        for term in terms
    ]
    columns, gains, offsets = torch.tensor(rows, dtype=torch.float64).permute(2, 1, 0).contiguous()
    return Terms(columns.long(), gains.float(), offsets.float())


def design(terms: Terms, inputs: Tensor) -> Tensor:
    """``[K, B]``: ``terms.at(inputs).T``, by whole rows of a few inputs at a time, which is several times faster."""
    found, paired = torch.empty(terms.columns.shape[1], len(inputs)), terms.gains[1].nonzero()[:, 0]
    gains, offsets = terms.gains[..., None], terms.offsets[..., None]
    for rows, out in zip(inputs.split(512), found.split(512, 1), strict=True):
        rows = rows.T.contiguous()
        part = rows.index_select(0, terms.columns[0]).mul_(gains[0]).add_(offsets[0]).clamp_(0, 1)
        part[paired] *= rows[terms.columns[1, paired]].mul_(gains[1, paired]).add_(offsets[1, paired]).clamp_(0, 1)
        out.copy_(part)
    return found
