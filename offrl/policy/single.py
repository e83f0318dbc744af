"""One plain case at a time, by a recorded tape of the readout. Anything unusual is left to the general way."""

import threading
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl.data.cells import Cells
from offrl.data.schema import CONSTANT, Feature
from offrl.errors import DatasetError
from offrl.policy.input_warnings import usual_range
from offrl.policy.readout import Readout
from offrl.replay.transitions import PolicyInput
from offrl.runtime.tape import taped

_NUMBERS = (int, float, bool, np.integer, np.floating)


class Single:
    """A tape writes to the same memory each time, so threads take turns."""

    def __init__(self, readout: Readout) -> None:
        (leaf,) = readout.fields
        self._columns = [
            (
                x.name,
                x.kind == "number" and not x.levels,
                lru_cache(4_096, typed=True)(partial(_encoded, x)),
                *usual_range(x, y),
                bool(y.shares) and not x.levels,
            )
            for x, y in zip(leaf.features, leaf.encodings, strict=True)
        ]
        self._labels = {name: x.tolist() for name, x in readout.network.architecture.schema.actions.by_column().items()}
        self._row, self._lock = np.zeros((1, *leaf.shape), leaf.dtype), threading.Lock()
        with torch.inference_mode(False), torch.no_grad():
            self._tensor = torch.from_numpy(self._row)
            self._run: Callable[..., Tensor] = taped(partial(_answer, readout), [self._tensor], [])

    @staticmethod
    def suits(readout: Readout) -> bool:
        shape, leaf = readout.network.architecture, readout.fields[0]
        plain = leaf.features and leaf.encodings and leaf.features != (CONSTANT,) and leaf.dtype.startswith("float")
        alone = shape.window == 1 and not (shape.schema.masked or readout.stages or shape.encoder == "custom")
        return bool(
            plain
            and alone
            and readout.forecasts
            and readout.known is None
            and "value" not in shape.schema.actions.columns
        )

    def __call__(self, case: Mapping[str, Any]) -> dict[str, Any] | None:
        """None if the case needs a warning or an error."""
        values = []
        try:
            for name, is_number, encode, low, high, has_gaps in self._columns:
                given = case[name]
                value = float(given) if is_number and isinstance(given, _NUMBERS) else encode(given)
                if not (low <= value <= high or (has_gaps and value != value)):
                    return None
                values.append(value)
        except (KeyError, TypeError, OverflowError, DatasetError):
            return None
        with self._lock:
            self._row.flat[:] = values
            action, value, is_allowed = self._run(self._tensor).tolist()
        return {name: x[int(action)] for name, x in self._labels.items()} | {"value": value} if is_allowed else None


def _encoded(feature: Feature, value: Any) -> float:
    return float(feature.encode(Cells.of(feature.name, np.array([value], object))).item())


def _answer(readout: Readout, row: Tensor) -> Tensor:
    """``[3]``: the action, its value, and whether the rules allow it."""
    given = PolicyInput((row,), None, None)
    features, mask = readout.features(given), readout.constraints.within(given)
    action = readout.rule.choose(readout.network, features, mask)[:, None]
    value = readout.q_values(features, given).gather(1, action)
    allowed = torch.ones_like(value) if mask is None else mask.gather(1, action).float()
    return torch.cat([action.float(), value, allowed], 1)[0]  # Mixed types would take a far slower path.
