"""``offrl collect``"""

from typing import TYPE_CHECKING

import click

from offrl_cli.options import playing_options, unfinished_option
from offrl_cli.output import json_option, show

if TYPE_CHECKING:
    from offrl.online.environments import Environment
    from offrl.online.rollouts import Schedule


@click.command("collect")
@click.option("--out", required=True, metavar="FILE", help="The flat HDF5 file to write.")
@playing_options
@click.option("--policy", metavar="RUN", help="The run that acts. By default, every action is random.")
@click.option("--epsilon", type=float, metavar="E", help="The chance that --policy acts at random.  [default: 0]")
@unfinished_option
@json_option
def command(
    out: str,
    environment: "Environment | None",
    schedule: "Schedule",
    policy: str | None,
    epsilon: float | None,
    unfinished: bool,
    as_json: bool,
) -> None:
    """Log episodes of a Gymnasium environment, with each action's probability."""
    if environment is None:
        raise click.UsageError("Missing option '--env' or '--env-factory'.")
    if policy is None and epsilon not in (None, 1):
        raise click.UsageError("--epsilon needs --policy. Without one, every action is random.")
    from offrl.online.collection import collected
    from offrl.runs.opening import open_trained

    acting = None if policy is None else open_trained(policy, unfinished=unfinished).policy()
    show(collected(environment, out, acting, schedule, epsilon or 0.0), as_json=as_json)
