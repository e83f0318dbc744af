"""``offrl inspect``"""

from typing import Any

import click

from offrl_cli.output import json_option, show
from offrl_cli.reading import reading_options


@click.command("inspect")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@reading_options
@json_option
def command(paths: tuple[str, ...], reading: dict[str, Any], as_json: bool) -> None:
    """Check a dataset, and say what it holds.

    PATH is an HDF5 file, a table, a folder of shards, or a Minari folder or local id. Several
    are read as one dataset.
    """
    from offrl import inspect

    show(inspect(paths, **reading), as_json=as_json)
