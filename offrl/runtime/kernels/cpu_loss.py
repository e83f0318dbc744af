"""The quantile Huber loss and its gradient in one pass on the CPU."""

import numpy as np

from offrl.runtime.kernels.instructions import Kernel, unpacked
from offrl.runtime.kernels.jit import ZERO, jit

HALF, ONE = np.float32(0.5), np.float32(1)
LANES = 8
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
    lanes = -(-width // LANES) * LANES  # Padded, so that no scalar loop finishes a row.
    values, levels = np.zeros(lanes, np.float32), np.zeros(lanes, np.float32)
    terms, slopes = np.empty(lanes, np.float32), np.empty(lanes, np.float32)
    for row in range(rows * part // parts, rows * (part + 1) // parts):
        row_taus = taus[row if len(taus) > 1 else 0]
        for n in range(width):
            values[n], levels[n] = quantiles[row, n], row_taus[n]
        terms[:] = slopes[:] = ZERO
        # Four targets a pass keep the loop bound by arithmetic, and not by its stores.
        for m in range(0, samples - 3, 4):
            a, b, c, d = targets[row, m], targets[row, m + 1], targets[row, m + 2], targets[row, m + 3]
            for n in range(lanes):
                term_a, slope_a = _pair(a - values[n], levels[n], kappa)
                term_b, slope_b = _pair(b - values[n], levels[n], kappa)
                term_c, slope_c = _pair(c - values[n], levels[n], kappa)
                term_d, slope_d = _pair(d - values[n], levels[n], kappa)
                terms[n] += term_a + term_b + term_c + term_d
                slopes[n] += slope_a + slope_b + slope_c + slope_d
        for m in range(samples - samples % 4, samples):
            for n in range(lanes):
                term, slope = _pair(targets[row, m] - values[n], levels[n], kappa)
                terms[n] += term
                slopes[n] += slope
        total, share = ZERO, ONE / np.float32(samples)
        for n in range(width):
            total += terms[n]
            gradient[row, n] = -slopes[n] * share
        loss[row] = total * share


QUANTILE_HUBER = Kernel(_share, TYPES, lambda quantiles, targets, *_: quantiles.size * targets.shape[1])
