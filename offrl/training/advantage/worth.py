"""The worth of each case, whatever is done for it, and the surprises that it leaves. It is never served."""

import numpy as np
import torch
from torch import Tensor

from offrl.data.store import Floats
from offrl.intervals import ROUNDING
from offrl.ope.rows import LogRows, chunks
from offrl.ope.state import ahead
from offrl.training.advantage.terms import Inputs, as_tensors, design

FADE = 0.7  # A step, of what only a model foresees: later gains over the log, and effects that no feature shows.
RIDGE = 3.0  # In rows. It only steadies the terms that few rows have.


class Worth:
    """Values that are sums of terms, by least-squares temporal differences on the logged steps.

    Attributes:
        means: ``[K]``, which are taken off the ``terms``.
    """

    def __init__(self, log: LogRows, inputs: Inputs) -> None:
        ranked = inputs.ranked([ahead(log, 0.9)], np.ones(log.acted), np.zeros(log.acted, np.int64))
        self._log, self.terms = log, as_tensors(inputs.for_values(ranked))
        self._design = design(self.terms, inputs.values)
        self.means = self._design.mean(1) * (torch.arange(size := len(self._design)) > 0)
        self._design -= self.means[:, None]
        gram, onward, ended = torch.zeros(3, size, size, dtype=torch.float64)
        for part in chunks(log.acted, size):
            here, discounts = self._design[:, : log.acted][:, part], torch.from_numpy(log.discounts[part]).float()
            gram += here @ here.T
            if self.is_sequential:
                onward += here @ (self._design[:, torch.from_numpy(log.following[part])] * discounts).T
                ended += here[:, discounts == 0] @ here[:, discounts == 0].T
        gram += RIDGE * torch.diag((torch.arange(size) > 0) + ROUNDING)
        systems = torch.stack([gram, gram - ended, gram - onward, gram - FADE * onward])
        self._of_all, self._of_going, self._of_returns, self._of_fading = torch.linalg.inv(systems)

    @property
    def is_sequential(self) -> bool:
        return bool(self._log.discounts.any())

    def weights(self, rewards: Floats, gains: Floats) -> Tensor:
        """``[K]``, for the discounted sums of the log's ``[N]`` rewards, and of a policy's ``[N]`` gains over it.

        The gains fade, as if the policy soon gave way to the log. Over a long horizon their errors feed themselves.
        """
        return self._fitted(self._of_returns, rewards) + self._fitted(self._of_fading, gains)

    def surprises(self, rewards: Floats, weights: Tensor) -> list[Floats]:
        """``[N]`` each: in the reward, in whether the episode went on, and in where to. They add up to the step's.

        An action often moves only one of them, and that one has less noise than their sum.
        """
        log, paid = self._log, rewards - self.usual(rewards)
        if not self.is_sequential:
            return [paid]
        onward = log.discounts * (weights @ self._design).numpy()[log.following]
        staying = (log.discounts > 0) * self._at_steps(self._fitted(self._of_going, onward))
        return [paid, staying - self.usual(staying), onward - staying]

    def precisions(self, surprises: Floats) -> Floats:
        """``[N]`` about one over each step's variance. The floor keeps a few quiet steps from deciding everything."""
        sizes = np.abs(surprises)
        return np.asarray(1 / np.square(np.maximum(self.usual(sizes) / (sizes.mean() or 1), 0) + 0.5))

    def usual(self, column: Floats) -> Floats:
        """``[N]`` its regression on the terms."""
        return self._at_steps(self._fitted(self._of_all, column))

    def _fitted(self, inverse: Tensor, column: Floats) -> Tensor:
        return (inverse @ (self._design[:, : len(column)] @ torch.tensor(column).float()).double()).float()

    def _at_steps(self, weights: Tensor) -> Floats:
        return (weights @ self._design[:, : self._log.acted]).double().numpy()
