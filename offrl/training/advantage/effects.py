"""A sparse Bayesian regression of outcomes on terms times actions, beyond whatever all the actions share.

The coefficients are a sum of single effects (Wang, Sarkar, Carbonetto and Stephens 2020). Each effect is one term,
for one action or for all, and is averaged over which by the evidence. So a doubtful threshold is blurred and a doubtful
effect shrunk, with no penalty to tune. Taking out what the actions share makes the loss that of Nie and Wager 2021.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MOST_EFFECTS, SWEEPS = 32, 2
QUIETEST = 1e-3  # In spreads. Below it, outcomes are rounding.
SIZES = 4.0 ** torch.arange(1, 9)  # An effect's prior variance, over that of its estimate.


class Found(NamedTuple):
    weights: Tensor  # [K, A]
    inclusion: Tensor  # [K], each term's expected number of effects.


class Regression:
    """From ``[A, K, K]`` weighted products of the terms in each action's steps. The first term is the constant."""

    def __init__(self, grams: Tensor, prior: Tensor) -> None:
        grams, size = grams.double(), grams.shape[1]
        # Centred, so that a term's effect leaves an action's mean effect alone, and scaled to a variance of 1.
        means = grams[:, 0].sum(0) / grams[:, 0, 0].sum()
        spreads = (grams.sum(0).diagonal() / grams[:, 0, 0].sum() - means**2).clamp(min=1e-4).sqrt()
        means[0], spreads[0] = 0, 1
        self._means, self._spreads = means, spreads
        grams = self._standardised(self._standardised(grams).mT)
        self._inverse = torch.linalg.inv(grams.sum(0) + 1e-4 * grams[:, 0, 0].sum() * torch.eye(size))
        self._grams = grams
        shared = torch.einsum("ajk,bjk->jab", grams @ self._inverse, grams)
        information = torch.diag_embed(grams.diagonal(dim1=1, dim2=2).T) - shared  # [K, A, A]
        self._own = information.diagonal(dim1=1, dim2=2).clamp(min=0)
        self._strengths, self._directions = torch.linalg.eigh(information)
        self._strengths.clamp_(min=0)
        self._sizes = SIZES[:, None, None] / self._own[0].mean().clamp(min=1e-6)
        self._log_prior = torch.cat([torch.zeros(1), prior]).log()

    def fit(self, sums: Tensor, noise: float, known: Tensor | None = None) -> Found:
        """It finds only what any ``known`` weights leave.

        Args:
            sums: ``[3, A, K]``, of the terms times the weighted outcomes, times their squares, and squared times those.
            noise: The outcomes' variance at a weight of 1.
        """
        noise, (totals, first, second) = max(noise, QUIETEST**2), sums.double()
        totals = self._standardised(totals) / noise**0.5
        scores = (totals - self._grams @ (self._inverse @ totals.sum(0))).T
        # A few rare outcomes in a small cell are less evidence than their size suggests.
        variances = (second - 2 * self._means * first + self._means**2 * first[:, :1]) / self._spreads**2
        usual = self._grams.diagonal(dim1=1, dim2=2).clamp(min=1e-9)
        shares = usual / usual.sum(0)
        seen, assumed = ((1 - shares) ** 2 * x + shares**2 * (x.sum(0) - x) for x in (variances / noise, usual))
        trust = (seen / assumed).clamp(min=1).rsqrt().T
        if known is not None:
            start = known.double() * self._spreads[:, None]
            start[0] += self._means @ known.double()
            scores = scores - self._explained(start / noise**0.5)
        effects, fits, inclusion = list[Tensor](), list[Tensor](), list[Tensor]()
        for sweep in range(SWEEPS + 1):
            for place in range(len(effects) if sweep else MOST_EFFECTS):
                if sweep:
                    scores = scores + fits[place]
                effect, chances = self._single(scores, trust) if place else self._constant(scores)
                if place and not sweep and not chances.any():
                    break
                fit = self._explained(effect)
                scores = scores - fit
                effects[place : place + 1], fits[place : place + 1] = [effect], [fit]
                inclusion[place : place + 1] = [chances]
        weights = (torch.stack(effects).sum(0) * noise**0.5 / self._spreads[:, None]).double()
        weights[0] -= self._means @ weights
        return Found(weights.float(), torch.stack(inclusion).sum(0))

    def _standardised(self, sums: Tensor) -> Tensor:
        return (sums - sums[..., :1] * self._means) / self._spreads

    def _explained(self, effect: Tensor) -> Tensor:
        """The ``[K, A]`` scores that ``[K, A]`` weights account for."""
        own = (self._grams @ effect.T[..., None])[..., 0]
        return torch.t(own - self._grams @ (self._inverse @ own.sum(0)))

    def _for_all(self, scores: Tensor, sizes: Tensor, at: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """For each size and term, the log Bayes factor of an effect on every action, and its mean by direction."""
        strengths, turned = self._strengths[at], (scores[at, None] @ self._directions[at])[:, 0]
        means = turned * sizes / (1 + sizes * strengths)
        return (means * turned - (sizes * strengths).log1p()).sum(2) / 2, means

    def _constant(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' mean effects. None at all is as likely as some, but a mean over both keeps their order."""
        evidence, means = self._for_all(scores, self._sizes / 16, slice(1))
        effect = torch.zeros_like(scores)
        chances = torch.cat([evidence[:, 0], torch.tensor([len(SIZES)]).log()]).softmax(0)[:-1]
        effect[0] = self._directions[0] @ (chances @ means[:, 0])
        return effect, scores.new_zeros(len(scores))

    def _single(self, scores: Tensor, trust: Tensor) -> tuple[Tensor, Tensor]:
        """One effect's posterior mean at its likeliest size, and each term's chance. Zeros if none is likelier."""
        pooled = (scores * trust).norm(dim=1, keepdim=True) / scores.norm(dim=1, keepdim=True).clamp(min=1e-30)
        (wide, _), shares = self._for_all(scores * pooled, self._sizes / 4), self._sizes / (1 + self._sizes * self._own)
        narrow = (shares * (scores * trust) ** 2 - (self._sizes * self._own).log1p()) / 2 - math.log(scores.shape[1])
        evidence = torch.cat([narrow, wide[..., None]], 2) + self._log_prior[:, None] - math.log(2)
        totals = evidence.flatten(1).logsumexp(1)
        size = int(totals.argmax())
        # The terms that were not offered showed nothing, and keep their prior chance.
        rest = (1 - self._log_prior.exp().sum()).clamp(min=0.05).log()
        total = torch.logaddexp(totals[size], rest)
        chances = (evidence[size] - total).exp() * (total > 0)
        spread = (self._directions @ self._for_all(scores, self._sizes[size, None] / 4)[1][0, ..., None])[..., 0]
        return chances[:, :-1] * shares[size] * scores + chances[:, -1:] * spread, chances.sum(1)
