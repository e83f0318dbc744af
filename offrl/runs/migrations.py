"""The records of earlier run formats, brought up to date when they are read."""

import re
from typing import Any

from offrl.config.options import UNUSED
from offrl.config.presets import PRESETS

FORMAT = 3


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    record = _from_format_1(record) if record["format"] == 1 else record
    return _from_format_2(record) if record["format"] <= 2 else record


def current_name(stored: str) -> str:
    """Of a tensor or a loss term. Format 2 called the planning head a guide."""
    return re.sub(r"^(online\.)?guide\b", r"\1planning", stored)


def _from_format_2(record: dict[str, Any]) -> dict[str, Any]:
    """It learnt from the steps as they were, and goes on so if it is resumed. It had no time of starting."""
    later: dict[str, Any] = {"score_flags": [], "compile_failed": False, "origin": "", "drift": {}, "budget": {}}
    record = later | {"tuning": {}, "ranges": {}} | record
    architecture, tuning = dict(record["architecture"]), dict(record["tuning"])
    architecture["planning_head"] = architecture.pop("guided", False)
    if "flattery" in tuning:
        tuning["selection_bias"] = tuning.pop("flattery")
    config, data = (
        {"tune": False, "mean_head": False, "adjust": False} | record["config"],
        record["data"] | {"evenly_cut": False},
    )
    return record | {"config": config, "architecture": architecture, "tuning": tuning, "data": data, "started": 0.0}


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """It kept the parts of the schema in two places, beside a spec that repeated them."""
    data, architecture = dict(record["data"]), dict(record["architecture"])
    leaves = [leaf | {"features": []} for leaf in architecture.pop("fields")]
    leaves[0]["features"] = [{"name": name} for name in data.pop("feature_names", [])]
    labels = [[name] for name in data.pop("action_names") or ()] or None
    actions = {"count": architecture.pop("actions"), "base": data.pop("action_base"), "labels": labels}
    architecture["schema"] = {"leaves": leaves, "actions": actions, "masked": data.pop("uses_masks")}
    del data["spec"]
    architecture["shared_embedding"] = True
    # It did not tell what was asked from what was decided, and had nulls for the options not in use.
    asked = {name: value for name, value in record["config"].items() if value is not None}
    plan = {
        **UNUSED,
        "folds": 0,
        "split_seed": asked["seed"],
        **PRESETS[asked["algo"]].fixed,
        **asked,
    }
    return record | {"asked": asked, "config": plan, "data": data, "architecture": architecture}
