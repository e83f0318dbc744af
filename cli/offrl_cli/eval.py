"""``offrl eval``"""

from typing import TYPE_CHECKING

import click

from offrl_cli.options import evidence_options, risk_option, run_argument
from offrl_cli.output import emit, json_option

if TYPE_CHECKING:
    from offrl.evaluation.evidence import Request


@click.command("eval")
@run_argument
@evidence_options
@risk_option
@json_option
def command(path: str | None, request: "Request", risk: str | None, as_json: bool) -> None:
    """Score a run in an environment, or estimate its value from logs.

    RUN is a run folder or its best.safetensors; by default, the newest under runs/. With no --env or
    --dataset, the environment that its log names is played if it is registered, and otherwise its
    held-out episodes are used.
    """
    from offrl.evaluation.evidence import judge
    from offrl.training.runs.run import Run

    run = Run.open(path)
    result, facts = judge(run.policy(risk=risk), request)
    emit(facts, f"Run: {run.name}\n{result.text()}", as_json=as_json)
