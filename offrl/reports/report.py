"""``report``: a policy's evaluation as one page."""

from typing import Any, Unpack

from offrl.config.keywords import Judging, Location, Names, with_keywords
from offrl.data.dataset import Dataset
from offrl.data.finding import Source, files_of
from offrl.errors import require
from offrl.evaluation.evidence import Request
from offrl.evaluation.logs import run_of
from offrl.files import check_output
from offrl.policy.policy import Policy
from offrl.reports.findings import gather
from offrl.results.base import Result
from offrl.runs.opening import policy_of


@with_keywords
def report(
    policy: Policy | Location,
    out: Location,
    data: Dataset | Source | None = None,
    *,
    outcome: Names = None,
    by: str | None = None,
    **options: Unpack[Judging],
) -> Result:
    """Judge a policy or a run folder as ``evaluate`` does, and write one HTML page that opens offline."""
    given: dict[str, Any] = dict(options)
    return reported(policy_of(policy, given), out, Request.of(data, given, outcome=outcome, by=by))


def reported(policy: Policy, out: Location, request: Request) -> Result:
    require("matplotlib", extra="report", purpose="A report")
    from offrl.reports.page import write_report

    run = run_of(policy)
    target = check_output(out, [*run.files, *files_of(request.data)])
    found = gather(policy, request)
    write_report(found, target)
    reason = f"{found.reason} {found.advice or ''}".strip()
    facts = {"run": run.name, "out": str(target), "verdict": found.verdict, "reason": reason}
    lines = [f"Verdict: {found.verdict}. {reason}", *found.breakdown.warnings]
    lines.append(f"Wrote the report on {run.name} to {target}.")
    return Result(facts | {"recommendation": found.recommendation} | found.breakdown.to_json(), "\n".join(lines))
