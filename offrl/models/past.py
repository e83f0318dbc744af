"""An episode's last actions, rewards and gaps, as a network's inputs."""

from collections.abc import Hashable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from offrl.data.store import Store

FARTHEST = 4.0  # In standard deviations. One huge reward must not rule what follows it.


class PastEncoder(nn.Module):
    """``[B, K, 3]`` as ``Store.outcomes`` has them, oldest first, to ``[B, size]``.

    Beside each step it gives how often each action was taken, and the mean reward. An offer that has tired a customer
    does so at whichever step it was made, and one input learns that sooner than ``K`` do.
    """

    center: Tensor  # [2], of a reward and of a gap's logarithm.
    gain: Tensor  # [2], 0 for one that never varied.

    def __init__(self, steps: int, actions: int) -> None:
        super().__init__()
        self.steps, self.actions, self.size = steps, actions, (steps + 1) * (actions + 2)
        self.register_buffer("center", torch.zeros(2))
        self.register_buffer("gain", torch.zeros(2))

    def fit(self, store: Store) -> None:
        """To the steps that another follows."""
        if len(rows := store.rows[~store.terminated]):
            numbers = _numbers(torch.from_numpy(store.outcomes[rows])).double().numpy()
            self.center.copy_(torch.from_numpy(numbers.mean(0)))
            self.gain.copy_(torch.from_numpy((np.ptp(numbers, axis=0) > 0) / np.maximum(numbers.std(0), 1e-30)))

    def forward(self, past: Tensor, padding_mask: Tensor) -> Tensor:
        """The mask is the window's, with the present step last."""
        real = ~padding_mask[:, :-1, None]
        taken = (past[..., :1] == torch.arange(float(self.actions), device=past.device)).float()
        numbers = ((_numbers(past) - self.center) * self.gain).clamp(-FARTHEST, FARTHEST)
        each = torch.where(real, torch.cat([2 * taken, numbers], 2), 0)
        sums, count = each.sum(1), real.sum(1).clamp(min=1)
        return torch.cat([each.flatten(1), sums[:, :-2], sums[:, -2:] / count], 1)

    def input_names(self) -> Iterator[Hashable]:
        """They stay the same when new actions join."""
        return (("past", step, x) for step in range(self.steps + 1) for x in (*range(self.actions), "reward", "gap"))


def _numbers(outcomes: Tensor) -> Tensor:
    return torch.cat([outcomes[..., 1:2], (1 + outcomes[..., 2:].clamp(min=0)).log()], -1)
