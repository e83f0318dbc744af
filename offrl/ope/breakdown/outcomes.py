"""Another column's discounted sum under the policy, from the weights that value its rewards."""

import numpy as np

from offrl.data.splits import into_folds
from offrl.data.store import Floats, Indices, Matrix
from offrl.intervals import side
from offrl.ope.basis import Tabular
from offrl.ope.breakdown.guards import Solves, Whole
from offrl.ope.breakdown.result import Effect
from offrl.ope.estimator import Estimator
from offrl.ope.verdict import limits, withheld


def outcome_effects(whole: Whole, expressions: tuple[str, ...]) -> dict[str, Effect]:
    estimator, choices, support = whole.estimator, whole.choices, whole.estimate.support
    served = Solves.of(estimator, choices.served) if expressions and choices.served is not None else None
    obstacle, effects = withheld(whole.estimate.episodes, support), {}
    for expression in expressions:
        amounts = estimator.data.amounts(expression, estimator.log.store)
        value = whole.solves.value(amounts, immediate(estimator, choices.chances, amounts))
        # Nothing says which way a bias in the rewards moves this column.
        value = value.widened(*[max(whole.bias(estimator.log, amounts))] * 2)
        if served and choices.served is not None:  # The fold models may spend more or less than the served one.
            own = served.value(amounts, immediate(estimator, choices.served, amounts)).mean
            value = value.widened(value.mean - own, own - value.mean)
        effect = Effect.of(value, estimator.baseline(amounts), limits(estimator.log, amounts, support))
        sign = 0 if obstacle or whole.trained_on else side(effect.gain_interval)
        effects[expression] = effect.called(("inconclusive", "higher", "lower")[sign])
    return effects


def immediate(estimator: Estimator, chances: Matrix, amounts: Floats) -> Floats:
    """``[M]`` a forecast of the amount at each row, from a regression for each action.

    A cost jumps where the policy changes its action. The estimator's smooth features cannot follow that by themselves.
    """
    log, basis = estimator.log, estimator.basis
    if isinstance(basis, Tabular):  # It can follow anything.
        return np.zeros(len(log.rows))
    odd, everywhere = into_folds(len(log.starts), 2, None)[log.episodes] == 1, np.arange(log.acted)

    def fitted(targets: Floats, steps: Indices) -> Floats:
        """By ridge regression about the mean. No episode is forecast by a fit to itself, which would hide noise."""
        fits: list[Floats] = []
        for half in (steps[~odd[steps]], steps[odd[steps]]):
            mean = targets[half].mean() if len(half) else targets.mean()
            gram = basis.products(np.ones(len(half)), half, half) + basis.size * np.eye(basis.size)
            fits.append(mean + basis.at(np.linalg.solve(gram, basis.total(targets[half] - mean, half)).astype(float)))
        return np.where(odd, *fits).astype(np.float64)

    forecast = np.zeros(log.acted)
    for action in np.flatnonzero(chances.any(0)):
        forecast += chances[:, action] * fitted(amounts, everywhere[log.store.actions == action])[everywhere]
    # The policy is not asked where an episode was cut off.
    return np.concatenate([forecast, fitted(forecast, everywhere)[log.acted :]])
