"""Scarce actions go to the rows that gain most by them, over their best other action."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np
import torch
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import csr_array

from offrl.data.schema import Schema
from offrl.data.store import Flags, Floats, Indices
from offrl.errors import ConfigError, DatasetError
from offrl.policy.constraints import Constraints
from offrl.policy.readout import Readout
from offrl.replay.transitions import PolicyInput

MOST = 16  # Capacities at once. An action's uses are the bits of one number.
FARTHEST = 1e3  # In spreads. The penalty on an action that was never logged has no bound, and a solver needs one.


class Capacity:
    """For each expression, the most rows that may get an action of which it is true. Below 1, that is a share."""

    def __init__(self, schema: Schema, amounts: Mapping[str, float]) -> None:
        if not isinstance(amounts, Mapping) or not 0 < len(amounts) <= MOST:
            raise ConfigError(
                f"""A capacity maps 1 to {MOST} expressions to numbers, as in {{"action == 'call'": 45}}."""
            )
        for text, amount in amounts.items():
            if (
                isinstance(amount, bool)
                or not isinstance(amount, Real)
                or not (0 <= amount < 1 or (amount >= 1 and amount % 1 == 0))
            ):
                raise ConfigError(
                    f"The capacity of {text} must be a whole number of rows, or a share below 1; got {amount!r}."
                )
        try:
            self._uses, self.amounts = Constraints(schema, list(amounts)), dict(amounts)
            self._uses.ask_about_gaps()
        except (ConfigError, DatasetError) as error:
            raise type(error)(error.args[0].replace("--forbid", "--capacity")) from None

    @torch.no_grad()
    def options(self, readout: Readout, given: PolicyInput) -> tuple[Floats, Indices]:
        """``[B, A]`` the policy's scores, which are minus infinity where forbidden, and the bits of what each uses."""
        mask = readout.allowed(given)
        scores = readout.rule.scores(readout.network, readout.features(given), mask).double()
        scores = scores.clamp(min=scores.amax(1, keepdim=True) - FARTHEST)
        bits = torch.stack([x.long() << place for place, x in enumerate(self._uses.broken(given.present))]).sum(0)
        return (scores if mask is None else scores.where(mask, -math.inf)).numpy(), bits.numpy()

    def within(self, scores: Floats, bits: Indices) -> Flags:
        """``[B, A]`` the actions that use no more than the row was given. Any choice among them keeps the capacity."""
        # A product such as 0.29 * 100 falls just short of the whole number that it stands for.
        slots = [int(x) if x >= 1 else math.floor(round(x * len(scores), 6)) for x in self.amounts.values()]
        if (given := assigned(scores, bits, slots)) is None:
            raise DatasetError(
                f"No decisions keep the capacity of {' and '.join(self.amounts)}: too many rows are allowed no other "
                "action. Raise it, or leave some rows out."
            )
        return np.asarray((bits & ~given[:, None]) == 0)


def assigned(scores: Floats, bits: Indices, slots: list[int]) -> Indices | None:
    """``[B]`` what each row uses when the scores' sum is highest within the ``slots``. None if nothing keeps them."""
    wanted = bits[np.arange(len(bits)), scores.argmax(1)]
    if all(np.count_nonzero(wanted >> place & 1) <= most for place, most in enumerate(slots)):
        return np.asarray(wanted)
    kinds = np.unique(bits)
    best = np.stack([np.where(bits == kind, scores, -np.inf).max(1) for kind in kinds], 1)
    free = best[:, 0] if kinds[0] == 0 else np.full(len(best), -np.inf)
    if len(slots) == 1:
        order = np.argsort(free - best[:, -1], kind="stable")
        return None if np.isinf(free).sum() > slots[0] else np.isin(np.arange(len(best)), order[: slots[0]]) * 1
    rows, places = np.nonzero(np.isfinite(best) & ((best > free[:, None]) | (kinds == 0)))
    each = csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))))
    uses = np.stack([kinds[places] >> place & 1 for place in range(len(slots))])
    losses = (best.max(1, keepdims=True) - best)[rows, places]
    limits = [LinearConstraint(each, 1, 1), LinearConstraint(uses, 0, slots)]
    # Its tolerances are absolute, and an advantage may be a thousandth of a spread.
    found = milp(
        losses / (np.median(losses[losses > 0]) if losses.any() else 1),
        integrality=1,
        bounds=(0, 1),
        constraints=limits,
    )
    return None if found.x is None else np.asarray(kinds[places[found.x > 0.5]])
