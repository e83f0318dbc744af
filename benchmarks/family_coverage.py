"""Does the verdict hold with trends, changes of practice, clusters, hidden state, drop-out, tiers or hidden causes?

    python -m benchmarks.family_coverage [--draws 30] [--purpose reporting|choosing] [--families NAME,NAME]

Each draw is evaluated at its usual size, about 6,000 rows, and at ten times that.
"""

import math
import time
from functools import partial

import numpy as np

import offrl
from benchmarks import CACHE, RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.coverage import holds
from benchmarks.harness.records import kept, named_table, record
from benchmarks.worlds.families import FAMILIES, Draw

SIZES = (1, 10)
FIRST_DRAW = 100  # Earlier ones of either purpose were looked at while the method was chosen.


def judged(family, name):
    draw, rows = Draw(family, name), []
    for size in SIZES:
        (log, options), began = draw.log(size), time.process_time()
        found = offrl.evaluate(None, data=log, policy_column="rule", **options)
        seconds, truth = time.process_time() - began, draw.truth(found["baseline_since"])
        tails = list(zip(found["tails"].values(), *truth["tails"], strict=True))
        row = {
            "family": family,
            "size": size,
            "gain_holds": holds(found["gain_interval"], truth["gain"]),
            "value_holds": holds(found["interval"], truth["value"]),
            "tails_hold": np.mean([holds(tail["interval"], own) for tail, own, _ in tails]),
            "tail_gains_hold": np.mean([holds(tail["gain_interval"], own - usual) for tail, own, usual in tails]),
            "no_gain": bool(truth["gain"] < 2 * truth["error"]),
            "seconds": seconds,
        }
        if family == "confounding":
            row["bound_holds"] = holds(widened(found, draw.hidden_strength), truth["gain"])
        rows.append(row | {key: found[key] for key in ("verdict", "recommendation")})
    return rows


def widened(found, strength):
    """The gain's interval, with the bound for a hidden factor that strong. At ``robustness``, the bound is the gain."""
    own = found["robustness"]
    bound = abs(found["gain"]) * strength / own * math.sqrt((1 - own) / (1 - strength))
    return found["gain_interval"][0] - bound, found["gain_interval"][1] + bound


def summary(rows):
    keys = [key for key in rows[0] if "hold" in key or key == "seconds"]
    level, ahead = ([row["verdict"] == "better" for row in rows if row["no_gain"] == x] for x in (True, False))
    return {
        "logs": len(rows),
        **{key: round(float(np.mean([row[key] for row in rows])), 3) for key in keys},
        "no_gain": len(level),
        "wrongly_better": sum(level),
        "gains_found": round(float(np.mean(ahead)), 3) if ahead else None,
        "launched": sum(row["recommendation"] == "launch" for row in rows),
    }


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--draws", type=int, default=30, help="for each family")
    parser.add_argument("--purpose", choices=["reporting", "choosing"], default="reporting")
    parser.add_argument("--families", type=lambda names: names.split(","), help="some of them, with no record kept")
    options = parser.parse_args()
    quiet_on_one_thread()
    names = [f"{options.purpose} {FIRST_DRAW + x}" for x in range(options.draws)]
    families = options.families or FAMILIES
    rows = [
        row
        for name in names
        for family in families
        for row in kept(CACHE / "families" / family / name, partial(judged, family, name))
    ]
    groups = {"all but confounding": [row for row in rows if row["family"] != "confounding"]}
    groups |= {
        f"{x} {size}x": [row for row in rows if (row["family"], row["size"]) == (x, size)]
        for x in families
        for size in SIZES
    }
    groups = {name: summary(group) for name, group in groups.items() if group}
    if options.families or options.purpose == "choosing":
        print(named_table(groups))
    else:
        record(RESULTS / "family_coverage.json", {"groups": groups}, named_table(groups))


if __name__ == "__main__":
    main()
