"""The quantile Huber loss and its gradient in one pass on the CPU."""

import numpy as np
from numba import carray

from offrl.runtime.kernels.cpu_memory import on_stack
from offrl.runtime.kernels.instructions import Kernel, unpacked
from offrl.runtime.kernels.jit import ZERO, jit

HALF, ONE = np.float32(0.5), np.float32(1)
LANES = 32
TYPES = "f4[:, ::1], f4[:, ::1], f4[:, ::1], f4, f4[::1], f4[:, ::1]"


@jit
def _pair(error: np.float32, tau: np.float32, kappa: np.float32) -> tuple[np.float32, np.float32]:
    """One pair's loss, and its slope in the error. The test on kappa is lifted out of the loops."""
    if kappa == ZERO:
        slope = (tau if error > ZERO else ZERO) + (tau - ONE if error < ZERO else ZERO)
        return slope * error, slope
    clipped = min(max(error, -kappa), kappa)
    slope = clipped * (ONE - tau if error < ZERO else tau)
    return slope * (error - HALF * clipped), slope


@jit
def _share(part: int, parts: int, words: int) -> None:
    quantiles, targets, taus, kappa, loss, gradient = unpacked(words, TYPES)
    rows, width = quantiles.shape
    samples = targets.shape[1]
    # On the stack and of a fixed size, they stay in registers.
    values, levels = carray(on_stack(LANES), LANES), carray(on_stack(LANES), LANES)
    terms, slopes = carray(on_stack(LANES), LANES), carray(on_stack(LANES), LANES)
    for row in range(rows * part // parts, rows * (part + 1) // parts):
        total, share = ZERO, ONE / np.float32(samples)
        for first in range(0, width, LANES):
            own, row_taus = quantiles[row, first : first + LANES], taus[row if len(taus) > 1 else 0, first:]
            for n in range(LANES):
                values[n] = levels[n] = terms[n] = slopes[n] = ZERO
            for n in range(len(own)):
                values[n], levels[n] = own[n], row_taus[n]
            for m in range(samples):
                for n in range(LANES):
                    term, slope = _pair(targets[row, m] - values[n], levels[n], kappa)
                    terms[n] += term
                    slopes[n] += slope
            result = gradient[row, first:]
            for n in range(len(own)):
                total += terms[n]
                result[n] = -slopes[n] * share
        loss[row] = total * share


QUANTILE_HUBER = Kernel(_share, TYPES, lambda quantiles, targets, *_: quantiles.size * targets.shape[1])
