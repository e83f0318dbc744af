"""Check the estimates from logs against exact values: on small MDPs, and on sepsis beside d3rlpy.

python benchmarks/evaluation.py [--repeats 8] [--sepsis-logs 20] [--rival-steps 10000]
"""

import argparse
import json
import os
import tempfile
from itertools import product
from pathlib import Path

import sepsis_estimates
import verdicts
from harness import RESULTS, record, table
from mdps import KINDS, MDPS


def small_mdps(folder: Path, repeats: int) -> dict:
    """Shares over all the logs, and over those of each case, MDP, kind of observation and kind of logger."""
    rows = []
    for name, kind in product(MDPS, KINDS):
        rows += verdicts.trials(name, kind, verdicts.policies(name, kind, folder), repeats)
    groups = {"all": rows}
    for aspect in ("case", "mdp", "observations", "probabilities"):
        for row in rows:
            groups.setdefault(f"{aspect}: {row[aspect]}", []).append(row)
    return {name: verdicts.summary(group) for name, group in groups.items()}


def text(results: dict) -> str:
    def rows(named: dict) -> str:
        keys = list(dict.fromkeys(key for row in named.values() for key in row))
        cells = [[name, *("" if row.get(key) is None else row[key] for key in keys)] for name, row in named.items()]
        return table(["", *keys], cells)

    sepsis = results["sepsis"]
    parts = results["small_mdps"], sepsis["policies"], sepsis["accuracy"], {"offrl eval": sepsis["command"]}
    return "\n\n".join(map(rows, parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=8, help="logs for each of the 75 settings")
    parser.add_argument("--sepsis-logs", type=int, default=20)
    parser.add_argument("--rival-steps", type=int, default=10_000, help="d3rlpy's updates; 0 leaves it out")
    parser.add_argument("--out", type=Path, default=RESULTS / "evaluation.json")
    options, began = parser.parse_args(), os.times()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        judged = sepsis_estimates.policies(folder)
        sepsis = sepsis_estimates.compare(judged, folder, logs=options.sepsis_logs, rival_steps=options.rival_steps)
        sepsis["command"] = sepsis_estimates.through_the_command(folder)
        results = {"small_mdps": small_mdps(folder, options.repeats), "sepsis": sepsis}
    results |= {"seconds": os.times().elapsed - began.elapsed, "cpu_seconds": sum(os.times()[:4]) - sum(began[:4])}
    results = json.loads(json.dumps(results), parse_float=lambda number: round(float(number), 4))
    record(options.out, results, text(results))


if __name__ == "__main__":
    main()
