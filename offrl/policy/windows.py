"""Today's rows with their episodes' past, as the windows that a policy sees."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from offrl.data.tables.history import earlier_steps
from offrl.data.tables.table import Table
from offrl.policy.observations import as_tensor
from offrl.policy.readout import Readout
from offrl.replay.transitions import PolicyInput


def with_history(
    readout: Readout, present: PolicyInput, today: Table | None, history: Table | None, date_format: str | None = None
) -> PolicyInput:
    """``present`` has ``today``'s ``[B, ...]`` observations. Without a ``history``, every episode is new."""
    shape, rows = readout.network.architecture, len(present.observation[0])
    steps = shape.window - 1
    before: list[Tensor] = [x.new_zeros(rows, steps, *x.shape[1:]) for x in present.observation]
    outcomes, padding = torch.zeros(rows, steps, 3), torch.ones(rows, steps, dtype=torch.bool)
    if today is not None and history is not None:
        found = earlier_steps(today, history, shape.schema, steps, shape.past, date_format)
        before = [as_tensor(found.observations, "The history").to(before[0].dtype)]
        outcomes, padding = torch.from_numpy(found.outcomes), torch.from_numpy(found.padding)
    leaves = tuple(torch.cat([x, own[:, None]], 1) for x, own in zip(before, present.observation, strict=True))
    return PolicyInput(
        leaves, pad(padding, (0, 1)), present.action_mask, outcomes if shape.past else None, present.progress
    )
