"""The arms of a trial. An id decides its own, so it keeps it from file to file, and from one run to the next."""

import hashlib
import logging

import numpy as np

from offrl.data.cells import Array, Cells, filled, folded
from offrl.data.dataset import Dataset
from offrl.data.names import listing, split_names
from offrl.data.store import Flags
from offrl.data.tables.identifiers import is_named_like_an_id
from offrl.errors import ConfigError

logger = logging.getLogger(__name__)


def in_policy_arm(data: Dataset, share: float, seed: int, *, clustered: bool, sequential: bool) -> Flags:
    """For each logged step. A larger ``share`` keeps all that a smaller one has."""
    columns = [filled(Cells.of(name, column)).as_words() for name, column in _ids(data, clustered, sequential).items()]
    words = [cells.by_row([folded(word) for word in cells.words or ()], object) for cells in columns]
    ids = Cells.of("", np.array(["\t".join(parts) for parts in zip(*words, strict=True)], object))
    digests = (hashlib.sha256(f"{seed}:{word}".encode()).digest() for word in ids.words or ())
    return ids.by_row([int.from_bytes(digest[:8]) < share * 2**64 for digest in digests])


def _ids(data: Dataset, clustered: bool, sequential: bool) -> dict[str, Array]:
    """A whole cluster gets one arm, since its episodes would otherwise affect or resemble each other."""
    pins = dict(data.schema.pins)
    if clustered and "cluster" not in pins:
        raise ConfigError("The run has clusters, which get their arms whole. Name them with --field cluster=NAME.")
    names, rows = split_names(pins.get("cluster", pins.get("episode", ""))), len(data.logged.actions)
    if set(names) <= data.kept.keys():
        return {name: data.kept[name] for name in names}
    ids = [name for name in data.kept if is_named_like_an_id(name)]
    texts = [name for name, column in data.kept.items() if column.dtype == object and name not in pins.values()]
    own = [name for name in ids or texts if 2 * len(np.unique(Cells.of("", data.kept[name]).values)) > rows]
    if len(own) == 1 and len(ids) < 2:
        return {own[0]: data.kept[own[0]]}
    if ids or sequential or clustered:
        raise ConfigError(
            "--trial needs to know whose row it is, so that each case keeps its arm. Give a table, with "
            f"--field episode=NAME.{f' It could be {listing(ids)}.' * bool(ids)}"
        )
    logger.warning(
        "No column says whose row it is, so each file has its own draw of the arms. If a case can come again, give "
        "--field episode=NAME."
    )
    draw = data.fingerprint()
    return {"row": np.array([f"{draw}-{row}" for row in range(rows)], object)}
