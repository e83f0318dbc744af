"""What is each part of the estimator worth, on the problems and draws that chose them?

python -m benchmarks.estimator_ablation [--logs 6]
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.coverage import candidates_for, case, holds, numbered_log
from benchmarks.harness.records import named_table, record
from benchmarks.worlds import therapy
from benchmarks.worlds.families import Draw
from benchmarks.worlds.problems import HALVES, Problem
from offrl.data.loading import read_dataset
from offrl.data.options import ReadOptions
from offrl.evaluation.rules import from_column
from offrl.ope import Estimator, assess
from offrl.ope.solver import solve

VARIANTS = {
    "as it is": {},
    "no forecast": {"estimator.solve": lambda log, basis, ratios, _: solve(log, basis, ratios)},
    "no past in the state": {},
    "no test by carried weights": {"weights.tested": lambda log, ratios, weights, errors: (weights, 0)},
    "no bound for misplaced weights": {"weights.Weights._misplaced": 0},
    "no bound for the rest of the past": {"estimator.Estimator._coarser": None},
    "no bound for unsupported steps": {"weights.span": lambda *_: 0.0},
    "no unseen variance": {"weights.Weights._unseen": lambda *_: 0.0},
}


@contextmanager
def changed(changes):
    with ExitStack() as stack:
        for target, value in changes.items():
            stack.enter_context(patch(f"offrl.ope.{target}", value))
        yield


def cases(logs):
    """Each a log, its discount, and policies with their true gains."""
    for problem in map(Problem, HALVES["choosing"]):
        for number in range(logs):
            data, usual = numbered_log(problem, "judged", number), problem.behavior_truth(case(number)[0]["thin"])
            both = candidates_for(problem, number, data).items()
            yield data, problem.world.gamma, [(x, problem.truth[role]["value"] - usual["value"]) for role, x in both]
    for draw in (Draw(family, f"choosing {x}") for family in ("memory", "history") for x in range(2 * logs)):
        log, options = draw.log()
        yield ruled(log, options.pop("gamma"), draw.truth()["gain"], **options)
    gain = therapy.truth(therapy.likeliest).mean() - therapy.truth().mean()
    field = {"episode": "patient", "step": "visit", "action": "drug", "observation": therapy.SIGNS}
    for log in (therapy.trial(3000, seed=seed) for seed in range(logs)):
        yield ruled(log.assign(rule=therapy.likeliest(log)), 1.0, gain, field=field, episode_end="terminated")


def ruled(log, gamma, gain, **options):
    data = read_dataset(log, ReadOptions(**options), keep=["rule"])
    return data, gamma, [(from_column(data, "rule"), gain)]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--logs", type=int, default=6, help="for each problem")
    logs, found = parser.parse_args().logs, {name: [] for name in VARIANTS}
    quiet_on_one_thread()
    for data, gamma, policies in cases(logs):
        estimator = Estimator(data, gamma=gamma)
        for name, changes in VARIANTS.items():
            state = estimator.state
            own = estimator._copy(state=(state.present or state) if "no past" in name else state)
            with changed(changes):
                found[name] += [(assess(own, candidate, tails=False), truth) for candidate, truth in policies]
    widths = {name: np.array([np.ptp(x.gain_interval) + 1e-9 for x, _ in each]) for name, each in found.items()}
    results = {
        name: {
            "verdicts": len(each),
            "misses": sum(not holds(x.gain_interval, truth) for x, truth in each),
            "width": round(float(np.exp(np.log(widths[name] / widths["as it is"]).mean())), 2),
        }
        for name, each in found.items()
    }
    record(RESULTS / "estimator_ablation.json", {"variants": results}, named_table(results))


if __name__ == "__main__":
    main()
