"""How near are the quantiles that a bare ``offrl train`` forecasts to its policy's true returns?

python -m benchmarks.quantile_accuracy [--logs 1] [--problems NAME,NAME]
"""

import numpy as np

from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.coverage import collect, tuned
from benchmarks.harness.records import named_table, record
from benchmarks.worlds.problems import HALVES
from benchmarks.worlds.tasks import any_problem

PROBLEMS = (*HALVES["reporting"], "catch", "forage", "swing", "acrobot", "subscriptions", "stock", "ridge")
LEVELS = (np.arange(1_000) + 0.5) / 1_000


def quantile_error(problem, policy):
    """Wasserstein-1 from the start states' pooled quantiles to the true returns, in the behaviour policy's spreads."""
    returns, rng = problem.returns(problem.acting(policy)), problem.rng("starts")
    seen = problem.world.observe(problem.world.start(500, rng), rng)
    forecast = policy.quantiles(seen)[np.arange(len(seen)), policy.predict(seen)]
    distance = np.abs(np.quantile(forecast, LEVELS) - np.quantile(returns, LEVELS)).mean()
    return float(distance / problem.behavior_truth(thin=False)["spread"])


def quantiles(problem, number):
    return [{"problem": problem.name, "error": quantile_error(problem, tuned(problem, number)[0])}]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--logs", type=int, default=1, help="for each problem")
    parser.add_argument("--problems", type=lambda names: names.split(","), help="some of them, with no record kept")
    options = parser.parse_args()
    quiet_on_one_thread()
    names = options.problems or PROBLEMS
    rows = collect(quantiles, list(map(any_problem, names)), options.logs)
    errors = {name: [x["error"] for x in rows if name in ("all", x["problem"])] for name in ("all", *names)}
    medians = {name: {"tuned": round(float(np.median(each)), 2)} for name, each in errors.items()}
    if options.problems:
        print(named_table(medians))
    else:
        record(RESULTS / "quantile_accuracy.json", {"groups": medians}, named_table(medians))


if __name__ == "__main__":
    main()
