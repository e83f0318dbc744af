"""``offrl report``"""

from typing import TYPE_CHECKING, Any

import click

from offrl_cli.options import by_option, evidence_options, outcome_option, risk_options, run_argument, unfinished_option
from offrl_cli.output import json_option, show

if TYPE_CHECKING:
    from offrl.evaluation.evidence import Request


@click.command("report")
@run_argument
@click.option("--out", required=True, metavar="FILE", help="The HTML file to write.")
@outcome_option
@by_option
@evidence_options
@risk_options
@unfinished_option
@json_option
def command(
    path: str | None, out: str, request: "Request", risk: dict[str, Any], unfinished: bool, as_json: bool
) -> None:
    """Evaluate a run, and write the findings as one HTML page that opens offline.

    RUN and the evidence are chosen as by `offrl eval`.
    """
    from offrl.reports.report import reported
    from offrl.runs.opening import open_trained

    show(reported(open_trained(path, unfinished=unfinished).policy(**risk), out, request), as_json=as_json)
