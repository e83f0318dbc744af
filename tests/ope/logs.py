"""Logs written out step by step, and policies that take given actions."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import offrl
from offrl.data.dataset import aligned
from offrl.ope import Estimator, assess, candidates


def log(*episodes, cut=False, probabilities=None, **options):
    """Episodes of ``(state, action, reward)``. If ``cut``, each is truncated in the state that it was last in."""
    states, actions, rewards = map(np.array, zip(*(step for episode in episodes for step in episode), strict=True))
    last = np.isin(np.arange(len(states)), np.cumsum([len(episode) for episode in episodes]) - 1)
    return offrl.Dataset.from_arrays(
        observations=states,
        next_observations=np.where(last, states, np.roll(states, -1)),
        actions=actions,
        rewards=rewards.astype(np.float32),
        terminals=last & (not cut),
        timeouts=last & cut,
        action_probs=None if probabilities is None else np.broadcast_to(probabilities, len(states)).copy(),
        **{"num_actions": 2, "action_base": 0} | options,
    )


def trained(data, **options):
    with tempfile.TemporaryDirectory() as folder:
        defaults = {"steps": 150, "hidden": (32,), "batch_size": 64, "lr": 0.02, "holdout": 0.0, "threads": 1}
        return offrl.train(data, Path(folder) / "run", **defaults | options)


@cache
def taking(*actions, gamma=1.0, num_actions=2):
    """A policy that takes ``actions[state]``."""
    lessons = log(*[[(state, action, 0.0)] for state, action in enumerate(actions)], num_actions=num_actions)
    policy = trained(lessons, algo="bc", gamma=gamma, steps=60)
    assert policy.predict(np.arange(len(actions))).tolist() == list(actions)
    return policy


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


def estimate(policy, data, *, episodes=None, trained_on=False, seed=0, distribution=True):
    data = aligned(data if episodes is None else data.select(episodes), policy.schema)
    estimator = Estimator(data, gamma=policy.gamma, window=policy.window, seed=seed)
    return assess(estimator, candidates.trained(policy, trained_on=trained_on), tails=distribution)
