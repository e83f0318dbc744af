"""What do elapsed time, history, a capacity and a budget earn, on problems whose truth is known?

    python -m benchmarks.events PART [--logs N] [--first N]

debts: collections with gaps of 1 to 60 days and calls that tire, with and without a capacity of calls or of letters.
therapy: a trial in which a failed drug says much about the hidden condition.
budgets: drawn problems with a --limit that binds, beside the same run without one, and with exploring.
"""

import tempfile
from functools import partial

import numpy as np
import pandas as pd

import offrl
from benchmarks import CACHE, RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread, run_offrl
from benchmarks.harness.coverage import holds
from benchmarks.harness.records import kept, named_table, record
from benchmarks.worlds import therapy
from benchmarks.worlds.budgets import Budgeted
from benchmarks.worlds.world import recipe

debts = recipe("debts")
FIRST = 100  # Earlier logs were looked at while the methods were chosen.


def trained(log, **options):
    """The policy, and the folder that must outlive it."""
    folder = tempfile.TemporaryDirectory()
    return offrl.train(log, folder.name, threads=1, **options), folder


def collections(seed):
    log = debts.make_log(seed=seed, heed=0)
    policy, _folder = trained(log, field=debts.FIELDS, gamma=debts.DAILY, per="day", history=3)
    found, usual = offrl.evaluate(policy, data=log), debts.true_value(debts.practice("new"), heed=0)
    free = debts.play(partial(decided, policy, None), heed=0)
    value = debts.worth(free)
    row = {
        "free": value,
        "today": usual,
        "value_holds": holds(found["interval"], value),
        "gain_holds": holds(found["gain_interval"], value - usual),
        "width": float(np.ptp(found["gain_interval"])),
    }
    for action in "CALL", "LETTER":
        row |= {f"{action.lower()}s {key}": x for key, x in rationed(policy, log, free, action, usual).items()}
    return row


def rationed(policy, log, free, action, usual):
    """Under a capacity of half of what the policy gives out on a usual day when it is ``free``."""
    scarce, busy = f"treatment == '{action}'", free[free["_day"].between(200, debts.PLACING, "neither")]
    most = round((busy.treatment == action).groupby(busy["_day"]).sum().mean() / 2)
    ranked = debts.play(partial(decided, policy, {scarce: most}), heed=0)
    given = ranked.treatment == action
    found = offrl.evaluate(policy, data=log, capacity={scarce: float(given.mean())})
    return {
        "capacity": most,
        "most": int(given.groupby(ranked["_day"]).sum().max()),
        "ranked": debts.worth(ranked),
        "random": debts.worth(debts.play(partial(at_random, policy, scarce, most), heed=0)),
        "gain_holds": holds(found["gain_interval"], debts.worth(ranked) - usual),
    }


def decided(policy, capacity, today, earlier):
    return policy.decide(today, history=earlier, capacity=capacity).treatment


def at_random(policy, scarce, most, today, earlier):
    """The scarce action goes to any of those who would get it, and the others get their best other action."""
    wanted, other = (decided(policy, x, today, earlier).to_numpy() for x in (None, {scarce: 0}))
    lucky = np.random.default_rng(len(today)).permutation(np.flatnonzero(wanted != other))[:most]
    return np.where(np.isin(np.arange(len(today)), lucky), wanted, other)


def treatment(seed):
    log = therapy.trial(20_000, seed=seed)
    options = {
        "field": {"episode": "patient", "step": "visit", "action": "drug"},
        "episode_end": "terminated",
        "gamma": 1,
    }
    (plain, _a), (looking, _b) = (trained(log, history=x, **options) for x in (None, 5))
    without, seeing = (
        float(therapy.truth(lambda today, earlier, x=x: x.decide(today, history=earlier).drug).mean())
        for x in (plain, looking)
    )
    advice, found = plain.run.tuning["history"] or {}, offrl.evaluate(looking, data=log)
    return {
        "without": without,
        "with_history": seeing,
        "advised_gain": advice.get("gain", 0.0),
        "advice_holds": bool(advice) and holds(advice["interval"], seeing - without),
        "value_holds": holds(found["interval"], seeing),
    }


def budget(seed):
    world = Budgeted(f"budget {seed}")
    log, field = world.log()
    with tempfile.TemporaryDirectory() as folder:
        log.to_parquet(path := f"{folder}/log.parquet")
        flags = ["train", "--dataset", path, "--gamma", world.gamma, "--threads", 1]
        flags += ["--field", f"observation={','.join(field['observation'])}"]
        free = run_offrl(*flags, "--out", f"{folder}/free")[1]
        seconds = run_offrl(*flags, "--out", f"{folder}/run", "--limit", f"cost <= {world.bound}")[1]
        policy = offrl.load_policy(f"{folder}/run")
    (value, cost), nothing = (
        world.truth(lambda x: policy.decide(x).action),
        world.truth(lambda x: np.zeros(len(x), int)),
    )
    try:
        explored = world.truth(lambda x: policy.decide(x, explore=0.1, seed=0).action)[1] / world.bound
    except offrl.ConfigError:  # Exploring alone would break the limit.
        explored = 0.0
    return {
        "gain_taken": (value - nothing[0]) / (world.best(world.bound)[0] - world.best(0)[0]),
        "spent": cost / world.bound,
        "over_by_5_percent": cost > 1.05 * world.bound,
        "spent_exploring": explored,
        "time_ratio": seconds / free,
    }


PARTS = {"debts": (collections, 5), "therapy": (treatment, 1), "budgets": (budget, 20)}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--logs", type=int)
    parser.add_argument("--first", type=int, default=FIRST, help="with any other first log, no record is kept")
    options = parser.parse_args()
    quiet_on_one_thread()
    measure, logs = PARTS[options.part]
    seeds = range(options.first, options.first + (options.logs or logs))
    rows = {str(x): kept(CACHE / "events" / f"{options.part} {x}", partial(measure, x)) for x in seeds}
    rows["mean"] = pd.DataFrame(rows.values()).mean().to_dict()
    rows = {name: {key: round(float(x), 3) for key, x in row.items()} for name, row in rows.items()}
    if options.first == FIRST:
        record(RESULTS / f"events_{options.part}.json", {"logs": rows}, named_table(rows))
    else:
        print(named_table(rows))


if __name__ == "__main__":
    main()
