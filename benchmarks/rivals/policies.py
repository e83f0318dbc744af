"""LightGBM and d3rlpy, given the same log and careful preprocessing. Each gives one policy for each setting."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.rivals.environment import start_rival
from offrl.training.architecture import returns_to_go

ITERATIONS = 15
TREES = {"objective": "l2", "num_leaves": 15, "learning_rate": 0.15, "min_data_in_leaf": 50, "num_threads": 1}


def encoder(data):
    """From raw observations to standardised numbers, with one column for each category and for each kind of gap."""
    (leaf,), (logged,) = data.schema.leaves, data.store.observations.values()

    def numbers(seen):
        if leaf.states:
            return np.eye(leaf.states + 1, dtype=np.float32)[np.minimum(seen, leaf.states)]
        if not leaf.is_mixed:
            return np.moveaxis(seen, -1, 1).astype(np.float32)
        columns = []
        for feature, column in zip(leaf.features, seen.T, strict=True):
            levels = [column == level for level in range(len(feature.levels))]
            columns += levels or [column, np.isnan(column)]
        return np.column_stack(columns).astype(np.float32)

    if leaf.states or len(leaf.shape) > 1:
        return numbers
    middle, spread = np.nanmean(numbers(logged), 0), np.nanstd(numbers(logged), 0) + 1e-6
    return lambda seen: np.nan_to_num((numbers(seen) - middle) / spread)


def fitted_q(data, gamma, seed):
    """Fitted Q iteration with LightGBM. It starts from the logged returns, so that few iterations reach far."""
    import lightgbm

    store, encode, actions = data.store, encoder(data), np.arange(data.num_actions)
    (seen,) = store.observations.values()
    unique, following = np.unique(seen[np.where(store.terminated, 0, store.rows + 1)], axis=0, return_inverse=True)

    def inputs(observations, taken):
        return np.column_stack([encode(observations).reshape(len(observations), -1), taken])

    def values(observations):
        rows, columns = inputs(observations, np.zeros(len(observations))), []
        for action in actions:
            rows[:, -1] = action
            columns.append(model.predict(rows, num_threads=1))
        return np.column_stack(columns)

    logged, settings = inputs(seen[store.rows], store.actions), TREES | {"seed": seed, "verbose": -1}
    table = lightgbm.Dataset(logged, returns_to_go(store, gamma), categorical_feature=[logged.shape[1] - 1])
    model = lightgbm.train(settings, table, 40)
    for _ in range(ITERATIONS * (not store.terminated.all())):
        table.set_label(store.rewards + gamma * ~store.terminated * values(unique).max(1)[following.ravel()])
        model = lightgbm.train(settings, table, 40)
    return [lambda observations: values(observations).argmax(1)]


def d3rlpy(name, data, gamma, seed):
    store, encode, (seen,) = data.store, encoder(data), data.store.observations.values()
    last = np.isin(np.arange(len(data)), store.offsets[1:] - 1)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            Path(folder) / "log.npz",
            observations=encode(seen[store.rows]),
            actions=store.actions,
            rewards=store.rewards / returns_to_go(store, gamma).std(),
            terminals=store.terminated,
            timeouts=last & ~store.terminated,
        )
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if start_rival("d3rlpy_training", name, folder, gamma, seed, **quiet).wait():
            raise RuntimeError(f"d3rlpy's {name} failed.")
        scripts = [torch.jit.load(path) for path in sorted(Path(folder).glob("*.pt"))]
    return [lambda seen, script=script: script(torch.from_numpy(encode(seen))).numpy() for script in scripts]
