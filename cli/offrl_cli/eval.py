"""``offrl eval``"""

from typing import TYPE_CHECKING, Any

import click

from offrl_cli import options
from offrl_cli.output import json_option, show

if TYPE_CHECKING:
    from offrl.evaluation.evidence import Request


@click.command("eval")
@options.run_argument
@options.column_option
@click.option("--arm", metavar="COLUMN", help="Compare the arms of a trial, policy and control, in this column.")
@options.outcome_option
@options.by_option
@options.evidence_options
@options.risk_options
@click.option("--details", is_flag=True, help="Also print an estimate's diagnostics.")
@options.unfinished_option
@json_option
def command(
    path: str | None, request: "Request", risk: dict[str, Any], details: bool, unfinished: bool, as_json: bool
) -> None:
    """Score a run in an environment, or estimate its value from logs.

    RUN is a run folder or its best.safetensors; by default, the one under runs/ that was trained last. With no --env or
    --dataset, the environment that its log names is played if it is registered, and otherwise the
    log itself is used. With --policy-column, a rule is evaluated and there is no run. With --arm, a trial's
    arms are compared, and a RUN only lends its reading options.
    """
    if request.columns and (path or risk or len(request.columns) > 1):
        raise click.UsageError("Give one run or one --policy-column. `offrl compare` takes several.")
    from offrl.evaluation.evidence import evaluated
    from offrl.runs.opening import open_trained

    runless = request.columns or (request.arm and not path)
    policy = None if runless else open_trained(path, unfinished=unfinished).policy(**risk)
    show(evaluated(policy, request, details=details), as_json=as_json)
