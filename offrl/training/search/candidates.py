"""The settings that are tried. None touches an option that the user gave."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offrl.config.options import Plan
from offrl.config.presets import PRESETS
from offrl.data.dataset import Dataset
from offrl.data.store import Matrix
from offrl.models.advantage import takes
from offrl.models.lookup import state_counts, table_stocks
from offrl.runs.run import CLOSE_TO_LOG, Run, keeps_close, solves
from offrl.training.defaults import CAUTIONS, TUNED_STEPS, has_images, tuned_defaults

Settings = Mapping[str, Any]

# For a log of LASSO_ROWS transitions. Noise in a gradient falls as the root of their number, and so do these.
LASSOS, LASSO_ROWS = (0.01, 0.003, 0.03, 0.0005), 25_000
RISK_LASSO = 0.001
# Behaviour weights. A model is trained with the first, and can act with any. A table has already shrunk its noise.
BEHAVIOR_WEIGHTS, TABLE_WEIGHTS = (0.01, 0.03, 0.1), (0.002, 0.005)
# The fallback keeps to the log's likeliest action, unless a common one is clearly better.
# Its layers serve cloning, which leaves its values little room to memorise noise. Those are the log's own.
CLONING: Settings = {
    "behavior_weight": CLOSE_TO_LOG,
    "cloning_weight": 10.0,
    "lasso": 0.0,
    "lapse": 1.0,
    "batch_size": 256,
}
FAINT_HABIT, PLAIN_HABIT = 0.05, 0.2
CLONING_WEIGHTS = (CLOSE_TO_LOG, 1.0)
# Images give the first layer many more inputs. Their estimator sees little, so the incumbent is as cautious as cloning.
IMAGE_LASSOS, IMAGE_WEIGHTS = (0.0012, 0.004), (CLOSE_TO_LOG, 0.03, 1.0)
TABLE: Settings = {"algo": "table"}
MOST_SINGLETONS = 0.05  # The share of steps in a state that occurs only once, in a log that suits a table.
DENSE = 100  # Steps for each state and action, from which a table learns a risk better than a network.
# With any of these the user has asked for a network.
NETWORK_OPTIONS = {
    *("algo", "steps", "batch_size", "lr", "hidden", "polyak", "weight_decay", "layer_norm", "dueling", "precision"),
    *("eval_every", "cloning_weight", "pessimism", *PRESETS["table"].fixed.keys() - {"tune"}),
}


def ways_to_learn(run: Run, data: Dataset) -> list[Settings]:
    """The ways to learn values, the likeliest to serve first."""
    if run.architecture.utility:
        return _ways_to_take_risk(run, data)
    images, usual, solved = _has_images(run), _usual(run, data), _usual(run, data, solved=True)
    lassos = np.array(IMAGE_LASSOS if images else LASSOS) * (LASSO_ROWS / len(data)) ** 0.5
    found = [usual | {"lasso": float(f"{lasso:.1g}")} for lasso in lassos]
    if not images:
        found[-1]["hidden"] = (128, 128)
    kind = run.config.given.get("advantage", "sparse")
    first: list[Settings] = [{**left_open(run, solved | {"lasso": found[0]["lasso"]}), "advantage": kind}]
    if run.plan.advantage != "none":
        return first
    opened = [left_open(run, settings) for settings in found]
    networks = [x for index, x in enumerate(opened) if x not in opened[:index]]
    return first * _suits_an_advantage(run) + networks + [TABLE] * _suits_a_table(run, data)


def _ways_to_take_risk(run: Run, data: Dataset) -> list[Settings]:
    """Only one network, since each needs its quantiles at every stock, and none beside a table with many steps."""
    lasso = (IMAGE_LASSOS[0] if _has_images(run) else RISK_LASSO) * (LASSO_ROWS / len(data)) ** 0.5
    network = left_open(run, _usual(run, data) | {"lasso": float(f"{lasso:.1g}")})
    counts, carried = state_counts(data.store), run.architecture.carried
    hidden_deadline = carried and carried.deadline  # A table cannot see one.
    if (
        counts is None
        or hidden_deadline
        or run.plan.lapse
        or not (table_stocks(len(counts), data.num_actions) and _suits_a_table(run, data))
    ):
        return [network]
    return [TABLE] if len(data) >= DENSE * len(counts) * data.num_actions else [network, TABLE]


def is_network(settings: Settings) -> bool:
    """Whether a network's own values choose the actions."""
    return settings != TABLE and not solves(settings)


def single_action(run: Run, data: Dataset) -> Settings | None:
    """The one action that is best on average, wherever it is allowed and was logged. It cannot share a budget."""
    if not solves(first := ways_to_learn(run, data)[0]) or "advantage" in run.config.given or run.plan.limit:
        return None
    return {**first, "advantage": "average"}


def cloning(run: Run, data: Dataset, propensities: Matrix) -> Settings | None:
    """None for a random log, for a risk, if the user has said how cautious to be, and for images."""
    if habit(propensities) <= FAINT_HABIT or _penalty_is_given(run) or _has_images(run) or run.architecture.utility:
        return None
    # A clone's small errors add up along an episode, so it learns for longer, unless that would only memorise noise.
    usual = _usual(run, data)
    steps = min(usual["steps"] * (2 if habit(propensities) > PLAIN_HABIT else 1), TUNED_STEPS[1])
    return left_open(run, usual | dict(CLONING) | {"steps": steps})


def habit(propensities: Matrix) -> float:
    """How far the chance of the log's likeliest action is above that of a random one, on average."""
    return float(np.mean(propensities.max(1) - 1 / (propensities > 0).sum(1)))


def behavior_weights(run: Run, settings: Settings) -> tuple[float, ...]:
    if _penalty_is_given(run):
        return ()
    if solves(settings):
        return CAUTIONS[: 1 if settings["advantage"] == "average" else None]
    if settings == TABLE:
        return TABLE_WEIGHTS
    if _has_images(run):
        return IMAGE_WEIGHTS
    return CLONING_WEIGHTS if keeps_close(settings) else BEHAVIOR_WEIGHTS


def _penalty_is_given(run: Run) -> bool:
    return bool(run.config.given.keys() & {"behavior_weight", "cql_weight"})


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


def _usual(run: Run, data: Dataset, *, solved: bool = False) -> dict[str, Any]:
    usual = tuned_defaults(run.config, data, solved=solved)
    return usual | ({} if _penalty_is_given(run) else {"behavior_weight": behavior_weights(run, usual)[0]})


def _suits_an_advantage(run: Run) -> bool:
    """Not with options that are about how a network's own values choose."""
    asked = (
        run.config.given.keys() & {"advantage", "behavior_weight", "eval_every", "mean_head"}
        or run.config.against_advantage
    )
    return not asked and takes(run.architecture.fields, run.architecture.actions)


def _suits_a_table(run: Run, data: Dataset) -> bool:
    if run.config.given.keys() & NETWORK_OPTIONS or (counts := state_counts(data.store)) is None:
        return False
    return bool((counts == 1).sum() <= MOST_SINGLETONS * counts.sum())
