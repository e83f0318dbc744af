"""``offrl report``"""

from typing import TYPE_CHECKING, Any

import click

from offrl_cli.options import by_option, evidence_options, outcome_option, risk_options, run_argument, unfinished_option
from offrl_cli.output import emit, json_option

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
    from offrl.data.loading import find_files
    from offrl.errors import require
    from offrl.files import check_output
    from offrl.reports.findings import gather
    from offrl.runs.opening import open_trained

    require("matplotlib", extra="report", purpose="A report")
    from offrl.reports.page import write_report

    run = open_trained(path, unfinished=unfinished)
    target = check_output(out, [*run.files, *(find_files(request.data) if isinstance(request.data, tuple) else ())])
    found = gather(run.policy(**risk), request)
    write_report(found, target)
    reason = f"{found.reason} {found.advice or ''}".strip()
    result = {"run": run.name, "out": str(target), "verdict": found.verdict, "reason": reason}
    result["recommendation"] = found.recommendation
    lines = [f"Verdict: {found.verdict}. {reason}", *found.breakdown.warnings]
    lines.append(f"Wrote the report on {run.name} to {target}.")
    emit(result | found.breakdown.to_json(), "\n".join(lines), as_json=as_json)
