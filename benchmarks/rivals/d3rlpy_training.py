"""Train d3rlpy on FOLDER/log.npz, and write a TorchScript policy for each setting. It runs in d3rlpy's environment."""

import sys
from pathlib import Path

import d3rlpy
import numpy as np
import torch

STEPS = 2_000
# Its defaults suit far longer runs: its target network would not move in one of these.
SHORT_RUN = {"learning_rate": 1e-3, "target_update_interval": 40, "batch_size": 128}
SETTINGS = {
    "cql": [(d3rlpy.algos.DiscreteCQLConfig, {"alpha": alpha}) for alpha in (0.01, 0.1, 1.0)],
    "bcq": [(d3rlpy.algos.DiscreteBCQConfig, {"action_flexibility": share}) for share in (0.05, 0.3, 0.7)],
}


def main() -> None:
    name, folder, gamma, seed = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4])
    torch.set_num_threads(1)
    log = dict(np.load(folder / "log.npz"))
    data = d3rlpy.dataset.MDPDataset(**log, action_space=d3rlpy.ActionSpace.DISCRETE)
    encoder = d3rlpy.models.VectorEncoderFactory([64, 64])
    if log["observations"].ndim == 4:  # Its default filters are larger than these frames.
        encoder = d3rlpy.models.PixelEncoderFactory(filters=[(16, 3, 1)], feature_size=128)
    for index, (config, setting) in enumerate(SETTINGS[name]):
        d3rlpy.seed(seed)
        algo = config(gamma=gamma, encoder_factory=encoder, **SHORT_RUN, **setting).create(device="cpu:0")
        quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
        algo.fit(data, n_steps=STEPS, n_steps_per_epoch=STEPS, **quiet)
        algo.save_policy(str(folder / f"{index}.pt"))


if __name__ == "__main__":
    main()
