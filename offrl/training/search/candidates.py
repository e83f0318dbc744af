"""The settings that are tried. None touches an option that the user gave."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offrl.config.options import Plan
from offrl.config.presets import PRESETS
from offrl.data.dataset import Dataset
from offrl.models.lookup import state_counts
from offrl.runs.run import CLOSE_TO_LOG, Run, keeps_close
from offrl.training.defaults import has_images, tuned_defaults

Settings = Mapping[str, Any]

# For a log of LASSO_ROWS transitions. Noise in a gradient falls as the root of their number, and so do these.
LASSOS, LASSO_ROWS = (0.01, 0.003, 0.03, 0.0005), 25_000
# Behaviour weights. A model is trained with the first, and can act with any. A table has already shrunk its noise.
BEHAVIOR_WEIGHTS, TABLE_WEIGHTS = (0.01, 0.03, 0.1), (0.002, 0.005)
# The fallback keeps to the log's likeliest action, unless a common one is clearly better.
# Its layers serve cloning, which leaves its values little room to memorise noise.
CLONING: Settings = {"behavior_weight": CLOSE_TO_LOG, "cloning_weight": 10.0, "lasso": 0.0, "batch_size": 256}
CLONING_WEIGHTS = (CLOSE_TO_LOG, 1.0)
# Images give the first layer many more inputs. Their estimator sees little, so the incumbent is as cautious as cloning.
IMAGE_LASSOS, IMAGE_WEIGHTS = (0.0012, 0.004), (CLOSE_TO_LOG, 0.03, 1.0)
TABLE: Settings = {"algo": "table"}
MOST_SINGLETONS = 0.05  # The share of steps in a state that occurs only once, in a log that suits a table.
# With any of these the user has asked for a network.
NETWORK_OPTIONS = {
    *("algo", "steps", "batch_size", "lr", "hidden", "polyak", "weight_decay", "layer_norm", "dueling", "precision"),
    *("eval_every", "risk", "cloning_weight", "pessimism", *PRESETS["table"].fixed.keys() - {"tune"}),
}


def ways_to_learn(run: Run, data: Dataset) -> list[Settings]:
    """The ways to learn values. The first is the likeliest to serve, and the others differ from it in one way."""
    usual, images = _usual(run, data), _has_images(run)
    lassos = np.array(IMAGE_LASSOS if images else LASSOS) * (LASSO_ROWS / len(data)) ** 0.5
    found = [usual | {"lasso": float(f"{lasso:.1g}")} for lasso in lassos]
    if not images:
        found[-1]["hidden"] = (128, 128)
    opened = [left_open(run, settings) for settings in found]
    return [x for index, x in enumerate(opened) if x not in opened[:index]] + [TABLE] * _suits_a_table(run, data)


def cloning(run: Run, data: Dataset) -> Settings | None:
    """None if the user has said how cautious to be, and for images, which are cloned best by the other networks."""
    if _penalty_is_given(run) or _has_images(run):
        return None
    return left_open(run, _usual(run, data) | dict(CLONING))


def behavior_weights(run: Run, settings: Settings) -> tuple[float, ...]:
    if _penalty_is_given(run):
        return ()
    if settings == TABLE:
        return TABLE_WEIGHTS
    if _has_images(run):
        return IMAGE_WEIGHTS
    return CLONING_WEIGHTS if keeps_close(settings) else BEHAVIOR_WEIGHTS


def _penalty_is_given(run: Run) -> bool:
    """The estimator ranks policies by their means, so it cannot tell how cautious one that acts on risk should be."""
    return bool(run.config.given.keys() & {"behavior_weight", "cql_weight"}) or run.plan.risk != "mean"


def _has_images(run: Run) -> bool:
    return has_images(run.architecture.schema, run.plan.channels)


def left_open(run: Run, settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if name not in run.config.given}


def applied(plan: Plan, settings: Settings, given: Settings) -> Plan:
    """Another algorithm brings its own defaults."""
    if (algo := settings.get("algo", plan.algo)) != plan.algo:
        preset = PRESETS[algo]
        defaults = {name: value for name, value in preset.defaults.items() if name not in given}
        settings = {**defaults, **settings, **preset.fixed}
    return replace(plan, **settings)


def _usual(run: Run, data: Dataset) -> dict[str, Any]:
    usual = tuned_defaults(run.config, data)
    return usual | ({} if _penalty_is_given(run) else {"behavior_weight": behavior_weights(run, usual)[0]})


def _suits_a_table(run: Run, data: Dataset) -> bool:
    if run.config.given.keys() & NETWORK_OPTIONS or (counts := state_counts(data.store)) is None:
        return False
    return bool((counts == 1).sum() <= MOST_SINGLETONS * counts.sum())
