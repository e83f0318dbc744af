"""What a layout makes of a file: fields by role, row by row, not yet checked or cut into episodes."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from offrl.data.columns import Column
from offrl.schema import Key

Fields = dict[Key, Column]
"""Each key is a role, followed for observations by the path to a leaf."""


@dataclass(kw_only=True, eq=False)
class Log:
    """Steps in runs. A run is an episode's group, an environment's column or a whole flat file."""

    layout: str
    fields: Fields
    runs: NDArray[np.int64] | None = None  # The rows in each run, if there are several.
    episodic: bool = False  # Runs are episodes, so it is no surprise if one ends without a flag.
    trailing: bool = False  # Observations and masks have one more row at the end of each run.
    padded: bool = False  # The last row of each run holds an observation and no step.
    arrival: bool = False  # Unless the user says otherwise, rewards and flags lie one row after their action.
    settled: bool = False  # The layout leaves no doubt about resets and the alignment of rewards.
    file_rows: NDArray[np.int64] | None = None  # Where each row was in the file, if rows have moved.
    num_actions: int | None = None
    action_base: int | None = None  # The number that the first action has in the field.
    renumbered_from: int | None = None  # The number that it had in the file that this one was converted from.
    action_names: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] = ()  # Where the observation is a vector of named columns.
    num_states: dict[Key, int] = field(default_factory=dict)
    env_id: str | None = None
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.fields["action",])

    @property
    def roles(self) -> set[str]:
        return {key[0] for key in self.fields}

    def leaves(self, role: str) -> Fields:
        return {key[1:]: column for key, column in self.fields.items() if key[0] == role}

    def run_ends(self) -> NDArray[np.bool_]:
        """True on the last row of each run."""
        ends = np.zeros(len(self), np.bool_)
        ends[-1 if self.runs is None else np.cumsum(self.runs) - 1] = True
        return ends

    def observation_rows(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where the observations of those rows are."""
        if self.trailing and self.runs is not None:
            return rows + np.searchsorted(np.cumsum(self.runs), rows, side="right")
        return rows
