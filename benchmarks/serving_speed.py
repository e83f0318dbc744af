"""How long does one decision take, and a file of a million?

python -m benchmarks.serving_speed [--rows 1000000]
"""

import tempfile
import time
from pathlib import Path

import pandas as pd

import offrl
from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread, run_offrl
from benchmarks.harness.records import named_table, record
from benchmarks.harness.timing import interleave
from benchmarks.worlds.subscriptions import FIELDS, business

CALLS = 200


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    quiet_on_one_thread()
    log = business.export(seed=0)
    with tempfile.TemporaryDirectory() as folder:
        run, table = Path(folder, "run"), Path(folder, "rows.csv")
        policy = offrl.train(log, run, field=FIELDS, advantage="sparse", hidden=(64, 64), steps=200, folds=0)
        features = log[list(policy.feature_names)]
        pd.concat([features] * (rows // len(log) + 1))[:rows].to_csv(table, index=False)
        seconds = run_offrl("predict", run, "--dataset", table, "--out", Path(folder, "out.csv"))[1]

    def milliseconds(cases):
        began = time.process_time()
        for case in cases:
            policy.decide(case)
        return 1e3 * (time.process_time() - began) / len(cases)

    forms = {
        "a frame of one row": [features[x : x + 1] for x in range(CALLS)],
        "a dict": features[:CALLS].to_dict("records"),
    }
    times = interleave({name: lambda x=x: milliseconds(x) for name, x in forms.items()}, 5)
    groups = {name: {"milliseconds": x["median"]} for name, x in times.items()} | {
        f"{rows:,} rows": {"seconds": seconds}
    }
    record(RESULTS / "serving_speed.json", {"groups": groups}, named_table(groups))


if __name__ == "__main__":
    main()
