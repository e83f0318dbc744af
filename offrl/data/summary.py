"""What ``offrl inspect`` reports about a dataset: its figures, and the role of each column or array."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.cells import Array
from offrl.data.dataset import Dataset
from offrl.data.layouts.extras import array_names, starred
from offrl.data.log import Use
from offrl.data.names import join_names
from offrl.data.schema import CONSTANT, Feature

_BINS = 10


def summarise(data: Dataset) -> dict[str, Any]:
    """Counts, returns, action coverage and warnings, as JSON values."""
    logged, store = data.logged, data.store
    returns = np.add.reduceat(logged.rewards.astype(np.float64), logged.offsets[:-1])
    terminated = int(store.terminated.sum())
    probabilities = store.action_probs
    return {
        "sources": list(data.sources),
        "layout": data.layout,
        "env_id": data.env_id,
        "episodes": data.num_episodes,
        "terminated": terminated,
        "truncated": data.num_episodes - terminated,
        "steps": len(logged.actions),
        "transitions": len(data),
        "left_out": len(logged.actions) - len(data),
        "observations": {
            leaf.label: {"shape": list(leaf.shape), "dtype": leaf.dtype, "states": leaf.states}
            for leaf in data.schema.leaves
        },
        "feature_names": list(data.feature_names),
        "features": {
            feature.name: _feature(feature, rows.reshape(len(rows), -1)[:, place])
            for leaf, rows in zip(data.schema.leaves, store.observations.values(), strict=True)
            for place, feature in enumerate(leaf.features)
            if feature != CONSTANT
        },
        "action_columns": list(data.schema.actions.columns),
        "action_labels": list(data.schema.actions.titles),
        "num_actions": data.num_actions,
        "action_base": data.action_base,
        "action_names": data.action_names and list(data.action_names),
        "action_counts": np.bincount(store.actions, minlength=data.num_actions).tolist(),
        "action_masks": store.action_masks is not None,
        "action_probs": None if probabilities is None else _statistics(probabilities),
        "rewards": _statistics(logged.rewards),
        "lengths": _statistics(logged.lengths),
        "returns": _statistics(returns) | {"histogram": _histogram(returns)},
        "warnings": list(data.warnings),
    }


def _feature(feature: Feature, values: Array) -> dict[str, Any]:
    empty = values == feature.levels.index("") if "" in feature.levels else np.isnan(values) if feature.missing else 0
    return {"kind": feature.kind, "levels": len(feature.levels) or None, "missing": float(np.mean(empty))}


def _statistics(values: Array) -> dict[str, Any]:
    return {
        "mean": float(values.mean(dtype=np.float64)),
        "std": float(values.std(dtype=np.float64)),
        "min": float(values.min()),
        "max": float(values.max()),
    }


def _histogram(returns: Array) -> list[dict[str, Any]]:
    """Equal bins, or one for each value if there are few."""
    distinct, counts = np.unique(returns.astype(np.float32), return_counts=True)
    lows = highs = distinct
    if len(distinct) > _BINS:
        counts, edges = np.histogram(returns, _BINS)
        lows, highs = edges[:-1], edges[1:]
    return [
        {"low": float(low), "high": float(high), "episodes": int(count)}
        for low, high, count in zip(lows, highs, counts, strict=True)
    ]


def roles(data: Dataset) -> dict[str, Any]:
    uses = dict(data.uses)
    if not data.is_table and data.sources:
        uses = {name: Use("unused", "") for name in _unused(Path(data.sources[0]), set(uses))} | uses
    return {
        "roles": {name: use.role for name, use in uses.items()},
        "reasons": {name: use.reason for name, use in uses.items() if use.reason},
        "command": _command(data),
    }


def _command(data: Dataset) -> str:
    options = asdict(data.options)
    words = ["offrl", "train", *(word for source in data.sources for word in ("--dataset", source))]
    for role, text in {**(options.pop("field") or {}), **dict(data.schema.pins if data.is_table else ())}.items():
        words += ["--field", f"{role}={text}"]
    for name, value in options.items():
        if value is not None and value is not False:
            text = join_names(value) if isinstance(value, list) else value
            words.append(f"--{name.replace('_', '-')}" + f"={text}" * (value is not True))
    return shlex.join(words)


def _unused(path: Path, used: set[str]) -> list[str]:
    """The arrays of an HDF5 file that were not read. Those of numbered episodes are listed once, with a ``*``."""
    shapes = {starred(name) for name in used if "*" in name}
    unused = [x for x in array_names(path) if x not in used and starred(x) not in shapes]
    return list(dict.fromkeys(starred(name) if shapes else name for name in unused))
