"""A world is a simulated problem with a good rule and a ruinous one.

It plays many episodes at once. ``start`` gives their states, ``step`` moves them on, and a policy sees only what
``observe`` gives.
"""

import runpy
from functools import cache
from types import SimpleNamespace

import numpy as np

from benchmarks import ROOT


class World:
    actions: int
    gamma: float
    episodes: int  # In a well-covered log.
    cut = None  # The log truncates episodes here, and the value goes on.
    deadline = None  # Episodes terminate here.
    randomness = (0.5, 0.5)  # The range of an episode's share of random actions, in a well-covered log.
    skill = 0.6  # The share of states in which the behaviour policy otherwise follows the good rule.
    trials = 40_000  # The episodes that measure a true value.

    def observe(self, state, rng):
        return state.astype(np.float32)

    def practice(self, seen):
        """``[B, A]`` propensities of a behaviour policy that comes with the problem, if one does."""


class Placebo:
    """A world that ignores the actions and draws its own, so that no policy has any gain."""

    def __init__(self, world):
        self.world = world

    def __getattr__(self, name):
        return getattr(self.world, name)

    def step(self, state, action, rng):
        return self.world.step(state, rng.integers(self.actions, size=len(action)), rng)


def draw(probabilities, rng):
    """A column for each row."""
    below = probabilities.cumsum(1)
    return (below <= rng.random((len(below), 1)) * below[:, -1:]).sum(1)


@cache
def recipe(name):
    """The names in one of the scripts of ``datasets/``, which is not a package."""
    return SimpleNamespace(**runpy.run_path(str(ROOT / "datasets" / f"{name}.py")))
