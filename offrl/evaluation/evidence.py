"""Choosing what judges a run, an environment or logged episodes, and judging it."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from offrl.data.dataset import Dataset
from offrl.data.loading import Paths
from offrl.data.options import ReadOptions
from offrl.errors import ConfigError
from offrl.evaluation.logs import Logged, choose_episodes, read_log, run_of
from offrl.evaluation.offline import Estimate, estimate
from offrl.evaluation.online.environments import Env, Environment, given_environment, logged_environment
from offrl.evaluation.online.played import Played, score
from offrl.evaluation.online.rollouts import Schedule
from offrl.policy.policy import Policy
from offrl.training.config import check_names
from offrl.training.runs.run import Run

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked for. With nothing, the log's environment is played, or else its held-out episodes used."""

    environment: Environment | None = None
    data: Dataset | Paths | None = None
    held_out: bool = False
    reading: Mapping[str, Any] = field(default_factory=dict)
    schedule: Schedule = field(default_factory=Schedule)

    def environment_for(self, runs: Sequence[Run]) -> Environment | None:
        """None if logged episodes are to judge."""
        asks_for_logs = self.data is not None or self.held_out
        if self.environment and asks_for_logs:
            raise ConfigError("Give either an environment to play or logged episodes to estimate from, not both.")
        if self.data is None and (unused := set(self.reading) - {"max_episode_steps"}):
            raise ConfigError(f"{', '.join(sorted(unused))} says how a --dataset is read. Give one, or leave it out.")
        if self.environment or asks_for_logs:
            return self.environment
        named = {run.data.env_id for run in runs} - {None}
        setups = {run.data.env_setup for run in runs} - {None}
        if len(named) > 1 or len(setups) > 1:
            raise ConfigError("The runs' logs name different environments. Give --env or --dataset.")
        return logged_environment(next(iter(named), None), next(iter(setups), None))

    def schedule_for(self, run: Run) -> Schedule:
        """A time limit that the log was read with holds in the environment too."""
        limit = {**run.data.options, **self.reading}.get("max_episode_steps")
        return replace(self.schedule, max_steps=self.schedule.max_steps or limit)

    def episodes_for(self, policies: Sequence[Policy]) -> list[Logged]:
        runs = [run_of(policy) for policy in policies]
        if self.data is not None:
            return choose_episodes(policies, read_log(runs[0], self.data, self.reading), held_out=self.held_out)
        if len({run.data.fingerprint for run in runs}) > 1:
            raise ConfigError("The runs were trained on different logs. Give --dataset or --env to judge them all.")
        return choose_episodes(policies, runs[0].dataset(), held_out=True)


def judge(policy: Policy, request: Request) -> tuple[Played | Estimate, dict[str, Any]]:
    """The result, and its JSON form with what it rests on."""
    run = run_of(policy)
    facts: dict[str, Any] = {"run": run.name}
    result: Played | Estimate
    if environment := request.environment_for([run]):
        result = score(environment, policy, request.schedule_for(run), run.data.mean_return)
    else:
        (logged,) = request.episodes_for([policy])
        result = estimate_from(logged, policy, request.schedule.seed)
        facts |= {"evidence": logged.describe(), "trained_on": logged.trained_on}
    return result, facts | result.to_json()


def estimate_from(logged: Logged, policy: Policy, seed: int, *, distribution: bool = True) -> Estimate:
    logger.info("Estimating from %s.", logged.describe())
    return estimate(
        policy,
        logged.data,
        episodes=logged.episodes,
        trained_on=logged.trained_on,
        seed=seed,
        distribution=distribution,
    )


def evaluate(
    policy: Policy | str | os.PathLike[str],
    *,
    env: str | Env | Callable[[], Env] | None = None,
    data: Dataset | Paths | None = None,
    held_out: bool = False,
    episodes: int = Schedule.episodes,
    max_steps: int | None = None,
    parallel: int = Schedule.parallel,
    seed: int = 0,
    **reading: Any,
) -> dict[str, Any]:
    """Score a policy or a run folder, and return what ``offrl eval --json`` prints.

    With neither ``env`` nor ``data``: the environment that its log names, else its held-out episodes.

    Args:
        env: An environment to play: a Gymnasium id, an instance, or a function that makes one.
        data: A log to estimate from: a dataset, or its path or paths.
        held_out: Estimate from the episodes of its own log that training left out.
        episodes: How many to play.
        max_steps: The step cap. By default the time limit, or 10,000 if there is none.
        parallel: The most instances of the environment at once.
        reading: Reading options for ``data``, in place of those that the run remembers.
    """
    check_names(reading, (entry.name for entry in fields(ReadOptions)))
    schedule = Schedule(episodes=episodes, seed=seed, max_steps=max_steps, parallel=parallel)
    if not isinstance(policy, Policy):
        policy = Run.open(policy).policy()
    request = Request(
        environment=given_environment(env), data=data, held_out=held_out, reading=reading, schedule=schedule
    )
    return judge(policy, request)[1]
