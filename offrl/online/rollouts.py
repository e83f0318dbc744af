"""Playing episodes, many side by side, with one call of the policy for all of them."""

import logging
import math
from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from offrl.errors import ConfigError, DatasetError
from offrl.online.environments import Env, Environment, blaming
from offrl.policy.observations import checked, checked_mask, leaves_of
from offrl.policy.policy import Policy
from offrl.progress_bar import progress_bar
from offrl.replay.transitions import PolicyInput

logger = logging.getLogger(__name__)

STEP_CAP = 10_000  # For an environment with no time limit of its own.
FORECAST_STEPS = 100  # The first steps of an episode, whose predicted quantiles are kept.


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Which episodes are played. The seed of each depends only on ``seed`` and its number."""

    episodes: int = 100
    seed: int = 0
    max_steps: int | None = None
    parallel: int = 32

    def __post_init__(self) -> None:
        for name, low in (("episodes", 1), ("seed", 0), ("max_steps", 1), ("parallel", 1)):
            if (value := getattr(self, name)) is not None and not (isinstance(value, Integral) and int(value) >= low):
                raise ConfigError(f"{name} must be a whole number of at least {low}, got {value!r}.")


@dataclass
class Episode:
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    capped: bool = False  # Stopped by us, and not by the environment.
    # If forecasts were asked for: the taken action's quantiles, and its value at the first and last steps.
    quantiles: list[NDArray[np.float32]] = field(default_factory=list)
    first_value: float = 0.0
    last_value: float = 0.0
    # If it was recorded. Observations and masks include the final one.
    observations: list[Any] = field(default_factory=list)
    masks: list[NDArray[np.bool_] | None] = field(default_factory=list)
    actions: list[int] = field(default_factory=list)  # Numbered from 0.
    action_probs: list[float] = field(default_factory=list)


def play(
    environment: Environment,
    policy: Policy | None,
    schedule: Schedule,
    *,
    epsilon: float = 0.0,
    forecasts: bool = False,
    record: bool = False,
    quiet: bool = False,
) -> list[Episode]:
    """The episodes of ``policy``, which takes a random allowed action with chance ``epsilon``. None always does."""
    if policy and (
        (policy.architecture.past and policy.architecture.past.clock) or "discount" in policy.tracker.needed
    ):
        raise ConfigError("The policy looks at the time between steps, which an environment does not give. Use a log.")
    episodes = [Episode() for _ in range(schedule.episodes)]
    waiting = iter(enumerate(episodes))
    with (
        environment.instances(min(schedule.episodes, schedule.parallel)) as envs,
        progress_bar(total=len(episodes), unit=" episodes", hidden=quiet, leave=False) as bar,
        blaming(f"{environment.name} failed"),
    ):
        games = [_Game(env, policy, record) for env in envs]
        if policy is not None:
            _check_actions(environment.name, games[0].count, policy)
        own_limit = getattr(getattr(envs[0], "spec", None), "max_episode_steps", None)
        cap = schedule.max_steps or own_limit or STEP_CAP
        try:
            games = [game for game in games if game.start(next(waiting, None), schedule.seed)]
            if policy is not None and not quiet:
                _notices(environment.name, games[0], policy)
            while games:
                choices = [0] * len(games) if policy is None else _decide(policy, games, forecasts)
                going = []
                for game, choice in zip(games, choices, strict=True):
                    if ended := game.step(choice, 1.0 if policy is None else epsilon, cap):
                        bar.update()
                    if not ended or game.start(next(waiting, None), schedule.seed):
                        going.append(game)
                games = going
        except DatasetError as error:
            raise ConfigError(
                f"{environment.name} does not fit the policy: {error} Name the environment that the log came "
                "from, or wrap this one to match with --env-factory."
            ) from error
    return episodes


class _Game:
    """One instance of the environment, and the episode that it is playing."""

    def __init__(self, env: Env, policy: Policy | None, record: bool) -> None:
        space: Any = env.action_space
        self.env, self.record, self.count, self.first = env, record, int(space.n), int(space.start)
        self.tracker = policy.tracker if policy and policy.tracker.is_used else None
        self.fields = policy.architecture.fields if policy else ()
        self.history: deque[list[NDArray[Any]]] = deque(maxlen=policy.window if policy else 1)
        self.outcomes: list[tuple[float, float, float]] = []  # Of the steps in the history.

    def start(self, numbered: tuple[int, Episode] | None, seed: int) -> bool:
        if numbered is None:
            return False
        number, self.episode = numbered
        self.random = np.random.default_rng([seed, number])
        self.history.clear()
        self.outcomes, self.progress = [], torch.tensor([0.0, 0.0, 1.0]).double()
        outcome = self.env.reset(seed=int(self.random.integers(2**31)))
        if not (isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], Mapping)):
            raise ValueError("reset must return (observation, info), as in Gymnasium.")
        self._observe(*outcome, final=False)
        return True

    def step(self, action: int, epsilon: float, cap: int) -> bool:
        """Whether the episode has ended."""
        episode, propensity = self.episode, 1.0
        if epsilon:
            allowed = np.arange(self.count) if self.allowed is None else np.flatnonzero(self.allowed)
            greedy = action
            if self.random.random() < epsilon:
                action = int(allowed[self.random.integers(len(allowed))])
            propensity = epsilon / len(allowed) + (1 - epsilon) * (action == greedy)
        observation, reward, terminated, truncated, info = self.env.step(self.first + action)
        episode.rewards.append(float(np.asarray(reward).item()))
        if not math.isfinite(episode.rewards[-1]):
            raise ValueError(f"it paid {reward} at step {len(episode.rewards)}, and a reward must be finite.")
        self.outcomes[-1:] = [(action, episode.rewards[-1], 0.0)]
        if self.tracker:
            self.progress = self.tracker.after(self.progress, episode.rewards[-1])
        if self.record:
            episode.actions.append(action)
            episode.action_probs.append(propensity)
        episode.terminated = bool(terminated)
        episode.capped = not (terminated or truncated) and len(episode.rewards) >= cap
        ended = bool(terminated or truncated or episode.capped)
        self._observe(observation, info, final=ended)
        return ended

    def _observe(self, observation: Any, info: Mapping[str, Any], *, final: bool) -> None:
        parts = observation if isinstance(observation, Mapping) else {}
        mask = info.get("action_mask", parts.get("action_mask"))
        unmasked = mask is None or (final and not np.any(mask))
        self.mask = None if unmasked else checked_mask(mask, (self.count,)).numpy().copy()
        self.allowed = self.mask  # Less what the policy's rules forbid, once it has been asked.
        if self.record:  # Copies, since an environment may write each observation over the last.
            self.episode.observations.append(deepcopy(observation))
            self.episode.masks.append(self.mask)
        if final or not self.fields:
            return
        others = [part for name, part in parts.items() if name != "action_mask"]
        if len(others) == 1 and not self.fields[0].key:  # One array beside its mask, and the log held just that.
            observation = others[0]
        self.history.append([np.array(leaf) for leaf in leaves_of(observation, self.fields)])
        self.outcomes = [*self.outcomes, (0.0, 0.0, 0.0)][-len(self.history) :]


@torch.inference_mode()
def _decide(policy: Policy, games: list[_Game], forecasts: bool) -> list[int]:
    leaves, mask = [], None
    for index, leaf_field in enumerate(policy.architecture.fields):
        frames = np.stack([step[index] for game in games for step in game.history])
        if frames.shape[1:] != leaf_field.shape:
            checked(frames[0], leaf_field, ())  # Names the shapes without our batch axis.
        leaves.append(checked(frames, leaf_field, ("B",)))
    if any(game.mask is not None for game in games):
        free = np.ones(policy.num_actions, np.bool_)
        mask = torch.from_numpy(np.stack([free if game.mask is None else game.mask for game in games]))
    lengths = torch.tensor([len(game.history) for game in games])
    outcomes = torch.tensor([step for game in games for step in game.outcomes]) if policy.history else None
    given = PolicyInput.at(leaves, lengths.cumsum(0) - 1, lengths - 1, policy.window, mask, outcomes)
    given = given._replace(progress=torch.stack([game.progress for game in games]))
    if policy.readout.constraints and (allowed := policy.readout.allowed(given)) is not None:
        for game, row in zip(games, allowed.numpy(), strict=True):
            game.allowed = row
    if not forecasts:
        return policy.readout.action(given).tolist()
    action, *forecast = policy.readout(given)
    values, taken = (each[torch.arange(len(games)), action].numpy() for each in forecast)
    for game, row, value in zip(games, taken, values.tolist(), strict=True):
        game.episode.last_value = value
        if not game.episode.rewards:
            game.episode.first_value = value
        if len(game.episode.quantiles) < FORECAST_STEPS:
            game.episode.quantiles.append(row)
    return list(action.tolist())


def _check_actions(name: str, count: int, policy: Policy) -> None:
    if count != policy.num_actions:
        remedy = f", or if the log never took some, train with --num-actions {count}" * (count > policy.num_actions)
        raise ConfigError(
            f"{name} does not fit the policy: it has {count} actions, and the policy {policy.num_actions}. "
            f"Name the environment that the log came from{remedy}."
        )


def _notices(name: str, game: _Game, policy: Policy) -> None:
    if game.first != policy.action_base:
        numberings = f"The log numbers actions from {policy.action_base} and {name} from {game.first}"
        logger.info("%s; they are matched in order.", numberings)
    if policy.uses_masks and game.mask is None:
        logger.warning('The policy was trained with masks, but %s gives no info["action_mask"]: all is allowed.', name)
