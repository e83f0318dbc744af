"""``offrl predict``"""

from typing import Any

import click

from offrl_cli.options import risk_options, run_argument, unfinished_option
from offrl_cli.output import emit, json_option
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
@click.option("--step", metavar="COLUMN", help="The steps that it has taken. By default, as the log counted them.")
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
    history_from: str | None,
    earned: str | None,
    step: str | None,
    discount: str | None,
    interval: float | None,
    capacity: tuple[tuple[str, float], ...],
    no_quantiles: bool,
    explore: float | None,
    trial: float | None,
    seed: int | None,
    risk: dict[str, Any],
    reading: dict[str, Any],
    unfinished: bool,
    as_json: bool,
) -> None:
    """Write a run's action, values and quantiles for every row of a log, or of bare observations.

    RUN is a run folder or its best.safetensors; by default, the one under runs/ that was trained last.
    """
    if seed is not None and explore is None and trial is None:
        raise click.UsageError("--seed changes nothing without --explore or --trial. Give one, or leave it out.")
    from offrl.data.loading import find_files
    from offrl.files import check_output
    from offrl.runs.opening import open_trained
    from offrl.serving.predict import check_format, write_predictions
    from offrl.serving.rows import episodes_from, read_rows

    run = open_trained(path, unfinished=unfinished)
    earlier = find_files(history_from) if history_from and history_from != "none" else []
    target = check_output(out, [*run.files, *find_files(dataset), *earlier])
    check_format(target)
    policy = run.policy(**risk)
    data, whole = read_rows(policy, dataset, reading, keep, followed=bool(history_from))
    so_far = {"earned": earned, "step": step, "discount": discount}
    windows, progress = episodes_from(policy, data, history_from, reading, so_far, whole=whole)
    facts = write_predictions(
        policy,
        data,
        target,
        logged_actions=whole,
        quantiles=not no_quantiles,
        explore=explore,
        trial=trial,
        seed=seed,
        windows=windows,
        progress=progress,
        interval=interval,
        capacity={text: min(x for other, x in capacity if other == text) for text, _ in capacity},
    )
    facts = {"run": run.name, "out": str(target), "rows": len(data.logged.actions), **facts}
    emit(facts, _text(facts), as_json=as_json)


def _text(facts: dict[str, Any]) -> str:
    rows = facts["rows"]
    lines = [f"Wrote the answers of {facts['run']} for {rows:,} rows to {facts['out']}."]
    if counts := facts["why_not"]:
        total, reasons = sum(counts.values()), ", ".join(f"{reason} ({count:,})" for reason, count in counts.items())
        lines.append(f"In {total:,} of them, the action with the highest value was not chosen: {reasons}.")
    if arms := facts.get("trial"):
        lines.append(
            f"{arms['policy']:,} rows are in the policy arm, and {arms['control']:,} in the control arm, with no "
            "recommendation. Keep the column arm in the next log, and give it to `offrl eval --arm arm`."
        )
    if explored := facts.get("explore"):
        gave = f"Exploring gave {explored['rows']:,} rows another allowed action (--seed {explored['seed']})."
        lines.append(f"{gave} Keep action_prob in the next log.")
        if (cost := explored["cost"]) is not None:
            lines.append(
                f"By the policy's own values, that is expected to cost {cost / rows:,.3g} a decision, in a value of "
                f"{explored['value'] / rows:,.4g}, or {cost:,.{0 if abs(cost) > 100 else 2}f} over these rows."
            )
    return "\n".join(lines)
