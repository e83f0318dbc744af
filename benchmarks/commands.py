"""The bare ``offrl train`` as a user runs it, from this tree or from the last release."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from harness import ROOT, importing_from

from offrl.data.writing import write_dataset


def timed_train(tree, data, out, gamma, seed, *more, encode=np.asarray):
    """The command's CPU seconds, from start to exit. The release gets a flat file, of ``encode``d observations."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.h5"
        write_dataset(data, log) if tree == ROOT else write_flat(data, log, encode)
        flags = ["--dataset", log, "--out", out, "--gamma", str(gamma), "--seed", str(seed), *more]
        before = os.times()
        arguments = [sys.executable, "-m", "offrl", "train", *flags, "--threads", "1", "--device", "cpu"]
        subprocess.run(arguments, env=importing_from(tree), check=True, capture_output=True)
        return round(sum(os.times()[2:4]) - sum(before[2:4]), 1)


def write_flat(data, path, encode):
    store, (seen,) = data.store, data.store.observations.values()
    with h5py.File(path, "w") as file:
        file["observations"] = encode(seen[store.rows])
        file["next_observations"] = encode(seen[store.rows + ~store.terminated])
        file["actions"], file["rewards"], file["terminals"] = store.actions, store.rewards, store.terminated
        file["timeouts"] = np.isin(np.arange(len(data)), store.offsets[1:] - 1) & ~store.terminated
