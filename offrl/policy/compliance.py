"""The rules of ``--forbid``, applied to a whole log."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from offrl.data.dataset import Dataset
from offrl.data.names import split_names
from offrl.policy.constraints import Constraints
from offrl.replay.transitions import PolicyInput, logged_inputs

logger = logging.getLogger(__name__)

CHUNK_VALUES = 2**22


def permitted(data: Dataset, rules: Sequence[str]) -> NDArray[np.bool_] | None:
    """``[R, A]``: what the rules and the log's masks allow, at each row of the observations."""
    if not (constraints := Constraints(data.schema, rules)):
        return None
    rows = np.arange(len(next(iter(data.store.observations.values()))))
    return np.concatenate([np.asarray(constraints.within(given)) for _, given in _chunks(data, rows)])


def check_rules(data: Dataset, rules: Sequence[str]) -> None:
    """Refuse a rule with a mistake, or one that leaves open what holds where the log has gaps."""
    pins = dict(data.schema.pins)  # A later table may spell the features and actions in another way.
    known = {name for role in ("observation", "action") for name in split_names(pins.get(role, ""))}
    Constraints(data.schema, rules, [name for name in data.uses if name not in known]).ask_about_gaps()


def check_choices(data: Dataset, rules: Sequence[str]) -> None:
    """Refuse a log with a row in which nothing is allowed."""
    if not (constraints := Constraints(data.schema, rules)):
        return
    order = data.file_rows.argsort(kind="stable")
    source = Path(data.sources[0]).name if len(data.sources) == 1 else "its file" if data.sources else "the log"
    for start, given in _chunks(data, data.logged.rows[order]):
        rows = data.file_rows[order[start : start + len(given.observation[0])]]
        constraints.checked(given, lambda row, rows=rows: f"row {rows[row]:,} of {source} (counting from 0)")  # type: ignore[misc]


def breaches(data: Dataset, rules: Sequence[str]) -> dict[str, dict[str, int]]:
    """For each rule, the logged ``rows``, those in which it ``applies``, and those that have ``broken`` it."""
    constraints, store = Constraints(data.schema, rules), data.logged
    counts = {rule: {"rows": len(store.actions), "applies": 0, "broken": 0} for rule in rules}
    for start, given in _chunks(data, store.rows) if constraints else ():
        taken = torch.from_numpy(store.actions[start : start + len(given.observation[0]), None])
        for rule, broken in zip(rules, constraints.broken(given.observation), strict=True):
            counts[rule]["applies"] += int(broken.any(1).sum())
            counts[rule]["broken"] += int(broken.gather(1, taken).sum())
    return counts


def announce(counts: dict[str, dict[str, int]]) -> None:
    for rule, count in counts.items():
        if not count["applies"]:
            logger.warning("The rule %r forbids nothing in any row of this log. Check its numbers and units.", rule)
            continue
        found = f"The rule {rule!r} applies in {count['applies']:,} of the log's {count['rows']:,} rows"
        if count["broken"]:
            logger.warning(
                "%s, and %s broke it. They still teach what those actions lead to.", found, f"{count['broken']:,}"
            )
        else:
            logger.info("%s, and none broke it.", found)


def _chunks(data: Dataset, rows: NDArray[Any]) -> Iterator[tuple[int, PolicyInput]]:
    store = data.logged
    size = max(CHUNK_VALUES // (data.num_actions + sum(leaf[:1].size for leaf in store.observations.values())), 1)
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        yield start, logged_inputs(store, part, part, 1)
