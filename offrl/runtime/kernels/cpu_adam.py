"""Adam and the target's update in one pass over the weights, on the CPU. See ``reference.adam``."""

import numpy as np

from offrl.runtime.kernels.instructions import Kernel, unpacked
from offrl.runtime.kernels.jit import ZERO, jit, span
from offrl.runtime.kernels.reference import BETA1, BETA2, EPSILON

MIX1, MIX2 = np.float32(1 - BETA1), np.float32(1 - BETA2)
# The moments of an idle unit decay into subnormal numbers, on which processors are many times slower.
TINY = np.float32(1e-30)
TYPES = "f4[:, :, ::1], f4[:, ::1], i8[::1], f8[:, ::1]"


@jit
def _share(part: int, parts: int, words: int) -> None:
    state, gradient, count, settings = unpacked(words, TYPES)
    done = count[0]
    root = (1 - BETA2 ** (done + 1.0)) ** 0.5
    for member in range(len(state)):
        lr = settings[member, 0] * (1 - done / settings[member, 1])
        rate, epsilon = np.float32(lr * root / (1 - BETA1 ** (done + 1.0))), np.float32(EPSILON * root)
        polyak, decay = np.float32(settings[member, 2]), np.float32(lr * settings[member, 3])
        a, b = span(part, parts, len(state), member, state.shape[2])
        weights, target, first, second = (
            state[member, 0, a:b],
            state[member, 1, a:b],
            state[member, 2, a:b],
            state[member, 3, a:b],
        )
        slopes = gradient[member, a:b]
        for i in range(b - a):
            mean = first[i] + MIX1 * (slopes[i] - first[i])
            square = second[i] + MIX2 * (slopes[i] * slopes[i] - second[i])
            first[i] = ZERO if abs(mean) < TINY else mean
            second[i] = ZERO if square < TINY else square
            weight = weights[i] - rate * mean / (np.sqrt(square) + epsilon) - decay * weights[i]
            weights[i] = weight
            target[i] += polyak * (weight - target[i])


ADAM = Kernel(_share, TYPES, lambda state, *_: state.size)
