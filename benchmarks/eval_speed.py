"""How much CPU time does a bare ``offrl eval`` take, by the number of rows of the business table?

python -m benchmarks.eval_speed
"""

import json
import tempfile
from pathlib import Path

import offrl
from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread, run_offrl
from benchmarks.harness.records import record_rows
from benchmarks.worlds.subscriptions import READING, exports

JOINING = (120, 480, 1_440)  # New customers a month.


def timed_eval(joining):
    log, _ = exports(0, joining=joining)
    with tempfile.TemporaryDirectory() as folder:
        log.to_csv(path := Path(folder, "log.csv"), index=False)
        offrl.train(path, run := Path(folder, "run"), steps=200, **READING)
        printed, seconds = run_offrl("eval", run, "--json")
    return {"rows": len(log), "episodes": json.loads(printed)["episodes"], "cpu_seconds": seconds}


def main():
    parser_for(__doc__).parse_args()
    quiet_on_one_thread()
    record_rows(RESULTS / "eval_speed.json", map(timed_eval, JOINING))


if __name__ == "__main__":
    main()
