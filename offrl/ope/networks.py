"""The estimator's own small networks, each fitted until it stops improving on episodes that it does not learn from.

Their gradients are written out. At this size autograd's bookkeeping would cost several times the arithmetic.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from offrl.data.splits import into_folds
from offrl.data.store import Indices
from offrl.ope.rows import chunks

BATCH, RATE = 256, 6e-3
CHECKED_ROWS = 4_096
# The rate halves at each check where the loss has not fallen by this share, and so many halvings end a fit.
PROGRESS, HALVINGS = 0.005, 3

Loss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From ``[B, O]`` outputs and their ``[B]`` row numbers to the summed loss and its ``[B, O]`` slopes."""


class Perceptron:
    """Two hidden layers. The inputs also go straight to the last, so that what is linear extrapolates."""

    def __init__(self, inputs: int, width: int, outputs: int, rng: np.random.Generator) -> None:
        shapes = [(inputs, width), (width,), (width, width), (width,), (width, outputs), (inputs, outputs), (outputs,)]
        scales = [inputs**-0.5, 0.5, width**-0.5, 0.1, 0, 0, 0]
        drawn = [scale * rng.standard_normal(math.prod(shape)) for shape, scale in zip(shapes, scales, strict=True)]
        self.weights = torch.from_numpy(np.concatenate(drawn, dtype=np.float32))
        self.slopes = torch.zeros_like(self.weights)
        self._layers, self._layer_slopes = (
            [part.view(shape) for part, shape in zip(flat.split(list(map(len, drawn))), shapes, strict=True)]
            for flat in (self.weights, self.slopes)
        )

    def hidden(self, inputs: Tensor) -> Tensor:
        return self._forward(inputs)[1]

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._forward(inputs)[2]

    def _forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first, first_bias, second, second_bias, last, direct, bias = self._layers
        lower = torch.addmm(first_bias, inputs, first).relu_()
        upper = torch.addmm(second_bias, lower, second).relu_()
        return lower, upper, torch.addmm(bias, upper, last).addmm_(inputs, direct)

    def differentiate(self, inputs: Tensor, rows: Tensor, loss: Loss) -> None:
        """Set ``slopes`` to the gradient of the loss."""
        lower, upper, outputs = self._forward(inputs)
        at_outputs = loss(outputs, rows)[1]
        at_upper = (at_outputs @ self._layers[4].T).mul_(upper.sign())
        at_lower = (at_upper @ self._layers[2].T).mul_(lower.sign())
        first, first_bias, second, second_bias, last, direct, bias = self._layer_slopes
        for layer, before, after in (
            (first, inputs, at_lower),
            (second, lower, at_upper),
            (last, upper, at_outputs),
            (direct, inputs, at_outputs),
        ):
            torch.mm(before.T, after, out=layer)
        for layer, after in (first_bias, at_lower), (second_bias, at_upper), (bias, at_outputs):
            torch.sum(after, 0, out=layer)

    @torch.inference_mode()
    def fit(self, inputs: Tensor, loss: Loss, episodes: Indices, updates: int, rng: np.random.Generator) -> None:
        """Adam, keeping the average of recent weights that did best on a fifth of the episodes.

        ``episodes`` is each row's. Rows of one episode are alike, so checking on its other rows would flatter.
        """
        groups = episodes if episodes.max() >= 10 else np.arange(len(episodes)) // max(len(episodes) // 50, 1)
        spared = into_folds(groups.max() + 1, 5, rng)[groups] == 4
        learnt, checked = np.flatnonzero(~spared), rng.permutation(np.flatnonzero(spared))[:CHECKED_ROWS]
        check, weights = torch.from_numpy(checked if len(checked) else learnt), self.weights
        mean, square, kept = torch.zeros_like(weights), torch.zeros_like(weights), weights.clone()
        best, done, halvings = math.inf, 0, 0
        while done < min(updates, len(learnt)) and halvings < HALVINGS:
            # Checks come often at first, since a noisy log has taught all it can after a few updates.
            batches, total = rng.choice(learnt, (20 + min(done // 2, updates // 8), BATCH)), torch.zeros_like(weights)
            for rows in torch.from_numpy(batches):
                self.differentiate(inputs.index_select(0, rows), rows, loss)
                mean.lerp_(self.slopes, 0.1)
                square.lerp_(self.slopes.square_().add_(1e-12), 0.01)
                done += 1
                rate = RATE * max(1 - done / updates, 0.05) / 2**halvings * (1 - 0.99**done) ** 0.5 / (1 - 0.9**done)
                total += weights.addcdiv_(mean.add_(1e-20), square.sqrt(), value=-rate)
            latest = weights.clone()
            weights.copy_(total / len(batches))
            score = float(loss(self(inputs[check]), check)[0])
            halvings += not score < (1 - PROGRESS) * best
            if score < best:
                best, kept = score, weights.clone()
            weights.copy_(latest)
        weights.copy_(kept)


def cross_entropy(logits: Tensor, chances: Tensor) -> tuple[Tensor, Tensor]:
    logs = logits.log_softmax(1).clamp_(min=-40)
    return -(chances * logs).sum(), logs.exp() - chances


def apply(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """``function`` of all the rows, a chunk at a time."""
    return torch.cat([function(inputs[part]) for part in chunks(len(inputs), inputs.shape[1] + 1024)])
