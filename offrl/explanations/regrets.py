"""A policy at logged steps: what it chooses, what each other action would cost, and which features it depends on."""

from typing import NamedTuple

import numpy as np
import torch

from offrl.data.store import Flags, Floats, Indices, Matrix, Store
from offrl.explanations.variables import variables
from offrl.policy.policy import Policy
from offrl.replay.transitions import PolicyInput

# The penalty on a rarely logged action has no bound, and a few rows must not decide a fit. In the returns' scale.
MOST_PENALTY = 1.0
SHUFFLED_ROWS, FEWEST_ROWS = 400_000, 300  # Over all features, and for each.


class Regrets(NamedTuple):
    chosen: Indices  # [N]
    allowed: Flags  # [N, A]
    losses: Matrix  # [N, A], what the policy thinks is lost by each action in place of its own; 0 if not allowed.


def past_names(policy: Policy) -> tuple[str, ...]:
    past = policy.architecture.past
    return ("past actions", "past rewards", "past gaps")[: 2 + bool(past.clock) if past else 0]


def allowed_at(policy: Policy, store: Store, at: Indices) -> Flags:
    """``[N, A]``, at those of the store's transitions."""
    return torch.cat([_allowed(policy, given) for _, given in policy.batches(store, at)]).numpy()


@torch.no_grad()
def regrets_at(policy: Policy, store: Store, at: Indices) -> Regrets:
    readout, parts = policy.readout, []
    for _, given in policy.batches(store, at):
        features, allowed = readout.features(given), _allowed(policy, given)
        scores = readout.rule.scores(readout.network, features, allowed)
        chosen = scores.argmax(1, keepdim=True)
        if readout.network.head is None:  # A clone has no values. It loses in the propensity of its action.
            losses = _behind(scores.softmax(1), chosen)
        else:
            values = readout.rule.preferences(readout.network, features).mean(
                0
            )  # With any price, which counts in full.
            losses = _behind(scores, chosen).minimum(_behind(values, chosen).clamp(min=0) + MOST_PENALTY)
        parts.append((chosen[:, 0], allowed, losses.where(allowed, 0)))
    return Regrets(*(torch.cat(part).numpy() for part in zip(*parts, strict=True)))


@torch.no_grad()
def importance(policy: Policy, store: Store, regrets: Regrets, rng: np.random.Generator) -> Floats:
    """For each of the policy's ``variables``, the mean regret of its choices when that is taken from another row.

    Any history's actions, rewards and gaps follow, each as one.
    ``regrets`` are those at every transition. What is allowed stays as it truly is.
    """
    readout, each = policy.readout, variables(policy.schema)
    at = rng.permutation(len(store.actions))[: max(SHUFFLED_ROWS // len(each), FEWEST_ROWS)]
    # Each row borrows from the one before, which is any other whose window is as full.
    at = at[np.argsort(np.minimum(store.steps[at], policy.window - 1), kind="stable")]
    totals, leading = np.zeros(len(each) + len(past_names(policy))), (slice(None),) * (1 + (policy.window > 1))
    lenders = policy.batches(store, np.roll(at, 1))

    def parts(given: PolicyInput) -> list[torch.Tensor]:
        past = () if given.past is None else given.past.unbind(2)[: len(totals) - len(each)]
        return [*(given.observation[x.leaf][leading + x.place] for x in each), *past]

    for (index, given), (_, lender) in zip(policy.batches(store, at), lenders, strict=True):
        allowed, losses = (torch.from_numpy(x)[index] for x in (regrets.allowed, regrets.losses))
        for number, (part, lent) in enumerate(zip(parts(given), parts(lender), strict=True)):
            own = part.clone()
            part.copy_(lent)
            chosen = readout.rule.choose(readout.network, readout.features(given), allowed)
            totals[number] += float(losses.gather(1, chosen[:, None]).sum())
            part.copy_(own)
    return totals / len(at)


def _allowed(policy: Policy, given: PolicyInput) -> torch.Tensor:
    everything = torch.ones(len(given.observation[0]), policy.num_actions, dtype=torch.bool)
    return everything if (mask := policy.readout.allowed(given)) is None else mask


def _behind(values: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return values.gather(1, chosen) - values
