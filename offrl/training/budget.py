"""Keeping a limit: the lowest price on its column at which the policy stays within it.

The policy earns the most of ``reward - price * column``, so no other earns more for as little of the column. It learns
the values of both, so any price can be tried on the trained model.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from offrl.config.limit import Limit
from offrl.data.dataset import Dataset
from offrl.data.store import Floats, Indices
from offrl.errors import ConfigError, RunError
from offrl.intervals import ROUNDING, Uncertain
from offrl.ope.candidates import trained
from offrl.ope.estimator import Estimator
from offrl.ope.weights import Weights
from offrl.runs.folder import SEARCH
from offrl.runs.run import Run
from offrl.runtime.hardware import threads
from offrl.training.architecture import limited_costs
from offrl.training.demand import Demand
from offrl.training.fit import Fit
from offrl.training.search.gains import sure
from offrl.training.search.trials import FEWEST_TRIED, are_too_few
from offrl.training.trainer import Trainer

logger = logging.getLogger(__name__)

TRIES = 7  # Of prices, each with one solve. Three or four usually come within the tolerance.
TOLERANCE = 0.01  # The share of the limit that may go unused.
EXPLORING = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0)  # The chances that get a price of their own.


class PricePoint(NamedTuple):
    price: float
    used: float  # As ``Demand.used`` has it.
    cost: Uncertain  # Negated, if the limit is a floor.
    weights: Weights

    @property
    def likely_cost(self) -> float:
        """One standard error high, so that the limit is kept far more often than not."""
        return self.cost.mean + self.cost.error


@dataclass(frozen=True, eq=False)
class Budget:
    """A run's limit, on the log that it learns from."""

    limit: Limit
    estimator: Estimator
    costs: Floats  # [N]
    bound: float  # Negated, if it is a floor.
    scale: float  # The spread of the return.

    @classmethod
    def of(cls, trainer: Trainer, run: Run) -> "Budget":
        estimator, limit = trainer.estimators(run, np.arange(trainer.data.store.num_episodes)), Limit.of(run.plan.limit)
        costs = limited_costs(estimator.data, run.plan.limit, estimator.log.store)
        return cls(
            limit, estimator, costs, limit.sign * limit.bound + ROUNDING * np.abs(costs).mean(), run.architecture.scale
        )

    def point(self, chosen: Indices, price: float, used: float = 0.0) -> PricePoint | None:
        weights = self.estimator.weigh(sure(self.estimator, chosen))
        return PricePoint(price, used, weights.value(self.costs), weights) if weights else None

    def tried(self, demand: Demand) -> list[PricePoint]:
        """By price. The total is nearly a straight line in what the model uses, so each try is where that says."""
        points, price = list[PricePoint](), 0.0
        while len(points) < TRIES and price not in [x.price for x in points]:
            if (point := self.point(demand.chosen(price), price, demand.used(price))) is None:
                break
            points = sorted([*points, point], key=lambda x: x.price)
            kept = next((x for x in points if x.likely_cost <= self.bound), None)
            slack = max(TOLERANCE * abs(self.bound), point.cost.error / 4)
            if kept and (not kept.price or kept.likely_cost >= self.bound - slack):
                break
            over = [x for x in points if not kept or x.price < kept.price][-1]
            slope = self.scale * max(float(over.weights.visits.sum()), 1)
            slope = (over.likely_cost - kept.likely_cost) / (over.used - kept.used or 1) if kept else slope
            price = demand.price_for(over.used - (over.likely_cost - self.bound + slack / 2) / slope)
            if kept and not over.price < price < kept.price:  # The cost jumps, so look just short of that.
                price = demand.price_for(kept.used + (over.used - kept.used) * 0.999)
        return points

    def best(self, points: Sequence[PricePoint]) -> PricePoint:
        if not points:
            raise RunError(
                f"The log cannot tell what {self.limit.expression} comes to. Use a --gamma below 1, or give --price."
            )
        return next((x for x in points if x.likely_cost <= self.bound), min(points, key=lambda x: x.cost.mean))

    def exploring(self, demand: Demand, point: PricePoint) -> list[tuple[float, float | None]]:
        """For each chance of exploring, the price that leaves room for it. None if no price does."""
        visits = self.scale * np.maximum(point.weights.visits, 0)
        most = visits @ demand.spent(point.price) + max(self.bound - point.likely_cost, 0)

        def price(chance: float) -> float | None:
            found = demand.lowest(lambda x: visits @ demand.spent(max(x, point.price), chance) <= most)
            return None if found is None else max(found * (1 + 1e-4), point.price)

        return [(chance, price(chance)) for chance in EXPLORING]

    def total(self, cost: Uncertain) -> dict[str, Any]:
        sign = self.limit.sign
        return {"cost": sign * cost.mean, "cost_interval": sorted(sign * end for end in cost.interval())}


def with_first_price(trainer: Trainer, run: Run) -> Run:
    """With a price to train at, so that the values are those of a policy that is much like the one served."""
    if run.architecture.advantages:
        return replace(run, plan=replace(run.plan, price=trainer.solver([run])[0].solved.price))
    if trainer.data.store.terminated.all():
        return run
    plan = replace(run.plan, price=0.0, folds=0, eval_every=0, checkpoint_every=0, tensorboard=False)
    (free,) = trainer.fit([replace(run, path=run.path / SEARCH / "price", plan=plan)], title="Learning without a price")
    if free.failure or trainer.signal:
        return run
    with threads(1):
        budget = Budget.of(trainer, run)
        price = budget.best(budget.tried(Demand.of(free.policy(), budget.estimator.log))).price
    return replace(run, plan=replace(run.plan, price=price))


@threads(1)
def settled(trainer: Trainer, fit: Fit) -> Run:
    """The trained run as it is now stored, with the price that its own weights need, and what it then comes to."""
    run, policy = fit.run, fit.policy()
    budget, record = Budget.of(trainer, run), dict[str, Any](curve=run.budget.get("curve", []))
    estimator, demand = budget.estimator, Demand.of(policy, budget.estimator.log) if run.architecture.cost else None
    if demand is None or "price" in run.config.given:
        point = budget.point(trained(policy).choose(estimator.log).chances.argmax(1), run.plan.price)
    else:
        point = budget.best(points := budget.tried(demand))
        folds = [(x.run, Demand.of(x.policy(), estimator.log)) for x in fit.folds]
        record["curve"] = _curve(budget, trainer.data, demand, folds, points[0], point)
        record["fold_prices"] = [_matching(own, demand, point.price) for _, own in folds]
    if point is None:
        return run
    record |= {"price": point.price, "met": bool(point.cost.mean <= budget.bound)} | budget.total(point.cost)
    record["logged"] = budget.limit.sign * estimator.baseline(budget.costs).mean
    record |= {"exploring": budget.exploring(demand, point)} if demand else {}
    if not record["met"]:
        cause = (
            "No policy that the log supports meets"
            if "fold_prices" in record
            else "At this --price, the policy does not meet"
        )
        logger.warning("%s the limit %s. It comes to about %.4g.", cause, run.plan.limit, record["cost"])
    (run := replace(run, plan=replace(run.plan, price=point.price), budget=record)).save()
    return run


def _matching(fold: Demand, served: Demand, price: float) -> float:
    """The price at which a fold's model uses as much as the served one, both by the served one's costs."""
    most, steps = served.used(price), np.arange(len(served.costs))
    found = fold.lowest(lambda x: served.costs[steps, fold.chosen(x)].mean(dtype=np.float64) <= most * (1 + ROUNDING))
    return price if found is None or not price else found * (1 + 1e-4)


def _curve(
    budget: Budget,
    data: Dataset,
    served: Demand,
    folds: Sequence[tuple[Run, Demand]],
    free: PricePoint,
    chosen: PricePoint,
) -> list[dict[str, Any]]:
    """What a few other budgets would earn. Each episode is decided by a fold's model that did not learn from it."""
    log, rows = budget.estimator.log, []
    least = served.used(served.highest)
    levels = (free.used + chosen.used) / 2, (chosen.used + least) / 2
    for price in sorted({free.price, chosen.price, *map(served.price_for, levels)}):
        actions = served.chosen(price)
        for run, own in folds:
            unseen = log.of_episodes(data.store.first_rows[run.data.held_out])[: log.acted]
            actions[unseen] = own.chosen(_matching(own, served, price))[unseen]
        if point := budget.point(actions, price):
            value, cost = (
                point.weights.value(budget.estimator.rewards),
                chosen.cost if price == chosen.price else point.cost,
            )
            rows.append({"price": price, "value": value.mean, "interval": value.interval()} | budget.total(cost))
    return rows


def needs_price(run: Run) -> bool:
    """Whether it is yet to get the price that it trains at."""
    return bool(run.architecture.cost) and "price" not in run.config.given and not (run.plan.price or run.saved_steps())


def check_limit(run: Run, data: Dataset) -> None:
    limit = Limit.of(run.plan.limit)
    if "price" not in run.config.given and are_too_few(run, data):
        raise ConfigError(f"Finding a price for --limit needs {FEWEST_TRIED} episodes or more. Give --price.")
    if limit.expression.casefold() in map(str.casefold, data.feature_names):
        logger.warning(
            "%s is limited, and is also a feature. If it is known only after the action, it gives the action away: "
            "list the features without it, in --field observation=.",
            limit.expression,
        )
