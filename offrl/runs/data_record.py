"""What a run remembers of its log, and how that applies to a log that is read later."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offrl.data.dataset import Dataset
from offrl.data.options import ReadOptions


@dataclass(frozen=True, kw_only=True)
class DataRecord:
    sources: list[str]  # Absolute paths; none if it was given arrays.
    options: dict[str, Any]  # The reading options.
    fingerprint: str
    layout: str
    warnings: list[str]
    episodes: int
    transitions: int
    mean_return: float  # Undiscounted.
    env_id: str | None
    env_setup: str | None = None
    held_out: list[int]  # Indices into the store's episodes.
    # A run that started from another also remembers episodes of earlier logs, numbered on from the store's.
    earlier_held_out: list[int] = field(default_factory=list)
    folds: list[int] = field(default_factory=list)  # The fold of every episode, unless the seed decides it.
    fold_origins: list[str] = field(default_factory=list)  # The run that each fold started from, if any did.
    breaches: dict[str, dict[str, int]] = field(default_factory=dict)  # What each rule of `forbid` found in the log.
    evenly_cut: bool = True  # Whether it learns from ``Dataset.learnable``.
    action_counts: list[int] = field(default_factory=list)
    reward: list[float] = field(default_factory=list)  # The mean and the standard deviation, of one step's.

    @classmethod
    def of(cls, data: Dataset, held_out: NDArray[np.int64]) -> "DataRecord":
        return cls(
            sources=list(data.sources),
            options=reading_of(data),
            fingerprint=data.fingerprint(),
            layout=data.layout,
            warnings=list(data.warnings),
            episodes=data.num_episodes,
            transitions=len(data),
            mean_return=float(data.returns().mean()),
            env_id=data.env_id,
            env_setup=data.env_setup,
            held_out=held_out.tolist(),
            evenly_cut=data.censoring is not None,
            action_counts=np.bincount(data.store.actions, minlength=data.num_actions).tolist(),
            reward=[float(measure(data.store.rewards, dtype=np.float64)) for measure in (np.mean, np.std)],
        )

    @property
    def unseen(self) -> list[int]:
        """The remembered episodes that it did not learn from, and nor did the weights that it started with."""
        return self.held_out + self.earlier_held_out

    def reading_with(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The remembered reading options, under those that are ``given``. Fields are replaced role by role."""
        reading = {**self.options, **given}
        if "field" in self.options and "field" in given:
            reading["field"] = {**self.options["field"], **(ReadOptions(field=given["field"]).field or {})}
        return reading

    def renames(self, data: Dataset) -> bool:
        """Whether the user listed other features for ``data`` than for this log."""
        return (data.options.field or {}).get("observation") not in (
            None,
            self.options.get("field", {}).get("observation"),
        )


def reading_of(data: Dataset) -> dict[str, Any]:
    return {name: value for name, value in asdict(data.options).items() if value not in (None, {})}
