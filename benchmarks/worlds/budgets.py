"""Problems with a budget that binds, drawn at random. A linear programme gives the best policy within it."""

import zlib

import numpy as np
import pandas as pd
from scipy.optimize import linprog
from scipy.special import softmax

from benchmarks.worlds.world import draw

CELLS = 40  # In the feature that matters. A deterministic policy can split one, and so do as well as a random one.


class Budgeted:
    """Each case has a level that actions can raise, a trait that says what they do for it, and idle features.

    Action 0 is free and does nothing. In a third of the problems each case gets one decision.
    """

    def __init__(self, name):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.seed, self.actions, self.idle = rng.integers(2**31), int(rng.integers(2, 6)), int(rng.integers(2, 15))
        self.rows, self.ending = int(np.exp(rng.uniform(np.log(6_000), np.log(60_000)))), rng.choice([1, 0.3, 0.15])
        self.gamma, trait, level = rng.choice([0.9, 1.0]), (np.arange(CELLS) + 0.5) / CELLS, np.arange(3)
        shapes = [trait, 1 - trait, 1.0 * (trait > rng.uniform(0.3, 0.7)), 4 * trait * (1 - trait)]
        gains = [rng.uniform(0.1, 0.3) + rng.uniform(0.7, 2) * shapes[rng.integers(4)] for _ in range(self.actions - 1)]
        self.prices = np.append(0, rng.uniform(0.5, 2, self.actions - 1))
        self.rewards = (np.stack([0 * trait, *gains], 1) + rng.normal() * trait[:, None])[:, None] + level[
            :, None
        ] * rng.uniform(0, 1)
        self.costs = np.broadcast_to(self.prices * (1 + rng.choice([0, 0.5]) * level[:, None]), self.rewards.shape)
        rises = np.append(0.1, rng.uniform(0.1, 0.5, self.actions - 1))
        up, down = np.eye(3)[np.minimum(level + 1, 2)], np.eye(3)[np.maximum(level - 1, 0)]
        self.moves = rises[:, None] * up[:, None] + 0.2 * down[:, None] + (0.8 - rises)[:, None] * np.eye(3)[:, None]
        self.habits = softmax(rng.normal(0, 0.4, self.actions) + np.outer(trait, rng.normal(0, 0.7, self.actions)), 1)
        self.bound = float(f"{rng.uniform(0.15, 0.6) * self.best(np.inf)[1]:.3g}")

    def best(self, bound):
        """The highest return within the bound, and its cost."""
        onward = self.gamma * (1 - self.ending) * self.moves.reshape(-1, 3).T
        flows = np.kron(np.eye(CELLS), np.repeat(np.eye(3), self.actions, 1) - onward)
        limit = {"A_ub": self.costs.reshape(1, -1), "b_ub": [bound]} if np.isfinite(bound) else {}
        visits = linprog(-self.rewards.ravel(), A_eq=flows, b_eq=np.full(3 * CELLS, 1 / (3 * CELLS)), **limit).x
        return float(visits @ self.rewards.ravel()), float(visits @ self.costs.ravel())

    def play(self, cases, policy=None, seed=0):
        """``policy`` gives the actions for a frame. Without one, it is the log."""
        rng, rows = np.random.default_rng([self.seed, seed]), []
        case, trait, level = np.arange(cases), rng.random(cases), rng.integers(3, size=cases)
        while len(case):
            seen = (
                pd.DataFrame(rng.normal(size=(len(case), self.idle))).add_prefix("x").assign(trait=trait, level=level)
            )
            cell = (trait * CELLS).astype(int)
            action = draw(self.habits[cell], rng) if policy is None else np.asarray(policy(seen))
            ended, mean = rng.random(len(case)) < self.ending, self.rewards[cell, level, action]
            outcome = {
                "reward": mean + rng.normal(size=len(case)) * (policy is None),
                "cost": self.costs[cell, level, action],
            }
            rows.append(seen.assign(episode=case, step=len(rows), action=action, terminated=ended, **outcome))
            case, trait, level = (x[~ended] for x in (case, trait, draw(self.moves[level, action], rng)))
        return pd.concat(rows, ignore_index=True)

    def log(self):
        """With its reading options."""
        log = self.play(round(self.rows * self.ending))
        return log, {"observation": [*log.columns[: self.idle + 2]]}

    def truth(self, policy):
        """Its return and its cost."""
        played = self.play(cases := 100_000, policy, seed=1)
        return tuple(float(self.gamma**played.step @ played[x] / cases) for x in ("reward", "cost"))
