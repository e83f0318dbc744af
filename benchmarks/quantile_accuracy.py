"""How near are the quantiles that a bare ``offrl train`` forecasts to its policy's true returns?

python -m benchmarks.quantile_accuracy [--logs 1] [--problems NAME,NAME]
"""

import numpy as np
import torch

from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.coverage import collect, tuned
from benchmarks.harness.records import named_table, record
from benchmarks.worlds.problems import HALVES
from benchmarks.worlds.tasks import any_problem
from offrl.online.calibration import TIE
from offrl.policy.advice import range_ends

PROBLEMS = (*HALVES["reporting"], "catch", "forage", "swing", "acrobot", "subscriptions", "stock", "ridge")
KEYS = ("error", "inside", "with_ties")
LEVELS = (np.arange(1_000) + 0.5) / 1_000


def accuracy(problem, policy):
    """From the start states, in the behaviour policy's spreads.

    The error is Wasserstein-1 from their pooled quantiles to the true returns. Then come the shares of the returns that
    lie inside each episode's own 80% range, without those that tie with its ends and with them.
    """
    world, spread = problem.world, problem.behavior_truth(thin=False)["spread"]
    returns, steps = np.zeros(world.trials), 1_000 if world.gamma == 1 else round(7 / (1 - world.gamma))
    for step, (episode, seen, action, reward, *_) in enumerate(
        problem.play(problem.acting(policy), (0, 0), world.trials, steps, problem.rng())
    ):
        returns[episode] += world.gamma**step * reward
        if not step:
            forecast = policy.quantiles(seen)[episode, action]
    own = policy.readout.recalibration
    errors = torch.full((len(forecast),), policy.architecture.scale * float(own.errors[0]) if own else 0)
    low, high = range_ends(torch.from_numpy(forecast), (0.1, 0.9), errors).numpy().T
    inside = (np.mean((low - x <= returns) & (returns <= high + x)) for x in (-TIE * spread, TIE * spread))
    error = np.abs(np.quantile(forecast, LEVELS) - np.quantile(returns, LEVELS)).mean() / spread
    return dict(zip(KEYS, map(float, (error, *inside)), strict=True))


def quantiles(problem, number):
    return [{"problem": problem.name} | accuracy(problem, tuned(problem, number)[0])]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--logs", type=int, default=1, help="for each problem")
    parser.add_argument("--problems", type=lambda names: names.split(","), help="some of them, with no record kept")
    options = parser.parse_args()
    quiet_on_one_thread()
    names = options.problems or PROBLEMS
    rows = collect(quantiles, list(map(any_problem, names)), options.logs)
    groups = {name: [x for x in rows if name in ("all", x["problem"])] for name in ("all", *names)}
    medians = {name: {k: round(float(np.median([x[k] for x in own])), 2) for k in KEYS} for name, own in groups.items()}
    if options.problems:
        print(named_table(medians))
    else:
        record(RESULTS / "quantile_accuracy.json", {"groups": medians}, named_table(medians))


if __name__ == "__main__":
    main()
