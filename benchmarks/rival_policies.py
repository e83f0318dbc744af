"""Train d3rlpy, then act. ``quality.py`` runs this in d3rlpy's own environment.

It prints the CPU seconds of training, then answers each line of observations with their actions.
"""

import json
import os
import sys
import time

import h5py
import numpy as np
import torch


def channels_first(observations: np.ndarray) -> np.ndarray:
    return np.moveaxis(observations, -1, 1) if observations.ndim == 4 else observations


def main() -> None:
    name, path, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # d3rlpy logs to standard output.
    import d3rlpy

    torch.set_num_threads(options["threads"])
    d3rlpy.seed(options["seed"])
    with h5py.File(path) as file:
        observations, *columns = (file[key][:] for key in ("observations", "actions", "rewards", "terminals"))
    shape = observations.shape[1:]
    data = d3rlpy.dataset.MDPDataset(channels_first(observations.astype("f4")), *columns)
    settings = {key: value for key, value in options.items() if key not in ("steps", "seed", "threads", "device")}
    if len(shape) == 3:  # Its default filters are larger than a MinAtar frame.
        settings["encoder_factory"] = d3rlpy.models.PixelEncoderFactory(filters=[(16, 3, 1)], feature_size=128)
    if name == "d3rlpy-bcq":
        config = d3rlpy.algos.DiscreteBCQConfig(**settings)
    else:
        config = d3rlpy.algos.DiscreteCQLConfig(q_func_factory=d3rlpy.models.QRQFunctionFactory(), **settings)
    algo, began = config.create(device="cpu:0"), time.process_time()
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algo.fit(data, n_steps=options["steps"], n_steps_per_epoch=options["steps"], **quiet)
    print(time.process_time() - began, file=answers)
    for line in sys.stdin:
        batch = np.frombuffer(bytes.fromhex(line), "f4").reshape(-1, *shape)
        print(json.dumps(algo.predict(channels_first(batch).copy()).tolist()), file=answers)


if __name__ == "__main__":
    main()
