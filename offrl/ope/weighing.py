"""One candidate on one log: its weights, and how well the log supports them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from offrl.data.store import Flags
from offrl.intervals import ROUNDING, Interval, Uncertain
from offrl.ope.basis import Tabular
from offrl.ope.candidates import Candidate, Choices
from offrl.ope.constants import FEWEST, MOST_UNSUPPORTED, RARE
from offrl.ope.estimator import Estimator
from offrl.ope.risk import Returns
from offrl.ope.weights import Weights


@dataclass(frozen=True, eq=False)
class Weighed:
    estimator: Estimator
    candidate: Candidate
    choices: Choices
    weights: Weights

    @classmethod
    def of(cls, estimator: Estimator, candidate: Candidate) -> "Weighed":
        """Without a limit or, if the return does not settle, up to the length of the longest episode."""
        choices = candidate.choose(estimator.log)
        if estimator.state.pooled and estimator.state.follows_the_step(estimator.log, choices.chances):
            return cls.of(estimator.variant(by_step=True), candidate)
        if (weights := estimator.weigh(choices.chances, choices.values)) is None:
            return cls.of(estimator.variant(limited=True), candidate)
        return cls(estimator, candidate, choices, weights)

    def within(self, episodes: Flags) -> "Weighed | None":
        """By those episodes' own steps, which correct the values of the whole log."""
        narrow = self.estimator.within(episodes[self.estimator.log.episodes])
        weights = narrow.weigh(self.choices.chances, forecast=self.weights)
        return replace(self, estimator=narrow, weights=weights) if weights else None

    @cached_property
    def served(self) -> Weights | None:
        """The served policy's, where its fold models chose otherwise."""
        chances = self.choices.served
        return None if chances is None else self.estimator.weigh(chances, self.choices.values)

    @cached_property
    def returns(self) -> Returns:
        log, forecast = self.estimator.log, self.candidate.quantiles
        return Returns(self.estimator, self.weights, forecast(log, np.arange(len(log.rows))) if forecast else None)

    def objective(self, weights: Weights | None = None) -> Uncertain:
        """What the candidate is judged by, under its own weights or others."""
        if (risk := self.candidate.risk).kind == "mean":
            return (weights or self.weights).value(self.estimator.rewards)
        return self.returns.objective(risk, self.candidate.spread, weights)

    def usual_objective(self) -> Uncertain:
        if (risk := self.candidate.risk).kind == "mean":
            return self.estimator.baseline(self.estimator.rewards)
        return self.returns.usual_objective(risk, self.candidate.spread)

    @property
    def risk_limits(self) -> Interval:
        """Those that a chance lies within, or else any that are finite and bind nothing."""
        risk = self.candidate.risk
        return (-ROUNDING, 1 + ROUNDING) if risk.kind == "target" and risk.judged_weight == 1 else (-1e30, 1e30)

    def as_served(self, value: Uncertain) -> Uncertain:
        """From the fold models' objective to that of the served policy, which these episodes can only flatter.

        If it still looks worse than they do, it may be. If it looks better, a part of that is real: with K folds,
        1 / (2K - 1), if the loss from too few episodes and the overfitting both fall as one over their number.
        A network that memorises is flattered far more than that, so the part stops at the margin for noise.
        """
        if self.served:
            own = self.objective(self.served)
            real = min(max(own.mean - value.mean, 0) / (2 * self.choices.folds - 1), value.margin)
            value = value.widened(value.mean - own.mean + own.below, value.above + real)
        return replace(value, below=value.below + self.candidate.selection_bias)

    @property
    def independent(self) -> int:
        """The episodes that count, or their clusters."""
        log = self.estimator.log
        return len(np.unique(log.clusters[(log.shares > 0) & (log.starts < log.acted)]))

    @cached_property
    def support(self) -> dict[str, Any]:
        estimator, weights, actions = self.estimator, self.weights, self.estimator.data.schema.actions
        log, sizes, basis = estimator.log, np.abs(weights.visits), weights.solution.basis
        steps = max(float(weights.visits.sum()), 1.0)
        never = (sizes @ self.choices.chances) * (np.bincount(log.store.actions, minlength=actions.count) == 0)
        return {
            "effective_episodes": log.effective(weights.steps),
            "unsupported_share": min(weights.unsupported / steps, 1.0),
            "unsupported_steps": weights.unsupported,
            # Weights that extrapolate a little still lean on logged steps nearby, so it takes many to count.
            "drift_share": min((weights.negative / steps) ** 2, 1.0),
            "extrapolated_share": float(weights.negative / sizes.sum()),
            "never_logged_actions": (np.flatnonzero(never > ROUNDING) + actions.base).tolist(),
            "never_logged_steps": float(never.sum()),
            "logging_policy": "logged" if estimator.believed else "fitted",
            "method": "table" if isinstance(basis, Tabular) else "features",
            "basis_size": basis.size,
            "high_dimensional": estimator.high_dimensional,
        }

    @property
    def unseen(self) -> float:
        """The share of the policy's steps at which it does what the log did not, or is where the log was not."""
        return float(self.support["unsupported_share"] + self.support["drift_share"])

    @property
    def is_thin(self) -> bool:
        return bool(self.unseen > MOST_UNSUPPORTED or self.support["never_logged_steps"] > RARE)

    @property
    def gap(self) -> str:
        """The larger cause of ``unseen``, in words."""
        share, drift = self.support["unsupported_share"], self.support["drift_share"]
        if drift > share:
            return f"the policy drifts into states unlike the log's, for about {drift:.0%} of its steps"
        return f"at {share:.0%} of the policy's steps, its action was rarely or never logged in such a state"

    def obstacle(self, *, losing: bool = False) -> str | None:
        """Why no interval can give a verdict, if that is so.

        Leaving the log tends to flatter a policy, so it does not excuse one that is ``losing`` even so.
        """
        estimator, support, count = self.estimator, self.support, self.independent
        never, unit = support["never_logged_actions"], "clusters" if count < estimator.log.counted else "episodes"
        listed = ", ".join(map(str, never[:8])) + ", ..." * (len(never) > 8)
        unlogged = "an action that was" if len(never) == 1 else "actions that were"
        obstacles = {
            f"there are too few {unit} ({count}, where a verdict needs {FEWEST})": count < FEWEST,
            f"the policy takes {unlogged} never logged ({listed}), so the log has no support for it": (
                support["never_logged_steps"] > RARE
            ),
        }
        if (risk := self.candidate.risk).kind == "cvar" and FEWEST <= count < FEWEST / risk.level:
            needed = math.ceil(FEWEST / risk.level)
            return f"There are too few {unit} in the tail: a verdict on {risk} needs {needed:,} in all."
        if found := [obstacle for obstacle, applies in obstacles.items() if applies]:
            return f"{', and '.join(found).capitalize()}."
        if estimator.since is None and estimator.state.change is not None:
            when = estimator.data.context.label(estimator.state.change)
            return f"Practice changed on {when}, and no episode has begun since. For the practice before, give --since."
        if self.unseen - losing * support["drift_share"] > MOST_UNSUPPORTED:
            return f"The log has too little support: {self.gap}."
        if (effective := support["effective_episodes"]) < FEWEST * (1 - ROUNDING):
            return (
                f"The log has too little support: the estimate rests on an effective sample of {effective:.1f} "
                f"of its {count:,} {unit}."
            )
        return None
