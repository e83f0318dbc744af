"""Noisy tables that are drawn at random: their size, their actions, and the shape and strength of the effects."""

import zlib

import numpy as np
from scipy.special import expit, softmax

from benchmarks.worlds.world import World, draw

SHAPES = ("threshold", "threshold", "slope", "band", "interaction", "category")
DELAYS = ("none", "none", "retention", "state", "unseen")
CASES = 5_000  # That measure a true value.


class Drawn(World):
    """Cases differ far more than actions do, and most features are idle.

    A delayed effect is on "retention", or builds up a stock, which pays through a later action if it is in the "state",
    and by itself if it is "unseen". The state holds the features, the stock, and a hidden level of the case's own.
    """

    def __init__(self, name):
        rng = np.random.default_rng(zlib.crc32(name.encode()))

        def between(low, high):
            return float(np.exp(rng.uniform(np.log(low), np.log(high))))

        self.rows, self.features = round(between(2_000, 500_000)), round(between(6, 60))
        self.actions = min(round(2 * 25 ** (rng.random() ** 2)), self.rows // 200)
        self.delay = rng.choice(DELAYS)
        self.single = self.delay == "none" and rng.random() < 0.5
        self.gamma, self.cut = (1.0, None) if self.single else (rng.choice([0.8, 0.9]), int(rng.integers(8, 25)))
        self.hazard, self.noise = rng.uniform(0.03, 0.15), rng.choice(["normal", "normal", "skewed", "rare"])
        self.episodes = round(self.rows / (1 if self.single else (1 - (1 - self.hazard) ** self.cut) / self.hazard))
        self.kinds = rng.choice(["normal", "skewed", "flag", "count"], self.features, p=[0.55, 0.15, 0.15, 0.15])
        self.memory, self.hidden = rng.choice([0.0, 0.7, 1.0], self.features), rng.choice([0, 0.5])
        self.worth = [(self._trait(rng), rng.normal(0, 0.8)) for _ in range(rng.integers(3, 8))]
        # Larger logs get fainter effects, so that none is hopeless and none is plain.
        self.size = min(between(4, 20) * (self.actions / self.rows) ** 0.5 * (1 if self.single else 2), 1)
        count, share = int(rng.integers(1, 7)), rng.choice([1.5 / self.actions, 0.5, 1])
        self.effects = [(self._trait(rng), self._among(rng, share) / count**0.5) for _ in range(count)]
        self.costs, self.builds = (
            self._among(rng, 1) / 2 - self.size / 4 * (np.arange(self.actions) > 0),
            self._trait(rng),
        )
        self.habits = [(self._trait(rng), rng.normal(0, rng.uniform(0, 0.7), self.actions)) for _ in range(2)]
        self.usual = rng.normal(0, 0.4, self.actions) + rng.uniform(0, 1.5) * (np.arange(self.actions) == 0)

    def _among(self, rng, share):
        """Effects on some of the actions. The first is to do nothing."""
        chosen = (rng.random(self.actions) < share) | (np.arange(self.actions) == rng.integers(1, self.actions))
        return self.size * rng.normal(size=self.actions) * chosen * (np.arange(self.actions) > 0)

    def _trait(self, rng):
        """A function of the features' normal scores, with a mean of about 0 and a variance of about 1."""
        shape, (first, second), cuts = rng.choice(SHAPES), rng.choice(self.features, 2, False), rng.normal(0, 0.6, 2)

        def raw(x):
            one, other = x[:, first], x[:, second]
            if shape == "interaction":
                return 1.0 * ((one > cuts[0]) & (other < cuts[1]))
            forms = {
                "threshold": one > cuts[0],
                "slope": one,
                "band": np.abs(one - cuts[0]) < 0.7,
                "category": one > 0.5,
            }
            return 1.0 * forms[shape]

        sample = raw(rng.normal(size=(5_000, self.features)))
        return lambda x: (raw(x) - sample.mean()) / sample.std()

    def start(self, count, rng):
        state = rng.normal(size=(count, self.features + 2))
        state[:, -2] = 0
        return state

    def observe(self, state, rng):
        x = state[:, :-2].astype(np.float32)
        for kind, form in {
            "skewed": np.exp,
            "flag": lambda x: x > 0.5,
            "count": lambda x: np.exp(x / 2 + 1) // 1,
        }.items():
            x[:, self.kinds == kind] = form(x[:, self.kinds == kind])
        return np.column_stack([x, state[:, -2] * (self.delay == "state")]).astype(np.float32)

    def practice(self, seen):
        x = np.where(self.kinds == "normal", seen[:, :-1], np.log1p(np.abs(seen[:, :-1])) - 0.7)
        return softmax(self.usual + sum(np.outer(trait(x), pulls) for trait, pulls in self.habits), 1)

    def step(self, state, action, rng):
        (after, mean, hazard), count = self._expected(state, action, rng), len(state)
        if self.noise == "rare":
            reward = 4.0 * (rng.random(count) < mean / 4)
        else:
            reward = mean + (
                rng.normal(size=count) if self.noise == "normal" else (rng.lognormal(0, 0.8, count) - 1.377) / 1.3
            )
        return after, reward, rng.random(count) < hazard

    def value(self, policy=None):
        """Of a function from observations to actions, or else of the log. All meet the same cases and the same luck."""
        rng, total = np.random.default_rng(0), 0.0
        state, staying = self.start(CASES * (20 if self.single else 1), rng), 1.0
        while np.mean(staying) > 0.01:
            seen = self.observe(state, rng)
            usual = draw(self.practice(seen), rng)
            state, reward, hazard = self._expected(state, policy(seen) if policy else usual, rng)
            total, staying = total + np.mean(staying * reward), staying * self.gamma * (1 - hazard)
        return float(total)

    def _expected(self, state, action, rng):
        """The next state, the mean reward, and the chance of an end."""
        x, stock, after = state[:, :-2], state[:, -2], state.copy()
        worth = sum(weight * trait(x) for trait, weight in self.worth) + self.hidden * state[:, -1]
        effect, paid = sum(sizes[action] * trait(x) for trait, sizes in self.effects), self.costs[action]
        if self.delay in ("state", "unseen"):
            cashed, kept = (
                (3.0 * (action == 0), np.where(action == 0, 0.3, 0.8)) if self.delay == "state" else (0.6, 0.7)
            )
            paid = paid + self.size * (cashed * stock - (action == 1))
            after[:, -2] = kept * stock + (action == 1) * 2 * expit(2 * self.builds(x))
        moving = self.memory < 1
        fresh = rng.standard_normal((len(x), moving.sum()), np.float32) * np.sqrt(1 - self.memory[moving] ** 2)
        after[:, :-2][:, moving] = self.memory[moving] * x[:, moving] + fresh
        usual = 4 * expit(0.4 * worth - 1.5) if self.noise == "rare" else 3 + worth
        hazard = np.full(len(x), 1.0) if self.single else 2 * self.hazard * expit(-0.4 * worth)
        if self.delay == "retention":  # A month's revenue buys about what it would in a reward.
            hazard, effect = np.clip(hazard - (effect - paid) * (1 - self.gamma + self.hazard) / 2, 0, 1), 0
        mean = usual + paid + effect
        return after, np.clip(mean, 0, 4) if self.noise == "rare" else mean, hazard
