"""Logging an environment."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from offrl.config.keywords import Location
from offrl.data.dataset import Dataset
from offrl.data.limits import MAX_STATES
from offrl.data.schema import Key
from offrl.data.writing import write_dataset
from offrl.errors import ConfigError
from offrl.files import check_output
from offrl.online.environments import Env, Environment, given_environment
from offrl.online.rollouts import Schedule, play
from offrl.policy.policy import Policy
from offrl.results.base import Result
from offrl.runs.opening import policy_of
from offrl.runs.run import RunPolicy

logger = logging.getLogger(__name__)


def collect(
    env: str | Env | Callable[[], Env],
    out: Location,
    policy: Policy | Location | None = None,
    *,
    epsilon: float = 0.0,
    episodes: int = Schedule.episodes,
    max_steps: int | None = None,
    parallel: int = Schedule.parallel,
    seed: int = 0,
) -> Result:
    """Write a log of an environment, under a policy that acts at random with the chance ``epsilon``, or else always."""
    schedule, environment = (
        Schedule(episodes=episodes, seed=seed, max_steps=max_steps, parallel=parallel),
        given_environment(env),
    )
    if environment is None:
        raise ConfigError("Give an environment: a Gymnasium id, an instance, or a function that makes one.")
    return collected(environment, out, None if policy is None else policy_of(policy, {}), schedule, epsilon)


def collected(
    environment: Environment, out: Location, policy: Policy | None, schedule: Schedule, epsilon: float
) -> Result:
    path = check_output(out, policy.run.files if isinstance(policy, RunPolicy) else ())
    data = played_log(environment, policy, schedule, epsilon)
    for warning in data.warnings:
        logger.warning("%s", warning)
    write_dataset(data, path)
    mean = float(data.returns().mean())
    facts = {"out": str(path), "episodes": data.num_episodes, "transitions": len(data), "mean_return": mean}
    return Result(
        facts, f"Wrote {len(data):,} transitions in {data.num_episodes:,} episodes to {path}. Mean return: {mean:.4g}"
    )


def played_log(environment: Environment, policy: Policy | None, schedule: Schedule, epsilon: float = 0.0) -> Dataset:
    """Episodes of a uniformly random policy, or of ``policy`` with a random action at chance ``epsilon``."""
    if not 0 <= epsilon <= 1:
        raise ConfigError(f"--epsilon must be from 0 to 1, got {epsilon}.")
    with environment.instances(min(2, schedule.episodes, schedule.parallel)) as (env, *_):
        action_space: Any = env.action_space
        states = _states(getattr(env, "observation_space", None), ())
    episodes = play(environment, policy, schedule, epsilon=epsilon, record=True)
    if cut := [len(episode.rewards) for episode in episodes if episode.capped]:
        logger.warning("%d episodes were stopped at the step cap of %d, and logged as truncated.", len(cut), cut[0])
    ends = np.cumsum([len(episode.rewards) for episode in episodes]) - 1
    terminals, timeouts = np.zeros((2, ends[-1] + 1), np.bool_)
    terminals[ends] = [episode.terminated for episode in episodes]
    timeouts[ends] = ~terminals[ends]
    data = Dataset.from_arrays(
        observations=_stack([step for episode in episodes for step in episode.observations[:-1]]),
        next_observations=_stack([step for episode in episodes for step in episode.observations[1:]]),
        actions=np.concatenate([episode.actions for episode in episodes]),
        rewards=np.concatenate([episode.rewards for episode in episodes]),
        action_probs=np.concatenate([episode.action_probs for episode in episodes]),
        terminals=terminals,
        timeouts=timeouts,
        num_actions=int(action_space.n),
        env_id=environment.id,
    )
    masks = [mask for episode in episodes for mask in episode.masks]  # One for each of the store's rows.
    free = np.ones(data.num_actions, np.bool_)
    if masked := any(mask is not None for mask in masks):
        stacked = np.stack([free if mask is None else mask for mask in masks])
        data = replace(data, logged=replace(data.logged, action_masks=stacked))
    # The space also counts the states that were never visited.
    leaves = [replace(x, states=x.states and max(x.states, states.get(x.key, 0))) for x in data.schema.leaves]
    actions = replace(data.schema.actions, base=int(action_space.start))
    return replace(data, schema=replace(data.schema, leaves=tuple(leaves), actions=actions, masked=masked))


def _stack(steps: Sequence[Any]) -> Any:
    if isinstance(steps[0], Mapping):
        return {name: _stack([step[name] for step in steps]) for name in steps[0]}
    if isinstance(steps[0], tuple):
        return {str(index): _stack(parts) for index, parts in enumerate(zip(*steps, strict=True))}
    try:
        return np.array(steps)
    except ValueError:
        raise ConfigError("The observations differ in shape. Pad them in a wrapper, with --env-factory.") from None


def _states(space: Any, key: Key) -> dict[Key, int]:
    if isinstance(space, spaces.Discrete) and space.start + space.n <= MAX_STATES:
        return {key: int(space.start + space.n)}
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {}
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return {path: count for name, part in parts for path, count in _states(part, (*key, str(name))).items()}
