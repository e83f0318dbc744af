"""What a model with a stock expects of an episode at each floor. From that, any level finds its floor when served."""

import numpy as np
import torch
from torch import Tensor

from offrl.data.store import Indices, Store
from offrl.models.model import Architecture, Model
from offrl.models.stock import FLOORS, ROOTS, Stock
from offrl.policy.constraints import Constraints
from offrl.policy.rule import Rule
from offrl.replay.transitions import PolicyInput, logged_inputs

STARTS = 256  # A floor need not be exact, since the CVaR is flat about the best one.
FEWEST_STARTS = 32  # Each costs every action's quantiles at every floor, so with many actions there are fewer.


def some_starts(store: Store, episodes: Indices, shape: Architecture) -> PolicyInput | None:
    """What a policy sees at the start of some of those episodes. None if it has no stock."""
    if not shape.utility:
        return None
    rows = store.first_rows[
        np.random.default_rng(0).permutation(episodes)[: max(min(STARTS, 8 * STARTS // shape.actions), FEWEST_STARTS)]
    ]
    return logged_inputs(store, rows, 0 * rows, shape.window, history=bool(shape.past))


@torch.no_grad()
def prospects(model: Model, rule: Rule, starts: PolicyInput) -> Tensor:
    """As ``Model.prospects``."""
    plain = model.features(starts.observation, starts.padding_mask, starts.past)
    mask = Constraints(model.architecture.schema, model.architecture.forbid).within(starts)
    count, found = plain.shape[1], []
    amounts = model.span.amount(torch.linspace(0, 1, FLOORS))
    for root in ROOTS:
        for some in amounts.split(max(2**20 // (count * model.architecture.actions * model.architecture.outputs), 1)):
            amount = some.repeat_interleave(count)
            features = model.stocked(plain.repeat(1, len(some), 1), Stock(amount, 0 * amount + root**2, 0 * amount))
            chosen = rule.choose(model, features, None if mask is None else mask.repeat(len(some), 1))[:, None]
            both = (x.mean(0).gather(1, chosen) for x in (model.utilities(features)[0], model.means(features)))
            found.append(torch.stack([x.view(len(some), count).mean(1) for x in both]))
    return torch.cat(found, 1).view(2, len(ROOTS), FLOORS)
