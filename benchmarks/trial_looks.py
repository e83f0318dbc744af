"""How often does a trial give a verdict, if it is looked at every week for 20 weeks?

python -m benchmarks.trial_looks [--trials 200]
"""

import numpy as np
import pandas as pd

import offrl
from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.records import record_rows

WEEKS, JOINING, SHARE = 20, 100, 0.2
FIELD = {"episode": "customer", "time": "week", "reward": "paid"}


def trial(kind, effect, rng):
    """Customers have a level of their own. They join each week or all at once, and pay steadily or seldom."""
    start = np.repeat(np.arange(WEEKS), JOINING) * (kind != "one cohort")
    treated, level = rng.random(len(start)) < SHARE, rng.normal(size=len(start))
    who, week = np.nonzero(np.arange(WEEKS) >= start[:, None])
    paid = level[who] + effect * treated[who] + 2 * rng.normal(size=len(who))
    paid = (paid > 5) * rng.lognormal(size=len(who)) if kind == "rare large sales" else paid
    return pd.DataFrame(
        {"customer": who, "week": week, "arm": np.where(treated[who], "policy", "control"), "paid": paid}
    )


def row(kind, effect, trials):
    def decided(log):
        looks = (offrl.evaluate(None, data=log[log.week <= x], arm="arm", field=FIELD, gamma=1) for x in range(WEEKS))
        return any(found["verdict"] != "inconclusive" for found in looks)

    verdicts = sum(decided(trial(kind, effect, np.random.default_rng([seed, 1]))) for seed in range(trials))
    return {"customers": kind, "effect": effect, "trials": trials, "with_a_verdict": verdicts}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    quiet_on_one_thread()
    cases = [(kind, 0.0, trials) for kind in ("joining weekly", "one cohort", "rare large sales")]
    record_rows(RESULTS / "trial_looks.json", (row(*case) for case in [*cases, ("joining weekly", 0.3, trials // 4)]))


if __name__ == "__main__":
    main()
