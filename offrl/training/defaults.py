"""The one resolver: the value of every option that was left open, with tuning and without. See docs/training.md."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from offrl.config.config import Config
from offrl.config.options import TUNED, UNUSED, Plan
from offrl.config.presets import PRESETS
from offrl.data.dataset import Dataset
from offrl.data.schema import Schema
from offrl.data.tables.stages import stage_rules
from offrl.errors import ConfigError
from offrl.models.layers import grid_axis
from offrl.models.model import Architecture
from offrl.runtime.processes import ProcessGroup

# Fewer episodes than this cannot spare any, and a tenth of them could not judge a policy.
HOLDOUT_EPISODES = 100
# The updates by which compiling has repaid its time on a GPU, with a cold cache. A CPU's tape is as fast without.
COMPILE_STEPS = 200_000
CPU_RATE = 1e10  # Weights times rows that a core updates in a second.
BRIEF_SECONDS = 15  # Of updates on a CPU. No GPU can save more than that.
# With fewer episodes there is no verdict, and with more transitions a tenth of them is evidence enough.
FOLDS, FOLD_EPISODES, FOLD_TRANSITIONS = 4, 20, 1_000_000
TUNED_STEPS = (3_000, 25_000)  # The fewest and the most. Between them, each transition is seen about five times.
RISK_STEPS = 4_000  # The fewest with a risk.
FORECAST_STEPS = 6_000  # The most beside an advantage, where the network only forecasts.
# Behaviour weights beside an advantage. At the last, only a plain effect makes the policy leave the log's habit.
CAUTIONS = (1.0, 4.0, 16.0)
IMAGE_HOPS = 20  # Convolutions learn too slowly for values to cross the horizon in more backups than this.
LONGEST_HOP = 5  # The steps in between are the log's, and not the policy's.


def resolve(config: Config, data: Dataset, processes: ProcessGroup) -> Plan:
    check_search(config)
    preset = PRESETS[config["algo"]]
    steps = config["steps"] or int(np.clip(round(len(data) / 4, -3), 6_000, 100_000))
    images = has_images(data.schema, config["channels"])
    batch_size = 128 if images or len(data) < 50_000 else 256
    folds, tune = _folds(config, data), config["encoder"] != "custom" and not config["steps"]
    chosen: dict[str, Any] = {
        "tune": tune,
        # It takes a second or two, which a short run on plain arrays is spared.
        "adjust": bool(config.given.get("tune", tune) or data.schema.pins or data.context.columns),
        "steps": steps,
        # CQL acts through the values that it lowers, whatever the risk, so those must be the only ones.
        "mean_head": config["algo"] in ("qr-dqn", "iqn") and not config["cql_weight"],
        "batch_size": batch_size,
        "window": config["history"] + 1,
        "split_seed": config["seed"],
        "polyak": polyak(
            steps, data.store.usual_discount(config["gamma"]), config["n_step"], int(data.store.lengths.max())
        ),
        "compile": config["encoder"] != "custom" and processes.device.type == "cuda" and steps >= COMPILE_STEPS,
        "folds": folds,
        "holdout": 0.1 if data.num_clusters >= HOLDOUT_EPISODES and not folds else 0.0,
        # With more actions, more of them are rare, and each already pays a higher price.
        "behavior_weight": float(f"{0.2 / data.num_actions**0.5:.2g}"),
    }
    if data.store.gammas is not None:  # For the record. Each step has its own.
        chosen |= {"gamma": data.store.usual_discount(1)}
    if config["advantage"] != "none":
        chosen |= {"behavior_weight": CAUTIONS[0]}
    rules = {"forbid": tuple(dict.fromkeys((*config["forbid"], *stage_rules(data.schema))))}
    plan = Plan(**{**UNUSED, **chosen, **preset.defaults, **preset.fixed, **config.given, **rules})
    if "batch_size" in config.given or shares_models(plan):
        return plan
    return replace(plan, batch_size=-(-plan.batch_size // processes.size) * processes.size)


def shares_models(plan: Plan) -> bool:
    """Whether several processes would each take whole models, and not a part of each batch."""
    return bool(plan.tune or plan.folds or plan.limit or PRESETS[plan.algo].solved) and plan.encoder != "custom"


def gains_from_a_gpu(plan: Plan, architecture: Architecture) -> bool:
    """Whether the updates would take the CPU long enough to repay building a GPU's kernels and graphs."""
    if plan.compile or plan.encoder == "custom" or has_images(architecture.schema, plan.channels):
        return True
    turns = math.ceil((1 + plan.folds) / (plan.threads or torch.get_num_threads()))
    work = turns * plan.steps * plan.batch_size * architecture.count_weights()
    return not PRESETS[plan.algo].solved and work > CPU_RATE * BRIEF_SECONDS


def tuned_defaults(config: Config, data: Dataset, *, solved: bool = False) -> dict[str, Any]:
    """Where the search starts. Beside an advantage that is ``solved`` for, the network only has to forecast."""
    reach = horizon(data.store.usual_discount(config["gamma"]), int(data.store.lengths.max()))
    images = has_images(data.schema, config["channels"])
    steps = int(np.clip(round(len(data) / (11 if images else 24), -3), *TUNED_STEPS))
    steps = config["steps"] or (min(steps // 2, FORECAST_STEPS) if solved else steps)
    settings: dict[str, Any] = {"steps": steps, "batch_size": 128 if len(data) < 200_000 else 256, **TUNED}
    if solved:
        settings |= {"advantage": "sparse", "lapse": 0.0, "emphasis": False}
    if config["risk"] != "mean":  # It has every stock to learn at.
        settings |= {"lapse": 0.0, "emphasis": False, "steps": (steps := config["steps"] or max(steps, RISK_STEPS))}
    if images:
        hop = np.clip(round(min(reach, float(np.quantile(data.store.lengths, 0.9))) / IMAGE_HOPS), 1, LONGEST_HOP)
        settings |= {"batch_size": 64, "n_step": config.given.get("n_step", int(hop)), "ensemble": 3}
        settings |= {"hidden": (128,), "lr": 0.002, "cloning_weight": 0.3}
    # Values must travel back over the horizon in far fewer updates than an untuned run makes.
    rate = np.clip(5 * reach / (settings.get("n_step", config["n_step"]) * steps), 0.03, 0.1)
    return settings | {"polyak": float(f"{rate:.2g}")}


def has_images(schema: Schema, channels: str | None) -> bool:
    return any(grid_axis(x.shape, x.dtype.startswith("float"), channels) is not None for x in schema.leaves)


def folds_are_costly(data: Dataset, channels: str | None) -> bool:
    """Whether a model for each fold costs too much."""
    return has_images(data.schema, channels) or len(data) > FOLD_TRANSITIONS


def searches(config: Config) -> bool:
    """Whether it was asked to."""
    return bool(config["tune"] or (config["limit"] and "price" not in config.given))


def check_search(config: Config) -> None:
    if searches(config) and config["encoder"] == "custom":
        raise ConfigError("A search needs offrl's own encoder. Leave --tune out, and give --price with any --limit.")


def _folds(config: Config, data: Dataset) -> int:
    episodes, asked = data.num_clusters, config["folds"]
    if asked and asked > episodes:
        kind = "episodes" if episodes == data.store.num_episodes else "clusters"
        raise ConfigError(f"--folds {asked} needs as many {kind}, and the log has {episodes}. Lower it.")
    # Choosing a checkpoint needs episodes that the served model has not seen.
    split_once = config["holdout"] is not None or config["eval_every"] or config["encoder"] == "custom"
    costly = folds_are_costly(data, config["channels"])
    return int(asked) if asked is not None else 0 if split_once or costly or episodes < FOLD_EPISODES else FOLDS


def polyak(steps: int, gamma: float, n_step: int, longest: int) -> float:
    """A rate at which values travel back over the horizon about three times in the run.

    They travel ``n_step`` steps each time that the target catches up, which takes ``1 / polyak`` updates.
    Slower leaves long returns too low, and faster lets errors grow.
    """
    return float(f"{np.clip(3 * horizon(gamma, longest) / (n_step * steps), 0.01, 0.05):.2g}")


def horizon(gamma: float, longest: int) -> float:
    """About how many steps ahead a reward still counts."""
    return longest if gamma == 1 else 1 / (1 - gamma)
