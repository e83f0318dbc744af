"""The problems that verdicts are measured on: their logs, the policies that are evaluated, and the truth."""

import zlib
from functools import cached_property

import numpy as np

import offrl
from benchmarks import CACHE
from benchmarks.harness.records import kept
from benchmarks.worlds import control, tables
from benchmarks.worlds.mdps import MDPS, Chain
from benchmarks.worlds.sepsis import Sepsis
from benchmarks.worlds.subscriptions import Subscriptions
from benchmarks.worlds.world import draw

# Every constant of the estimator was chosen on the first half.
HALVES = {
    "choosing": {
        "short": lambda: Chain(MDPS["short"], "noisy", 1_500),
        "ledge": lambda: Chain(MDPS["ledge"], "integer", 1_000),
        "ridge": lambda: Chain(MDPS["ridge"], "noisy", 300),
        "jackpots": lambda: tables.Offers(0, features=6, pays=(1.0, 5.0, 40.0), rate=0.3, episodes=8_000),
        "stock": tables.Stock,
        "cartpole": control.CartPole,
        "lunarlander": control.LunarLander,
        "subscriptions": Subscriptions,
    },
    "reporting": {
        "long": lambda: Chain(MDPS["long"], "one-hot", 200),
        "deadline": lambda: Chain(MDPS["deadline"], "noisy", 700),
        "clicks": lambda: tables.Offers(1, features=12, pays=(1.0,) * 5, rate=0.02, episodes=10_000),
        "machine": tables.Machine,
        "mountaincar": control.MountainCar,
        "sepsis": Sepsis,
    },
}
RULES = ("good", "level", "worse", "ruinous")
# The log and the options of each policy that is learnt. Without a behaviour penalty, values run away from the log.
LEARNT = {"learnt": ("training", {"steps": 1_500}), "reckless": ("training", {"steps": 1_500, "behavior_weight": 0.0})}
TAILS = (0.05, 0.1, 0.25)
THIN = 0.05  # A thin log's share of random actions. It also has a third of the episodes.


class Problem:
    def __init__(self, name, world=None):
        self.name, self.folder = name, CACHE / name
        self.world = world or (HALVES["choosing"] | HALVES["reporting"])[name]()
        self.sure = np.eye(self.world.actions)

    def rng(self, *purpose):
        """The words of the purpose are the seed, so changing one changes the logs and the recorded figures."""
        return np.random.default_rng(zlib.crc32(repr((self.name, *purpose)).encode()))

    def blend(self, skill, pattern):
        """The good rule in about that share of the states, and the ruinous one in the others."""
        world, (middle, spread) = self.world, self._scale
        direction = self.rng(pattern).normal(size=len(middle)) * 1.5 / spread / len(middle) ** 0.5

        def probabilities(seen):
            if skill in (0, 1):
                return self.sure[(world.good if skill else world.ruinous)(seen)]
            place = np.abs((seen.reshape(len(seen), -1) - middle) @ direction % 2 - 1)
            good = np.clip(11 * skill - 10 * place, 0, 1)[:, None]
            return good * self.sure[world.good(seen)] + (1 - good) * self.sure[world.ruinous(seen)]

        return probabilities

    @cached_property
    def _scale(self):
        world, rng, seen = self.world, self.rng("scale"), []
        state = world.start(100, rng)
        while len(state) and len(seen) < 50:
            seen.append(world.observe(state, rng).reshape(len(state), -1))
            state, _, ended = world.step(state, rng.integers(world.actions, size=len(state)), rng)
            state = state[~ended]
        rows = np.concatenate(seen)
        return rows.mean(0), np.where(rows.std(0) > 0, rows.std(0), 1)

    def behavior(self, thin):
        """A policy, and the range of an episode's share of random actions."""
        usual, rng = self.blend(self.world.skill, "logger"), self.rng("practice")
        if not thin and self.world.practice(self.world.observe(self.world.start(1, rng), rng)) is not None:
            return self.world.practice, (0, 0)
        return usual, (THIN, THIN) if thin else self.world.randomness

    def play(self, policy, randomness, count, steps, rng):
        """For each step, the columns of the episodes that still go on."""
        world = self.world
        episode, state, noise = np.arange(count), world.start(count, rng), rng.uniform(*randomness, (count, 1))
        seen = world.observe(state, rng)
        for step in range(1, steps + 1):
            probabilities = (1 - noise[episode]) * policy(seen) + noise[episode] / world.actions
            action = draw(probabilities, rng)
            state, reward, ended = world.step(state, action, rng)
            ended, following = ended | (step == world.deadline), world.observe(state, rng)
            propensity = probabilities[np.arange(len(action)), action]
            yield episode, seen, action, reward, ended, ~ended & (step == steps), following, propensity
            episode, state, seen = episode[~ended], state[~ended], following[~ended]
            if not len(episode):
                return

    def log(self, seed, *, thin=False, propensities=True, size=1.0):
        count = round(self.world.episodes * size / (3 if thin else 1))
        steps = self.play(*self.behavior(thin), count, self.world.cut or 1_000, self.rng("log", seed))
        episode, *columns = map(np.concatenate, zip(*steps, strict=True))
        names = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations", "action_probs")
        arrays = {name: column[episode.argsort(kind="stable")] for name, column in zip(names, columns, strict=True)}
        return offrl.Dataset.from_arrays(
            **arrays | ({} if propensities else {"action_probs": None}), num_actions=self.world.actions
        )

    def returns(self, policy, randomness=(0, 0), share=1.0):
        gamma, count = self.world.gamma, round(self.world.trials * share)
        returns, steps = np.zeros(count), 1_000 if gamma == 1 else round(7 / (1 - gamma))
        for step, (episode, _, _, reward, *_) in enumerate(self.play(policy, randomness, count, steps, self.rng())):
            returns[episode] += gamma**step * reward
        return returns

    def measure(self, policy, randomness=(0, 0), share=1.0):
        """The true value, with its standard error, the spread of the returns and their tails."""
        returns = np.sort(self.returns(policy, randomness, share))
        tails, spread = [returns[: round(level * len(returns))].mean() for level in TAILS], returns.std()
        return {"value": returns.mean(), "error": spread / len(returns) ** 0.5, "spread": spread, "tails": tails}

    def kept(self, name, work):
        return kept(self.folder / name, work)

    def behavior_truth(self, thin):
        return self.kept("thin" if thin else "covered", lambda: self.measure(*self.behavior(thin), share=2))

    def acting(self, policy):
        return lambda seen: self.sure[policy.predict(seen)]

    def run(self, role):
        """One untuned model, trained when it is first asked for."""
        log, options = LEARNT[role]

        def train():
            plain = {"gamma": self.world.gamma, "tune": False, "folds": 0, "holdout": 0, "threads": 1}
            offrl.train(self.log(log), self.folder / role, resume=True, **plain, **options)

        self.kept(role, train)
        return offrl.load_policy(self.folder / role)

    def policy(self, role):
        return self.acting(self.run(role)) if role in LEARNT else self.blend(self.truth[role]["skill"], "rule")

    @cached_property
    def truth(self):
        """By policy. "level" is worth what the behaviour policy is, and "worse" a little less."""
        return self.kept("truth", self._truth)

    def _truth(self):
        found = {role: self.measure(self.acting(self.run(role))) for role in LEARNT}
        skills, logged = np.linspace(0, 1, 9), self.behavior_truth(thin=False)["value"]
        values = np.maximum.accumulate([self.measure(self.blend(x, "rule"), share=0.2)["value"] for x in skills])
        level, worse = np.interp([logged, logged - 0.1 * (values[-1] - values[0])], values, skills)
        for role, skill in zip(RULES, (1, level, worse, 0), strict=True):
            found[role] = self.measure(self.blend(skill, "rule")) | {"skill": skill}
        return found
