"""Keeping a limit: the lowest price on its column at which the policy stays within it.

The policy earns the most of ``reward - price * column``. So no other earns more reward for as little of the column.
"""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from offrl.config.limit import Limit
from offrl.data.dataset import Dataset
from offrl.data.store import Floats, Matrix
from offrl.errors import ConfigError, RunError
from offrl.intervals import ROUNDING, Uncertain
from offrl.ope.candidates import trained
from offrl.ope.estimator import Estimator
from offrl.policy.policy import Policy
from offrl.runs.run import Run
from offrl.training.search.candidates import Settings
from offrl.training.search.gains import sure
from offrl.training.search.trials import FEWEST_TRIED, Trials, are_too_few, estimator_for

logger = logging.getLogger(__name__)

# In spreads of the return for one spread of the column's sum. A round is tried only if none before kept the limit.
ROUNDS = ((0.0,), (1 / 32, 1 / 8, 1 / 2), (2.0, 8.0, 32.0))
REFINEMENTS = 3  # Further prices between those, until one is within a standard error of the limit.


class PricePoint(NamedTuple):
    price: float
    value: Uncertain
    cost: Uncertain  # Negated, if the limit is a floor.

    @property
    def likely_cost(self) -> float:
        """One standard error high, so that the limit is kept more often than not."""
        return self.cost.mean + self.cost.error


def priced(trials: Trials, settings: Settings) -> dict[str, Any]:
    """The run's record of its budget: the ``price``, whether the limit is ``met``, and the ``curve`` of those tried."""
    estimator, limit = trials.estimator, Limit.of(trials.run.plan.limit)
    costs, bound = limit.sign * estimator.data.amounts(limit.expression, estimator.log.store), limit.sign * limit.bound
    size = estimator.log.returns(costs).std() or np.abs(costs).mean() or 1
    unit, curve = trials.run.architecture.scale / size, list[PricePoint]()
    bound += ROUNDING * size
    for prices in ROUNDS:
        if not any(point.likely_cost <= bound for point in curve):
            curve += _price_points(trials, settings, [unit * price for price in prices], costs)
    # The cost may jump between two prices, so only one that was tried is chosen.
    for _ in range(REFINEMENTS):
        kept, price = [point for point in curve if point.likely_cost <= bound], crossing(curve, bound)
        if price is None or price in [point.price for point in curve]:
            break
        if kept[0].likely_cost + kept[0].cost.error >= bound:
            break
        curve = sorted(curve + _price_points(trials, settings, [price], costs), key=lambda point: point.price)
    if not curve:
        raise RunError(f"The log cannot tell what {limit.expression} comes to. Use a --gamma below 1, or give --price.")
    chosen = next((x for x in curve if x.likely_cost <= bound), min(curve, key=lambda x: x.cost.mean))
    rows = [
        {"price": x.price, "value": x.value.mean, "interval": x.value.interval()} | _total(limit, x.cost) for x in curve
    ]
    return {
        "price": chosen.price,
        "met": bool(chosen.cost.mean <= bound),
        "logged": limit.sign * estimator.baseline(costs).mean,
        "curve": rows,
    }


def audited(run: Run, data: Dataset, policy: Policy) -> Run:
    """With what the served policy itself comes to, which can differ from the trial models at its price."""
    estimator, limit = estimator_for(run, data), Limit.of(run.plan.limit)
    costs = limit.sign * estimator.data.amounts(limit.expression, estimator.log.store)
    if (point := _point(estimator, trained(policy).choose(estimator.log).chances, run.plan.price, costs)) is None:
        return run
    met = bool(point.cost.mean <= limit.sign * limit.bound + ROUNDING * np.abs(costs).mean())
    facts = {"price": point.price, "met": met, "logged": limit.sign * estimator.baseline(costs).mean}
    return replace(run, budget={"curve": []} | run.budget | facts | _total(limit, point.cost))


def checked_against_limit(before: Run, data: Dataset, policy: Policy) -> tuple[Run, bool]:
    """The run as it is now stored, and whether to train it again.

    A new run that breaks its limit gets the next price whose trial models kept it. One that was extended is only told.
    """
    run = audited(before, data, policy)
    if "cost" in run.budget and not run.budget["met"]:
        kept = [x["price"] for x in run.budget["curve"] if Limit.of(run.plan.limit).holds(x["cost"])]
        if "cost" not in before.budget and (price := next((x for x in kept if x > run.plan.price), None)):
            logger.info("At a price of %g the model breaks the limit, so it is trained at %g.", run.plan.price, price)
            tuning = before.tuning and before.tuning | {"chosen": before.tuning["chosen"] | {"price": price}}
            (run := replace(before, plan=replace(before.plan, price=price), tuning=tuning)).clear()
            return run, True
        unmet = run.budget["curve"] and not kept
        cause = "No policy that the log supports meets" if unmet else "At this --price, the policy does not meet"
        logger.warning("%s the limit %s. It comes to about %.4g.", cause, run.plan.limit, run.budget["cost"])
    run.save()
    return run, False


def needs_price(run: Run) -> bool:
    return bool(run.plan.limit) and "price" not in run.config.given and not run.budget


def check_limit(run: Run, data: Dataset) -> None:
    limit = Limit.of(run.plan.limit)
    data.amounts(limit.expression, strict=not (run.origin or run.saved_steps()))  # A later log may lack a label.
    if needs_price(run) and are_too_few(run, data):
        raise ConfigError(f"Finding a price for --limit needs {FEWEST_TRIED} episodes or more. Give --price.")
    if limit.expression.casefold() in map(str.casefold, data.feature_names):
        logger.warning(
            "%s is limited, and is also a feature. If it is known only after the action, it gives the action away: "
            "list the features without it, in --field observation=.",
            limit.expression,
        )


def crossing(curve: list[PricePoint], bound: float) -> float | None:
    """The price at which the likely cost first falls to ``bound``, by a straight line. The prices ascend."""
    for before, point in zip([None, *curve], curve, strict=False):
        if point.likely_cost <= bound:
            if before is None:
                return point.price
            share = (before.likely_cost - bound) / (before.likely_cost - point.likely_cost)
            return float(f"{before.price + share * (point.price - before.price):.3g}")
    return None


def _price_points(trials: Trials, settings: Settings, prices: list[float], costs: Floats) -> list[PricePoint]:
    estimator, prices = trials.estimator, [float(f"{price:.3g}") for price in prices]
    tried = [{**settings, "price": price} if price else settings for price in prices]
    answers = zip(prices, trials.answers(tried, trials.folds, "Trying prices"), strict=True)
    return list(
        filter(None, (_point(estimator, sure(estimator, x.chosen[None]), price, costs) for price, x in answers if x))
    )


def _point(estimator: Estimator, chances: Matrix, price: float, costs: Floats) -> PricePoint | None:
    if (weights := estimator.weigh(chances)) is None:
        return None
    return PricePoint(price, weights.value(estimator.rewards), weights.value(costs))


def _total(limit: Limit, cost: Uncertain) -> dict[str, Any]:
    return {"cost": limit.sign * cost.mean, "cost_interval": sorted(limit.sign * end for end in cost.interval())}
