"""The model that fits a plan and a log. Returns are scaled, so that one set of defaults fits any units."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from offrl.config.limit import Limit
from offrl.config.options import Plan
from offrl.config.presets import PRESETS
from offrl.config.risk import Risk
from offrl.data.censoring import has_deadline
from offrl.data.dataset import Dataset
from offrl.data.expressions import expressions_in
from offrl.data.names import match_names
from offrl.data.schema import Leaf
from offrl.data.store import Floats, Store, highest_return
from offrl.data.tables.history import Past
from offrl.errors import ConfigError
from offrl.models.action_layers import FACTORS, MANY_ACTIONS
from offrl.models.advantage import MOST_ACTIONS, takes
from offrl.models.features import fit_encodings
from offrl.models.layers import grid_axis
from offrl.models.lookup import MOST_STOCKED_CELLS, MOST_TABLE_STATES, state_counts, table_stocks
from offrl.models.model import UNLIMITED, Architecture
from offrl.models.stock import Carried
from offrl.training.clock import shows_the_step, step_counter


class ReturnScale(NamedTuple):
    center: float
    scale: float
    support: tuple[float, float]  # In scaled units, as are the limits.
    limits: tuple[float, float]  # No sequence of the logged rewards returns less or more.


def returns_to_go(store: Store, gamma: float) -> Floats:
    """An episode that was cut off goes on at one value for all: the mean of the result itself."""
    return store.returns_to_go(
        store.discounts(gamma), lambda sums, x: sums.mean() / (1 - x.mean()) if x.mean() < 1 - 1e-6 else 0
    )


def return_scale(store: Store, gamma: float) -> ReturnScale:
    returns = returns_to_go(store, gamma)
    center = float(returns.mean())
    # Where the returns are all but equal, their spread is rounding and says nothing of their size.
    scale = max(float(returns.std()), 0.01 * abs(center)) or 1.0
    # A policy may beat the log's best episode, but not what the rewards allow.
    margin = max(float(np.ptp(returns)) / 4, scale)
    highest = partial(highest_return, terminated=store.terminated, discounts=store.discounts(gamma))
    least, most = -highest(-store.rewards), highest(store.rewards)
    low, high = max(returns.min() - margin, least), min(returns.max() + margin, most)
    if high - low < scale:
        low, high = center - scale, center + scale
    scaled = [float(np.clip((value - center) / scale, -UNLIMITED, UNLIMITED)) for value in (low, high, least, most)]
    return ReturnScale(center, scale, (scaled[0], scaled[1]), (scaled[2], scaled[3]))


def plan_network(plan: Plan, data: Dataset) -> Architecture:
    schema = replace(data.schema, leaves=plan_fields(data, plan.channels))
    measured = Architecture(
        schema=schema, hidden=(), head=None, **return_scale(data.learnable.store, plan.gamma)._asdict()
    )
    measured = measured if plan.risk == "mean" else _scaled_for_risk(measured, plan, data.learnable.store)
    measured = replace(measured, carried=_carried(plan, data), factors=FACTORS * (data.num_actions > MANY_ACTIONS))
    if plan.limit:
        store = data.learnable.store
        spent = return_scale(
            replace(store, rewards=limited_costs(data.learnable, plan.limit).astype(np.float32)), plan.gamma
        )
        measured = replace(measured, cost=(spent.center / measured.scale, spent.scale / measured.scale))
    return reshaped(measured, plan, data)


def _scaled_for_risk(measured: Architecture, plan: Plan, store: Store) -> Architecture:
    """A risk turns on small differences between episodes. Neither the steps left nor a rare ruin may set their unit."""
    to_come, steps, starts = returns_to_go(store, plan.gamma), store.steps, store.offsets[:-1]
    means, logged = np.bincount(steps, to_come) / np.bincount(steps), to_come[starts]
    if stepped := bool((to_come - means[steps]).var() < to_come.var() / 4):
        to_come = to_come - means[steps] + means[0]
    center, spread = (
        (float(means[0]), float(to_come.std()) or measured.scale) if stepped else (measured.center, measured.scale)
    )
    scale = float(np.clip(np.ptp(np.quantile(to_come, (0.1, 0.9))) or spread, spread / 5, spread))
    support, limits = (np.array(x) * measured.scale / scale for x in (measured.support, measured.limits))
    if stepped:
        margin = max(float(np.ptp(to_come)) / 4, scale)
        support, limits = (
            (np.array([to_come.min() - margin, to_come.max() + margin]) - center) / scale,
            np.array([-np.inf, np.inf]),
        )
    return replace(
        measured,
        center=center,
        scale=scale,
        support=tuple(support.tolist()),
        limits=tuple(limits.clip(-UNLIMITED, UNLIMITED).tolist()),
        levels=tuple(((means - center) / scale).tolist()) * stepped,
        returns=tuple(np.quantile(logged, np.arange(0.5, 100) / 100, method="nearest").tolist())
        * plan.risk.startswith("target"),
    )


def limited_costs(data: Dataset, limit: str, store: Store | None = None) -> Floats:
    """``[N]`` the limit's column, negated if the limit is a floor."""
    return Limit.of(limit).sign * data.amounts(Limit.of(limit).expression, store)


def reshaped(architecture: Architecture, plan: Plan, data: Dataset) -> Architecture:
    """With the layers and heads of ``plan``, and what was measured of the log as it is."""
    return replace(
        architecture,
        hidden=_table_sizes(plan, data) if PRESETS[plan.algo].solved else plan.hidden,
        head=None if plan.algo == "bc" else plan.algo,
        outputs=plan.quantiles,
        cloning=plan.algo == "bc" or bool(plan.behavior_weight or plan.lapse),
        mean_head=plan.mean_head,
        planning_head=bool(plan.lapse),
        advantages=_advantages(architecture, plan),
        cost=architecture.cost if plan.limit else None,
        window=plan.window,
        past=_past(data) if plan.history else None,
        utility="" if plan.risk == "mean" else Risk.of(plan.risk).kind,
        members=plan.ensemble,
        layer_norm=plan.layer_norm,
        dueling=plan.dueling,
        encoder=plan.encoder,
        forbid=plan.forbid,
    )


def _past(data: Dataset) -> Past:
    logged, reward = data.logged, dict(data.schema.pins).get("reward", "")
    if logged.lengths.max() == 1:
        raise ConfigError("Every episode is one step, so there is no past to see. Leave --history out.")
    followed, names = logged.rows[np.append(logged.steps[1:], 0) > 0], data.lookup.names
    columns = _reward_columns(reward, names) if data.is_table else []
    final = tuple(name for name in columns if data.lookup.cells(name, followed).empty_rows.all())
    return Past(
        clock="" if logged.gaps is None else "dates" if data.context.dated else "numbers",
        final=final,
        arrival=data.options.reward_alignment == "arrival",
    )


def _reward_columns(reward: str, names: list[str]) -> list[str]:
    """Those that the reward is, or is computed from."""
    expression = expressions_in({"reward": reward}, names).get("reward")
    return list(expression.columns.values()) if expression else match_names(names, reward)


def _advantages(architecture: Architecture, plan: Plan) -> int:
    if plan.advantage != "none" and not takes(architecture.fields, architecture.actions):
        raise ConfigError(
            f"--advantage needs 2 to {MOST_ACTIONS} actions, and features that are numbers or categories. "
            "Give --advantage none."
        )
    return architecture.actions * (plan.advantage != "none")


def _table_sizes(plan: Plan, data: Dataset) -> tuple[int, ...]:
    if (counts := state_counts(data.learnable.store)) is None:
        raise ConfigError(f"--algo table needs a log with at most {MOST_TABLE_STATES:,} distinct, small observations.")
    states = len(counts) + 1  # The last is for what it has never seen.
    if plan.risk == "mean":
        return (states,)
    if not (stocks := table_stocks(len(counts), data.num_actions)):
        raise ConfigError(
            f"With a --risk, a table takes at most {MOST_STOCKED_CELLS:,} states times actions. Leave --algo out."
        )
    return states, stocks


def _carried(plan: Plan, data: Dataset) -> Carried | None:
    store, risky = data.logged, plan.risk != "mean"
    if store.lengths.max() == 1 or not (risky or has_deadline(store)):
        return None
    going = ~store.terminated
    return Carried(
        earned=risky and bool(store.rewards[going].any()),
        discounted=risky and bool((store.discounts(plan.gamma)[going] < 1).any()),
        deadline=int(store.lengths.max()) if has_deadline(store) and not shows_the_step(store) else 0,
        counter=step_counter(data),
        past=_past(data),
    )


def plan_fields(data: Dataset, channels: str | None = None) -> tuple[Leaf, ...]:
    def fitted(leaf: Leaf) -> Leaf:
        if leaf.states is None:
            axis = grid_axis(leaf.shape, leaf.dtype.startswith("float"), channels)
            return replace(leaf, grid_axis=axis, encodings=fit_encodings(leaf, data.store))
        seen = np.unique(data.store.observations[leaf.key])
        return replace(leaf, seen_states=tuple(seen.tolist()) if 2 * len(seen) < leaf.states else None)

    return tuple(map(fitted, data.schema.leaves))
