"""Options that the commands which use a trained run share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from offrl.config.periods import PERIODS
from offrl_cli.reading import reading_options

Command = Callable[..., None]

run_argument = click.argument("path", metavar="[RUN]", required=False)
unfinished_option = click.option("--unfinished", is_flag=True, help="Use a run whose training has not ended.")
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), default=0, metavar="N", help="Seed of every draw.  [default: 0]"
)
column_option = click.option(
    "--policy-column",
    multiple=True,
    metavar="NAME",
    help="Evaluate the actions in this column of the log. For an action in several columns, give NAME,NAME.",
)
outcome_option = click.option(
    "--outcome", multiple=True, metavar="EXPRESSION", help="Also estimate this column's total. Repeat it for several."
)
by_option = click.option(
    "--by", multiple=True, metavar="COLUMN", help="Also evaluate each segment, by this column at an episode's start."
)


def risk_options(function: Command) -> Command:
    """Add the options, and pass them as ``risk``: the keywords of ``Run.policy``."""

    @click.option("--risk", metavar="mean|cvar:LEVEL|target:RETURN", help="What to act on. By default, as in training.")
    @click.option("--risk-weight", type=float, metavar="W", help="Its weight beside the mean, for a run with a risk.")
    @wraps(function)
    def command(*args: Any, risk: str | None, risk_weight: float | None, **kwargs: Any) -> None:
        given = {"risk": risk, "risk_weight": risk_weight}
        function(*args, risk={name: x for name, x in given.items() if x is not None}, **kwargs)

    return command


def _count_option(flag: str, text: str) -> Callable[[Command], Command]:
    return click.option(flag, type=click.IntRange(min=1), metavar="N", help=text)


def playing_options(function: Command) -> Command:
    """Add the options, and pass them as ``environment`` and ``schedule``."""

    @click.option("--env", metavar="ID", help="A Gymnasium environment, or MODULE:ID if a module registers it.")
    @click.option("--env-factory", metavar="MODULE:FUNCTION", help="A function that makes the environment.")
    @_count_option("--episodes", "Episodes to play.  [default: 100]")
    @_count_option("--max-steps", "Stop an episode here. By default at its time limit, or at 10,000 if it has none.")
    @_count_option("--parallel", "Instances of the environment at once; 1 if they would share anything.  [default: 32]")
    @seed_option
    @wraps(function)
    def command(*args: Any, env: str | None, env_factory: str | None, seed: int, **kwargs: Any) -> None:
        if env is not None and env_factory is not None:
            raise click.UsageError("Give either --env or --env-factory, not both.")
        from offrl.online.environments import given_environment
        from offrl.online.rollouts import Schedule

        counts = {name: x for name in ("episodes", "max_steps", "parallel") if (x := kwargs.pop(name)) is not None}
        schedule = Schedule(seed=seed, **counts)
        function(*args, environment=given_environment(env, env_factory), schedule=schedule, **kwargs)

    return command


def evidence_options(function: Command) -> Command:
    """Add the options that say what a run is evaluated on, and pass them as ``request``."""

    @playing_options
    @click.option("--dataset", multiple=True, metavar="PATH", help="A log to estimate from. Repeat it for several.")
    @click.option("--held-out", is_flag=True, help="Estimate from the run's own log, on episodes that were left out.")
    @click.option("--gamma", type=float, metavar="G", help="An estimate's discount. By default the run's, or 0.99.")
    @click.option("--per", metavar="|".join(PERIODS), help="What --gamma is for. By default as for the run.")
    @click.option("--since", metavar="DATE", help="When today's practice began. By default, at its last clear change.")
    @click.option(
        "--capacity",
        type=(str, float),
        multiple=True,
        metavar="EXPRESSION SHARE",
        help="At most this share of the decisions, those that gain most, get such an action. Shows other shares too.",
    )
    @reading_options
    @wraps(function)
    def command(*args: Any, dataset: tuple[str, ...], **kwargs: Any) -> None:
        from offrl.evaluation.evidence import Request
        from offrl.ope.breakdown import Questions

        given = {
            name: kwargs.pop(name)
            for name in ("environment", "schedule", "held_out", "reading", "gamma", "per", "since")
        }
        given["capacity"] = dict(kwargs.pop("capacity")) or None
        given["arm"] = kwargs.pop("arm", None)
        given["columns"] = kwargs.pop("policy_column", ())
        given["questions"] = Questions.of(kwargs.pop("outcome", None), kwargs.pop("by", None))
        if given["environment"] and (dataset or given["held_out"] or given["columns"] or given["gamma"] is not None):
            raise click.UsageError("Give either an environment or logged episodes (--dataset, --held-out), not both.")
        function(*args, request=Request(data=dataset or None, **given), **kwargs)

    return command
