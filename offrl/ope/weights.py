"""The estimate of any column under one policy: a solve, a test of it, and a bound for its bias."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offrl.data.store import Floats
from offrl.intervals import ROUNDING, Interval, Uncertain
from offrl.ope.basis import Features, Tabular
from offrl.ope.bias import Neighbours, unseen_bias
from offrl.ope.constants import MISPLACED, SLIGHT
from offrl.ope.importance import tested
from offrl.ope.propensities import Ratios
from offrl.ope.rows import span
from offrl.ope.solver import Fitted, Solution


@dataclass(frozen=True, eq=False)
class Valued:
    value: Uncertain
    fitted: Fitted
    depth: int  # The steps over which the weights had to be carried. 0 if the fit passed its test.


@dataclass(frozen=True, kw_only=True, eq=False)
class Weights:
    """One policy's weight on each logged step. The value of any column follows from them."""

    solution: Solution
    ratios: Ratios
    high_dimensional: bool
    usual: Floats | None = None  # [N], the behaviour policy's visits, unless these are its weights.
    coarser: "Weights | None" = None  # The same in the state before the past, or sharp boundaries, joined it.
    further: float = 1.0  # How far what that part misses may move the estimate, over how far the part did.

    def evaluate(self, rewards: Floats) -> Valued:
        """The expected discounted sum of the ``[N]`` rewards."""
        solution, log = self.solution, self.solution.log
        fitted = solution.fit(rewards)
        weights, depth = tested(log, self.ratios.used, self.steps, fitted.surprises)
        correction = float(weights @ (fitted.surprises if depth else fitted.errors))
        influence = weights * fitted.surprises if depth else solution.influence(log.beginnings, weights, fitted)
        value = log.average(fitted.values[log.starts] + correction, influence)
        # The penalty keeps a part of the forecast's error. About as much is left as the weights have just removed.
        variance = self._unseen(weights, fitted.surprises) + float(self.steps @ fitted.errors) ** 2
        return Valued(Uncertain(value.terms, variance, *self._bias(fitted)), fitted, depth)

    def mean(self, fitted: Fitted) -> float:
        """That of the solve alone."""
        return float(self.solution.log.beginnings @ fitted.values + self.steps @ fitted.errors)

    def value(self, rewards: Floats) -> Uncertain:
        return self.evaluate(rewards).value

    def _bias(self, fitted: Fitted) -> Interval:
        """How far below and above the truth may lie, for all that the state and the weights leave out."""
        # Where the behaviour policy stood in, nothing is known of the policy's own action.
        bias = span(self.solution.log, fitted.rewards) * (min(self.unsupported, 1) + ROUNDING)
        if self.high_dimensional:
            bias += unseen_bias(self.visits, self.ratios.used, fitted.errors)
        elif self._misplaced:
            bias += self._misplaced * self._neighbours.misfit(fitted.errors)
        below, above = self._moves(fitted)
        return bias + below, bias + above

    def _moves(self, fitted: Fitted) -> Interval:
        """What a summary of the past or a fitted boundary misses may move it on in the same direction (Oster 2019)."""
        if self.coarser is None:
            return 0.0, 0.0
        other = self.coarser.solution.fit(fitted.rewards)
        moved, (below, above) = self.mean(fitted) - self.coarser.mean(other), self.coarser._moves(other)
        return below + self.further * max(-moved, 0), above + self.further * max(moved, 0)

    def _unseen(self, weights: Floats, errors: Floats) -> float:
        """The variance that the errors cannot show.

        A table absorbs part of its own noise, and all of it in a state with one step, so the pooled noise replaces that
        part. And rare outcomes may be missing, so one step in all gets the largest surprise seen where the policy goes.
        """
        basis, counted, squares, sizes = (
            self.solution.basis,
            self.solution.weights,
            np.square(weights),
            abs(self.visits),
        )
        leverages = np.zeros(len(counted))
        if isinstance(basis, Tabular):
            leverages = counted / np.bincount(here := basis.index[: len(counted)], counted)[here]
        noise = np.square(errors[counted > 0]).sum() / max((1 - leverages[counted > 0]).sum(), 1)
        surprise = np.square(errors * np.minimum(sizes * sizes.sum() / (np.square(sizes).sum() or 1), 1)).max()
        return float(squares @ (noise * leverages + surprise * squares / (squares.sum() or 1)))

    def spread(self, fitted: Fitted) -> float:
        """About the variance of the policy's return."""
        log = self.solution.log
        starts, fading = fitted.values[log.starts], log.decay[: log.acted]
        return float(
            log.shares @ np.square(starts - log.shares @ starts) + (abs(self.steps) * fading) @ fitted.errors**2
        )

    def beyond_the_log(self) -> float:
        """The share of the policy's discounted steps that follow the longest episode, if they fade as on average."""
        log = self.solution.log
        return 0.0 if log.timed else float((1 - 1 / max(self.visits.sum(), 1)) ** log.store.lengths.max())

    @cached_property
    def visits(self) -> Floats:
        """``[N]`` the policy's discounted visits in an episode that each row stands for."""
        return self.solution.visits(self.solution.log.beginnings)

    @property
    def steps(self) -> Floats:
        """``[N]``. The value is about ``steps @ rewards``."""
        return self.visits * self.ratios.used

    @property
    def unsupported(self) -> float:
        """The policy's steps in an episode at which the behaviour policy, or another step, stands in."""
        return abs(float(self.visits @ self.ratios.unsupported)) + self.solution.unmet

    @property
    def negative(self) -> float:
        """The negative visits that it takes to reach the policy from the log. Weights that only average have none."""
        return float(np.maximum(-self.visits, 0).sum()) * isinstance(self.solution.basis, Features)

    @property
    def _misplaced(self) -> float:
        """The visits that features may have put in the wrong states: a slight part of those that they moved at all."""
        moved = 0.0 if self.usual is None else float(np.abs(self.visits - self.usual).sum())
        return MISPLACED * self.negative + SLIGHT * moved * isinstance(self.solution.basis, Features)

    @cached_property
    def _neighbours(self) -> Neighbours:
        basis, log = self.solution.basis, self.solution.log
        assert isinstance(basis, Features)
        return Neighbours.of(basis.shared, log.clusters[log.episodes], self.steps, self.ratios.used)
