"""Control tasks, most of them Gymnasium's."""

from types import SimpleNamespace

import gymnasium
import numpy as np

from benchmarks.worlds.world import World


class Control(World):
    """A Gymnasium task. A state is the number of the environment that plays it, then what that last showed."""

    gamma, skill, trials = 0.99, 1.0, 500
    name: str

    def __init__(self):
        self.envs = []

    def start(self, count, rng):
        self.envs += [gymnasium.make(self.name).unwrapped for _ in range(count - len(self.envs))]
        seen = [env.reset(seed=int(rng.integers(2**31)))[0] for env in self.envs[:count]]
        return np.column_stack([np.arange(count), seen])

    def step(self, state, action, rng):
        steps = [self.envs[int(number)].step(int(taken))[:3] for number, taken in zip(state[:, 0], action, strict=True)]
        seen, reward, ended = map(np.array, zip(*steps, strict=True))
        return np.column_stack([state[:, 0], seen]), reward, ended

    def observe(self, state, rng):
        return state[:, 1:].astype(np.float32)


class CartPole(Control):
    name, actions, episodes, cut, randomness = "CartPole-v1", 2, 300, 200, (0.6, 1.0)

    def good(self, seen):
        return (seen @ [0.1, 0.5, 10.0, 2.0] > 0).astype(int)

    def ruinous(self, seen):
        return (seen[:, 2] > 0.1).astype(int)


class MountainCar(Control):
    name, actions, episodes, cut, randomness = "MountainCar-v0", 3, 80, 300, (0.2, 0.6)

    def good(self, seen):
        return np.where(seen[:, 1] > 0, 2, 0)

    def ruinous(self, seen):
        return np.where(seen[:, 0] > -0.4, 0, 2)


class LunarLander(Control):
    name, actions, episodes, cut, randomness, trials = "LunarLander-v3", 4, 300, 1_000, (0.3, 0.8), 300

    def good(self, seen):
        """Gymnasium's heuristic."""
        from gymnasium.envs.box2d.lunar_lander import heuristic

        discrete = SimpleNamespace(unwrapped=SimpleNamespace(continuous=False))
        return np.array([heuristic(discrete, row) for row in seen.tolist()])

    def ruinous(self, seen):
        return np.where(seen[:, 3] < 0.1, 2, 0)  # It climbs away.


class Acrobot(Control):
    name, actions, episodes, cut, randomness, trials = "Acrobot-v1", 3, 120, 300, (0.5, 0.9), 60

    def good(self, seen):
        return np.where(seen[:, 5] > 0, 2, 0)

    def ruinous(self, seen):
        return 2 - self.good(seen)


class Swing(World):
    """A pendulum whose motor is too weak to lift it at once. It pays by its height."""

    actions, gamma, episodes, cut, skill, randomness, trials = 3, 0.98, 150, 150, 0.85, (0.3, 0.9), 1_000

    def start(self, count, rng):
        return np.column_stack([rng.uniform(-np.pi, np.pi, count), rng.normal(0, 0.5, count)])

    def step(self, state, action, rng):
        angle, speed = state.T
        speed = np.clip(speed + 0.06 * (10 * np.sin(angle) + 4 * (action - 1) + rng.normal(size=len(state))), -8, 8)
        return np.column_stack([angle + 0.06 * speed, speed]), np.cos(angle), np.zeros(len(state), bool)

    def observe(self, state, rng):
        return np.column_stack([np.cos(state[:, 0]), np.sin(state[:, 0]), state[:, 1]]).astype(np.float32)

    def good(self, seen):
        height, side, speed = seen.T
        lacking = 10 - (10 * height + speed**2 / 2)
        return 1 + np.sign(np.where(height > 0.9, -3 * side - speed, lacking * speed)).astype(int)

    def ruinous(self, seen):
        return 1 - np.sign(seen[:, 2]).astype(int)
