"""A policy under a capacity, as a log can judge it: a share of the decisions may get the scarce action."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from offrl.data.store import Floats, Indices, Matrix
from offrl.errors import ConfigError
from offrl.evaluation.logs import Logged
from offrl.ope import Candidate, Estimate, Estimator, assess
from offrl.ope.candidates import Choices
from offrl.ope.rows import LogRows
from offrl.ope.weighing import Weighed
from offrl.policy.capacity import Capacity
from offrl.printing import printable, rounding, span

LEVELS = (0.0, 0.25, 0.5, 0.75, 1.0)  # Of what the policy wants.
ROUNDS = 2  # A capacity changes which cases come back, and so where its threshold lies.


class Options(NamedTuple):
    """``[N]`` each."""

    free: Indices  # The best action that needs no capacity.
    scarce: Indices  # The best that does.
    lead: Floats  # Of the second over the first. It is infinite where only one is allowed.
    model: Indices  # The fold whose model decides, or else 0.


class Threshold(NamedTuple):
    lead: float
    tied: float  # The chance of the scarce action at just that lead.


def threshold(leads: Floats, weights: Floats, share: float) -> Threshold:
    """That which gives the scarce action to this share of the weight. Rows that gain nothing by it never get it."""
    distinct, index = np.unique(-leads, return_inverse=True)
    sizes = np.bincount(index, weights / (weights.sum() or 1))
    place = int(np.searchsorted(sizes.cumsum(), share, "right"))
    if place == len(sizes) or distinct[place] >= 0:
        return Threshold(0.0, 0.0)
    return Threshold(
        -distinct[place], 1.0 if np.isinf(distinct[place]) else (share - sizes[:place].sum()) / sizes[place]
    )


@dataclass(frozen=True, kw_only=True)
class CapacityCurve:
    """The gain at each share, in ``levels``."""

    expression: str
    share: float
    wanted: float  # The share of the decisions that would get it without a capacity.
    levels: Sequence[dict[str, Any]]

    def text(self) -> str:
        shown = rounding(max(np.ptp(x["gain_interval"]) for x in self.levels), self.levels[-1]["gain"])
        lines = [
            printable(
                f"At most {self.share:.1%} of the decisions get {self.expression}. The policy wants {self.wanted:.1%}."
            ),
            f"{'Share':>8} {'Gain':>10}  {'95% interval':<24} One more slot, by its own values",
        ]
        for x in self.levels:
            likely = span(x["gain_interval"], shown)
            lines.append(f"{x['share']:>8.1%} {shown(x['gain']):>10}  {likely:<24} {x['slot_worth']:.3g}")
        return "\n".join(lines)


class Rationing:
    """Each fold's model gives the scarce action to those of its own steps that gain most by it."""

    def __init__(self, logged: Logged, estimator: Estimator, expression: str, share: float) -> None:
        if logged.policy is None:
            raise ConfigError("--capacity needs a run, which says who gains most. A rule has only its actions.")
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share < 1:
            raise ConfigError(f"An estimate's capacity is a share of the decisions, from 0 to below 1; got {share!r}.")
        self._logged, self._policy, self._estimator = logged, logged.policy, estimator
        self._capacity = Capacity(logged.policy.schema, {expression: share})
        self._expression, self._share = expression, share
        self._options, self._at = cache(self._ask), cache(self._settle)

    @property
    def candidate(self) -> Candidate:
        return self._at(self._share)[0]

    def curve(self, own: Estimate) -> CapacityCurve:
        """``own`` is the estimate of ``candidate``."""
        visits = np.maximum((free := Weighed.of(self._estimator, self._at(1.0)[0])).weights.visits, 0)
        wanted = float(np.average(self._options(free.estimator.log).lead > 0, weights=visits))
        others = (round(wanted * x, 3) for x in LEVELS)
        levels = []
        for share in sorted({self._share, *(x for x in others if abs(x - self._share) > wanted / 20)}):
            candidate, lead = self._at(1.0 if share == round(wanted, 3) != self._share else share)
            found = own if share == self._share else assess(self._estimator, candidate, tails=False)
            worth = lead * self._policy.architecture.scale
            levels.append(
                {"share": share, "gain": found.gain, "gain_interval": list(found.gain_interval), "slot_worth": worth}
            )
        return CapacityCurve(expression=self._expression, share=self._share, wanted=wanted, levels=levels)

    def _settle(self, share: float) -> tuple[Candidate, float]:
        """The policy at that share of its own steps, and the lead that it asks for."""
        log = self._estimator.log
        weights = log.counts
        for done in range(1, ROUNDS + 1):
            options = self._options(log)
            each = [options.model == x for x in range(max(len(self._logged.models), 1))]
            candidate = self._candidate(found := [threshold(options.lead[x], weights[x], share) for x in each])
            if done == ROUNDS or share in (0, 1) or not log.discounts.any():
                break
            weighed = Weighed.of(self._estimator, candidate)
            log, weights = weighed.estimator.log, np.maximum(weighed.weights.visits, 0)
        most = options.lead[np.isfinite(options.lead)].max(initial=0)
        return candidate, float(np.median([min(x.lead, most) for x in found]))

    def _candidate(self, thresholds: Sequence[Threshold]) -> Candidate:
        def choose(log: LogRows) -> Choices:
            options, sure = self._options(log), np.eye(self._policy.num_actions, dtype=np.float32)
            lead, tied = np.array(thresholds)[options.model].T
            chance = np.where(options.lead == lead, tied, options.lead > lead).astype(np.float32)[:, None]
            chances: Matrix = chance * sure[options.scarce] + (1 - chance) * sure[options.free]
            return Choices(chances, folds=len(self._logged.models))

        return replace(self._logged.candidate, choose=cache(choose))

    def _ask(self, log: LogRows) -> Options:
        owners, policy = np.full(log.acted, -1), self._policy
        for place, (_, firsts) in enumerate(self._logged.models):
            owners[log.of_episodes(firsts)[: log.acted]] = place
        best, values = np.zeros((2, log.acted), np.int64), np.zeros((2, log.acted))
        for place, model in enumerate([policy, *(x for x, _ in self._logged.models)], -1):
            for index, given in model.batches(log.store, np.flatnonzero(owners == place), log):
                scores, bits = self._capacity.options(model.readout, given)
                both = np.stack([np.where(bits == x, scores, -np.inf) for x in (0, 1)])
                best[:, index], values[:, index] = both.argmax(2), both.max(2)
        return Options(best[0], best[1], values[1] - values[0], np.maximum(owners, 0))
