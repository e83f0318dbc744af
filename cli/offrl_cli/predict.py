"""``offrl predict``"""

from typing import Any

import click

from offrl_cli.options import risk_option, run_argument
from offrl_cli.output import emit, json_option
from offrl_cli.reading import reading_options


@click.command("predict")
@run_argument
@click.option("--dataset", multiple=True, required=True, metavar="PATH", help="The rows. Repeat it for several files.")
@click.option("--out", required=True, metavar="FILE", help="The .h5 or .csv file to write.")
@click.option("--keep", multiple=True, metavar="A,B", help="Columns of a table to copy beside the decisions.")
@click.option("--no-quantiles", is_flag=True, help="Leave out the quantiles, which are most of the file.")
@risk_option
@reading_options
@json_option
def command(
    path: str | None,
    dataset: tuple[str, ...],
    out: str,
    keep: tuple[str, ...],
    no_quantiles: bool,
    risk: str | None,
    reading: dict[str, Any],
    as_json: bool,
) -> None:
    """Write a run's action, values and quantiles for every row of a log, or of bare observations.

    RUN is a run folder or its best.safetensors; by default, the newest under runs/.
    """
    from offrl.data.loading import find_files
    from offrl.files import check_output
    from offrl.serving.predict import check_format, read_rows, write_predictions
    from offrl.training.runs.run import Run

    run = Run.open(path)
    target = check_output(out, [*run.files, *find_files(dataset)])
    check_format(target)
    policy = run.policy(risk=risk)
    data, whole = read_rows(policy, dataset, reading, keep)
    write_predictions(policy, data, target, logged_actions=whole, quantiles=not no_quantiles)
    rows = len(data.logged.actions)
    text = f"Wrote the answers of {run.name} for {rows:,} rows to {target}."
    emit({"run": run.name, "out": str(target), "rows": rows}, text, as_json=as_json)
