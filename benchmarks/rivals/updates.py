"""One rival on one workload. ``step_speed.py`` runs this in the rival's own environment.

It answers each line on standard input, a number of updates, with the seconds that they took.
"""

import json
import os
import sys
from collections.abc import Callable
from importlib.metadata import version

import numpy as np

from benchmarks.harness.timing import clock
from benchmarks.worlds.workloads import WORKLOADS, Workload


def d3rlpy_update(workload: Workload) -> Callable[[], float]:
    import d3rlpy

    log = workload.log()
    frames = len(workload.shape) == 2
    data = d3rlpy.dataset.MDPDataset(
        log["observations"][:, None] if frames else log["observations"],
        log["actions"],
        log["rewards"],
        log["terminals"],
        transition_picker=d3rlpy.dataset.FrameStackTransitionPicker(workload.window) if frames else None,
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=workload.actions,
    )
    # Its default encoder for images is the workload's, the DQN paper's.
    encoder = d3rlpy.models.DefaultEncoderFactory() if frames else d3rlpy.models.VectorEncoderFactory(workload.hidden)
    algo = d3rlpy.algos.DiscreteCQLConfig(
        batch_size=workload.batch,
        encoder_factory=encoder,
        q_func_factory=d3rlpy.models.QRQFunctionFactory(n_quantiles=workload.quantiles),
        observation_scaler=d3rlpy.preprocessing.PixelObservationScaler() if frames else None,
    ).create(device="cpu:0")
    algo.create_impl((workload.window, *workload.shape) if frames else workload.shape, workload.actions)
    return lambda: algo.update(data.sample_transition_batch(workload.batch))["loss"]


def sb3_update(workload: Workload) -> Callable[[], float]:
    """Plain QR-DQN: it has neither double Q-learning nor CQL, so it does less than the others."""
    import gymnasium
    from sb3_contrib import QRDQN
    from stable_baselines3.common.logger import Logger

    log, frames = workload.log(), len(workload.shape) == 2
    observations = log["observations"]
    if frames:
        observations = np.stack([np.roll(observations, age, 0) for age in range(workload.window)], 1)
    env = gymnasium.Env()
    env.observation_space = gymnasium.spaces.Box(0, 255, observations.shape[1:], observations.dtype)
    env.action_space = gymnasium.spaces.Discrete(workload.actions)
    model = QRDQN(
        "CnnPolicy" if frames else "MlpPolicy",
        env,
        buffer_size=len(observations),
        policy_kwargs={"n_quantiles": workload.quantiles, "net_arch": [] if frames else list(workload.hidden)},
        device="cpu",
    )
    model.set_logger(Logger(None, []))
    for row in range(len(observations) - 1):
        step = [log[name][row : row + 1] for name in ("actions", "rewards", "terminals")]
        model.replay_buffer.add(observations[row], observations[row + 1], *step, [{}])

    def update() -> float:
        model.train(1, workload.batch)
        return model.logger.name_to_value["train/loss"]

    return update


def updates_of(rival: str, workload: Workload, threads: int) -> Callable[[int], float]:
    """What makes that many updates, and gives a number that is finite if they went well."""
    if rival == "jax":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # XLA has no other limit on its threads.
        from benchmarks.rivals.jitted import jax_updates

        return jax_updates(workload)
    import torch

    torch.set_num_threads(threads)
    update = {"d3rlpy": d3rlpy_update, "sb3-contrib": sb3_update}[rival](workload)
    return lambda count: sum(update() for _ in range(count))


def main() -> None:
    rival, workload, threads, kind = sys.argv[1:]
    now = clock(kind)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # d3rlpy logs to standard output.
    updates = updates_of(rival, WORKLOADS[workload], int(threads))
    if not np.isfinite(updates(1)):
        raise SystemExit(f"{rival} gave a loss that is not finite")
    print(json.dumps(version(rival)), file=answers)
    for line in sys.stdin:
        began = now()
        updates(int(line))
        print(now() - began, file=answers)


if __name__ == "__main__":
    main()
