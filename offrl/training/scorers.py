"""The score that training keeps its best checkpoint by."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from offrl.data.dataset import Dataset
from offrl.errors import ConfigError
from offrl.online.environments import Environment, given_environment, logged_environment
from offrl.online.rollouts import Schedule, play
from offrl.online.scores import played_objective
from offrl.ope import quick_estimator, quick_value
from offrl.policy.policy import Policy
from offrl.runs.run import Run
from offrl.training.fit import Scorer

logger = logging.getLogger(__name__)

EPISODES = 20
SEED = 2**32 + 1  # Not a seed that `offrl eval` is likely to get, so that its episodes did not pick the best.


def scorer(env_id: str | None, factory: str | None) -> Scorer:
    """The scorer of ``offrl train`` with that ``--eval-env`` or ``--eval-env-factory``, or with neither."""
    flags = ["--eval-env", env_id] if env_id else ["--eval-env-factory", factory] if factory else []
    given = given_environment(env_id, factory)
    say = cache(logger.info)  # Once, and not for each run of a sweep.

    def make(run: Run, data: Dataset, untrained: Policy) -> Callable[[Policy], float]:
        return _score(given if flags == run.score_flags else _begun_in(run, flags), run, data, untrained, say)

    return Scorer(make, flags, lambda data: not (given or logged_environment(data.env_id, data.env_setup)))


def _begun_in(run: Run, given: list[str]) -> Environment:
    """Scores are compared with those before a resume, so they must come from the same place."""
    flags = run.score_flags
    if not given and flags and flags[0] == "--eval-env" and (environment := logged_environment(flags[1])):
        return environment
    if flags is None:
        remedy = "Continue it in Python, with offrl.train(..., resume=True, score=...)"
    else:
        remedy = f"Resume it with {shlex.join(flags) or 'neither --eval-env nor --eval-env-factory'}"
    raise ConfigError(f"{run.path} must go on being scored as it began. {remedy}.")


def _score(
    environment: Environment | None, run: Run, data: Dataset, untrained: Policy, say: Callable[..., None]
) -> Callable[[Policy], float]:
    """The mean return in ``environment`` or the log's own, else the estimated value on held-out episodes."""
    chosen = environment or logged_environment(run.data.env_id, run.data.env_setup)
    if chosen is not None:
        schedule = Schedule(episodes=EPISODES, seed=SEED, max_steps=run.data.options.get("max_episode_steps"))
        play(chosen, untrained, replace(schedule, episodes=2, max_steps=1), quiet=True)  # Does it fit?
        say(
            "Scoring by %s of %d episodes of %s.",
            "the mean return" if run.plan.risk == "mean" else run.plan.risk,
            EPISODES,
            chosen.name,
        )
        return lambda policy: played_objective(policy, play(chosen, policy, schedule, quiet=True)).mean
    if not run.data.held_out:
        raise ConfigError(
            "--eval-every has nothing to score on: there is no environment and no held-out episode. "
            "Give --eval-env ID, --eval-env-factory MODULE:FUNCTION or --holdout FRACTION."
        )
    say("Scoring by the estimated value on %d held-out episodes.", len(run.data.held_out))
    return partial(quick_value, quick_estimator(untrained, data.select(run.data.held_out)))
