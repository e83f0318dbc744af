"""From an estimator and its estimate to the outcomes and segments that were asked for."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from offrl.config.limit import Limit
from offrl.config.options import Plan
from offrl.config.periods import DAYS
from offrl.data.cells import Cells
from offrl.data.dataset import Dataset
from offrl.data.names import plain
from offrl.data.schema import fewest_rows
from offrl.errors import ConfigError, DatasetError
from offrl.ope.breakdown.labels import OTHER, Segments, segments_of
from offrl.ope.breakdown.result import Breakdown, Effect
from offrl.ope.breakdown.segments import segment_effects
from offrl.ope.result import Estimate
from offrl.ope.verdict import limits
from offrl.runtime.hardware import threads

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Questions:
    outcomes: tuple[str, ...] = ()
    by: str | None = None
    limit: str = ""  # A run's --limit, whose expression is among the outcomes.
    discreet: bool = False  # Whether a rare label goes unnamed, as it must on a page that is passed on.

    @classmethod
    def of(cls, outcome: str | Sequence[str] | None, by: str | Sequence[str] | None) -> "Questions":
        outcomes, columns = (
            [] if x is None else list(x) if isinstance(x, list | tuple) else [x] for x in (outcome, by)
        )
        if not all(isinstance(text, str) for text in outcomes + columns):
            raise ConfigError(f"outcome takes expressions and by a column's name, as text; got {outcome!r} and {by!r}.")
        if len(columns) > 1:
            raise ConfigError("--by takes one column. Evaluate again for another, or add a column that joins them.")
        return cls(tuple(dict.fromkeys(map(str, outcomes))), str(columns[0]) if columns else None)

    def __bool__(self) -> bool:
        return bool(self.outcomes) or self.by is not None

    def about(self, plan: Plan, data: Dataset, gamma: float) -> "Questions":
        """With that of whether a run keeps its limit, if it has one and the log can tell."""
        if not plan.limit:
            return self
        expression = Limit.of(plan.limit).expression
        try:
            Questions((expression,)).check(data)
            if (gamma, data.logged.period) != (plan.gamma, DAYS.get(plan.per)):
                raise DatasetError(f"It is a sum with the discount {plan.gamma:g} for each {plan.per or 'step'}.")
        except DatasetError as error:
            logger.warning("The limit %s is not checked. %s", plan.limit, error)
            return self
        return replace(self, outcomes=tuple(dict.fromkeys((*self.outcomes, expression))), limit=plan.limit)

    def segments(self, data: Dataset, cells: Cells) -> Segments:
        """From the column at the episodes' starts."""
        categorical = plain(cells.name) in map(plain, data.options.categorical or ())
        return segments_of(cells, categorical=categorical, fewest=fewest_rows(len(cells)) * self.discreet)

    def check(self, data: Dataset) -> None:
        """Find any mistake before the estimator is waited for."""
        nothing = data.select([]).store
        for expression in self.outcomes:
            data.amounts(expression, nothing)
        if self.by is not None and data.lookup.follows_decision(name := data.at_starts(self.by, nothing).name):
            raise ConfigError(
                f"{name} is the decision or comes of it, so another policy would change who is in each segment. "
                f"Give --by a column that is known before the first decision, or see {name} with --outcome."
            )


@threads(1)
def break_down(estimate: Estimate, questions: Questions) -> Breakdown:
    data, log = estimate.weighed.estimator.data, estimate.weighed.estimator.log
    outcomes = {expression: _outcome(estimate, expression) for expression in questions.outcomes}
    if questions.by is None:
        return Breakdown(outcomes=outcomes, limit=questions.limit)
    cells, places = data.lookup.cells(questions.by, log.rows[log.starts[log.shares > 0]]), np.full(len(log.starts), -1)
    segments = questions.segments(data, cells)
    places[log.shares > 0] = segments.places
    effects, level = segment_effects(estimate, {label: places == at for at, label in enumerate(segments.labels)})
    notes = {
        f"{cells.name} is not a feature. Its segments mean something only if it was known before the first "
        "decision.": cells.name not in data.lookup.features,
        f"{cells.name} has rare labels, which are together in {OTHER}.": OTHER in segments.labels,
        f"Every episode starts in the same segment of {cells.name}.": len(effects) == 1,
    }
    found = tuple(note for note, applies in notes.items() if applies)
    return Breakdown(
        outcomes=outcomes, limit=questions.limit, by=cells.name, segments=effects, level=level, notes=found
    )


def _outcome(estimate: Estimate, expression: str) -> Effect:
    """Another column's discounted sum, by the weights that value the rewards."""
    weighed, estimator = estimate.weighed, estimate.weighed.estimator
    amounts = estimator.data.amounts(expression, estimator.log.store)
    value = weighed.weights.value(amounts)
    if weighed.served:  # The fold models may spend more or less than the served one.
        own = weighed.served.value(amounts).mean
        value = value.widened(value.mean - own, own - value.mean)
    effect = Effect.of(value, estimator.baseline(amounts), limits(weighed, amounts))
    return effect if weighed.obstacle() or weighed.candidate.trained_on else effect.directed()
