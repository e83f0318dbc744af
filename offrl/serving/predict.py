"""A policy's answers for every step of a log, written in batches."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offrl.data.cells import spell
from offrl.data.dataset import Dataset
from offrl.data.finding import HDF5_SUFFIXES
from offrl.data.store import Flags, Indices
from offrl.data.writing import write_batches
from offrl.errors import ConfigError
from offrl.evaluation.logs import run_of
from offrl.policy.advice import REASONS, advise
from offrl.policy.explorer import Explorer, digested
from offrl.policy.input_warnings import UNMASKED
from offrl.policy.policy import Policy
from offrl.policy.readout import Readout
from offrl.progress_bar import progress_bar
from offrl.replay.transitions import PolicyInput
from offrl.runtime.hardware import MOST_THREADS, threads
from offrl.serving.arms import in_policy_arm
from offrl.serving.csv_file import write_csv
from offrl.serving.rows import Rows

logger = logging.getLogger(__name__)

Columns = dict[str, NDArray[Any]]
LARGE_BYTES = 10**8


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (*HDF5_SUFFIXES[:4], ".csv"):
        raise ConfigError(f"The name {path.name} does not say which format to write. End it in .h5 or .csv.")


class Asked(NamedTuple):
    """As ``offrl.predict`` describes them."""

    quantiles: bool
    explore: float | None
    trial: float | None
    seed: int | None
    capacity: Mapping[str, float] | None
    interval: float | None


def write_predictions(
    policy: Policy, parts: Iterator[Rows], path: Path, asked: Asked, count: int | None
) -> dict[str, Any]:
    """One row for each logged step of the ``parts``, which have ``count`` in all if there are several.

    Gives the rows, the count of each reason in ``why_not``, and any facts about exploring and the trial.
    """
    as_table, totals, first = path.suffix.lower() == ".csv", Counter[str](), next(parts)
    count, seed = count or len(first.data.logged.actions), asked.seed
    if asked.explore is not None:
        seed = Explorer(asked.explore, seed, ()).seed  # Any fresh one serves all the parts.
    if policy.uses_masks and first.data.logged.action_masks is None:
        logger.warning(UNMASKED)
    with progress_bar(total=count, unit=" rows", leave=False) as bar:

        def predictions() -> Iterator[Columns]:
            for rows in chain([first], parts):
                for columns in _predictions(policy, rows, asked, seed, totals, as_table):
                    yield columns
                    bar.update(len(columns["row"]))

        if as_table:
            cores = min(torch.get_num_threads(), MOST_THREADS)
            with threads(max(cores // 2, 1)):
                write_csv(path, predictions(), cores)
        else:
            attributes = {"action_base": policy.action_base, "gamma": policy.gamma, "risk": str(policy.risk)}
            write_batches(
                path, _announced(predictions(), count), attributes | {"cvar_level": policy.readout.rule.level}
            )
    facts: dict[str, Any] = {"rows": count, "why_not": {x: totals[x] for x in REASONS if x and totals[x]}}
    if asked.trial is not None:
        facts["trial"] = {"share": asked.trial, "policy": totals["treated"], "control": count - totals["treated"]}
    if asked.explore is not None:
        facts["explore"] = {"share": float(asked.explore), "seed": seed, "rows": totals["explored"]}
        facts["explore"] |= {"cost": totals.get("cost"), "value": totals.get("value")}
    return facts


def _predictions(
    policy: Policy, rows: Rows, asked: Asked, seed: int | None, totals: Counter[str], as_table: bool
) -> Iterator[Columns]:
    """``seed`` is that of exploring. It adds to ``totals``."""
    data, store, explorer, treated, room = rows.data, rows.data.logged, None, None, None
    # Interleaved episodes go back to the file's own order.
    order = (
        data.file_rows.argsort(kind="stable")
        if len(data.sources) == 1 or rows.first is not None
        else np.arange(len(store.actions))
    )
    if asked.explore is not None:
        some = store.rows[order[digested(len(order))]]
        explorer = Explorer(
            asked.explore, seed, [*(x[some] for x in store.observations.values()), *[rows.first] * bool(rows.first)]
        )
    if asked.trial is not None:
        record, clustered = run_of(policy).data, "cluster" in dict(policy.schema.pins)
        treated = in_policy_arm(
            data, asked.trial, asked.seed or 0, clustered=clustered, sequential=record.transitions > record.episodes
        )
        totals["treated"] += int(treated.sum())
    places = {"row": data.file_rows + (rows.first or 0)}
    if rows.first is None:  # They would count within the slice.
        places |= {"episode": store.episodes, "step": store.steps}
    if rows.whole:
        places["logged_actions"] = policy.schema.actions.answers[store.actions]

    def batches() -> Iterator[tuple[Indices, PolicyInput]]:
        for at, logged in policy.batches(store, order):
            given = rows.windows.rows(torch.from_numpy(at)) if rows.windows else logged
            yield at, given._replace(progress=logged.progress if rows.progress is None else rows.progress[at])

    if asked.capacity:  # Control rows are treated as today, and so take none of it.
        counted = np.ones(len(order), np.bool_) if treated is None else treated
        room = policy.room((x for _, x in batches()), asked.capacity, counted[order])[order.argsort()]
    readout = policy.exploring(explorer.share) if explorer else policy.readout
    for at, given in batches():
        action, answers = _answers(
            readout, given, explorer, None if room is None else room[at], totals, asked, as_table
        )
        own = {name: column[at] for name, column in places.items()}
        yield _arranged(policy, data, at, action, own, answers, as_table, None if treated is None else treated[at])


def _announced(predictions: Iterator[Columns], rows: int) -> Iterator[Columns]:
    first = next(predictions)
    if (size := rows * sum(column[:1].nbytes for column in first.values())) > LARGE_BYTES:
        logger.info("Writing about %.2f GB.%s", size / 1e9, " --no-quantiles writes less." * ("quantiles" in first))
    return chain([first], predictions)


def _answers(
    readout: Readout,
    given: PolicyInput,
    explorer: Explorer | None,
    room: Tensor | None,
    totals: Counter[str],
    asked: Asked,
    as_table: bool,
) -> tuple[Indices, Columns]:
    """A batch's actions, numbered from 0, and its columns. It adds to ``totals``."""
    actions = readout.network.architecture.schema.actions
    advice = advise(readout, given, features := readout.features(given), explorer, room, asked.interval)
    action = advice.action.numpy()
    columns = {"actions": actions.answers[action]}
    if actions.names:
        columns["action_names"] = np.array(actions.names, object)[action]
    if explorer:
        columns["action_prob"] = advice.chance.numpy()
        totals["explored"] += int((advice.action != advice.usual).sum())
    if advice.value is not None and advice.cost is not None and advice.reason is not None:
        q_values = readout.q_values(features, given).numpy()
        columns |= {**advice.why_not(actions), "values": advice.value.numpy()}
        if advice.low is not None and advice.high is not None:
            columns |= {"low": advice.low.numpy(), "high": advice.high.numpy()}
        columns["q_values"] = q_values
        if asked.quantiles and as_table:
            columns["quantiles"] = readout.quantiles_of(features, given, advice.action).numpy()
        elif asked.quantiles:
            columns["quantiles"] = readout.quantiles(features, given).numpy()
        usual = q_values[np.arange(len(action)), advice.usual.numpy()]
        reasons = dict(zip(REASONS, torch.bincount(advice.reason).tolist(), strict=False))
        totals.update(reasons, cost=float(advice.cost.sum()), value=float(usual.sum(dtype=float)))  # type: ignore[call-overload]
    return action, columns


def _arranged(
    policy: Policy,
    data: Dataset,
    index: Indices,
    action: Indices,
    places: Columns,
    answers: Columns,
    table: bool,
    treated: Flags | None,
) -> Columns:
    """The input's own columns, any arm, the decision in its labels, and then the rest."""
    actions = policy.schema.actions
    if table:
        titles = actions.names or list(map(spell, actions.answers))
        places, answers = (_flattened(columns, titles) for columns in (places, answers))
    labels = actions.by_column() if data.is_table or policy.schema.pins else {}
    if labels and ("action_prob" in answers or treated is not None):
        # They count within this file alone, and would misorder the next log.
        places = {name: column for name, column in places.items() if name not in ("episode", "step")}
    own = {f"recommended_{name}": column[action] for name, column in labels.items()}
    if treated is not None:
        own, answers = ({name: _withheld(x, treated, table) for name, x in each.items()} for each in (own, answers))
        own = {"arm": np.where(treated, "policy", "control").astype(object)} | own
    columns = own | places | answers
    return {f"input_{x}" if x in columns else x: column[index] for x, column in data.kept.items()} | columns


def _withheld(column: NDArray[Any], treated: Flags, table: bool) -> NDArray[Any]:
    """Empty in the control rows. In HDF5, a number there is NaN."""
    if table or column.dtype.kind in "OU":
        cells = column if column.dtype == object else np.array(list(_cells(column)), object)
        return np.where(treated, cells, None)  # type: ignore[call-overload, no-any-return]
    return np.where(treated.reshape(-1, *[1] * (column.ndim - 1)), column, np.nan)


def _flattened(columns: Columns, titles: Sequence[str]) -> Columns:
    """A table has a column for each action's value, and the quantiles of the chosen action alone."""
    table = {name.removesuffix("s"): column for name, column in columns.items() if column.ndim == 1}
    if "q_values" in columns:
        table |= {f"q_{title}": column for title, column in zip(titles, columns["q_values"].T, strict=True)}
    if "quantiles" in columns:
        chosen = columns["quantiles"]
        table |= {f"quantile_{(i + 0.5) / chosen.shape[1]:.5g}": column for i, column in enumerate(chosen.T)}
    return table


def _cells(column: NDArray[Any]) -> Iterable[Any]:
    return map(spell, column) if column.dtype == np.float64 else column.astype(str)
