"""``offrl convert``"""

from pathlib import Path
from typing import Any

import click

from offrl_cli.output import emit, json_option, warn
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
    from offrl.data.loading import load_dataset
    from offrl.data.writing import holds_other_data, write_dataset
    from offrl.files import check_output

    if holds_other_data(check_output(dest)):  # As after `offrl convert shards/*.h5`, with no DEST.
        raise click.ClickException(
            f"{dest} holds data that offrl did not write, and is left as it is. Choose another name, or delete it."
        )
    data = load_dataset(sources, **reading)
    warn(data.warnings)
    write_dataset(data, dest)
    result = {
        "out": str(dest),
        "layout": data.layout,
        "episodes": data.num_episodes,
        "transitions": len(data),
        "num_actions": data.num_actions,
        "warnings": data.warnings,
    }
    emit(result, f"Wrote {len(data):,} transitions in {data.num_episodes:,} episodes to {dest}.", as_json=as_json)
