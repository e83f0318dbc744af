"""Draw a log like ``cartpole.h5``: a good controller that acts at random most of the time.

python datasets/cartpole.py my-cartpole.h5 --episodes 600
"""

import argparse

import gymnasium
import numpy as np

import offrl
from offrl.data.writing import write_dataset

ENV_ID = "CartPole-v1"
GAINS = np.array([0.1, 0.5, 10.0, 2.0])  # On position, velocity, angle and angular velocity. Positive pushes right.


def draw_log(episodes: int, seed: int = 0) -> offrl.Dataset:
    """Each episode has its own chance of a random action, between 60 and 100%."""
    env, random, rows = gymnasium.make(ENV_ID), np.random.default_rng(seed), []
    for _ in range(episodes):
        observation, _ = env.reset(seed=int(random.integers(2**31)))
        epsilon, terminated, truncated = random.uniform(0.6, 1), False, False
        while not (terminated or truncated):
            best = int(observation @ GAINS > 0)
            action = int(random.integers(2)) if random.random() < epsilon else best
            following, reward, terminated, truncated, _ = env.step(action)
            chance = epsilon / 2 + (1 - epsilon) * (action == best)
            rows.append((observation, action, reward, terminated, truncated, chance))
            observation = following
    names = ("observations", "actions", "rewards", "terminals", "timeouts", "action_probs")
    columns = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return offrl.Dataset.from_arrays(**columns, num_actions=2, env_id=ENV_ID)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a log of a mostly random controller in CartPole.")
    parser.add_argument("out")
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.episodes < 1:
        parser.error("--episodes must be at least 1")
    data = draw_log(options.episodes, options.seed)
    try:
        write_dataset(data, options.out)
    except offrl.OffrlError as error:
        raise SystemExit(f"Error: {error}") from None
    print(f"Wrote {len(data):,} transitions in {data.num_episodes:,} episodes to {options.out}.")


if __name__ == "__main__":
    main()
