"""What is each part and constant of the estimator worth, on the half of the problems that chose them?

python -m benchmarks.estimator_ablation [--logs 4]
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.coverage import candidates_for, collect, numbered_log, row, summary
from benchmarks.harness.records import named_table, record
from benchmarks.worlds.problems import HALVES, Problem
from offrl.ope import Estimator, assess

# These change only what is made of the solve, so they share it.
CORRECTIONS = {
    "as it is": {},
    "no bias bound for extrapolating": {"ope.estimator.MISPLACED": 0},
    "3 visits misplaced for each negative one, not 6": {"ope.estimator.MISPLACED": 3},
    "12 visits misplaced": {"ope.estimator.MISPLACED": 12},
    "no simulator": {"ope.estimator.Estimator.simulable": False, "ope.estimator.Estimator.model_based": None},
    "the simulator foresees nothing": {"ope.corrections._explained": lambda *_: 0.0},
    "simulator never relied on": {"ope.corrections.EXTRAPOLATING": 1e9},
    "simulator relied on from 3%, not 10%": {"ope.corrections.EXTRAPOLATING": 0.03},
    "no check by longer stretches": {"ope.importance.DISAGREEMENT": 1e9},
    "stretches of up to 4 steps, not 32, on 30 episodes, not 10": {
        "ope.importance.DEPTHS": (1, 2, 4),
        "ope.importance.FEWEST_EFFECTIVE": 30,
    },
    "no bias bound for unsupported steps or drift": {
        "ope.estimator.span": lambda *_: 0.0,
        "ope.corrections.span": lambda *_: 0.0,
    },
    "no unseen variance": {"ope.estimator._unseen": lambda *_: 0.0},
    "noise and bias added": {"intervals._reach": lambda margin, bias, _: margin + bias},
    "thin support withholds no verdict": {"ope.verdict.MOST_UNSUPPORTED": 9, "ope.verdict.MOST_NEVER_LOGGED": 1e9},
    "tails from 8 bins and 6 resamples, not 64 and 16": {"ope.tails.BINS": 8, "ope.tails.RESAMPLES": 6},
}
# These share the networks.
SOLVE = {
    "2 neighbours, not 8, among a quarter of the steps": {
        "ope.misfit.NEIGHBOURS": 2,
        "ope.misfit.ASKED": 500,
        "ope.misfit.SEARCHED": 2_500,
    },
    "penalty 0.1, not 1": {"ope.estimator.FIRM": 0.1},
    "penalty 10, not 1": {"ope.estimator.FIRM": 10.0},
    "penalty without a forecast 1, not 0.03": {"ope.estimator.LOOSE": 1.0},
    "ratios not truncated": {"ope.propensities.TRUNCATION": 2.0},
}
NETWORKS = {
    "networks half as wide, with a third of the updates and walks": {
        **dict.fromkeys(("ope.basis.WIDTH", "ope.propensities.WIDTH", "ope.model_based.WIDTH"), 32),
        **dict.fromkeys(("ope.basis.UPDATES", "ope.propensities.UPDATES"), 333),
        **{"ope.simulator.WIDTH": 48, "ope.simulator.UPDATES": 833, "ope.model_based.UPDATES": 133},
        **{"ope.model_based.WALKS": 85, "ope.model_based.DRAWS": 1},
    },
    "no tables, and the log's border at 99%, not 99.9%": {
        "ope.estimator.TABLE_ENTRIES": 0,
        "ope.estimator.SINGLETONS": -1,
        "ope.model_based.FAMILIAR": 0.99,
    },
}
VARIANTS = CORRECTIONS | SOLVE | NETWORKS


def remembered(function, key):
    answers = {}
    return lambda *given, **named: (
        answers.get(found := key(*given, **named)) or answers.setdefault(found, function(*given, **named))
    )


@contextmanager
def changed(changes):
    """Patch those names of offrl. Those of the ``Estimator`` are properties."""
    with ExitStack() as stack:
        for target, value in changes.items():
            patched = property(lambda _, x=value: x) if ".Estimator." in target else value
            stack.enter_context(patch(f"offrl.{target}", patched))
        yield


def ablated(problem, number):
    data, rows = numbered_log(problem, "judged", number), []  # The word is the seed of the recorded logs.
    both, shared = candidates_for(problem, number, data), Estimator(data, gamma=problem.world.gamma)
    both = {role: replace(x, choose=remembered(x.choose, lambda log: log)) for role, x in both.items()}
    if model_based := shared.model_based:
        vars(model_based)["simulate"] = remembered(model_based.simulate, lambda policy, *_: policy.tobytes())
    shared.weigh = remembered(shared.weigh, lambda x, correcting: (x.tobytes(), correcting, name in SOLVE and name))
    for name, changes in VARIANTS.items():
        with changed(changes):
            vars(shared).pop("on_policy", None)
            estimator = Estimator(data, gamma=problem.world.gamma) if name in NETWORKS else shared
            for role, candidate in both.items():
                found = assess(estimator, candidate, tails=name.startswith(("as it is", "tails"))).to_json()
                rows.append(row(problem, number, role, found, 0) | {"variant": name})
    return rows


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--logs", type=int, default=4, help="for each problem")
    logs = parser.parse_args().logs
    quiet_on_one_thread()
    rows = collect(ablated, list(map(Problem, HALVES["choosing"])), logs)
    groups = {name: [each for each in rows if each["variant"] == name] for name in VARIANTS}
    widths = {
        name: np.array([np.ptp(x["gain_interval"]) for x in group if not x["thin"]]) for name, group in groups.items()
    }
    results = {}
    for name, group in groups.items():
        found = summary(group)
        results[name] = {
            key: found[key] for key in ("verdicts", "holds", "wrongly_better", "inconclusive", "tails_hold")
        }
        results[name]["width"] = round(float(np.exp(np.log(widths[name] / widths["as it is"] + 1e-9).mean())), 2)
    record(RESULTS / "estimator_ablation.json", {"variants": results}, named_table(results))


if __name__ == "__main__":
    main()
