"""The estimator's small networks, each fitted until it stops improving on episodes that it does not learn from."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offrl.data.splits import some_rows
from offrl.data.store import Matrix
from offrl.ope.constants import FOLDS, RATE, SAMPLE, UPDATES, WIDTH
from offrl.ope.rows import LogRows, chunks

Loss = Callable[[Tensor, Tensor], Tensor]
"""From ``[B, O]`` outputs and their ``[B]`` row numbers to ``[B]`` losses."""

_SEEDING = threading.Lock()  # All threads share torch's generator.


class Perceptron(nn.Module):
    """Two hidden layers. The inputs also go straight to the last, so that what is linear is learnt at once."""

    def __init__(self, inputs: int, outputs: int, seed: int) -> None:
        super().__init__()
        with _SEEDING, torch.random.fork_rng([]):
            torch.manual_seed(seed)
            first, second, self.last = (
                nn.Linear(inputs, WIDTH),
                nn.Linear(WIDTH, WIDTH),
                nn.Linear(WIDTH + inputs, outputs),
            )
        self.hidden = nn.Sequential(first, nn.ReLU(), second, nn.ReLU())
        for layer in first, second:  # So that units start with about the spread of their inputs.
            layer.weight.data *= 2
        for weights in self.last.parameters():
            nn.init.zeros_(weights)

    def lengths(self) -> Tensor:
        """Of each input's weights."""
        weights = torch.cat([self.get_parameter("hidden.0.weight"), self.last.weight[:, WIDTH:]])
        return (weights.square().sum(0) + 1e-12).sqrt()

    def forward(self, inputs: Tensor, wanted: Tensor | None = None) -> Tensor:
        """``[B, O]``, or only each row's ``[B, K]`` wanted outputs."""
        features = torch.cat([self.hidden(inputs), inputs], 1)
        if wanted is not None and self.last.out_features > 4 * WIDTH:
            weights = nn.functional.embedding(wanted, self.last.weight)
            return (weights * features[:, None]).sum(2) + self.last.bias[wanted]
        outputs: Tensor = self.last(features)
        return outputs if wanted is None else outputs.gather(1, wanted)


@torch.inference_mode(False)
def fitted(
    log: LogRows,
    inputs: Tensor,
    outputs: int,
    loss: Loss,
    seed: int,
    wanted: Callable[[Tensor], Tensor | None] = lambda _: None,
) -> Perceptron:
    """By Adam, with the mean weights of the stretch of updates that did best on one fold. Three that fail end it.

    ``wanted`` gives the only outputs that the loss needs at some rows.
    """
    network, rng = Perceptron(inputs.shape[1], outputs, seed), np.random.default_rng(seed)
    weights, counts = list(network.parameters()), torch.tensor(log.counts, dtype=torch.float32)
    step, spared = _adam(weights), log.folds[: log.acted] == FOLDS - 1
    spared &= (log.counts[~spared] > 0).any()
    learnt, checked = (np.flatnonzero(x & (log.counts > 0)) for x in (~spared, spared))
    checked = rng.permutation(checked)[: SAMPLE // 4]
    check, kept = torch.from_numpy(checked if len(checked) else learnt), network.state_dict()
    # Without a group lasso it would memorise the idle inputs, and stop, before it had learnt the shape of the others.
    lasso = float(counts[learnt].mean()) / len(learnt) ** 0.5
    best, done, failures = math.inf, 0, 0
    while done < min(UPDATES, len(learnt)) and failures < 3:
        # Checks come often at first, since a noisy log has taught all it can after a few updates.
        batches = rng.choice(learnt, (10 + min(done // 2, UPDATES // 8), min(SAMPLE // 20, len(learnt))))
        totals = [torch.zeros_like(x) for x in weights]
        for rows in torch.from_numpy(batches):
            misfit = (loss(network(inputs.index_select(0, rows), wanted(rows)), rows) * counts[rows]).mean()
            step(misfit + lasso * network.lengths().sum(), RATE * max(1 - done / UPDATES, 0.05) / 2**failures)
            torch._foreach_add_(totals, [x.data for x in weights], alpha=1 / len(batches))
            done += 1
        means = dict(zip(kept, totals, strict=True))
        score = float(
            loss(torch.func.functional_call(network, means, (inputs[check], wanted(check))), check) @ counts[check]
        )
        failures += not score < 0.998 * best
        if score < best:
            best, kept = score, means
    network.load_state_dict(kept)
    return network.requires_grad_(False)


def _adam(weights: Sequence[Tensor]) -> Callable[[Tensor, float], None]:
    """A step on a loss, at a rate. ``torch.optim`` would import the compiler, which takes longer than a fit."""
    moments, count = [[torch.zeros_like(x) for x in weights] for _ in range(2)], torch.zeros(())
    fixed: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0}

    def step(loss: Tensor, rate: float) -> None:
        gradients, counts = [x.contiguous() for x in torch.autograd.grad(loss, weights)], [count.add_(1)] * len(weights)
        with torch.no_grad():
            torch._fused_adam_(
                [*weights],
                gradients,
                moments[0],
                moments[1],
                [],
                counts,
                lr=rate,
                amsgrad=False,
                maximize=False,
                **fixed,
            )

    return step


def apply(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """``function`` of all the rows, a chunk at a time."""
    outputs = torch.empty(len(inputs), function(inputs[:1]).shape[1])
    for part in chunks(len(inputs), inputs.shape[1] + outputs.shape[1] + 4 * WIDTH):
        outputs[part] = function(inputs[part])
    return outputs


def whitening(columns: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    """The map to at most ``count`` principal components, each with a variance of 1, the largest first."""
    columns = columns[some_rows(len(columns), SAMPLE)]
    centred = (columns - (middle := columns.mean(0))).double()
    variances, directions = (x.flip(-1) for x in torch.linalg.eigh(centred.T @ centred / len(columns)))
    kept = min(int((variances > 1e-4 * variances[0].clamp(min=1e-6)).sum()), count)  # The rest is rounding.
    scaled = (directions[:, :kept] / variances[:kept].sqrt()).float()
    return lambda rows: (rows - middle) @ scaled


def slopes(columns: Matrix, targets: Matrix) -> Matrix:
    """By least squares, on a sample of the rows."""
    if len(columns) > 5 * SAMPLE:
        rows = some_rows(len(columns), 5 * SAMPLE)
        columns, targets = columns[rows], targets[rows]
    gram = (columns.T @ columns).astype(np.float64)
    return np.linalg.solve(gram + 0.1 * np.eye(len(gram)), columns.T @ targets).astype(np.float32)
