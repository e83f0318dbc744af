"""``offrl export``"""

from typing import Any

import click

from offrl_cli.options import risk_options, run_argument, unfinished_option
from offrl_cli.output import json_option, show


@click.command("export")
@run_argument
@click.option("--out", required=True, metavar="FILE", help="The .onnx or .pt2 file to write.")
@risk_options
@unfinished_option
@json_option
def command(path: str | None, out: str, risk: dict[str, Any], unfinished: bool, as_json: bool) -> None:
    """Write a run's policy for ONNX Runtime or torch.export, and check it against the checkpoint.

    RUN is a run folder or its best.safetensors; by default, the one under runs/ that was trained last.
    """
    from offrl import export
    from offrl.runs.opening import open_trained

    show(export(open_trained(path, unfinished=unfinished).policy(**risk), out), as_json=as_json)
