"""What each weight of a risk would earn, on average and in the tail, so that the user can pick one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offrl.config.risk import TIES, Risk
from offrl.evaluation.logs import Logged, run_of
from offrl.intervals import within
from offrl.ope import Estimate
from offrl.ope.candidates import trained
from offrl.ope.weighing import Weighed
from offrl.policy.policy import Policy
from offrl.printing import aligned, rounding, span
from offrl.runtime.hardware import threads

WEIGHTS = (0.0, 0.1, 0.25, 0.5, 0.75, TIES)


@dataclass(frozen=True)
class Frontier:
    risk: Risk
    points: Sequence[dict[str, Any]]  # By ``weight``, each with its ``mean``, its ``tail`` and their intervals.
    today: dict[str, float]  # The ``mean`` and the ``tail`` of today's practice.

    def rows(self) -> list[list[str]]:
        """The header, today's practice, and then the points."""
        keys = "mean", "tail"
        shown = {
            x: rounding(float(np.median([np.ptp(y[f"{x}_interval"]) for y in self.points])), self.today[x])
            for x in keys
        }
        rows = [["Risk weight", "Mean", "95% interval", self.risk.title, "95% interval"]]
        rows.append(["Today", shown["mean"](self.today["mean"]), "", shown["tail"](self.today["tail"]), ""])
        for point in self.points:
            cells = (cell for x in keys for cell in (shown[x](point[x]), span(point[f"{x}_interval"], shown[x])))
            rows.append([f"{point['weight']:g}" + " (served)" * (point["weight"] == self.risk.weight), *cells])
        return rows

    def text(self) -> str:
        return "\n".join([*aligned(self.rows()), "To serve another of these, give its --risk-weight."])


@threads(1)
def frontier(logged: Logged, own: Estimate) -> Frontier | None:
    """``own`` is the estimate of the policy as it is served. None unless it can serve other weights."""
    if (policy := logged.policy) is None or policy.risk.kind == "mean" or run_of(policy).plan.limit:
        return None
    risk, points = policy.risk, []
    for weight in sorted({*WEIGHTS, risk.weight}):
        weighed = own.weighed
        if weight != risk.weight:
            rule = policy.readout.rule.aimed(policy.readout.network, risk._replace(weight=weight))
            served, *folds = (
                Policy(x.readout.with_parts(rule=rule), gamma=x.gamma, per=x.per)
                for x in (policy, *(x for x, _ in logged.models))
            )
            candidate = trained(served, list(zip(folds, (x for _, x in logged.models), strict=True)))
            weighed = Weighed.of(weighed.estimator, replace(candidate, trained_on=logged.candidate.trained_on))
        mean, tail = weighed.weights.value(weighed.estimator.rewards), weighed.returns.tail(risk)
        intervals = {
            "mean_interval": list(mean.interval()),
            "tail_interval": list(within(tail.interval(), *(0, 1) if risk.kind == "target" else (-np.inf, np.inf))),
        }
        points.append({"weight": weight, "mean": mean.mean, "tail": tail.mean, **intervals})
    return Frontier(risk, points, {"mean": own.baseline, "tail": own.weighed.returns.usual_tail(risk).mean})
