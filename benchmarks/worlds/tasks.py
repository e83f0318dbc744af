"""The tasks that learning is measured on: a log for each seed, and the true score of any policy.

A policy is a function from a batch of observations, as the log has them, to the numbers of its actions.
"""

from functools import cache
from typing import NamedTuple

import gymnasium
import numpy as np
import pandas as pd

import offrl
from benchmarks import ROOT
from benchmarks.worlds import control, images, problems, tables
from benchmarks.worlds.mdps import toy_text
from benchmarks.worlds.subscriptions import CUSTOMERS, FIELDS, business, practice
from benchmarks.worlds.world import recipe
from offrl.policy.observations import checked, leaves_of


class Truth(NamedTuple):
    score: float  # The discounted return or, in a game, the plain one.
    error: float  # The score's standard error.
    value: float  # The discounted return, which is what a policy forecasts.
    spread: float  # Its standard deviation.


def truth(scores, returns):
    return Truth(*map(float, (scores.mean(), scores.std() / len(scores) ** 0.5, returns.mean(), returns.std())))


class Simulated(problems.Problem):
    """A world. With a ``limit`` it is a game, scored by its plain return over that many steps."""

    def __init__(self, name, world=None, *, limit=None, trials=None, **changes):
        super().__init__(name, world)
        vars(self.world).update(changes)
        self.limit, self.gamma, self.trials = limit, self.world.gamma, trials or self.world.trials

    def data(self, seed):
        return self.log(("learning", seed))

    def score(self, policy):
        return self._played(lambda seen: self.sure[policy(seen)], (0, 0))

    def logged(self):
        return self._played(*self.behavior(thin=False))

    def _played(self, policy, randomness):
        plain, returns = np.zeros((2, self.trials))
        steps = self.limit or (1_000 if self.gamma == 1 else round(6 / (1 - self.gamma)))
        for step, (episode, _, _, reward, *_) in enumerate(
            self.play(policy, randomness, self.trials, steps, self.rng())
        ):
            plain[episode] += reward
            returns[episode] += self.gamma**step * reward
        return truth(plain if self.limit else returns, returns)


class DemoCartPole(Simulated):
    """The log of ``make demo``."""

    def data(self, seed):
        return offrl.load_dataset(ROOT / "datasets/cartpole.h5")


class ExactSepsis(Simulated):
    def score(self, policy):
        value = recipe("sepsis").exact_value(policy(self.world.mdp.features))
        return Truth(value, 0.0, value, (value * (1 - value)) ** 0.5)


class SubscriptionsTable:
    """The business table as it is exported, with its categories and empty cells."""

    gamma, trials = business.GAMMA, CUSTOMERS

    def data(self, seed):
        data = offrl.load_dataset(business.export(seed=seed), field=FIELDS)
        self.schema = data.schema
        return data

    def score(self, policy):
        offers, (leaf,) = pd.DataFrame(self.schema.actions.by_column()), self.schema.leaves
        return self._played(
            lambda rows: offers.iloc[policy(checked(*leaves_of(rows, [leaf]), leaf, ("B",), "").numpy())]
        )

    def logged(self):
        return self._played(practice())

    def _played(self, offer):
        revenue = business.truth(offer, self.trials).revenue.to_numpy()
        return truth(revenue, revenue)


class Breakout:
    gamma, trials, limit = 0.99, 400, 2_000

    def data(self, seed):
        return offrl.load_dataset(ROOT / "benchmarks/worlds/breakout.h5")

    def score(self, policy):
        from minatar.gym import register_envs

        if "MinAtar/Breakout-v1" not in gymnasium.registry:
            register_envs()
        envs = [gymnasium.make("MinAtar/Breakout-v1").unwrapped for _ in range(self.trials)]
        live, (plain, returns) = {n: env.reset(seed=n)[0] for n, env in enumerate(envs)}, np.zeros((2, self.trials))
        for step in range(self.limit):
            for number, action in zip(list(live), policy(np.stack(list(live.values()))), strict=True):
                live[number], reward, ended, _, _ = envs[number].step(int(action))
                plain[number] += reward
                returns[number] += self.gamma**step * reward
                if ended:
                    del live[number]
            if not live:
                break
        return truth(plain, returns)

    def logged(self):
        data = self.data(0)
        return truth(data.returns(), data.returns(self.gamma))


# The candidates and every constant of the search were chosen on the first half.
HALVES = {
    "choosing": {
        "subscriptions": SubscriptionsTable,
        "clinic": lambda: Simulated("clinic", tables.Clinic(0, features=24, actions=4, episodes=3_000)),
        "jackpots": lambda: Simulated("jackpots", trials=200_000),
        "stock": lambda: Simulated("stock", trials=1_000),
        "ridge": lambda: Simulated("ridge", trials=1_000),
        "sepsis": lambda: ExactSepsis("sepsis", episodes=10_000),
        "lake": lambda: Simulated(
            "lake", toy_text("FrozenLake-v1", map_name="8x8", gamma=0.99, episodes=3_000, cut=200)
        ),
        "cartpole": lambda: DemoCartPole("cartpole", limit=500, trials=50),
        "cartpole-random": lambda: Simulated("cartpole", limit=500, trials=50, randomness=(1, 1), episodes=1_100),
        "lunarlander": lambda: Simulated("lunarlander", limit=1_000, trials=60),
        "breakout": Breakout,
        "clicks": lambda: Simulated("clicks", trials=600_000),
        "machine": lambda: Simulated("machine", trials=2_000),
        "taxi": lambda: Simulated("taxi", toy_text("Taxi-v4", gamma=0.97, episodes=600, cut=100)),
        "mountaincar": lambda: Simulated("mountaincar", limit=300, trials=60),
        "long": lambda: Simulated("long", trials=1_000),
        "catch": lambda: Simulated("catch", images.Catch()),
    },
    "reporting": {
        "ward": lambda: Simulated("ward", tables.Clinic(5, features=40, actions=6, episodes=6_000)),
        "tutor": lambda: Simulated("tutor", tables.Tutor()),
        "seats": lambda: Simulated("seats", tables.Seats()),
        "coupons": lambda: Simulated(
            "coupons",
            tables.Offers(2, features=20, pays=(1.0, 2.0, 3.0, 6.0), rate=0.05, episodes=20_000),
            trials=600_000,
        ),
        "deadline": lambda: Simulated("deadline"),
        "cliff": lambda: Simulated(
            "cliff", toy_text("CliffWalking-v1", is_slippery=True, gamma=0.97, episodes=300, cut=100)
        ),
        "acrobot": lambda: Simulated("acrobot", control.Acrobot(), limit=500),
        "swing": lambda: Simulated("swing", control.Swing()),
        "forage": lambda: Simulated("forage", images.Forage()),
    },
}


def random_taxi():
    return Simulated("taxi", toy_text("Taxi-v4", gamma=0.97, episodes=300, cut=200), randomness=(0.7, 0.9), skill=1)


@cache
def task(name):
    return (HALVES["choosing"] | HALVES["reporting"] | {"taxi-random": random_taxi})[name]()


def any_problem(name):
    """One of the verdict's problems, or else the world of a learning task."""
    return problems.Problem(name, None if any(name in half for half in problems.HALVES.values()) else task(name).world)
