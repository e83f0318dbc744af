"""``offrl compare``"""

from typing import TYPE_CHECKING, Any

import click

from offrl_cli.options import column_option, evidence_options, risk_options, unfinished_option
from offrl_cli.output import json_option, show

if TYPE_CHECKING:
    from offrl.evaluation.evidence import Request


@click.command("compare")
@click.argument("paths", metavar="RUN RUN...", nargs=-1)
@column_option
@evidence_options
@risk_options
@unfinished_option
@json_option
def command(paths: tuple[str, ...], request: "Request", risk: dict[str, Any], unfinished: bool, as_json: bool) -> None:
    """Rank runs on the same evidence, and admit ties.

    They play the same seeds in one environment, or are estimated from the same logged episodes. The
    evidence is chosen as by `offrl eval`. A sweep's folder stands for all its runs, and each
    --policy-column is ranked beside them.
    """
    from offrl.evaluation.comparison import compared
    from offrl.runs.opening import open_runs

    if len(runs := open_runs(paths, unfinished=unfinished)) + len(request.columns) < 2:
        raise click.UsageError("Name two runs or more. Each --policy-column counts as one.")
    show(compared([run.policy(**risk) for run in runs], request), as_json=as_json)
