"""Rewards that a table gives only at each episode's end."""

import numpy as np

from offrl.data.episodes.boundaries import Boundaries
from offrl.data.log import Log, Places
from offrl.names import MissingFieldError


def check_reward_gaps(log: Log, bounds: Boundaries, places: Places) -> list[str]:
    """Empty cells were read as 0. That is right only if all but last rows are empty, and no termination is."""
    steps, ends, terminated = (np.roll(x, int(bounds.arrival)) for x in (bounds.steps, bounds.ends, bounds.terminated))
    notices = []
    for (name,), column in log.leaves("reward_gap").items():
        empty = column.read() & steps
        sparse = not (steps & ~ends & ~empty).any()
        if (faulty := empty & terminated if sparse else empty).any():
            remedy = (
                "An episode that has ended needs its reward: fill it in, or remove the episode."
                if (faulty & terminated).any()
                else f'Fill them in or, if empty means 0, give --field "reward=`{name}` * (not missing(`{name}`))".'
            )
            raise MissingFieldError(
                f"{name} must hold numbers, but {faulty.sum():,} of its {len(faulty):,} cells do not: the first is "
                f"empty, at {places.describe(int(faulty.argmax()))}. {remedy}"
            )
        if empty.any():
            notices.append(
                f"{name} is given only on episodes' last rows. Its {empty.sum():,} empty cells are read as 0."
            )
    return notices
