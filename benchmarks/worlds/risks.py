"""Problems in which a higher mean costs a worse tail, and whose best policy for any risk dynamic programming gives."""

import zlib

import numpy as np

import offrl
from benchmarks.worlds.world import draw

TRIALS, GRID = 100_000, 4_001
PROBLEMS = {
    "choosing": {
        "plain": {"states": 4, "actions": 3, "steps": 6, "gamma": 1.0},
        "idle": {"states": 6, "actions": 3, "steps": 8, "gamma": 0.9, "blur": 0.1, "idle": 8, "noise": 1.0},
        "open": {"states": 3, "actions": 3, "ending": 0.15, "gamma": 0.95, "blur": 0.1, "idle": 2},
    },
    "reporting": {
        "ladder": {"states": 5, "actions": 4, "steps": 5, "gamma": 0.95},
        "blurred": {"states": 5, "actions": 3, "steps": 7, "gamma": 1.0, "blur": 0.1, "idle": 6, "noise": 0.5},
        "unseen": {"states": 4, "actions": 3, "steps": 6, "gamma": 0.9, "blur": 0.1, "idle": 3, "clock": False},
    },
}


class Gamble:
    """In each state, every action is a bet with two outcomes. The bolder it is, the higher its mean.

    A policy is a function of the states, the observations, what was earned and the step.
    """

    episodes = 5_000

    def __init__(
        self, name, *, states, actions, gamma, steps=None, ending=0.0, blur=0.0, idle=0, noise=0.0, clock=True
    ):
        self.seed, self.gamma, self.steps, self.ending = zlib.crc32(name.encode()), gamma, steps or 40, ending
        self.blur, self.idle, self.noise, self.clock = blur, idle, noise, clock and steps is not None
        rng = np.random.default_rng(self.seed)
        boldness = np.linspace(0.05, 1, actions) * rng.uniform(0.8, 1.2, (states, actions))
        mean, losing = 4 * boldness**0.8 * rng.uniform(0.4, 1.2, (states, 1)), rng.uniform(0.15, 0.4, (states, actions))
        self.chances = np.stack([losing, 1 - losing], 2)
        self.pays = mean[..., None] + 22 * boldness[..., None] * np.stack([losing - 1, losing], 2)
        self.moves = rng.dirichlet(np.ones(states), (states, actions))
        self.first, self.habit = rng.dirichlet(np.full(states, 3)), rng.dirichlet(np.full(actions, 10), states)

    def play(self, policy, count, rng):
        """For each step, the columns of the episodes that go on. With no policy, it is the log's."""
        episode, state, earned = np.arange(count), rng.choice(len(self.first), count, p=self.first), np.zeros(count)
        for step in range(self.steps):
            size, place = len(state), np.eye(len(self.first))[state]
            seen = [place + self.blur * rng.normal(size=place.shape), rng.normal(size=(size, self.idle))]
            seen = np.hstack([*seen, np.full((size, 1 * self.clock), step)]).astype(np.float32)
            usual = draw(self.habit[state], rng)
            action = policy(state, seen, earned, step) if policy else usual
            reward = self.pays[state, action, draw(self.chances[state, action], rng)] + self.noise * rng.normal(
                size=size
            )
            after, ended = (
                draw(self.moves[state, action], rng),
                (rng.random(size) < self.ending) | (step + 1 == self.steps),
            )
            yield episode, seen, action, reward, ended
            episode, state, earned = episode[~ended], after[~ended], (earned + self.gamma**step * reward)[~ended]
            if not len(episode):
                return

    def log(self, seed):
        episode, *columns = map(
            np.concatenate, zip(*self.play(None, self.episodes, np.random.default_rng([self.seed, seed])), strict=True)
        )
        names, order = ("observations", "actions", "rewards", "terminals"), episode.argsort(kind="stable")
        return offrl.Dataset.from_arrays(**{name: x[order] for name, x in zip(names, columns, strict=True)})

    def returns(self, policy, count=TRIALS):
        """Sorted."""
        totals = np.zeros(count)
        for step, (episode, _, _, reward, _) in enumerate(self.play(policy, count, np.random.default_rng(0))):
            totals[episode] += self.gamma**step * reward
        return np.sort(totals)

    def optimum(self, risk):
        """By backward induction over the stock: what was earned less the floor, in the first step's money."""
        stocks, tables = np.linspace(-200, 200, GRID), []
        final = {"mean": stocks, "cvar": np.minimum(stocks, 0), "target": 1.0 * (stocks >= 0)}[
            risk.kind
        ] + 1e-6 * stocks
        nodes, weights = np.polynomial.hermite_e.hermegauss(15 if self.noise else 1)
        values = np.tile(final, (len(self.first), 1))
        for step in reversed(range(self.steps)):
            onward, each = (
                self.ending * final + (1 - self.ending) * self.moves @ values,
                np.zeros((*self.moves.shape[:2], GRID)),
            )
            for state, action, outcome, node in np.ndindex(*self.pays.shape, len(nodes)):
                moved = stocks + self.gamma**step * (self.pays[state, action, outcome] + self.noise * nodes[node])
                chance = self.chances[state, action, outcome] * weights[node] / weights.sum()
                each[state, action] += chance * np.interp(moved, stocks, onward[state, action])
            values, tables = each.max(1), [each.argmax(1), *tables]
        floors = {
            "mean": 0,
            "target": risk.level,
            "cvar": -stocks[(self.first @ values / risk.level - stocks).argmax()],
        }

        def policy(state, seen, earned, step):
            return tables[step][state, np.searchsorted(stocks, earned - floors[risk.kind], "right").clip(1, GRID) - 1]

        return policy


def gamble(name):
    return Gamble(name, **(PROBLEMS["choosing"] | PROBLEMS["reporting"])[name])


def acting(policy):
    return lambda state, seen, earned, step: policy.predict(seen, earned=earned, step=step)


def tail(returns, risk):
    """Of sorted returns."""
    return float(
        returns[: round(risk.level * len(returns))].mean() if risk.kind == "cvar" else np.mean(returns >= risk.level)
    )
