"""A risk over whole episodes, by the same weights as the mean.

A CVaR is ``floor + E[min(return - floor, 0)] / level`` at the floor that is the return's quantile at that level, and is
flat about it (Rockafellar and Uryasev 2000). So both it and a chance are the mean of a utility of the return. A
forecast of that utility moves at each step, and those moves are a column like any other. It only takes noise away.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from offrl.config.risk import Risk
from offrl.data.store import Floats, Matrix
from offrl.intervals import ROUNDING, Uncertain, tail_terms
from offrl.ope.constants import FAINT, SAMPLE, WIDEST, WIDTH
from offrl.ope.estimator import Estimator
from offrl.ope.rows import LogRows, chunks
from offrl.ope.tails import LEVELS, TAILS, Chain
from offrl.ope.weights import Weights


class Moves(NamedTuple):
    """An episode's utility is its first forecast, plus the discounted sum of the column."""

    first: Uncertain
    column: Floats  # [N]


@dataclass(frozen=True, eq=False)
class Outlook:
    """At each of a log's ``M`` rows, equally likely returns of the whole episode."""

    log: LogRows
    values: Floats  # [M], to which the ``quantiles`` are added.
    quantiles: Matrix  # [M, K] or [1, K], of what is still to come.

    @classmethod
    def of_log(cls, behavior: Weights, rewards: Floats) -> "Outlook":
        """The behaviour policy's values, and the spread of its returns about them. A walk goes on after each cut."""
        log, rng, values = behavior.solution.log, np.random.default_rng(0), behavior.solution.fit(rewards).values
        rows, rests = rng.permutation(np.flatnonzero(log.decay > FAINT))[:SAMPLE], values.copy()
        if len(log.cut):
            cuts, everyone = np.arange(log.acted, len(log.rows))[None], np.ones((1, log.clusters.max() + 1))
            rests[log.acted :] = Chain.of(behavior, rewards, values).walk(cuts, everyone, rng)[0]
        to_come = (log.returns(rewards, rests)[log.episodes] - log.earned)[rows] / log.decay[rows]
        levels = np.arange(0.5, WIDTH // 2) / (WIDTH // 2)
        return cls(log, values, np.quantile(to_come - values[rows], levels)[None].astype(np.float32))

    def moves(self, risk: Risk, floor: float) -> Moves:
        log = self.log
        foreseen = np.concatenate([tail_terms(self._returns(x), risk, floor).mean(1) for x in self._parts])
        after = np.where(log.discounts > 0, foreseen[log.following], tail_terms(self._finals, risk, floor))
        return Moves(log.average(foreseen[log.starts], 0 * after), (after - foreseen[: log.acted]) * self._reach)

    def distribution(self, steps: Floats) -> Floats:
        """``WIDEST`` evenly spaced quantiles of the return, under ``[N]`` weights on the steps."""
        log, weights = self.log, steps * self._reach
        going = weights * (log.discounts > 0)
        shares = log.beginnings + np.bincount(log.following, going, len(log.rows)) - np.pad(weights, (0, len(log.cut)))
        ends = [f(x) for f in (np.min, np.max) for x in (self._finals, *map(self._returns, self._parts))]
        edges = np.linspace(min(ends), max(ends) + ROUNDING * (1 + abs(max(ends))), 8 * WIDEST)
        masses = np.histogram(self._finals, edges, weights=weights - going)[0]
        for part in self._parts:
            returns = self._returns(part)
            masses += np.histogram(
                returns, edges, weights=np.broadcast_to(shares[part, None] / returns.shape[1], returns.shape)
            )[0]
        # Some masses are negative, so their running sum is sorted (Chernozhukov, Fernández-Val and Galichon 2010).
        places = np.searchsorted(np.sort(masses.cumsum()), np.arange(0.5, WIDEST) / WIDEST)
        return np.asarray((edges[1:] + edges[:-1])[places.clip(max=len(masses) - 1)] / 2)

    def _returns(self, part: slice) -> Floats:
        to_come = self.values[part, None] + (self.quantiles[part] if len(self.quantiles) > 1 else self.quantiles)
        return np.asarray(self.log.earned[part, None] + self.log.decay[part, None] * to_come)

    @property
    def _parts(self) -> list[slice]:
        return list(chunks(len(self.log.rows), self.quantiles.shape[1]))

    @cached_property
    def _finals(self) -> Floats:
        """``[N]`` what has been earned after each step."""
        log = self.log
        return log.earned[: log.acted] + log.decay[: log.acted] * log.store.rewards

    @cached_property
    def _reach(self) -> Floats:
        """``[N]`` undoes each step's discount. Where little is left to earn, the forecast is taken as final."""
        decay = self.log.decay[: self.log.acted]
        return np.asarray((decay > FAINT) / np.maximum(decay, FAINT))


class Returns:
    """One policy's returns beside those of today's practice. ``quantiles`` are its ``[M, K]`` own, if it has any."""

    def __init__(self, estimator: Estimator, weights: Weights, quantiles: Matrix | None) -> None:
        self._estimator, self._weights, log, rewards = estimator, weights, estimator.log, estimator.rewards
        self._logged = Outlook.of_log(estimator.on_policy or weights, rewards)
        if quantiles is None:
            self._own = replace(self._logged, values=weights.solution.fit(rewards).values)
        else:
            self._own = Outlook(log, np.zeros(len(log.rows)), quantiles)
        self.policy = self._own.distribution(weights.steps)
        self.log = self._logged.distribution((log.shares[log.episodes] * log.decay)[: log.acted])

    def moves(self, risk: Risk) -> Moves:
        return self._own.moves(risk, _floor(self.policy, risk))

    def tail(self, risk: Risk, weights: Weights | None = None) -> Uncertain:
        """The policy's CVaR or chance. Other ``weights`` are those of a policy that is much like it."""
        first, column = self.moves(risk)
        return _possible(first + (weights or self._weights).value(column), risk, self.policy)

    def usual_tail(self, risk: Risk) -> Uncertain:
        first, column = self._logged.moves(risk, _floor(self.log, risk))
        return _possible(first + self._estimator.baseline(column), risk, self.log)

    def objective(self, risk: Risk, spread: float, weights: Weights | None = None) -> Uncertain:
        """``spread`` is the unit of a mean beside a chance."""
        return self.tail(risk, weights).blended((weights or self._weights).value(self._estimator.rewards), risk, spread)

    def usual_objective(self, risk: Risk, spread: float) -> Uncertain:
        return self.usual_tail(risk).blended(self._estimator.baseline(self._estimator.rewards), risk, spread)

    def described(self, risk: Risk) -> dict[str, Any]:
        own, usual = self.tail(risk), self.usual_tail(risk)
        intervals = {"interval": list(own.interval()), "gain_interval": list((own - usual).interval())}
        return {"value": own.mean, "baseline": usual.mean, **intervals}

    def summary(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """As ``tails.distribution`` gives them."""
        tails = {str(level): self.described(Risk("cvar", level)) for level in TAILS}
        own, usual = ([x[key] for x in tails.values()] for key in ("value", "baseline"))
        quantiles = {"policy": np.quantile(self.policy, LEVELS).tolist(), "log": np.quantile(self.log, LEVELS).tolist()}
        return {
            "levels": LEVELS.tolist(),
            **quantiles,
            "cvar": {"levels": list(TAILS), "policy": own, "log": usual},
        }, tails


def _floor(quantiles: Floats, risk: Risk) -> float:
    return risk.level if risk.kind == "target" else float(np.quantile(quantiles, risk.level))


def _possible(tail: Uncertain, risk: Risk, quantiles: Floats) -> Uncertain:
    """A floor that is found on a grid can only lower a CVaR, and by little. That must not decide a tie."""
    slack = (
        ROUNDING if risk.kind == "target" else float(np.ptp(quantiles) / WIDEST + ROUNDING * np.abs(quantiles).max())
    )
    tail = replace(tail, below=tail.below + ROUNDING * slack, above=tail.above + slack)
    return tail.clipped(0, 1) if risk.kind == "target" else tail
