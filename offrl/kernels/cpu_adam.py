"""Adam and the target's update in one pass over the weights, on the CPU."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from offrl.kernels.jit import ZERO, Floats, jit, run, threaded
from offrl.kernels.reference import Adam

# The moments of an idle unit decay into subnormal numbers, on which processors are many times slower.
TINY = np.float32(1e-30)


def adam(state: Tensor, gradient: Tensor, count: Tensor, settings: Adam) -> None:
    """See ``reference.adam``."""
    done = int(count)
    rate = settings.lr * (1 - done / settings.steps)
    root = (1 - settings.beta2 ** (done + 1)) ** 0.5
    factors = (
        1 - settings.beta1,
        1 - settings.beta2,
        rate * root / (1 - settings.beta1 ** (done + 1)),
        settings.epsilon * root,
        rate * settings.weight_decay,
        settings.polyak,
    )
    run(_share, _all_shares, 4 * len(gradient), state.numpy(), gradient.numpy(), np.array(factors, np.float32))


@jit
def _share(part: int, parts: int, state: Floats, gradient: Floats, factors: Floats) -> None:
    mix1, mix2, rate, epsilon, decay, polyak = factors
    span = slice(len(gradient) * part // parts, len(gradient) * (part + 1) // parts)
    weights, target, first, second = state[0][span], state[1][span], state[2][span], state[3][span]
    slopes = gradient[span]
    for i in range(len(slopes)):
        mean = first[i] + mix1 * (slopes[i] - first[i])
        square = second[i] + mix2 * (slopes[i] * slopes[i] - second[i])
        first[i] = ZERO if abs(mean) < TINY else mean
        second[i] = ZERO if square < TINY else square
        weight = weights[i] - rate * mean / (np.sqrt(square) + epsilon) - decay * weights[i]
        weights[i] = weight
        target[i] += polyak * (weight - target[i])


@threaded
def _all_shares(parts: int, *arguments: Any) -> None:
    for part in prange(parts):
        _share(part, parts, *arguments)
