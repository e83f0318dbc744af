"""``convert``: any log as one flat file."""

import logging
from typing import Unpack

from offrl.config.keywords import Location, Reading, with_keywords
from offrl.data.finding import Source
from offrl.data.loading import load_dataset
from offrl.data.writing import holds_other_data, write_dataset
from offrl.errors import OffrlError
from offrl.files import check_output
from offrl.results.base import Result

logger = logging.getLogger(__name__)


@with_keywords
def convert(data: Source, out: Location, **reading: Unpack[Reading]) -> Result:
    """Write a frame or any readable log as one flat HDF5 file, which then needs no reading options."""
    if holds_other_data(path := check_output(out)):  # As after `offrl convert shards/*.h5`, with no DEST.
        raise OffrlError(
            f"{path} holds data that offrl did not write, and is left as it is. Choose another name, or delete it."
        )
    log = load_dataset(data, **reading)
    for warning in log.warnings:
        logger.warning("%s", warning)
    write_dataset(log, path)
    sizes = {"episodes": log.num_episodes, "transitions": len(log), "num_actions": log.num_actions}
    facts = {"out": str(path), "layout": log.layout, **sizes, "warnings": list(log.warnings)}
    return Result(facts, f"Wrote {len(log):,} transitions in {log.num_episodes:,} episodes to {path}.")
