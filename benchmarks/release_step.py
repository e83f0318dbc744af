"""The last release's step on one workload. ``train_step.py`` runs this on that release's source.

It answers each line on standard input, a number of updates, with the seconds that they took.
"""

import json
import sys

import torch
from workloads import WORKLOADS, clock

import offrl
from offrl.training.config import Config
from offrl.training.defaults import resolve
from offrl.training.learner import Learner
from offrl.training.planning import plan_network
from offrl.training.world import World


def main() -> None:
    name, workload, threads, kind = sys.argv[1:]
    now = clock(kind)
    torch.set_num_threads(int(threads))
    data, world = offrl.Dataset.from_arrays(**WORKLOADS[workload].log()), World(torch.device("cpu"))
    config = resolve(Config(**WORKLOADS[workload].options(), compile="compiled" in name), data, world)
    torch.manual_seed(0)
    step = Learner(config, plan_network(config, data), data.store, world).step()
    if step.compiled != config.compile:
        raise SystemExit("The release's step could not be compiled.")
    for _ in range(5):
        step()
    print(json.dumps(step.totals.tolist()), flush=True)
    for line in sys.stdin:
        began = now()
        for _ in range(int(line)):
            step()
        print(now() - began, flush=True)


if __name__ == "__main__":
    main()
