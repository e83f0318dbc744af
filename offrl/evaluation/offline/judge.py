"""The judge: all that is learnt from a log before any policy is looked at, and what it then makes of one."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from offrl.data.censoring import has_deadline
from offrl.data.dataset import Dataset
from offrl.errors import DatasetError
from offrl.evaluation.offline import chances, inputs
from offrl.evaluation.offline.basis import Basis, Features, Table, learn_features
from offrl.evaluation.offline.intervals import ROUNDING, Uncertain
from offrl.evaluation.offline.misfit import Neighbours
from offrl.evaluation.offline.points import Floats, Indices, Matrix, Points
from offrl.evaluation.offline.preparing import sample
from offrl.evaluation.offline.simulator import Simulator
from offrl.evaluation.offline.solving import Solution, solve
from offrl.evaluation.offline.witness import Witness
from offrl.training.hardware import threads

# The most steps that are judged, and the most observed numbers in them.
FULL, QUICK = (300_000, 2**31), (20_000, 2**26)
# A table holds so many situations, or as many as an observation has numbers if at most this share is seen only once.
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
    ratios: chances.Ratios
    visits: Floats  # [N], the policy's discounted visits in an episode that each point stands for.
    overreach: float  # The negative visits that it takes to reach the policy from the log, with no forecast to lean on.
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
        solution, points = self.solution, self.solution.points
        shares, values = _shares(points, among), self.values(rewards, forecast)
        visits = self.visits if among is None else solution.visits(shares, points.starts)
        starts, errors = values[points.starts], solution.errors(rewards, values)
        weights = visits * solution.ratios
        terms = _mean_terms(starts, shares) + len(starts) * points.per_episode(weights * errors)
        # Where the logger stood in, nothing is known of the policy's own action.
        bias = span(points, rewards) * (min(float(np.abs(visits) @ self.ratios.unsupported), 1) + ROUNDING)
        if self.overreach:
            bias += MISPLACED * self.overreach * self._neighbours.misfit(errors) * (1 - foreseen)
        return Uncertain(terms, _unseen(solution, visits, errors), bias, bias)

    def mean(self, rewards: Floats, forecast: Floats | None = None) -> float:
        """That of ``value``, without the work of its interval."""
        values = self.values(rewards, forecast)
        return float(values[self.solution.points.starts].mean() + self.steps @ self.solution.errors(rewards, values))

    @cached_property
    def _neighbours(self) -> Neighbours:
        basis, episodes = self.solution.basis, self.solution.points.episodes
        assert isinstance(basis, Features)
        return Neighbours.of(basis.matrix, episodes, self.steps, self.ratios.used)

    def values(self, rewards: Floats, forecast: Floats | None = None) -> Floats:
        """``[M]``."""
        if forecast is None:
            return self.solution.values(rewards)
        return forecast + self.solution.values(self.solution.errors(rewards, forecast))


class Judge:
    """Depends on no candidate, so that all are judged alike, and each costs only one solve.

    Args:
        window: How many observations make a situation.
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
        self.points, labels = self._situations(limited)
        if not self.points.timed and labels is not None and _leaves_the_table(self.points, labels):
            limited = True
            self.points, labels = self._situations(limited)
        points, actions, rng = self.points, data.num_actions, np.random.default_rng(seed)
        self.limited, self.rewards = limited, points.store.rewards.astype(np.float64)
        self.basis: Basis
        self.inputs = inputs.encode(points, data.schema, window) if labels is None else None
        if self.inputs is not None:
            self.logger, network = chances.learnt_chances(points, self.inputs.numbers, actions, rng)
            self.basis = learn_features(points, self.inputs.numbers, actions, network, rng)
        elif labels is not None:
            self.basis = Table.of(labels, points)
            self.logger = chances.counted_chances(points, self.basis, actions)
        self.believed = chances.believable(points, self.logger, data.schema.actions.titles)

    def _situations(self, limited: bool) -> tuple[Points, Indices | None]:
        timed = limited or has_deadline(self.sample.logged)
        store = self.sample.evenly_cut(deadline=timed).store
        points = Points.of(store, gamma=self.gamma, timed=timed)
        labels = inputs.label(points, self.window, max(TABLE_ENTRIES, inputs.width(self.data.schema)))
        if labels is None or labels.max() < TABLE_ENTRIES:
            return points, labels
        return points, labels if np.mean(np.bincount(labels)[labels] == 1) <= SINGLETONS else None

    def weigh(self, policy: Matrix, *, correcting: bool = False) -> Weights | None:
        """From the policy's ``[N, A]`` chances at the logged steps. None if its return, or the logger's, has no limit.

        Weights that are for ``correcting`` a forecast lean on it where the log says little.
        """
        if len(self.points.cut) and self.on_policy is None:
            return None
        logged = self.points.store.action_probs if self.believed else None
        ratios = chances.ratios(self.points, self.basis, policy, self.logger, logged)
        found = self._weights(ratios, FIRM if correcting else LOOSE)
        if found is None and self.limited:  # Too few steps show the deadline. The logger stands in throughout.
            ones = np.ones(self.points.acted)
            return self._weights(chances.Ratios(ratios.plain, ones, ones), LOOSE)
        if found and correcting and (loose := self._weights(ratios, LOOSE)):
            return replace(found, overreach=loose.overreach, loose=loose)
        return found

    @cached_property
    def on_policy(self) -> Weights | None:
        """The logger's own weights."""
        ratios = np.ones(self.points.acted) if self._balance is None else self._balance
        return self._weights(chances.Ratios(ratios, ratios, 0 * ratios), LOOSE)

    @cached_property
    def _balance(self) -> Floats | None:
        return self.data.censoring.balance(self.points.store.rows) if self.data.censoring else None

    def _weights(self, ratios: chances.Ratios, penalty: float) -> Weights | None:
        points, solution = self.points, solve(self.points, self.basis, ratios.used, penalty)
        if solution is None:
            return None
        visits = solution.visits(_shares(points, None), points.starts)
        overreach = float(np.maximum(-visits, 0).sum()) * isinstance(self.basis, Features)
        return Weights(solution=solution, ratios=ratios, visits=visits, overreach=overreach)

    def baseline(self, rewards: Floats, among: Among = None) -> Uncertain:
        """The mean logged return, with episodes that were cut off continued at the logger's values."""
        points, shares = self.points, _shares(self.points, among)
        if self._balance is not None and self.on_policy:  # The episodes that are left no longer show its usual mix.
            return replace(self.on_policy.value(rewards, among), below=0.0, above=0.0)
        if not len(points.cut):
            return Uncertain(_mean_terms(points.returns(rewards), shares))
        assert self.on_policy is not None
        solution, finals = self.on_policy.solution, np.arange(points.acted, len(points.rows))
        values, visits = solution.values(rewards), solution.visits(shares[points.cut] * points.decay[finals], finals)
        fitting = len(shares) * points.per_episode(visits * solution.errors(rewards, values))
        return Uncertain(_mean_terms(points.returns(rewards, values), shares) + fitting)

    @cached_property
    def with_horizon(self) -> "Judge":
        """The judge of a policy whose return does not settle."""
        if self.limited:
            raise DatasetError("The policy's return does not settle on this log. Use a --gamma below 1.")
        return Judge(self.data, gamma=self.gamma, window=self.window, seed=self.seed, limited=True, size=self.size)

    @property
    def blind(self) -> bool:
        """Whether it sees images, or so many numbers, too poorly to follow an episode from step to step."""
        return self.inputs is not None and self.inputs.pictured and bool(self.points.discounts.any())

    @property
    def simulable(self) -> bool:
        """Not images, and not where there is no drift to see: in a table, or if no step's next counts."""
        return self.inputs is not None and not self.inputs.pictured and bool(self.points.discounts.any())

    @cached_property
    def witness(self) -> Witness | None:
        if not self.simulable:
            return None
        assert self.inputs is not None and isinstance(self.basis, Features)
        rng = np.random.default_rng(self.seed)
        simulator = Simulator.learn(self.points, self.inputs.numbers, self.data.num_actions, rng)
        return Witness.of(simulator, self.basis, self.logger, rng)


def span(points: Points, rewards: Floats) -> float:
    """What a step that the log cannot vouch for may cost or gain: all that is usually earned, or a very bad episode."""
    returns = points.returns(rewards)
    endless = rewards.mean() / (1 - points.discounts.mean()) if points.gamma < 1 else 0
    return float(max(abs(returns.mean()), 2 * returns.std(), abs(endless), np.abs(rewards).mean())) or 1.0


def _shares(points: Points, among: Among) -> Floats:
    """``[E]``, summing to 1."""
    counted = np.ones(len(points.starts)) if among is None else among.astype(np.float64)
    return counted / float(counted.sum())


def _mean_terms(values: Floats, shares: Floats) -> Floats:
    """Each episode's influence on ``shares @ values``, about that mean."""
    mean = float(shares @ values)
    return mean + len(shares) * shares * (values - mean)


def _unseen(solution: Solution, visits: Floats, errors: Floats) -> float:
    """The variance that the errors cannot show.

    A fit absorbs part of its own noise, and all of it in a situation with one step, so the pooled noise
    replaces that part. And rare outcomes may be missing, so one step in all gets the largest surprise seen
    where the policy goes.
    """
    leverages, used, squares = solution.leverages, solution.ratios > 0, np.square(visits * solution.ratios)
    nearness = np.minimum(np.abs(visits) * np.abs(visits).sum() / (np.square(visits).sum() or 1), 1)
    noise = np.square(errors[used]).sum() / max((1 - leverages[used]).sum(), 1)
    return float(squares @ (noise * leverages + squares / (squares.sum() or 1) * np.square(errors * nearness).max()))


def _leaves_the_table(points: Points, labels: Indices) -> bool:
    """Whether most episodes are cut off where nobody ever acted, as when the observation holds a clock."""
    return bool(2 * np.isin(labels[points.acted :], labels[: points.acted], invert=True).sum() > len(points.starts))
