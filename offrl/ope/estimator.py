"""The estimator of one log: what it learns once, today's practice, and the weights of any policy."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from offrl.data.censoring import has_deadline
from offrl.data.dataset import Dataset
from offrl.data.store import Flags, Floats, Matrix
from offrl.errors import ConfigError, DatasetError
from offrl.intervals import Uncertain
from offrl.ope import constants, history, inputs, propensities
from offrl.ope.basis import Basis, Features, Tabular
from offrl.ope.chances import believable
from offrl.ope.deadline import Induction
from offrl.ope.propensities import Ratios
from offrl.ope.relevance import beyond
from offrl.ope.rows import LogRows, sample
from offrl.ope.solver import Solution, solve
from offrl.ope.state import State
from offrl.ope.trees import BOUNDARIES
from offrl.ope.weights import Weights
from offrl.runtime.hardware import threads


class Estimator:
    """All that is learnt from a log before any policy is looked at, so that each costs only one solve.

    Args:
        window: How many observations make the present.
        size: The most steps to use, and the most observed numbers.
        limited: Whether to sum returns only over the length of the longest episode.
        by_step: Whether a table under a deadline must keep its steps apart.
        earned: Whether the state holds what each episode has earned, as a risk over whole episodes needs.
    """

    @threads(1)
    def __init__(
        self,
        data: Dataset,
        *,
        gamma: float,
        window: int = 1,
        seed: int = 0,
        size: tuple[int, int] | None = None,
        limited: bool = False,
        by_step: bool = False,
        earned: bool = False,
    ) -> None:
        steps, values = self.size = size or constants.LARGEST
        self.data, self.gamma, self.window, self.seed, self.earned = data, gamma, window, seed, earned
        self.sample = sample(data, steps=steps, values=values // window, seed=seed)
        self.log = self._rows(limited or has_deadline(self.sample.logged))
        self.limited = limited or (not self.log.timed and self._leaves_the_table())
        self.log = log = self._rows(True) if self.limited and not self.log.timed else self.log
        self.rewards = log.store.rewards.astype(np.float64)
        # Chances that were truly drawn with blur no boundary, but only a state can show that they were.
        for sharp in (False, True)[log.store.action_probs is None :]:
            self.state = state = State.learn(log, data, window, seed, by_step=by_step, earned=earned, sharp=sharp)
            self.believed = believable(log, state.inputs.numbers, state.propensities, data.schema.actions.titles)
            if self.randomised or isinstance(state.basis, Tabular):
                break
        self.since: float | None = None
        self._whole: Estimator | None = None
        self._variants: dict[tuple[bool, bool], Estimator] = {}

    def _rows(self, timed: bool) -> LogRows:
        return LogRows.of(self.sample.evenly_cut(deadline=timed), gamma=self.gamma, timed=timed)

    def _leaves_the_table(self) -> bool:
        """Whether most episodes are cut off where nobody ever acted, as when the observation holds a clock."""
        log, labels = self.log, inputs.label(self.log, self.data, self.window) if len(self.log.cut) else None
        return labels is not None and 2 * np.isin(labels[log.acted :], labels[: log.acted], invert=True).sum() > len(
            log.starts
        )

    def within(self, rows: Flags) -> "Estimator":
        """Of the episodes that start at those of the ``[M]`` rows, and by those rows' evidence."""
        return self._copy(log=self.log.within(rows), _whole=self)

    def today(self, since: float | None = None) -> "Estimator":
        """Of the log since that time. By default, since its last change of practice, if episodes have begun since."""
        times, moment = self.data.context.times(self.log.rows), self.state.change if since is None else since
        if moment is None or times is None:
            return self
        if not (times[self.log.store.offsets[:-1]] >= moment).any():
            if since is None:
                return self
            raise ConfigError("No episode with a whole step begins on or after --since. Give an earlier time.")
        narrow = self.within(times >= moment)
        narrow.since = moment
        return narrow

    def weigh(self, policy: Matrix, values: Floats | None = None, forecast: Weights | None = None) -> Weights | None:
        """From the policy's ``[N, A]`` chances, and any ``[M]`` values of its own. None if a return has no limit.

        The solve corrects the behaviour policy's values, or a ``forecast``: this policy's own, from a wider log.
        """
        if self.on_policy is None:
            return None
        ratios = self._ratios(policy)
        found = self._weigh(policy, values, ratios, forecast)
        if found is None and self.limited:  # Too few steps show the deadline, so the behaviour policy stands in.
            lacking = np.ones(self.log.acted)
            return replace(self.on_policy, ratios=Ratios(ratios.plain, self.on_policy.ratios.used, lacking))
        return found

    def _ratios(self, policy: Matrix) -> Ratios:
        logged = self.log.store.action_probs if self.believed else None
        return propensities.ratios(self.log, self.state.basis, policy, self.state.propensities, logged)

    def _weigh(self, policy: Matrix, values: Floats | None, ratios: Ratios, forecast: Weights | None) -> Weights | None:
        basis = forecast.solution.basis if forecast else self.state.basis_for(self.log, policy, values)
        usual = None if self.high_dimensional else self.on_policy  # From images, its values are mostly noise.
        if not ((found := self._weights(basis, ratios, forecast or usual)) and self.on_policy):
            return None
        if coarser := self._coarser:
            # The log's past actions are known exactly. A boundary is not, so its part in the ratios is in doubt too.
            blurred = BOUNDARIES in {*self.state.parts} - {*coarser.state.parts}
            own = coarser._ratios(policy) if blurred else ratios
            before = coarser._weigh(policy, values, own, forecast.coarser if forecast else None)
            found = replace(found, coarser=before, further=constants.BLUR if blurred else 1.0)
        return replace(found, usual=self.on_policy.visits)

    @cached_property
    def _coarser(self) -> "Estimator | None":
        if self.state.coarser is None:
            return None
        return self._copy(state=self.state.coarser, _whole=self._whole._coarser if self._whole else None)

    def _copy(self, **changes: Any) -> "Estimator":
        other = copy.copy(self)
        other.__dict__ = {x: y for x, y in vars(self).items() if x not in ("on_policy", "_coarser")} | changes
        other._variants = {}
        return other

    @cached_property
    def on_policy(self) -> Weights | None:
        """The behaviour policy's own weights."""
        ratios = np.ones(self.log.acted) if self._balance is None else self._balance
        return self._weights(
            self.state.basis, Ratios(ratios, ratios, 0 * ratios), self._whole.on_policy if self._whole else None
        )

    @cached_property
    def _balance(self) -> Floats | None:
        return self.data.censoring.balance(self.log.store.rows) if self.data.censoring else None

    def _weights(self, basis: Basis, ratios: Ratios, forecast: Weights | None) -> Weights | None:
        solution: Solution | None
        if isinstance(basis, Tabular) and basis.pooled:
            solution = Induction(log=self.log, basis=basis, ratios=ratios.used, inverses=np.empty(0), forecast=None)
        else:
            solution = solve(self.log, basis, ratios.used, forecast.solution if forecast else None)
        return Weights(solution=solution, ratios=ratios, high_dimensional=self.high_dimensional) if solution else None

    def baseline(self, rewards: Floats) -> Uncertain:
        """The mean logged return, with episodes that were cut off continued at the behaviour policy's values."""
        log, behavior = self.log, self.on_policy
        if not (len(log.cut) and behavior):
            return log.average(log.returns(rewards), 0 * rewards)
        if self._balance is not None:  # The episodes that are left no longer show its usual mix.
            return replace(behavior.value(rewards), below=0.0, above=0.0)
        solution, ends = (
            behavior.solution,
            log.shares[log.episodes] * log.decay * (np.arange(len(log.rows)) >= log.acted),
        )
        fitted, weights = solution.fit(rewards), solution.visits(ends)
        returns = log.returns(rewards, fitted.values) + weights @ fitted.errors
        return log.average(returns, solution.influence(ends, weights, fitted))

    def drift(self, rewards: Floats) -> float:
        """How far a trend may move every policy's value: by its standard deviation, at each step after a cut."""
        log, times = self.log, self.data.context.times(self.log.rows)
        if times is None or history.TIME not in self.state.parts or not len(log.cut):
            return 0.0
        column, ones = rewards[:, None].astype(np.float32), np.ones(log.acted)
        trend = column - beyond(log, column, history.ramps(log, times)[: log.acted])
        return float(trend.std() * max(self.baseline(ones).mean - log.shares @ log.returns(ones), 0))

    @property
    def logged_value(self) -> float:
        """The mean return as it was logged, of the episodes that count."""
        firsts, context = self.data.store.first_rows, self.data.context
        times, weights = context.times(firsts), context.weights(firsts)
        counted = True if times is None or self.since is None else times >= self.since
        return float(np.average(self.data.returns(self.gamma), weights=weights * counted))

    def variant(self, *, limited: bool = False, by_step: bool = False) -> "Estimator":
        """Of the same log, for a policy that this one cannot value."""
        if limited and self.limited:
            raise DatasetError("The policy's return does not settle on this log. Use a --gamma below 1.")
        if (limited, by_step) not in (known := self._variants):
            options: dict[str, Any] = {"gamma": self.gamma, "window": self.window, "seed": self.seed, "size": self.size}
            other = Estimator(
                self.data, **options, limited=limited or self.limited, by_step=by_step, earned=self.earned
            )
            known[limited, by_step] = other if self.since is None else other.today(self.since)
        return known[limited, by_step]

    @property
    def randomised(self) -> bool:
        """Whether the actions were drawn with the logged chances. A score that an analyst fitted passes every test too.

        So a column that is called a propensity counts only if the user has named it.
        """
        data = self.data
        names = [
            dict(data.schema.pins).get("action_prob", ""),
            *(x for x, use in data.uses.items() if use.role == "action_prob"),
        ]
        scored = any(word in name.casefold() for name in names for word in ("propensit", "score"))
        return self.believed and (not scored or "action_prob" in (data.options.field or {}))

    @property
    def high_dimensional(self) -> bool:
        """Whether it sees images, or so many numbers, too poorly to follow an episode from step to step."""
        pictured = isinstance(self.state.basis, Features) and any(map(inputs.is_pictured, self.data.schema.leaves))
        return pictured and bool(self.log.discounts.any())
