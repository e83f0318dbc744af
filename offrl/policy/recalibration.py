"""The correction that makes a model's forecasts come true on episodes that it did not learn from."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class Recalibration(nn.Module):
    """In scaled units. It keeps the differences between actions, and so changes no choice.

    The ``record`` has a row for each part of an episode, which begins at one of the ``steps``. For the ``means`` and
    the ``quantiles``, it has a slope on the case's mean over all actions, and then shifts. The quantiles' ``widths``
    are the factors of their distances from their own mean. The ``errors`` are the standard errors of a forecast.
    """

    steps: Tensor  # [T]
    of_means: Tensor  # [T, 2]
    of_quantiles: Tensor  # [T, 1 + N]
    widths: Tensor  # [T]
    errors: Tensor  # [T]

    def __init__(self, record: Mapping[str, Any]) -> None:
        super().__init__()
        for name in "steps", "of_means", "of_quantiles", "widths", "errors":
            self.register_buffer(name, torch.tensor(record[name.removeprefix("of_")]).float())

    def means(self, means: Tensor, step: Tensor) -> Tensor:
        """``[B, A]``, at each row's ``[B]`` step."""
        line = self.of_means[self._part(step)]
        return means + line[:, :1] * means.mean(1, keepdim=True) + line[:, 1:]

    def quantiles(self, quantiles: Tensor, usual: Tensor, step: Tensor) -> Tensor:
        """``[B, A, N]``, which may now cross. ``usual`` is ``[B]``, the mean of all the actions' quantiles."""
        line, means = self.of_quantiles[part := self._part(step)][:, None], quantiles.mean(2, keepdim=True)
        moved = means + line[..., :1] * usual[:, None, None] + line[..., 1:]
        return moved + self.widths[part][:, None, None] * (quantiles - means)

    def error(self, step: Tensor) -> Tensor:
        return self.errors[self._part(step)]

    def _part(self, step: Tensor) -> Tensor:
        return (step[:, None] >= self.steps).long().sum(1) - 1
