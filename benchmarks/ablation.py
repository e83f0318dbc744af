"""What each part and constant of the judge is worth, on the half of the problems that chose them.

python benchmarks/ablation.py [--logs 4]
"""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from harness import RESULTS, record
from problems import HALVES
from verdicts import candidates_for, case, kept, row, summary, text

from offrl.ope import Estimator, assess

HOME = "offrl.ope"
# These change only what is made of the solve, so they share it.
HEARING = {
    "as it is": {},
    "no room for extrapolating": {"judge.MISPLACED": 0},
    "3 visits misplaced for each negative one, not 6": {"judge.MISPLACED": 3},
    "12 visits misplaced": {"judge.MISPLACED": 12},
    "no simulator": {"judge.Judge.simulable": False, "judge.Judge.witness": None},
    "the simulator foresees nothing": {"hearing._explained": lambda *_: 0.0},
    "simulator never relied on": {"hearing.EXTRAPOLATING": 1e9},
    "simulator relied on from 3%, not 10%": {"hearing.EXTRAPOLATING": 0.03},
    "no check by longer stretches": {"weighting.DISAGREEMENT": 1e9},
    "stretches of up to 4 steps, not 32, on 30 episodes, not 10": {
        "weighting.DEPTHS": (1, 2, 4),
        "weighting.FEWEST_WITNESSES": 30,
    },
    "no room for unsupported steps or drift": {"judge.span": lambda *_: 0.0, "hearing.span": lambda *_: 0.0},
    "no unseen variance": {"judge._unseen": lambda *_: 0.0},
    "noise and bias added": {"intervals._reach": lambda margin, bias, _: margin + bias},
    "thin support withholds no verdict": {"verdict.MOST_UNSUPPORTED": 9, "verdict.MOST_NEVER_LOGGED": 1e9},
    "tails from 8 bins and 6 resamples, not 64 and 16": {"tails.BINS": 8, "tails.RESAMPLES": 6},
}
# These share the networks.
SOLVING = {
    "2 neighbours, not 8, among a quarter of the steps": {
        "misfit.NEIGHBOURS": 2,
        "misfit.ASKED": 500,
        "misfit.SEARCHED": 2_500,
    },
    "penalty 0.1, not 1": {"judge.FIRM": 0.1},
    "penalty 10, not 1": {"judge.FIRM": 10.0},
    "penalty without a forecast 1, not 0.03": {"judge.LOOSE": 1.0},
    "ratios not truncated": {"chances.TRUNCATION": 2.0},
}
LEARNING = {
    "networks half as wide, with a third of the updates and walks": {
        **dict.fromkeys(("basis.WIDTH", "chances.WIDTH", "witness.WIDTH"), 32),
        **dict.fromkeys(("basis.UPDATES", "chances.UPDATES"), 333),
        **{"simulator.WIDTH": 48, "simulator.UPDATES": 833, "witness.UPDATES": 133},
        **{"witness.WALKS": 85, "witness.DRAWS": 1},
    },
    "no tables, and the log's border at 99%, not 99.9%": {
        "judge.TABLE_ENTRIES": 0,
        "judge.SINGLETONS": -1,
        "witness.FAMILIAR": 0.99,
    },
}
VARIANTS = HEARING | SOLVING | LEARNING


def remembered(function, key):
    said = {}
    return lambda *given, **named: (
        said.get(found := key(*given, **named)) or said.setdefault(found, function(*given, **named))
    )


def varied(problem, number):
    data, rows = problem.log(f"judged {number}", **case(number)[0]), []
    both, shared = candidates_for(problem, number, data), Estimator(data, gamma=problem.world.gamma)
    both = {role: replace(x, choose=remembered(x.choose, lambda points: points)) for role, x in both.items()}
    if model_based := shared.model_based:
        vars(model_based)["testify"] = remembered(model_based.simulate, lambda chances, *_: chances.tobytes())
    shared.weigh = remembered(shared.weigh, lambda x, correcting: (x.tobytes(), correcting, name in SOLVING and name))
    for name, changes in VARIANTS.items():
        with ExitStack() as stack:
            for target, value in changes.items():
                stack.enter_context(
                    patch(f"{HOME}.{target}", property(lambda _, x=value: x) if "Judge." in target else value)
                )
            vars(shared).pop("on_policy", None)
            estimator = Estimator(data, gamma=problem.world.gamma) if name in LEARNING else shared
            for role, candidate in both.items():
                found = assess(estimator, candidate, tails=name.startswith(("as it is", "tails"))).to_json()
                rows.append(row(problem, number, role, found, 0) | {"variant": name})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=4, help="for each problem")
    torch.set_num_threads(1)
    rows = kept("ablation", list(HALVES["choosing"]), parser.parse_args().logs, varied)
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
    record(RESULTS / "verdicts_ablation.json", {"variants": results}, text(results))


if __name__ == "__main__":
    main()
