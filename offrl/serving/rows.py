"""The rows that ``offrl predict`` scores, and what the policy sees of their past."""

import logging
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import Tensor

from offrl.data.cells import Cells
from offrl.data.columns import is_frame
from offrl.data.dataset import Dataset
from offrl.data.finding import Source, find_files, is_table
from offrl.data.loading import read_dataset
from offrl.data.names import MissingFieldError, join_names, match_names
from offrl.data.options import ReadOptions
from offrl.data.tables.columnar import Size
from offrl.data.tables.files import read_table
from offrl.data.tables.large import slices
from offrl.data.tables.table import NoRowsError, Table, read_frame
from offrl.errors import ConfigError, DatasetError, Question
from offrl.evaluation.logs import align, all_actions, read_log, run_of
from offrl.policy.policy import Policy
from offrl.policy.windows import with_history
from offrl.replay.transitions import PolicyInput, logged_inputs

logger = logging.getLogger(__name__)

# The reading options that apply to rows without actions.
_BARE = ("field", "max_episode_steps", "one_step", "stage", "sample", "sheet", "encoding", "date_format")


class Rows(NamedTuple):
    """Aligned with the policy."""

    data: Dataset
    whole: bool  # Whether they are a log with actions of its own.
    windows: PolicyInput | None = None  # If their own rows do not give those, or the progress.
    progress: Tensor | None = None
    first: int | None = None  # If they are a slice of a table, the rows before it.


def sliced_rows(
    policy: Policy, files: Sequence[Path], size: Size, reading: Mapping[str, Any], keep: Sequence[str]
) -> Iterator[Rows]:
    """Of a large table. Each row is scored by its own cells."""
    first = 0
    for table in slices(files, size):
        yield Rows(_observed(policy, table, reading, keep), False, first=first)
        first += len(table)


def _observed(
    policy: Policy,
    source: Source,
    reading: Mapping[str, Any],
    keep: Sequence[str],
    tables: dict[Path, Table] | None = None,
) -> Dataset:
    given = run_of(policy).data.reading_with({"sample": 1, **reading})
    like = replace(policy.schema, leaves=policy.readout.fields)
    options = ReadOptions(**{name: given.get(name) for name in _BARE})
    data = read_dataset(source, options, like=like, keep=keep, bare=True, tables=tables)
    return align(replace(data, schema=replace(data.schema, actions=policy.schema.actions)), policy)


def read_rows(
    policy: Policy, paths: Source, reading: Mapping[str, Any], keep: Sequence[str] = (), *, followed: bool = False
) -> Rows:
    """They are ``followed`` if their episodes' earlier rows come from another file."""
    run, like = run_of(policy), replace(policy.schema, leaves=policy.readout.fields)
    tables: dict[Path, Table] = {}
    with suppress(MissingFieldError, Question):  # What only matters to a verdict need not be settled.
        data = read_log(run, paths, {"sample": 1, **reading, "duplicates": "keep"}, keep, like, tables)
        if all_actions(policy, data) == policy.schema.actions:
            return Rows(align(data, policy), True)
    data = _observed(policy, paths, reading, keep, tables)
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
    return Rows(data, False)


def with_episodes(
    policy: Policy, rows: Rows, path: Source | None, reading: Mapping[str, Any], so_far: Mapping[str, str | None]
) -> Rows:
    """With any windows and progress.

    Args:
        path: A file of the earlier rows. ``none`` stands for none.
        so_far: The columns that give any of the progress, by their names.
    """
    data, whole = rows.data, rows.whole
    tracker, store, so_far = policy.tracker, data.logged, {name: x for name, x in so_far.items() if x}
    told = path is not None
    looks_back, counter = told and policy.window > 1, tracker.carried.counter
    if not (looks_back or tracker.is_used):
        return rows
    arrival = told and run_of(policy).data.options.get("reward_alignment") == "arrival"
    pins, names = dict(policy.schema.pins), data.lookup.names
    wanted = [
        *(pins.get(role, "") for role in ("episode", "step", "time", *["reward"] * arrival)),
        *so_far.values(),
        counter[0] if counter else "",
    ]
    columns = {name: data.lookup.cells(name, store.rows) for text in wanted for name in match_names(names, text)}
    today, windows = Table(layout="", columns=columns or {"": Cells("", store.rows)}), None
    history, form = _history(policy, data, path, reading), run_of(policy).data.reading_with(reading).get("date_format")
    if looks_back:
        windows = with_history(policy.readout, logged_inputs(store, store.rows, store.steps, 1), today, history, form)
    if whole and not (told or so_far):
        # The rows are their own history, which is all of it only if each episode's first is there.
        return rows._replace(progress=tracker.of_log(today, store))
    progress = tracker.of_rows(today, so_far, history, told=told, form=form)
    if told and store.lengths.max() > 1:
        if not _says_none(path):
            raise DatasetError(
                "With --history-from, each episode has one row to decide. Move the others to the history."
            )
        if any(x.role == "episode" for x in data.uses.values()):
            raise DatasetError("An episode has several of these rows, so not all are new. Give only its first.")
    return rows._replace(windows=windows, progress=progress)


def _history(policy: Policy, data: Dataset, path: Source | None, reading: Mapping[str, Any]) -> Table | None:
    if path is None or _says_none(path):
        return None
    if is_frame(path):
        return read_frame(path) if len(cast(Sized, path)) else None
    files, given = find_files(path), run_of(policy).data.reading_with(reading)
    if len(files) > 1 or not (data.is_table and is_table(files[0])):
        raise ConfigError("--history-from takes one table, beside a --dataset that is a table too.")
    options = ReadOptions(**{name: given.get(name) for name in ("sheet", "encoding", "date_format")})
    spelt = [join_names([x.name]) for x in policy.schema.leaves[0].features if x.levels]
    with suppress(NoRowsError):
        return read_table(files[0], options, dict(policy.schema.pins), spelt)
    return None


def _says_none(path: object) -> bool:
    return isinstance(path, str) and path == "none"
