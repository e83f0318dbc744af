"""How episodes end: deadlines that belong to the task, and cuts that must not bias the fit."""

from dataclasses import replace

import numpy as np

from offrl.data.dataset import Dataset

SLIGHT = 0.01  # A share of the episodes.


def has_deadline(data: Dataset) -> bool:
    """Whether episodes pile up as terminated at the longest length, so that the step number is part of the state."""
    logged = data.logged
    ended, longest = logged.terminated[logged.offsets[1:] - 1], logged.lengths == logged.lengths.max()
    there = np.count_nonzero(ended & longest)
    # Under a mere time limit some terminate at the last step too, as they do at every other.
    piled = there >= 0.9 * min(longest.sum(), ended.sum())
    return bool(logged.lengths.max() > 1 and there >= max(5, SLIGHT * len(ended)) and piled)


def with_deadline(data: Dataset) -> Dataset:
    """``data`` with a termination at the last step of its longest episodes."""
    logged = data.logged
    terminated = logged.terminated | (logged.steps == logged.lengths.max() - 1)
    return replace(data, logged=replace(logged, terminated=terminated))


def cut_evenly(data: Dataset) -> Dataset:
    """``data`` with terminations left out as often as the other steps of the same number are.

    A cut episode without its final observation loses its last step, and a terminated one never does.
    Left so, the task would seem to end sooner than it does.
    """
    logged, last = data.logged, data.logged.offsets[1:] - 1
    ended, steps = logged.terminated[last], logged.lengths - 1
    lost = ~(ended | data.has_final)
    if lost.mean() < SLIGHT:
        return data
    chances = np.bincount(steps, lost) / np.maximum(np.bincount(logged.steps, ~logged.terminated), 1)
    dropped = ended & (np.random.default_rng(0).random(len(last)) < chances[steps])
    terminated = logged.terminated.copy()
    terminated[last[dropped]] = False
    even = replace(data, logged=replace(logged, terminated=terminated), has_final=data.has_final & ~dropped)
    return even if len(even) else data
