"""From an estimator and its estimate to the outcomes and segments that were asked for."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from offrl.config.limit import Limit
from offrl.config.options import Plan
from offrl.data.dataset import Dataset
from offrl.data.names import plain
from offrl.data.schema import fewest_rows
from offrl.errors import ConfigError, DatasetError
from offrl.ope import Candidate, Estimate, Estimator
from offrl.ope.breakdown.guards import Solves, Whole
from offrl.ope.breakdown.labels import OTHER, segments_of
from offrl.ope.breakdown.outcomes import outcome_effects
from offrl.ope.breakdown.result import Breakdown
from offrl.ope.breakdown.segments import segment_effects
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
            if gamma != plan.gamma:
                raise DatasetError(f"It is a sum with the discount {plan.gamma:g}.")
        except DatasetError as error:
            logger.warning("The limit %s is not checked. %s", plan.limit, error)
            return self
        return replace(self, outcomes=tuple(dict.fromkeys((*self.outcomes, expression))), limit=plan.limit)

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
def break_down(estimator: Estimator, candidate: Candidate, estimate: Estimate, questions: Questions) -> Breakdown:
    """``estimate`` is what ``assess`` made of this estimator and candidate."""
    if not questions:
        return Breakdown()
    estimator = estimator.with_horizon if estimate.horizon and not estimator.log.timed else estimator
    choices = candidate.choose(estimator.log)
    if (solves := Solves.of(estimator, choices.chances)) is None:
        return break_down(estimator.with_horizon, candidate, estimate, questions)
    whole, data = Whole(estimator, choices, solves, estimate, candidate.trained_on), estimator.data
    outcomes = outcome_effects(whole, questions.outcomes)
    if questions.by is None:
        return Breakdown(outcomes=outcomes, limit=questions.limit)
    cells = data.at_starts(questions.by, estimator.log.store)
    categorical = plain(cells.name) in map(plain, data.options.categorical or ())
    segments = segments_of(cells, categorical=categorical, fewest=fewest_rows(len(cells)) * questions.discreet)
    effects, level = segment_effects(whole, segments)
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
