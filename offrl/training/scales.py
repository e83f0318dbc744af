"""The size of a log's returns and observations, so that one set of defaults fits any units."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from offrl.data.store import Store
from offrl.models.encoder import Encoder
from offrl.models.inputs import Scaler
from offrl.models.lookup import StateIndex

# Observation statistics are taken from about this many values of each leaf, evenly spread over the log.
SAMPLED_VALUES = 2**25
CHUNK_VALUES = 2**21
UNLIMITED = 1e30  # JSON has no infinity.


class ReturnScale(NamedTuple):
    center: float
    scale: float
    support: tuple[float, float]  # In scaled units, as are the limits.
    limits: tuple[float, float]  # No sequence of the logged rewards returns less or more.


def returns_to_go(store: Store, gamma: float) -> NDArray[np.float64]:
    """``[N]`` discounted returns from each transition.

    An episode that was cut off goes on at one value for all: the mean of the result itself.
    """
    total, carried = store.rewards.astype(np.float64), gamma * ~store.terminated * 1.0
    left = np.repeat(store.lengths, store.lengths) - store.steps
    span = 1
    while len(index := np.flatnonzero(left > span)):  # Each pass doubles the rewards summed.
        total[index] += carried[index] * total[index + span]
        carried[index] *= carried[index + span]
        span *= 2
    ending = 1 - carried.mean()
    total += carried * (total.mean() / ending if ending > 1e-6 else 0)
    return total


def return_scale(store: Store, gamma: float) -> ReturnScale:
    returns = returns_to_go(store, gamma)
    center = float(returns.mean())
    # Where the returns are all but equal, their spread is rounding and says nothing of their size.
    scale = max(float(returns.std()), 0.01 * abs(center)) or 1.0
    # A policy may beat the log's best episode, but not what the rewards allow.
    margin = max(float(np.ptp(returns)) / 4, scale)
    least, most = -_highest(-store.rewards, store.terminated, gamma), _highest(store.rewards, store.terminated, gamma)
    low, high = max(returns.min() - margin, least), min(returns.max() + margin, most)
    if high - low < scale:
        low, high = center - scale, center + scale
    scaled = [float(np.clip((value - center) / scale, -UNLIMITED, UNLIMITED)) for value in (low, high, least, most)]
    return ReturnScale(center, scale, (scaled[0], scaled[1]), (scaled[2], scaled[3]))


def _highest(rewards: NDArray[np.float32], terminated: NDArray[np.bool_], gamma: float) -> float:
    """The most that any sequence of these rewards can return."""
    last, step = (float(rewards[rows].max(initial=-math.inf)) for rows in (terminated, ~terminated))
    if gamma < 1:
        return max(last, step / (1 - gamma))
    return math.inf if step > 0 else max(last, 0.0)


def fit_scalers(encoder: Encoder | StateIndex, store: Store) -> None:
    """Set each scaler to the mean and spread of the observations that were acted on."""
    rows = store.rows
    for scaler, field, leaf in zip(encoder.scalers, encoder.fields, store.observations.values(), strict=True):
        if not isinstance(scaler, Scaler) or scaler.is_state:
            continue
        size = math.prod(field.shape)
        sample = rows[np.linspace(0, len(rows) - 1, min(len(rows), SAMPLED_VALUES // size + 1)).astype(np.int64)]
        axes = (0,) if field.grid_axis is None else (0, field.grid_axis + 1, field.grid_axis + 2)
        # Sums are taken about the first row's level, where a large offset cannot swamp them.
        origin = leaf[sample[:1]].astype(np.float64).mean(axes, keepdims=True)
        first = second = np.zeros_like(origin)
        for chunk in np.array_split(sample, min(len(sample) * size // CHUNK_VALUES + 1, len(sample))):
            values, share = leaf[chunk] - origin, len(chunk) / len(sample)
            first = first + share * values.mean(axes, keepdims=True)
            second = second + share * np.square(values).mean(axes, keepdims=True)
        mean, spread = (origin + first)[0], np.sqrt(np.maximum(second - first**2, 0))[0]
        scaler.mean.copy_(torch.as_tensor(mean))
        scaler.gain.copy_(torch.as_tensor(1 / np.where(spread > 1e-30, spread, np.maximum(np.abs(mean), 1))))
