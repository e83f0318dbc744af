"""How far each episode has come: its step, what it has earned, and how much less today counts than its start."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from offrl.config.periods import DAYS
from offrl.data.cells import Cells
from offrl.data.names import match_names
from offrl.data.store import Floats, Store
from offrl.data.tables.history import episodes_so_far
from offrl.data.tables.table import Table
from offrl.errors import ConfigError, DatasetError
from offrl.models.stock import Carried
from offrl.policy.observations import as_tensor
from offrl.policy.readout import Readout
from offrl.spelling import spelt

logger = logging.getLogger(__name__)

AS_NEW = "Episodes have a deadline, and the step is not given, so the forecasts are for new ones."
NAMES = ("step", "earned", "discount")  # The columns of ``PolicyInput.progress``.
MEANINGS = {
    "step": "the steps that it has taken",
    "earned": "what it has earned",
    "discount": "the product of its discounts so far",
}
RANGES = {"step": (0, 2**31, "0 or more"), "earned": (-1e30, 1e30, "finite"), "discount": (0, 1, "from 0 to 1")}


class Tracker(NamedTuple):
    """Works out a policy's ``[B, 3]`` progress from whatever a caller has."""

    readout: Readout
    gamma: float
    per: str

    @property
    def carried(self) -> Carried:
        return self.readout.network.architecture.carried or Carried()

    @property
    def needed(self) -> list[str]:
        """What the policy cannot act without, in the order of ``NAMES``."""
        carried, shape = self.carried, self.readout.network.architecture
        stepwise = carried.discounted and self.per == "step"
        needs = (
            stepwise or shape.levels or (shape.utility and carried.deadline),
            carried.earned,
            carried.discounted and not stepwise,
        )
        return [name for name, need in zip(NAMES, needs, strict=True) if need]

    @property
    def is_used(self) -> bool:
        """Whether its actions or its forecasts depend on it."""
        return bool(self.needed or self.readout.is_clocked)

    def assembled(self, rows: int, parts: dict[str, Tensor]) -> Tensor:
        """From any of the ``[B]`` columns. The others are as at an episode's start."""
        zeros = torch.zeros(rows, dtype=torch.float64)
        step, earned = (parts.get(name, zeros).double() for name in NAMES[:2])
        usual = torch.full_like(step, self.gamma) ** step
        return torch.stack([step, earned, parts.get("discount", usual).double()], 1)

    def given(self, rows: int, values: Mapping[str, Any], remedy: str = "", *, forecasts: bool = True) -> Tensor | None:
        """From numbers, or ``[B]`` arrays of them, by their names. None if the policy has no use for any."""
        parts = {name: _checked(name, x, rows) for name, x in values.items() if x is not None}
        is_new = "step" in parts and not parts["step"].any()
        if not is_new and (lacking := [x for x in self.needed if x not in parts]):
            asked = " and ".join(f"{name}=, {MEANINGS[name]}" for name in lacking)
            flags = " and ".join(f"--{name.replace('step', 'steps-taken')}" for name in lacking)
            remedies = spelt(
                f"{flags}, or else --history-from. If all are new, give --history-from none.",
                f"{asked}{remedy}. If all are new, give step=0.",
            )
            raise ConfigError(f"The policy acts on a risk over the whole episode, so for each it needs {remedies}")
        if self.readout.is_clocked and "step" not in parts and forecasts:
            logger.warning(AS_NEW)
        return self.assembled(rows, parts) if self.is_used else None

    def of_rows(
        self, today: Table, values: Mapping[str, Any], history: Table | None, *, told: bool, form: str | None = None
    ) -> Tensor | None:
        """``values`` are numbers or columns' names. If a history was ``told``, None says that all episodes are new."""
        values, counted = {name: x for name, x in values.items() if x is not None}, self.counted(today)
        counter, asked = self.carried.counter, values.get("step")
        if counter and (asked is None or (isinstance(asked, str) and match_names(counter[:1], asked))):
            values |= {} if counted is None else {"step": counted}  # It may count from 1.
        values = {name: _column(today, x, name) if isinstance(x, str) else x for name, x in values.items()}
        if not self.is_used:
            return None
        if told and (set(self.needed or ["step"]) - set(values)):
            values = self._from_history(today, history, values.get("step"), form) | values
        return self.given(len(today), values, ", or else history=, its earlier rows")

    def of_log(self, table: Table, store: Store) -> Tensor:
        """At each step of a log, whose ``table`` has the rows in the same order."""
        found, counted = self.at_rows(store)[store.rows], self.counted(table)
        if counted is not None and self.needed:
            _check_whole(counted, found[:, 0])
        return torch.from_numpy(found if counted is None else np.column_stack([counted, found[:, 1:]]))

    def at_rows(self, store: Store) -> Floats:
        """``[R, 3]``, at the policy's own discount."""
        return replace(store, period=DAYS.get(self.per)).progress(self.gamma)

    def counted(self, table: Table) -> Floats | None:
        """``[B]`` the steps, if it has the column that counted them in the log."""
        if (counter := self.carried.counter) and match_names(table.columns, counter[0]):
            return _column(table, counter[0], "step") - counter[1]
        return None

    def _from_history(self, today: Table, history: Table | None, steps: Any, form: str | None) -> dict[str, Any]:
        found = np.tile([0.0, 0.0, 1.0], (len(today), 1))
        if history is not None:
            if self.per == "column" and self.needed:
                raise ConfigError("The run's log gave each step's own discount, so give earned= and discount=.")
            shape, past = self.readout.network.architecture, self.carried.past if self.needed else None
            found = episodes_so_far(today, history, shape.schema, past, self.gamma, DAYS.get(self.per), form)
        if steps is not None:
            _check_whole(np.broadcast_to(steps, len(today)), found[:, 0])
        return dict(zip(NAMES, found.T, strict=True))

    def after(self, progress: Tensor, reward: float, gap: float | None = None, discount: float | None = None) -> Tensor:
        """``[3]``, one step later."""
        step, earned, decay = progress.tolist()
        if discount is None:
            discount = self.gamma ** ((gap or 0) / DAYS[self.per] if self.per in DAYS else 1)
        return progress.new_tensor([step + 1, earned + decay * reward, decay * discount])


def _check_whole(steps: Floats, given: Floats) -> None:
    if len(short := np.flatnonzero(given != steps)):
        raise DatasetError(
            f"A row follows {steps[short[0]]:.0f} steps of its episode, and {given[short[0]]:.0f} of them are given, "
            "so what it has earned is not known. Give all its earlier rows, or else that column, as earned."
        )


def _column(today: Table, text: str, name: str) -> Floats:
    if len(found := match_names(today.columns, text)) != 1:
        raise DatasetError(f"There is no column {text!r}, for {name}=.")
    cells: Cells = today.columns[found[0]]
    return np.asarray(cells.numbers(), np.float64)


def _checked(name: str, value: Any, rows: int) -> Tensor:
    column, (low, high, wanted) = as_tensor(value, name).double(), RANGES[name]
    if column.shape not in ((), (rows,)):
        raise DatasetError(
            f"{name} has shape {list(column.shape)}, but must be one number, or one for each of {rows:,} rows."
        )
    if (faulty := ~((low <= (column := column.expand(rows))) & (column <= high))).any():
        row = int(faulty.nonzero()[0])
        raise DatasetError(f"{name} must be {wanted}, and is {column[row]:g} in row {row:,} (counting from 0).")
    return column
