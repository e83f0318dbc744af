"""``offrl predict``"""

from typing import Any

import click

from offrl_cli.options import risk_options, run_argument, unfinished_option
from offrl_cli.output import json_option, show
from offrl_cli.reading import reading_options


@click.command("predict")
@run_argument
@click.option("--dataset", multiple=True, required=True, metavar="PATH", help="The rows. Repeat it for several files.")
@click.option("--out", required=True, metavar="FILE", help="The .h5 or .csv file to write.")
@click.option("--keep", multiple=True, metavar="A,B", help="Columns of a table to copy beside the decisions.")
@click.option(
    "--history-from", metavar="PATH", help="A table of these episodes' earlier rows, or none if all of them are new."
)
@click.option("--earned", metavar="COLUMN", help="For a run with a risk: each episode's discounted rewards so far.")
@click.option("--steps-taken", metavar="COLUMN", help="How many those were. By default, as the log counted them.")
@click.option("--discount", metavar="COLUMN", help="The product of its discounts so far, if they vary.")
@click.option("--interval", type=float, metavar="CHANCE", help="Add low and high, which hold the return so often.")
@click.option(
    "--capacity",
    type=(str, float),
    multiple=True,
    metavar="EXPRESSION N",
    help="At most N rows, those that gain most, get such an action. Below 1, N is a share. Repeatable.",
)
@click.option("--no-quantiles", is_flag=True, help="Leave out the quantiles, which are most of the file.")
@click.option(
    "--explore",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="CHANCE",
    help="With this chance, such as 0.1, recommend another allowed action. Writes action_prob for the next log.",
)
@click.option(
    "--trial",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="SHARE",
    help="Give the policy to this share of the episodes, such as 0.2, and leave the others to today's practice.",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    metavar="S",
    help="Of --explore, by default a fresh one; or of another --trial.",
)
@risk_options
@reading_options
@unfinished_option
@json_option
def command(
    path: str | None,
    dataset: tuple[str, ...],
    out: str,
    keep: tuple[str, ...],
    capacity: tuple[tuple[str, float], ...],
    no_quantiles: bool,
    explore: float | None,
    trial: float | None,
    seed: int | None,
    risk: dict[str, Any],
    reading: dict[str, Any],
    unfinished: bool,
    as_json: bool,
    **others: Any,
) -> None:
    """Write a run's action, values and quantiles for every row of a log, or of bare observations.

    RUN is a run folder or its best.safetensors; by default, the one under runs/ that was trained last.
    """
    if seed is not None and explore is None and trial is None:
        raise click.UsageError("--seed changes nothing without --explore or --trial. Give one, or leave it out.")
    from offrl import predict
    from offrl.data.names import split_names
    from offrl.runs.opening import open_trained

    result = predict(
        open_trained(path, unfinished=unfinished).policy(**risk),
        dataset,
        out,
        keep=[name for names in keep for name in split_names(names)],
        capacity={text: min(x for other, x in capacity if other == text) for text, _ in capacity},
        quantiles=not no_quantiles,
        explore=explore,
        trial=trial,
        seed=seed,
        **others,
        **reading,
    )
    show(result, as_json=as_json)
