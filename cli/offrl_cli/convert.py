"""``offrl convert``"""

from pathlib import Path
from typing import Any

import click

from offrl_cli.output import json_option, show
from offrl_cli.reading import reading_options


@click.command("convert")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("dest", type=click.Path(dir_okay=False, path_type=Path))
@reading_options
@json_option
def command(sources: tuple[str, ...], dest: Path, reading: dict[str, Any], as_json: bool) -> None:
    """Write any readable dataset as one flat HDF5 file, which then needs no reading options.

    SOURCE is an HDF5 file, a table, a folder of shards, or a Minari folder or local id. A table has
    one row for each decision, and --field picks its columns.
    """
    from offrl import convert

    show(convert(sources, dest, **reading), as_json=as_json)
