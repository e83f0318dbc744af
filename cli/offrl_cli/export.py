"""``offrl export``"""

from typing import Any

import click

from offrl_cli.options import risk_options, run_argument, unfinished_option
from offrl_cli.output import emit, json_option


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
    from offrl.files import check_output
    from offrl.runs.opening import open_trained
    from offrl.serving.export import export

    run = open_trained(path, unfinished=unfinished)
    result = export(run.policy(**risk), check_output(out, run.files))
    lines = [f"Exported {run.name} to {result['out']}."]
    for side in ("inputs", "outputs"):
        for name, tensor in result[side].items():
            lines.append(f"  {side[:-1]:<7}{name}: {tensor['dtype']} [{', '.join(map(str, tensor['shape']))}]")
    rows = result["rows_checked"]
    lines.append(f"It gave the policy's own answers on {rows} rows like the log's, in batches of three sizes.")
    emit({"run": run.name, **result}, "\n".join(lines), as_json=as_json)
