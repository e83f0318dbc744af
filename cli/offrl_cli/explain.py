"""``offrl explain``"""

from typing import Any

import click

from offrl_cli.options import risk_options, run_argument, seed_option, unfinished_option
from offrl_cli.output import json_option, show
from offrl_cli.reading import reading_options


@click.command("explain")
@run_argument
@click.option("--rules", type=click.IntRange(min=1), metavar="N", help="The most rules, with the last.  [default: 8]")
@click.option("--dataset", multiple=True, metavar="PATH", help="A log in place of the run's. Repeat it for several.")
@click.option("--gamma", type=float, metavar="G", help="The discount of the estimates. By default, the run's.")
@seed_option
@reading_options
@risk_options
@unfinished_option
@json_option
def command(
    path: str | None,
    rules: int | None,
    dataset: tuple[str, ...],
    gamma: float | None,
    seed: int,
    reading: dict[str, Any],
    risk: dict[str, Any],
    unfinished: bool,
    as_json: bool,
) -> None:
    """Say what a policy does, and to whom.

    It gives the features that drive the decisions, who gets which action beside the log's practice, and a few
    short rules that come near the policy, with their own estimated gain. RUN is as for `offrl eval`.
    """
    from offrl.evaluation.evidence import Request
    from offrl.explanations.explanation import RULES, explained
    from offrl.online.rollouts import Schedule
    from offrl.runs.opening import open_trained

    request = Request(data=dataset or None, reading=reading, schedule=Schedule(seed=seed), gamma=gamma)
    show(explained(open_trained(path, unfinished=unfinished).policy(**risk), request, rules or RULES), as_json=as_json)
