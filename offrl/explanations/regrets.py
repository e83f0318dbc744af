"""A policy at logged steps: what it chooses, what each other action would cost, and which features it depends on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from offrl.data.store import Flags, Floats, Indices, Matrix, Store
from offrl.explanations.variables import Variable
from offrl.policy.policy import Policy
from offrl.replay.transitions import PolicyInput

# The penalty on a rarely logged action has no bound, and a few rows must not decide a fit. In the returns' scale.
MOST_PENALTY = 1.0
SHUFFLED_ROWS, FEWEST_ROWS = 400_000, 300  # Over all features, and for each.


class Answers(NamedTuple):
    chosen: Indices  # [N]
    allowed: Flags  # [N, A]
    regrets: Matrix  # [N, A], what the policy thinks is lost by each action in place of its own; 0 if not allowed.


class Asker:
    """Asks by the numbers of a store's transitions."""

    def __init__(self, policy: Policy, store: Store) -> None:
        self.policy, self.store = policy, store

    def allowed(self, at: Indices) -> Flags:
        return torch.cat([self._allowed(given) for given in self._inputs(at)]).numpy()

    @torch.no_grad()
    def answers(self, at: Indices) -> Answers:
        readout, parts = self.policy.readout, []
        for given in self._inputs(at):
            features, allowed = readout.features(given), self._allowed(given)
            scores = readout.rule.scores(readout.network, features, allowed)
            chosen = scores.argmax(1, keepdim=True)
            if readout.network.head is None:  # A clone has no values. It loses the chance of matching the logger.
                regrets = _behind(scores.softmax(1), chosen)
            else:
                values = readout.network.preferences(features).mean(0)  # With any price, which counts in full.
                regrets = _behind(scores, chosen).minimum(_behind(values, chosen).clamp(min=0) + MOST_PENALTY)
            parts.append((chosen[:, 0], allowed, regrets.where(allowed, 0)))
        return Answers(*(torch.cat(part).numpy() for part in zip(*parts, strict=True)))

    @torch.no_grad()
    def importance(self, variables: Sequence[Variable], answers: Answers, rng: np.random.Generator) -> Floats:
        """For each, the mean regret of the choices that are made when it is taken from another row.

        ``answers`` are those at every transition. What is allowed stays as it truly is.
        """
        at = rng.permutation(len(self.store.actions))[: max(SHUFFLED_ROWS // len(variables), FEWEST_ROWS)]
        # Each row borrows from the one before, which is any other whose window is as full.
        at = at[np.argsort(np.minimum(self.store.steps[at], self.policy.window - 1), kind="stable")]
        readout, losses, leading = self.policy.readout, np.zeros(len(variables)), 1 + (self.policy.window > 1)
        for (index, given), lender in zip(
            self.policy.batches(self.store, at), self._inputs(np.roll(at, 1)), strict=True
        ):
            allowed, regrets = (torch.from_numpy(x)[index] for x in (answers.allowed, answers.regrets))
            for number, variable in enumerate(variables):
                leaf, place = given.observation[variable.leaf], (slice(None),) * leading + variable.place
                own = leaf[place].clone()
                leaf[place] = lender.observation[variable.leaf][place]
                chosen = readout.rule.choose(readout.network, readout.features(given), allowed)
                losses[number] += float(regrets.gather(1, chosen[:, None]).sum())
                leaf[place] = own
        return losses / len(at)

    def _inputs(self, at: Indices) -> Iterator[PolicyInput]:
        return (given for _, given in self.policy.batches(self.store, at))

    def _allowed(self, given: PolicyInput) -> torch.Tensor:
        everything = torch.ones(len(given.observation[0]), self.policy.num_actions, dtype=torch.bool)
        return everything if (mask := self.policy.readout.allowed(given)) is None else mask


def _behind(values: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return values.gather(1, chosen) - values
