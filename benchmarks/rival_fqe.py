"""d3rlpy's DiscreteFQE, at its defaults and gamma 1. ``evaluation.py`` runs this in d3rlpy's own environment.

It reads a log and tables of actions from an ``.npz`` file, and writes each table's value and CPU time as JSON.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch


def value(log: dict[str, np.ndarray], table: np.ndarray, steps: int) -> float:
    """The mean fitted value of the log's start states."""
    features, actions = torch.from_numpy(log["features"]), torch.from_numpy(table)

    def act(observations: torch.Tensor) -> torch.Tensor:
        return actions[(features.square().sum(1) - 2 * observations @ features.T).argmin(1)]

    size = int(log["num_actions"])
    data = d3rlpy.dataset.MDPDataset(
        *(log[name] for name in ("observations", "actions", "rewards", "terminals")),
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=size,
    )
    d3rlpy.seed(0)
    policy = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
    evaluator = d3rlpy.ope.DiscreteFQE(policy, d3rlpy.ope.FQEConfig(gamma=1.0), device="cpu:0")
    evaluator.create_impl(features.shape[1:], size)
    for _ in range(steps):
        evaluator.update(data.sample_transition_batch(evaluator.batch_size))
    starts = np.stack([episode.observations[0] for episode in data.episodes])
    return float(evaluator.predict_value(starts, act(torch.from_numpy(starts)).numpy()).mean())


def main() -> None:
    source, out, steps = sys.argv[1:]
    torch.set_num_threads(1)
    log, results = dict(np.load(source)), []
    for table in log["tables"]:
        began = time.process_time()
        results.append({"value": value(log, table, int(steps)), "cpu_seconds": time.process_time() - began})
    Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
