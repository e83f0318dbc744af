"""Policy iteration on a log: the worth of each case, then each action's effect on what that leaves, in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offrl.data.store import Flags, Floats, Indices, Matrix
from offrl.models.advantage import TERMS, Advantage, Terms
from offrl.ope.constants import FADES
from offrl.ope.history import traces
from offrl.ope.inputs import action_codes
from offrl.ope.networks import slopes
from offrl.ope.rows import LogRows
from offrl.training.advantage.controls import controls
from offrl.training.advantage.effects import Found, Regression
from offrl.training.advantage.terms import Inputs, Offer, Ramp, Term, as_tensors, design
from offrl.training.advantage.worth import FADE, Worth

ROUNDS = 3  # Single decisions need one fewer, since only the pairs are new in the second.
DAMPING = 0.5  # Whole steps overshoot: an action that looks worth waiting for makes waiting look less so.
DRAFT = 100_000  # The most steps in a round that only prepares the next.
BLOCK = 2_048  # Steps whose terms fit in the cache.
PARENTS = 6  # The inputs that are offered in pairs.
QUIETEST = 0.1  # In spreads, the least noise that caution assumes. An exact log still shows nothing of other actions.


@dataclass(frozen=True, eq=False)
class Solved:
    sparse: Advantage
    average: Advantage  # Each action's mean effect alone.
    terms: Terms
    worth: Tensor  # [K], of the terms, under the policy of the last round but one.
    cost: Advantage | None = None  # On a limited column, in its own spreads.
    price: float = 0.0  # At which that policy keeps the limit, by these two alone.

    def worth_at(self, inputs: Tensor) -> Tensor:
        """``[B]``. With an action's advantage, it is that action's value."""
        return self.worth @ design(self.terms, inputs)


class Evidence(NamedTuple):
    """A log, as a solve needs it."""

    log: LogRows
    inputs: Inputs
    propensities: Matrix  # [N, A]
    weights: Floats  # [N]
    allowed: Flags  # [N, A]

    def at_steps(self, advantage: Advantage) -> Matrix:
        """``[N, A]``."""
        used = advantage.weights.any(1)
        terms, parts = Terms(*(x[:, used] for x in advantage.terms)), self.inputs.values[: self.log.acted].split(BLOCK)
        return torch.cat([design(terms, x).T @ advantage.weights[used] for x in parts]).numpy()

    def best(self, each: Matrix) -> Indices:
        return np.asarray(np.where(self.allowed, each, -np.inf).argmax(1))


def solve(evidence: Evidence, rewards: Floats, choose: Callable[[Matrix], Indices], rounds: int = ROUNDS) -> Solved:
    """For the ``[N]`` scaled rewards, and the policy that gets its ``[N]`` actions from their ``[N, A]`` advantages."""
    log, inputs, propensities, weights, allowed = evidence
    worth, gains, parents, steps = Worth(log, inputs), np.zeros(log.acted), list[Ramp](), np.arange(log.acted)
    unforeseen = np.sum(worth.surprises(rewards, worth.weights(rewards, gains)), 0)
    shared = controls(inputs.values[: log.acted].numpy(), propensities, unforeseen)
    sizes = inputs.sizes(np.abs(unforeseen))
    for left in reversed(range(max(rounds - (not worth.is_sequential), 1))):
        # The policy earns what the log did, and at each step its own action's lead over the logged one.
        fitted = worth.weights(rewards, gains)
        parts = worth.surprises(rewards, fitted)
        counts, outcomes = weights * worth.precisions(whole := np.sum(parts, 0)), _outcomes(log, parts)
        offer = inputs.for_effects(inputs.ranked(outcomes, counts, log.store.actions), parents, sizes)
        if left and log.acted > DRAFT:
            counts = counts * (np.random.default_rng(left).random(log.acted) < DRAFT / log.acted)
        found = _regressed(log, inputs, offer, shared, outcomes, counts, allowed.shape[1])
        sparse, parents = _largest([(), *offer], found.weights), _parents([(), *offer], found.inclusion)
        each = evidence.at_steps(sparse)
        gains += DAMPING * (each[steps, choose(each)] - each[steps, log.store.actions] - gains)
    average = _largest([()], torch.tensor(np.average(each, 0, weights))[None].float())
    for advantage in sparse, average:
        advantage.error.fill_(max(float(whole.std()), QUIETEST) / log.acted**0.5)
    fitted[0] -= worth.means @ fitted + each[steps, log.store.actions].mean() + gains.mean()
    return Solved(sparse, average, worth.terms, fitted)


def _outcomes(log: LogRows, parts: list[Floats]) -> list[Floats]:
    """The parts of a step's surprise, and then the later rewards', which show an effect that the features do not.

    A case's earlier rewards show what else sets it apart, so what they foretell is taken off.
    """
    if len(parts) == 1:
        return parts
    columns = np.column_stack([*parts, later(log, parts[0], FADE)])
    past = np.hstack([traces(log, parts[0][:, None].astype(np.float32), fade)[: log.acted] for fade in FADES])
    return list((columns - past @ slopes(past, columns.astype(np.float32))).T)


def later(log: LogRows, column: Floats, fade: float) -> Floats:
    """``[N]`` discounted sums over each episode's later steps. After the first they fade too."""
    store, rates = log.store, log.gammas * fade
    totals, left, span = column.copy(), np.repeat(store.lengths, store.lengths) - store.steps, 1
    while fade**span > 0.01 and len(index := np.flatnonzero(left > span)):  # Each pass doubles the steps summed.
        totals[index] += rates[index] * totals[index + span]
        rates[index] *= rates[index + span]
        span *= 2
    return (totals - column) / fade


def _regressed(
    log: LogRows, inputs: Inputs, offer: Offer, shared: Tensor, outcomes: list[Floats], counts: Floats, actions: int
) -> Found:
    """The sum of the effects on all the ``[N]`` outcomes."""
    # A plain cost is kept while the noisy gain that it buys is shrunk, so the sum of a step's parts is fitted again.
    outcomes = [*outcomes, np.sum(outcomes[:-1], 0)] if len(outcomes) > 1 else outcomes
    terms, roots = as_tensors([(), *offer]), torch.tensor(counts).float().sqrt()
    prior = torch.tensor([*offer.values(), *[0.0] * len(shared)])
    size = 1 + len(prior)
    columns = torch.tensor(np.stack([x - np.average(x, weights=counts) for x in outcomes])).float() * roots
    grams, sums = torch.zeros(actions, size, size), torch.zeros(len(outcomes), 3, actions, size)
    for action in range(actions):
        for rows in torch.from_numpy(np.flatnonzero((log.store.actions == action) & (counts > 0))).split(BLOCK):
            block = torch.cat([design(terms, inputs.values[rows]), shared[:, rows]]).mul_(roots[rows])
            own = columns[:, rows]
            grams[action] += torch.from_numpy(block.numpy() @ block.numpy().T)  # NumPy computes only half.
            sums[:, :2, action] += torch.stack([own, own**2 * roots[rows]], 1) @ block.T
            sums[:, 2, action] += own**2 @ block.square_().T
    regression, fits = Regression(grams, prior), list[Found]()
    for place, outcome in enumerate(outcomes):
        known = torch.stack([x.weights for x in fits[:-1]]).sum(0) if 0 < place == len(outcomes) - 1 else None
        fits.append(regression.fit(sums[place], noise(log, outcome, counts), known))
    return Found(*(torch.stack(part).sum(0)[: 1 + len(offer)] for part in zip(*fits, strict=True)))


def noise(log: LogRows, outcome: Floats, counts: Floats) -> float:
    """The ``[N]`` outcome's variance at a count of 1. It is more if a cluster's steps share their action and luck."""
    errors, codes = counts * (outcome - np.average(outcome, weights=counts)), action_codes(log)[log.store.actions]
    scores = (codes - codes.mean(0)).T * errors
    clustered = sum(np.square(np.bincount(log.clusters, log.per_episode(x))).sum() for x in scores)
    return float(np.square(errors).sum() / counts.sum() * max(clustered / (np.square(scores).sum() or 1), 1))


def _largest(terms: Sequence[Term], weights: Tensor) -> Advantage:
    """With as many of the terms as it holds, from their ``[K, A]`` weights."""
    weights, advantage = weights - weights.mean(1, keepdim=True), Advantage(weights.shape[1])
    kept = [0, *(1 + weights[1:].abs().amax(1).argsort(descending=True, stable=True)[: TERMS - 1]).tolist()]
    for own, part in zip(advantage.terms, as_tensors([terms[x] for x in kept]), strict=True):
        own[:, : len(kept)] = part
    advantage.weights[: len(kept)] = weights[kept]
    return advantage


def _parents(terms: Sequence[Term], inclusion: Tensor) -> list[Ramp]:
    """The likeliest ramp of each of the inputs that are likeliest to have an effect."""
    best, totals = dict[int, Ramp](), dict[int, float]()
    for chance, term in sorted(zip(inclusion.tolist(), terms, strict=True), reverse=True):
        for ramp in term:
            best.setdefault(ramp.column, ramp)
            totals[ramp.column] = totals.get(ramp.column, 0) + chance
    return [best[x] for x in sorted(totals, key=lambda x: -totals[x])[:PARENTS] if totals[x] > 0.05]
