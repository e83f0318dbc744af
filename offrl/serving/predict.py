"""A policy's answers for every step of a log, written in batches."""

import csv
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from offrl.data.dataset import Dataset
from offrl.data.loading import HDF5_SUFFIXES, Paths, load_observations
from offrl.data.options import ReadOptions
from offrl.data.writing import write_batches
from offrl.errors import ConfigError
from offrl.evaluation.logs import align, batches, read_log, run_of
from offrl.files import atomic_path
from offrl.names import MissingFieldError
from offrl.policy.policy import Policy
from offrl.replay.transitions import Transitions

logger = logging.getLogger(__name__)

Columns = dict[str, NDArray[Any]]
LARGE_BYTES = 10**8


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (*HDF5_SUFFIXES[:4], ".csv"):
        raise ConfigError(f"The name {path.name} does not say which format to write. End it in .h5 or .csv.")


def read_rows(policy: Policy, paths: Paths, reading: Mapping[str, Any]) -> tuple[Dataset, bool]:
    """The rows to score, aligned with the policy, and whether they are a whole log with actions of its own."""
    run = run_of(policy)
    try:
        return align(read_log(run, paths, reading), policy), True
    except MissingFieldError:
        data = load_observations(paths, ReadOptions(**run.data.reading_with(reading)))
    logger.info("This is not a whole log with actions, rewards and end flags, so only its observations are scored.")
    if policy.window > 1 and data.num_episodes == len(data.sources):
        logger.warning(
            "The policy looks back over %d rows, and each file is read as one episode. If it holds several, name "
            "their column with --field episode=NAME.",
            policy.window,
        )
    return align(replace(data, schema=replace(data.schema, actions=policy.schema.actions)), policy), False


def write_predictions(policy: Policy, data: Dataset, path: Path, *, logged_actions: bool, quantiles: bool) -> None:
    """One row for each logged step of ``data``, which is aligned with the policy."""
    predictions = _predictions(policy, data, logged_actions, quantiles)
    if policy.uses_masks and data.logged.action_masks is None:
        logger.warning("The policy was trained with action masks, and this log has none: every action is allowed.")
    if path.suffix.lower() == ".csv":
        _write_table(path, predictions, policy)
    else:
        attributes = {"action_base": policy.action_base, "gamma": policy.gamma, "cvar_level": policy.readout.rule.level}
        write_batches(path, _announced(predictions, len(data.logged.actions)), attributes)


def _announced(predictions: Iterator[Columns], rows: int) -> Iterator[Columns]:
    first = next(predictions)
    if (size := rows * sum(column[:1].nbytes for column in first.values())) > LARGE_BYTES:
        logger.info("Writing about %.2f GB.%s", size / 1e9, " --no-quantiles writes less." * ("quantiles" in first))
    return chain([first], predictions)


def _predictions(policy: Policy, data: Dataset, logged_actions: bool, quantiles: bool) -> Iterator[Columns]:
    store = data.logged
    transitions = Transitions(store, window=policy.window)
    rows, steps, episodes = torch.from_numpy(store.rows), torch.from_numpy(store.steps), store.episodes
    # Interleaved episodes go back to the file's own order.
    order = data.file_rows.argsort(kind="stable") if len(data.sources) == 1 else np.arange(len(rows))
    names = None if policy.action_names is None else np.array(policy.action_names, object)
    with tqdm(total=len(order), unit=" rows", disable=None, leave=False) as bar:
        for batch in batches(policy, order):
            decision, index = policy.readout(transitions.policy_input(rows[batch], steps[batch])), batch.numpy()
            action = decision.action.numpy()
            columns = {
                "row": data.file_rows[index],
                "episode": episodes[index],
                "step": steps[batch].numpy(),
                "logged_actions": store.actions[index] + policy.action_base,
                "actions": action + policy.action_base,
            }
            if not logged_actions:
                del columns["logged_actions"]
            if names is not None:
                columns["action_names"] = names[action]
            if decision.q_values is not None:
                q_values = decision.q_values.numpy()
                columns |= {"values": q_values[np.arange(len(action)), action], "q_values": q_values}
                if quantiles:
                    columns["quantiles"] = decision.quantiles.numpy()
            yield columns
            bar.update(len(action))


def _write_table(path: Path, predictions: Iterable[Columns], policy: Policy) -> None:
    """A table has a column for each action's value, and the quantiles of the chosen action alone."""
    labels = policy.schema.actions.titles
    with atomic_path(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for number, columns in enumerate(predictions):
            q_values, quantiles = columns.pop("q_values", None), columns.pop("quantiles", None)
            table: dict[str, Any] = {name.removesuffix("s"): column.astype(str) for name, column in columns.items()}
            if "action_name" in table:
                table["action_name"] = map(_as_text, table["action_name"])
            if q_values is not None:
                table |= {f"q_{label}": column for label, column in zip(labels, q_values.T.astype(str), strict=True)}
            if quantiles is not None:
                chosen = quantiles[np.arange(len(quantiles)), columns["actions"] - policy.action_base]
                table |= {f"quantile_{(i + 0.5) / chosen.shape[1]:.5g}": x for i, x in enumerate(chosen.T.astype(str))}
            if number == 0:
                writer.writerow(table)
            writer.writerows(zip(*table.values(), strict=True))


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
