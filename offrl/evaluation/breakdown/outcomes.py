"""Another column's discounted sum under the policy, from the weights that value its rewards."""

import numpy as np

from offrl.evaluation.breakdown.guards import Solves, Whole, limits, widened
from offrl.evaluation.breakdown.result import Effect
from offrl.evaluation.offline.basis import Table
from offrl.evaluation.offline.judge import Judge
from offrl.evaluation.offline.points import Floats, Indices, Matrix
from offrl.evaluation.offline.verdict import withheld


def outcome_effects(whole: Whole, expressions: tuple[str, ...]) -> dict[str, Effect]:
    judge, choices, support = whole.judge, whole.choices, whole.estimate.support
    served = Solves.of(judge, choices.served) if expressions and choices.served is not None else None
    obstacle, effects = withheld(whole.estimate.episodes, support), {}
    for expression in expressions:
        amounts = judge.data.amounts(expression, judge.points.store)
        value = whole.solves.value(amounts, immediate(judge, choices.chances, amounts))
        # Nothing says which way a bias in the rewards moves this column.
        value = widened(value, *[max(whole.room(judge.points, amounts))] * 2)
        if served and choices.served is not None:  # The fold models may spend more or less than the served one.
            own = served.value(amounts, immediate(judge, choices.served, amounts)).mean
            value = widened(value, value.mean - own, own - value.mean)
        effect = Effect.of(value, judge.baseline(amounts), limits(judge.points, amounts, support))
        low, high = (0, 0) if obstacle or whole.trained_on else effect.gain_interval
        effects[expression] = effect.called("higher" if low > 0 else "lower" if high < 0 else "inconclusive")
    return effects


def immediate(judge: Judge, chances: Matrix, amounts: Floats) -> Floats:
    """``[M]`` a forecast of the amount at each point, from a regression for each action.

    A cost jumps where the policy changes its action. The judge's smooth features cannot follow that by themselves.
    """
    points, basis = judge.points, judge.basis
    if isinstance(basis, Table):  # It can follow anything.
        return np.zeros(len(points.rows))
    odd, everywhere = points.episodes % 2 == 1, np.arange(points.acted)

    def fitted(targets: Floats, steps: Indices) -> Floats:
        """By ridge regression about the mean. No episode is forecast by a fit to itself, which would hide noise."""
        fits: list[Floats] = []
        for half in (steps[~odd[steps]], steps[odd[steps]]):
            mean = targets[half].mean() if len(half) else targets.mean()
            gram = basis.products(np.ones(len(half)), half, half) + basis.size * np.eye(basis.size)
            fits.append(mean + basis.at(np.linalg.solve(gram, basis.total(targets[half] - mean, half)).astype(float)))
        return np.where(odd, *fits).astype(np.float64)

    forecast = np.zeros(points.acted)
    for action in np.flatnonzero(chances.any(0)):
        forecast += chances[:, action] * fitted(amounts, everywhere[points.store.actions == action])[everywhere]
    # The policy is not asked where an episode was cut off.
    return np.concatenate([forecast, fitted(forecast, everywhere)[points.acted :]])
