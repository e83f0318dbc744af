"""The estimator: all that is learnt from a log before any policy is looked at, and what it then makes of one."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from offrl.data.censoring import has_deadline
from offrl.data.dataset import Dataset
from offrl.data.store import Floats, Indices, Matrix
from offrl.errors import DatasetError
from offrl.intervals import ROUNDING, Uncertain
from offrl.ope import inputs, propensities
from offrl.ope.basis import Basis, Features, Tabular, learn_features
from offrl.ope.misfit import Neighbours
from offrl.ope.model_based import ModelBased
from offrl.ope.rows import LogRows, sample
from offrl.ope.simulator import Simulator
from offrl.ope.solver import Solution, solve
from offrl.runtime.hardware import threads

# The most steps that are judged, and the most observed numbers in them.
FULL, QUICK = (300_000, 2**31), (20_000, 2**26)
# A table holds so many states, or as many as an observation has numbers if at most this share is seen only once.
TABLE_ENTRIES, SINGLETONS = 128, 0.05
# The solve's penalty, when values are fitted from nothing and when a forecast of them is corrected.
LOOSE, FIRM = 0.03, 1.0
# The visits that are taken to be misplaced for each negative one. At least 2 are: it, and the one that offsets it.
MISPLACED = 6.0

Among = NDArray[np.bool_] | None  # [E], a subset of the episodes.


@dataclass(frozen=True, kw_only=True, eq=False)
class Weights:
    """One policy's weight on each logged step. Any reward column's value follows from them."""

    solution: Solution
    ratios: propensities.Ratios
    visits: Floats  # [N], the policy's discounted visits in an episode that each row stands for.
    negative_visits: (
        float  # The negative visits that it takes to reach the policy from the log, with no forecast to lean on.
    )
    loose: "Weights | None" = None  # If these lean on a forecast, the same policy's that do not.

    @property
    def steps(self) -> Floats:
        """``[N]``. The value is about ``steps @ rewards``."""
        return self.visits * self.ratios.used

    @property
    def extrapolation(self) -> float:
        """The share of the visits that is negative. Weights that only average logged steps have none."""
        return float(np.maximum(-self.visits, 0).sum() / np.abs(self.visits).sum())

    def value(
        self, rewards: Floats, among: Among = None, *, forecast: Floats | None = None, foreseen: float = 0.0
    ) -> Uncertain:
        """The expected discounted sum of the ``[N]`` rewards, from the starts of those episodes.

        Given a ``[M]`` forecast of the values, the solve finds only its error. ``foreseen`` is the share of the
        errors that a simulator foresees, and so vouches for.
        """
        solution, log = self.solution, self.solution.log
        shares, values = _shares(log, among), self.values(rewards, forecast)
        visits = self.visits if among is None else solution.visits(shares, log.starts)
        starts, errors = values[log.starts], solution.errors(rewards, values)
        weights = visits * solution.ratios
        terms = _mean_terms(starts, shares) + len(starts) * log.per_episode(weights * errors)
        # Where the behaviour policy stood in, nothing is known of the policy's own action.
        bias = span(log, rewards) * (min(float(np.abs(visits) @ self.ratios.unsupported), 1) + ROUNDING)
        if self.negative_visits:
            bias += MISPLACED * self.negative_visits * self._neighbours.misfit(errors) * (1 - foreseen)
        return Uncertain(terms, _unseen(solution, visits, errors), bias, bias)

    def mean(self, rewards: Floats, forecast: Floats | None = None) -> float:
        """That of ``value``, without the work of its interval."""
        values = self.values(rewards, forecast)
        return float(values[self.solution.log.starts].mean() + self.steps @ self.solution.errors(rewards, values))

    @cached_property
    def _neighbours(self) -> Neighbours:
        basis, episodes = self.solution.basis, self.solution.log.episodes
        assert isinstance(basis, Features)
        return Neighbours.of(basis.matrix, episodes, self.steps, self.ratios.used)

    def values(self, rewards: Floats, forecast: Floats | None = None) -> Floats:
        """``[M]``."""
        if forecast is None:
            return self.solution.values(rewards)
        return forecast + self.solution.values(self.solution.errors(rewards, forecast))


class Estimator:
    """Depends on no candidate, so that all are judged alike, and each costs only one solve.

    Args:
        window: How many observations make a state.
        limited: Whether to sum returns only over the length of the longest episode.
        size: The most steps to judge, and the most observed numbers.
    """

    @threads(1)
    def __init__(
        self,
        data: Dataset,
        *,
        gamma: float,
        window: int = 1,
        seed: int = 0,
        limited: bool = False,
        size: tuple[int, int] | None = None,
    ) -> None:
        steps, values = self.size = size or FULL
        self.data, self.gamma, self.window, self.seed = data, gamma, window, seed
        self.sample = sample(data, steps=steps, values=values // window, seed=seed)
        self.log, labels = self._states(limited)
        if not self.log.timed and labels is not None and _leaves_the_table(self.log, labels):
            limited = True
            self.log, labels = self._states(limited)
        log, actions, rng = self.log, data.num_actions, np.random.default_rng(seed)
        self.limited, self.rewards = limited, log.store.rewards.astype(np.float64)
        self.basis: Basis
        self.inputs = inputs.encode(log, data.schema, window) if labels is None else None
        if self.inputs is not None:
            self.propensities, network = propensities.learnt_propensities(log, self.inputs.numbers, actions, rng)
            self.basis = learn_features(log, self.inputs.numbers, actions, network, rng)
        elif labels is not None:
            self.basis = Tabular.of(labels, log)
            self.propensities = propensities.counted_propensities(log, self.basis, actions)
        self.believed = propensities.believable(log, self.propensities, data.schema.actions.titles)

    def _states(self, limited: bool) -> tuple[LogRows, Indices | None]:
        timed = limited or has_deadline(self.sample.logged)
        store = self.sample.evenly_cut(deadline=timed).store
        log = LogRows.of(store, gamma=self.gamma, timed=timed)
        labels = inputs.label(log, self.window, max(TABLE_ENTRIES, inputs.width(self.data.schema)))
        if labels is None or labels.max() < TABLE_ENTRIES:
            return log, labels
        return log, labels if np.mean(np.bincount(labels)[labels] == 1) <= SINGLETONS else None

    def weigh(self, policy: Matrix, *, correcting: bool = False) -> Weights | None:
        """From the policy's ``[N, A]`` chances at the logged steps. None if its return, or the log's, has no limit.

        Weights that are for ``correcting`` a forecast lean on it where the log says little.
        """
        if len(self.log.cut) and self.on_policy is None:
            return None
        logged = self.log.store.action_probs if self.believed else None
        ratios = propensities.ratios(self.log, self.basis, policy, self.propensities, logged)
        found = self._weights(ratios, FIRM if correcting else LOOSE)
        if (
            found is None and self.limited
        ):  # Too few steps show the deadline. The behaviour policy stands in throughout.
            ones = np.ones(self.log.acted)
            return self._weights(propensities.Ratios(ratios.plain, ones, ones), LOOSE)
        if found and correcting and (loose := self._weights(ratios, LOOSE)):
            return replace(found, negative_visits=loose.negative_visits, loose=loose)
        return found

    @cached_property
    def on_policy(self) -> Weights | None:
        """The behaviour policy's own weights."""
        ratios = np.ones(self.log.acted) if self._balance is None else self._balance
        return self._weights(propensities.Ratios(ratios, ratios, 0 * ratios), LOOSE)

    @cached_property
    def _balance(self) -> Floats | None:
        return self.data.censoring.balance(self.log.store.rows) if self.data.censoring else None

    def _weights(self, ratios: propensities.Ratios, penalty: float) -> Weights | None:
        log, solution = self.log, solve(self.log, self.basis, ratios.used, penalty)
        if solution is None:
            return None
        visits = solution.visits(_shares(log, None), log.starts)
        negative_visits = float(np.maximum(-visits, 0).sum()) * isinstance(self.basis, Features)
        return Weights(solution=solution, ratios=ratios, visits=visits, negative_visits=negative_visits)

    def baseline(self, rewards: Floats, among: Among = None) -> Uncertain:
        """The mean logged return, with episodes that were cut off continued at the behaviour policy's values."""
        log, shares = self.log, _shares(self.log, among)
        if self._balance is not None and self.on_policy:  # The episodes that are left no longer show its usual mix.
            return replace(self.on_policy.value(rewards, among), below=0.0, above=0.0)
        if not len(log.cut):
            return Uncertain(_mean_terms(log.returns(rewards), shares))
        assert self.on_policy is not None
        solution, finals = self.on_policy.solution, np.arange(log.acted, len(log.rows))
        values, visits = solution.values(rewards), solution.visits(shares[log.cut] * log.decay[finals], finals)
        fitting = len(shares) * log.per_episode(visits * solution.errors(rewards, values))
        return Uncertain(_mean_terms(log.returns(rewards, values), shares) + fitting)

    @cached_property
    def with_horizon(self) -> "Estimator":
        """The estimator of a policy whose return does not settle."""
        if self.limited:
            raise DatasetError("The policy's return does not settle on this log. Use a --gamma below 1.")
        return Estimator(self.data, gamma=self.gamma, window=self.window, seed=self.seed, limited=True, size=self.size)

    @property
    def high_dimensional(self) -> bool:
        """Whether it sees images, or so many numbers, too poorly to follow an episode from step to step."""
        return self.inputs is not None and self.inputs.pictured and bool(self.log.discounts.any())

    @property
    def simulable(self) -> bool:
        """Not images, and not where there is no drift to see: in a table, or if no step's next counts."""
        return self.inputs is not None and not self.inputs.pictured and bool(self.log.discounts.any())

    @cached_property
    def model_based(self) -> ModelBased | None:
        if not self.simulable:
            return None
        assert self.inputs is not None and isinstance(self.basis, Features)
        rng = np.random.default_rng(self.seed)
        simulator = Simulator.learn(self.log, self.inputs.numbers, self.data.num_actions, rng)
        return ModelBased.of(simulator, self.basis, self.propensities, rng)


def span(log: LogRows, rewards: Floats) -> float:
    """What a step that the log cannot vouch for may cost or gain: all that is usually earned, or a very bad episode."""
    returns = log.returns(rewards)
    endless = rewards.mean() / (1 - log.discounts.mean()) if log.gamma < 1 else 0
    return float(max(abs(returns.mean()), 2 * returns.std(), abs(endless), np.abs(rewards).mean())) or 1.0


def _shares(log: LogRows, among: Among) -> Floats:
    """``[E]``, summing to 1."""
    counted = np.ones(len(log.starts)) if among is None else among.astype(np.float64)
    return counted / float(counted.sum())


def _mean_terms(values: Floats, shares: Floats) -> Floats:
    """Each episode's influence on ``shares @ values``, about that mean."""
    mean = float(shares @ values)
    return mean + len(shares) * shares * (values - mean)


def _unseen(solution: Solution, visits: Floats, errors: Floats) -> float:
    """The variance that the errors cannot show.

    A fit absorbs part of its own noise, and all of it in a state with one step, so the pooled noise
    replaces that part. And rare outcomes may be missing, so one step in all gets the largest surprise seen
    where the policy goes.
    """
    leverages, used, squares = solution.leverages, solution.ratios > 0, np.square(visits * solution.ratios)
    nearness = np.minimum(np.abs(visits) * np.abs(visits).sum() / (np.square(visits).sum() or 1), 1)
    noise = np.square(errors[used]).sum() / max((1 - leverages[used]).sum(), 1)
    return float(squares @ (noise * leverages + squares / (squares.sum() or 1) * np.square(errors * nearness).max()))


def _leaves_the_table(log: LogRows, labels: Indices) -> bool:
    """Whether most episodes are cut off where nobody ever acted, as when the observation holds a clock."""
    return bool(2 * np.isin(labels[log.acted :], labels[: log.acted], invert=True).sum() > len(log.starts))
