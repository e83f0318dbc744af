"""Options that the commands which use a trained run share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from offrl_cli.reading import reading_options

Command = Callable[..., None]

run_argument = click.argument("path", metavar="[RUN]", required=False)
unfinished_option = click.option("--unfinished", is_flag=True, help="Use a run whose training has not ended.")
risk_option = click.option("--risk", metavar="mean|cvar:LEVEL", help="What to act on. By default, as in training.")
column_option = click.option(
    "--policy-column",
    multiple=True,
    metavar="NAME",
    help="Judge the actions in this column of the log. For an action in several columns, give NAME,NAME.",
)
outcome_option = click.option(
    "--outcome", multiple=True, metavar="EXPRESSION", help="Also estimate this column's total. Repeat it for several."
)
by_option = click.option(
    "--by", multiple=True, metavar="COLUMN", help="Also judge each segment, by this column at an episode's start."
)

_PLAYING: dict[str, dict[str, Any]] = {
    "env": {"metavar": "ID", "help": "A Gymnasium environment, or MODULE:ID if a module registers it."},
    "env_factory": {"metavar": "MODULE:FUNCTION", "help": "A function that makes the environment."},
    "episodes": {"type": click.IntRange(min=1), "metavar": "N", "help": "Episodes to play.  [default: 100]"},
    "max_steps": {
        "type": click.IntRange(min=1),
        "metavar": "N",
        "help": "Stop an episode here. By default at its time limit, or at 10,000 if it has none.",
    },
    "parallel": {
        "type": click.IntRange(min=1),
        "metavar": "N",
        "help": "Instances of the environment at once; 1 if they would share anything.  [default: 32]",
    },
    "seed": {"type": click.IntRange(0, 2**63 - 1), "metavar": "N", "help": "Seed of every draw.  [default: 0]"},
}


def playing_options(function: Command) -> Command:
    """Add the options, and pass them as ``environment`` and ``schedule``."""

    @wraps(function)
    def command(*args: Any, **kwargs: Any) -> None:
        given = {name: value for name in _PLAYING if (value := kwargs.pop(name)) is not None}
        if {"env", "env_factory"} <= given.keys():
            raise click.UsageError("Give either --env or --env-factory, not both.")
        from offrl.online.environments import given_environment
        from offrl.online.rollouts import Schedule

        environment = given_environment(given.pop("env", None), given.pop("env_factory", None))
        function(*args, environment=environment, schedule=Schedule(**given), **kwargs)

    for name, settings in reversed(_PLAYING.items()):
        click.option(f"--{name.replace('_', '-')}", **settings)(command)
    return command


def evidence_options(function: Command) -> Command:
    """Add the options that say what judges a run, and pass them as ``request``."""

    @playing_options
    @click.option("--dataset", multiple=True, metavar="PATH", help="A log to estimate from. Repeat it for several.")
    @click.option("--held-out", is_flag=True, help="Estimate from the run's own log, on episodes that were left out.")
    @click.option(
        "--gamma", type=float, metavar="G", help="The discount of an estimate. By default the run's, or 0.99."
    )
    @reading_options
    @wraps(function)
    def command(*args: Any, dataset: tuple[str, ...], **kwargs: Any) -> None:
        from offrl.evaluation.evidence import Request
        from offrl.ope.breakdown import Questions

        given = {name: kwargs.pop(name) for name in ("environment", "schedule", "held_out", "reading", "gamma")}
        given["columns"] = kwargs.pop("policy_column", ())
        given["questions"] = Questions.of(kwargs.pop("outcome", None), kwargs.pop("by", None))
        if given["environment"] and (dataset or given["held_out"] or given["columns"] or given["gamma"] is not None):
            raise click.UsageError("Give either an environment or logged episodes (--dataset, --held-out), not both.")
        function(*args, request=Request(data=dataset or None, **given), **kwargs)

    return command
