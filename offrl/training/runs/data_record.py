"""What a run remembers of its log, and how that applies to a log that is read later."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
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
        )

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
