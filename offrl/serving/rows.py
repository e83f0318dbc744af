"""The rows that ``offrl predict`` scores, and what the policy sees of their past."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from offrl.data.cells import Cells
from offrl.data.dataset import Dataset
from offrl.data.loading import Paths, find_files, is_table, read_dataset
from offrl.data.names import MissingFieldError, join_names, match_names
from offrl.data.options import ReadOptions
from offrl.data.tables.files import read_table
from offrl.data.tables.table import NoRowsError, Table
from offrl.errors import ConfigError, DatasetError, Question
from offrl.evaluation.logs import align, all_actions, read_log, run_of
from offrl.policy.policy import Policy
from offrl.policy.windows import with_history
from offrl.replay.transitions import PolicyInput, logged_inputs

logger = logging.getLogger(__name__)

_BARE = ("field", "max_episode_steps", "one_step", "stage", "sheet", "encoding", "date_format")  # Reading options.


def read_rows(
    policy: Policy, paths: Paths, reading: Mapping[str, Any], keep: Sequence[str] = (), *, followed: bool = False
) -> tuple[Dataset, bool]:
    """The rows to score, aligned with the policy, and whether they are a whole log with actions of its own.

    They are ``followed`` if their episodes' earlier rows come from another file.
    """
    run, like = run_of(policy), replace(policy.schema, leaves=policy.readout.fields)
    with suppress(MissingFieldError, Question):  # What only matters to a verdict need not be settled.
        data = read_log(run, paths, {**reading, "duplicates": "keep"}, keep, like)
        if all_actions(policy, data) == policy.schema.actions:
            return align(data, policy), True
    given = run.data.reading_with(reading)
    options = ReadOptions(**{name: given.get(name) for name in _BARE})
    data = read_dataset(paths, options, like=like, keep=keep, bare=True)
    logger.info(
        "This is not a whole log with the run's actions, rewards and ends, so only its observations are scored."
    )
    if policy.history and not followed:
        raise ConfigError(
            "The policy looks at earlier actions and rewards, and these rows do not hold them. Give the episodes' "
            "earlier rows as --history-from PATH. If all are new, give --history-from none."
        )
    if policy.window > 1 and not followed and data.num_episodes == len(data.sources):
        logger.warning(
            "The policy looks back over %d rows, and each file is read as one episode. If it holds several, name "
            "their column with --field episode=NAME.",
            policy.window,
        )
    return align(replace(data, schema=replace(data.schema, actions=policy.schema.actions)), policy), False


def windows_from(policy: Policy, data: Dataset, path: str, reading: Mapping[str, Any]) -> PolicyInput | None:
    """What the policy sees at each step of ``data``, with the earlier rows in that file. ``none`` stands for none."""
    if policy.window == 1:
        return None
    store, run = data.logged, run_of(policy)
    present = logged_inputs(store, store.rows, store.steps, 1)
    if path == "none":
        if any(x.role == "episode" for x in data.uses.values()) and store.lengths.max() > 1:
            raise DatasetError("An episode has several of these rows, so not all are new. Give only its first.")
        return with_history(policy.readout, present, None, None)
    files = find_files(path)
    if len(files) > 1 or not (data.is_table and is_table(files[0])):
        raise ConfigError("--history-from takes one table, beside a --dataset that is a table too.")
    given, pins = run.data.reading_with(reading), dict(policy.schema.pins)
    options = ReadOptions(**{name: given.get(name) for name in ("sheet", "encoding", "date_format")})
    spelt = [join_names([x.name]) for x in policy.schema.leaves[0].features if x.levels]
    labels = (x for role in ("episode", "step", "time") for x in match_names(data.lookup.names, pins.get(role, "")))
    columns = {name: data.lookup.cells(name, store.rows) for name in labels} or {"": Cells("", store.rows)}
    today, history = Table(layout="", columns=columns), None
    with suppress(NoRowsError):
        history = read_table(files[0], options, pins, spelt)
    found = with_history(policy.readout, present, today, history, options.date_format)
    if store.lengths.max() > 1:
        raise DatasetError("With --history-from, each episode has one row to decide. Move the others to the history.")
    return found
