"""A policy's answers for every step of a log, written in batches."""

import csv
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offrl.data.cells import FORMULA, NUMBERS, spell
from offrl.data.dataset import Dataset
from offrl.data.loading import HDF5_SUFFIXES
from offrl.data.store import Flags, Indices
from offrl.data.writing import write_batches
from offrl.errors import ConfigError
from offrl.evaluation.logs import run_of
from offrl.files import atomic_path
from offrl.policy.advice import REASONS, advise
from offrl.policy.explorer import Explorer, digested
from offrl.policy.input_warnings import UNMASKED
from offrl.policy.policy import Policy
from offrl.policy.readout import Readout
from offrl.progress_bar import progress_bar
from offrl.replay.transitions import PolicyInput
from offrl.serving.arms import in_policy_arm

logger = logging.getLogger(__name__)

Columns = dict[str, NDArray[Any]]
LARGE_BYTES = 10**8


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (*HDF5_SUFFIXES[:4], ".csv"):
        raise ConfigError(f"The name {path.name} does not say which format to write. End it in .h5 or .csv.")


def write_predictions(
    policy: Policy,
    data: Dataset,
    path: Path,
    *,
    logged_actions: bool,
    quantiles: bool,
    explore: float | None = None,
    trial: float | None = None,
    seed: int | None = None,
    windows: PolicyInput | None = None,
    progress: Tensor | None = None,
    capacity: Mapping[str, float] | None = None,
    interval: float | None = None,
) -> dict[str, Any]:
    """One row for each logged step of ``data``, which is aligned with the policy, and may have other ``windows``
    and another ``progress``.

    Gives the count of each reason in ``why_not``, and any facts about exploring and the trial.
    """
    as_table, store, totals = path.suffix.lower() == ".csv", data.logged, Counter[str]()
    # Interleaved episodes go back to the file's own order.
    order = data.file_rows.argsort(kind="stable") if len(data.sources) == 1 else np.arange(len(store.actions))
    some = store.rows[order[digested(len(order))]]
    explorer = None if explore is None else Explorer(explore, seed, (x[some] for x in store.observations.values()))
    run, treated = run_of(policy), None
    if trial is not None:
        kind = {
            "clustered": "cluster" in dict(policy.schema.pins),
            "sequential": run.data.transitions > run.data.episodes,
        }
        treated = in_policy_arm(data, trial, seed or 0, **kind)
    places = {"row": data.file_rows, "episode": store.episodes, "step": store.steps}
    if logged_actions:
        places["logged_actions"] = policy.schema.actions.answers[store.actions]

    def batches() -> Iterator[tuple[Indices, PolicyInput]]:
        for at, logged in policy.batches(store, order):
            given = windows.rows(torch.from_numpy(at)) if windows else logged
            yield at, given._replace(progress=logged.progress if progress is None else progress[at])

    readout, room = policy.exploring(explorer.share) if explorer else policy.readout, None
    if capacity:  # Control rows are treated as today, and so take none of it.
        counted = np.ones(len(order), np.bool_) if treated is None else treated
        room = policy.room((x for _, x in batches()), capacity, counted[order])[order.argsort()]

    answered = partial(_answers, readout, quantiles=quantiles, chosen_only=as_table)

    def predictions() -> Iterator[Columns]:
        with progress_bar(total=len(order), unit=" rows", leave=False) as bar:
            for index, given in batches():
                action, answers = answered(given, explorer, None if room is None else room[index], totals, interval)
                own = {name: column[index] for name, column in places.items()}
                yield _arranged(
                    policy, data, index, action, own, answers, as_table, None if treated is None else treated[index]
                )
                bar.update(len(index))

    if policy.uses_masks and data.logged.action_masks is None:
        logger.warning(UNMASKED)
    if as_table:
        _write_table(path, predictions())
    else:
        attributes: dict[str, Any] = {
            "action_base": policy.action_base,
            "gamma": policy.gamma,
            "cvar_level": policy.readout.rule.level,
        }
        attributes |= {"risk": str(policy.risk)}
        write_batches(path, _announced(predictions(), len(order)), attributes)
    facts: dict[str, Any] = {"why_not": {reason: totals[reason] for reason in REASONS if reason and totals[reason]}}
    if treated is not None:
        facts["trial"] = {"share": trial, "policy": int(treated.sum()), "control": int((~treated).sum())}
    if explorer:
        facts["explore"] = {"share": explorer.share, "seed": explorer.seed, "rows": totals["explored"]}
        facts["explore"] |= {"cost": totals.get("cost"), "value": totals.get("value")}
    return facts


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
    interval: float | None,
    *,
    quantiles: bool,
    chosen_only: bool,
) -> tuple[Indices, Columns]:
    """A batch's actions, numbered from 0, and its columns. It adds to ``totals``."""
    actions = readout.network.architecture.schema.actions
    advice = advise(readout, given, features := readout.features(given), explorer, room, interval)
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
        if quantiles and chosen_only:
            columns["quantiles"] = readout.quantiles_of(features, given, advice.action).numpy()
        elif quantiles:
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


def _write_table(path: Path, predictions: Iterable[Columns]) -> None:
    import pyarrow.csv  # Only a table waits for it.

    with atomic_path(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        for number, columns in enumerate(predictions):
            if not number:  # Arrow would put every name in quotes.
                csv.writer(file, lineterminator="\n").writerow(map(_as_text, columns))
                file.flush()
            table = pyarrow.table(list(map(_arrow, columns.values())), names=list(columns))
            pyarrow.csv.write_csv(table, file.buffer, pyarrow.csv.WriteOptions(include_header=False))


def _arrow(column: NDArray[Any]) -> Any:
    """Arrow would write a long id with an exponent, so a table's own numbers are spelt as it had them."""
    import pyarrow

    if column.dtype.kind in "iu" or column.dtype == np.float32:
        return pyarrow.array(column, from_pandas=True)
    cells = pyarrow.array(column, pyarrow.string() if column.dtype == object else None).dictionary_encode()
    words = [
        _as_text(x if isinstance(x, str) else spell(x) if isinstance(x, float) else str(x))
        for x in cells.dictionary.to_pylist()
    ]
    return pyarrow.array([x or None for x in words], pyarrow.string()).take(cells.indices)


def _cells(column: NDArray[Any]) -> Iterable[Any]:
    return map(spell, column) if column.dtype == np.float64 else column.astype(str)


def _as_text(cell: str | None) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    formula = cell and cell.lstrip().startswith(FORMULA) and not NUMBERS["."].fullmatch(cell)
    return f"'{cell}" if formula else cell or ""
