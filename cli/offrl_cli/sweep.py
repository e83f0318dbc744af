"""``offrl sweep``."""

from typing import Any

import click

from offrl_cli.output import emit, json_option
from offrl_cli.train import job_options


@click.command("sweep", epilog="A default that is not shown is chosen from the log's shape and size.")
@click.option("--out", metavar="DIR", help="The folder for the runs. By default, a new one under runs/.")
@click.option("--resume", is_flag=True, help="Continue the runs in --out, and start any that are not there.")
@click.option("--seeds", multiple=True, metavar="0,1,2", help="Train every combination with each of these seeds.")
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME=A,B",
    help="Values of a training option, such as lr=0.001,0.003 or hidden=64x64,128x128. Repeat it for several.",
)
@click.option("--keep", type=float, metavar="SHARE", help="At each --eval-every, only this best share goes on.")
@job_options
@json_option
def command(
    given: dict[str, Any],
    config: str | None,
    environment: tuple[str | None, str | None],
    seeds: tuple[str, ...],
    vary: tuple[str, ...],
    keep: float | None,
    as_json: bool,
) -> None:
    """Train every combination of some options and seeds at once.

    Each becomes an ordinary run in a folder of its own, and `offrl compare DIR` ranks them.
    """
    varied = dict(text.partition("=")[::2] for text in vary)
    if len(varied) < len(vary) or not all(varied.values()):
        raise click.UsageError("Give each --vary as NAME=A,B, and each name once, such as --vary lr=0.001,0.003.")
    from offrl.training.scorers import scorer
    from offrl.training.sweep import fit_all

    done = fit_all(
        given, config, scorer(*environment), seeds=",".join(seeds) if seeds else None, vary=varied, keep=keep
    )
    if not done.leads:
        return
    paths = {name: list(map(str, getattr(done, name))) for name in ("runs", "dropped", "diverged")}
    lines = [
        f"Trained {len(done.runs):,} models for {done.updates:,} updates in all, in {done.seconds:.1f} s "
        f"({done.updates_per_second:,.0f} a second)."
        if done.updates
        else "All updates were already made.",
        *(f"  {path}" + " (dropped for its score)" * (path in paths["dropped"]) for path in paths["runs"]),
        *(f"  {path} (diverged)" for path in paths["diverged"]),
        f"To rank them: offrl compare {done.out}",
    ]
    facts = {"seconds": done.seconds, "updates": done.updates, "updates_per_second": done.updates_per_second}
    emit({"out": str(done.out), **paths, **facts}, "\n".join(lines), as_json=as_json)
