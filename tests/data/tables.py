"""Tables for tests."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd

WORLD = runpy.run_path(Path(__file__).parents[2] / "datasets" / "subscriptions.py")
DECISIONS = {"episode": "customer_id", "action": "contact_channel,discount_pct", "reward": "revenue"}
ROLES = DECISIONS | {"time": "month", "terminated": "churned", "observation": ",".join(WORLD["FEATURES"])}


def columns(**given):
    """A frame of one-row episodes, with whatever is not given filled in."""
    rows = np.arange(len(next(iter(given.values()))))
    return pd.DataFrame({"obs_x": rows * 0.5, "action": rows % 2, "reward": rows % 3, "done": 1} | given)


def said(data):
    return " ".join(data.warnings)


def episodes(data):
    """Each episode's bytes, in no order."""
    rows = data.transitions()
    matrix = np.column_stack(
        [rows[key] for key in ("observation", "next_observation", "action", "reward", "terminated")]
    )
    return sorted(part.tobytes() for part in np.split(matrix, data.store.offsets[1:-1]))
