"""The 95% interval of a mean of independent episodes."""

import math

import numpy as np
from numpy.typing import ArrayLike


def mean_interval(values: ArrayLike) -> tuple[float, float] | None:
    """Student's interval. One value gives none."""
    sample = np.asarray(values, np.float64)
    if len(sample) < 2:
        return None
    half = _student(len(sample) - 1) * sample.std(ddof=1) / math.sqrt(len(sample))
    return float(sample.mean() - half), float(sample.mean() + half)


def _student(freedom: int) -> float:
    """The 97.5% point. With ``t = sqrt(freedom) tan(angle)``, the density is ``cos(angle) ** (freedom - 1)``."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
