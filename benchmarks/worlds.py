"""Simulated problems on which any policy's value can be measured, each with a good rule and a ruinous one.

A world plays many episodes at once. ``start`` gives their states, ``step`` moves them on, and a policy sees
only what ``observe`` gives.
"""

import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
from harness import ROOT

sys.path.append(str(ROOT / "datasets"))


class World:
    actions: int
    gamma: float
    episodes: int  # In a well-covered log.
    cut = None  # The log truncates episodes here, and the value goes on.
    deadline = None  # Episodes terminate here.
    randomness = (0.5, 0.5)  # The range of an episode's share of random actions, in a well-covered log.
    skill = 0.6  # The share of situations in which the logger otherwise follows the good rule.
    trials = 40_000  # The episodes that measure a true value.

    def observe(self, state, rng):
        return state.astype(np.float32)

    def practice(self, seen):
        """``[B, A]`` chances of a logger that comes with the problem, if one does."""


class Chain(World):
    """One of the small MDPs."""

    def __init__(self, mdp, kind, episodes):
        self.mdp, self.kind, self.episodes = mdp, kind, episodes
        self.actions, self.gamma, self.cut, self.deadline = mdp.moves.shape[1], mdp.gamma, mdp.cut, mdp.deadline
        self.best, self.worst = mdp.extreme(1).argmax(1), mdp.extreme(-1).argmax(1)
        self.trials = 10_000 if mdp.cut else 40_000

    def start(self, count, rng):
        return rng.choice(len(self.mdp.start), count, p=self.mdp.start)

    def step(self, state, action, rng):
        after, states = draw(self.mdp.moves[state, action], rng), len(self.mdp.start)
        reward = self.mdp.rewards[state, action, after] + self.mdp.reward_noise * rng.normal(size=len(state))
        return after % states, reward, after == states

    def observe(self, state, rng):
        return self.mdp.observe(state, self.kind, rng)

    def good(self, seen):
        return self.best[self._likeliest(seen)]

    def ruinous(self, seen):
        return self.worst[self._likeliest(seen)]

    def _likeliest(self, seen):
        if self.kind != "noisy":
            return seen if self.kind == "integer" else seen.argmax(1)
        places = self.mdp.places / self.mdp.blur
        return (seen / self.mdp.blur @ places.T - np.square(places).sum(1) / 2).argmax(1)


class Sepsis(World):
    actions, gamma, episodes, trials = 25, 1.0, 2_000, 100_000

    def __init__(self):
        import sepsis

        self.mdp, self.live = sepsis.load_mdp(), sepsis.LIVE
        self.keys = self.mdp.features[:, 5] + self.mdp.features[:, 20]
        self.order = self.keys.argsort()
        assert len(set(self.keys)) == self.live
        below = self.mdp.transitions.cumsum(2).reshape(-1, self.live + 3)
        self.below = (below / below[:, -1:] + np.arange(len(below))[:, None]).ravel()
        self.best, self.worst = self._extreme(1, 0.1), self._extreme(-1, 0.03)

    def _extreme(self, sign, least):
        """The best or the worst policy among the actions that the clinicians take at least that often."""
        moves, usual, values = self.mdp.transitions, self.mdp.clinicians, np.zeros(self.live)
        allowed, rows = usual >= np.minimum(least, usual.max(1, keepdims=True)), np.arange(self.live)
        for _ in range(8):
            worth = moves[:, :, : self.live] @ values + moves[:, :, self.live + 1]
            chosen = np.where(allowed, sign * worth, -np.inf).argmax(1)
            chain = moves[rows, chosen]
            values = np.linalg.solve(np.eye(self.live) - chain[:, : self.live], chain[:, self.live + 1])
        return chosen

    def start(self, count, rng):
        return rng.choice(self.live, count, p=self.mdp.start)

    def step(self, state, action, rng):
        after = np.searchsorted(self.below, state * self.actions + action + rng.random(len(state))) % (self.live + 3)
        return after % self.live, (after == self.live + 1) * 1.0, after >= self.live

    def observe(self, state, rng):
        return self.mdp.features[state]

    def practice(self, seen):
        return self.mdp.clinicians[self._state(seen)]

    def good(self, seen):
        return self.best[self._state(seen)]

    def ruinous(self, seen):
        return self.worst[self._state(seen)]

    def _state(self, seen):
        return self.order[np.searchsorted(self.keys[self.order], seen[:, 5] + seen[:, 20])]


class Offers(World):
    """One step. Each offer is taken rarely, by its own kind of person, and some features are idle."""

    gamma, trials = 1.0, 1_000_000

    def __init__(self, seed, *, features, pays, rate, episodes):
        rng = np.random.default_rng(seed)
        self.actions, self.pays, self.rate, self.episodes = len(pays), np.array(pays), rate, episodes
        self.tastes = rng.normal(0, 0.5, (features, len(pays))) * (np.arange(features) < 4)[:, None]

    def start(self, count, rng):
        return rng.normal(size=(count, len(self.tastes)))

    def step(self, state, action, rng):
        taken = rng.random(len(state)) < self._chances(state)[np.arange(len(state)), action]
        return state, taken * self.pays[action], np.ones(len(state), bool)

    def good(self, seen):
        return (self._chances(seen) * self.pays).argmax(1)

    def ruinous(self, seen):
        return (self._chances(seen) * self.pays).argmin(1)

    def _chances(self, state):
        return 2 * self.rate / self.pays**0.8 / (1 + np.exp(-2 * state @ self.tastes))


class Stock(World):
    """An endless shop. Orders come a day late, demand wanders, and stock costs money to hold."""

    actions, gamma, episodes, cut, trials = 4, 0.98, 200, 60, 10_000

    def start(self, count, rng):
        return np.column_stack([rng.integers(15, size=count), np.zeros(count), rng.normal(0, 0.3, count)])

    def step(self, state, action, rng):
        held, coming, season = state.T
        sold, order = np.minimum(held, rng.poisson(4 * np.exp(season))), 3.0 * action
        after = [np.minimum(held - sold + coming, 40), order, 0.9 * season + rng.normal(0, 0.13, len(state))]
        return np.column_stack(after), 3 * sold - 1.5 * order - 0.15 * held - (action > 0), np.zeros(len(state), bool)

    def good(self, seen):
        return np.clip((14 * np.exp(seen[:, 2]) - seen[:, 0] - seen[:, 1]) / 3, 0, 3).round().astype(int)

    def ruinous(self, seen):
        return np.where(seen[:, 2] > 0, 0, 3)


class Machine(World):
    """A long life. Running hard pays now and wears the machine slowly, and a worn one may break for good."""

    actions, gamma, episodes, cut, trials = 3, 0.99, 150, 150, 10_000

    def start(self, count, rng):
        return np.column_stack([rng.uniform(0, 0.3, count), rng.normal(size=count)])

    def step(self, state, action, rng):
        wear, price = state.T
        reward = np.array([-0.5, 1.0, 1.6])[action] * np.where(action > 0, (1 + 0.3 * price) * (1 - wear / 3), 1)
        broken = rng.random(len(state)) < 0.1 / (1 + np.exp(-6 * (wear - 1.2)))
        wear = np.maximum(wear + np.array([-0.06, 0.01, 0.04])[action] * rng.uniform(0.5, 1.5, len(state)), 0)
        price = 0.8 * price + rng.normal(0, 0.6, len(state))
        return np.column_stack([wear, price]), reward - 20 * broken, broken

    def observe(self, state, rng):
        gauges = state + rng.normal(size=state.shape) * [0.02, 0]
        return np.column_stack([gauges, rng.normal(size=(len(state), 3))]).astype(np.float32)

    def good(self, seen):
        return np.where(seen[:, 0] > 0.45 + 0.2 * seen[:, 1], 0, np.where(seen[:, 1] > 0, 2, 1))

    def ruinous(self, seen):
        return np.full(len(seen), 2)


class Subscriptions(World):
    """The business table of ``datasets/subscriptions.py``, as numbers, so that the last release can read it too."""

    actions, gamma, episodes, cut, trials = 7, 0.95, 2_000, 18, 30_000

    def __init__(self):
        import subscriptions

        self.recipe = subscriptions

    def start(self, count, rng):
        return self.recipe.newcomers(count, rng)

    def step(self, state, action, rng):
        results, stayed = self.recipe.month(state.reset_index(drop=True), self.recipe.OFFERS.iloc[action], rng)
        ended = results.churned.to_numpy()
        padded = stayed if len(stayed) else state
        return padded.iloc[np.maximum((~ended).cumsum() - 1, 0)], results.revenue.to_numpy(), ended

    def observe(self, state, rng):
        levels = {"plan": self.recipe.PRICES, "country": ("US", "DE", "FR", "BR", "NA"), "source": ("paid", "organic")}
        numbers = [state.tickets, state.usage.fillna(50), state.nps.fillna(7), state.tenure, state.last_discount]
        flags = [state[name].to_numpy() == level for name, each in levels.items() for level in each]
        columns = [*numbers, state.addon_spend, state.usage.isna(), state.nps.isna(), *flags]
        return np.column_stack(columns).astype(np.float32)

    def practice(self, seen):
        usual, idle = [0.5, 0.22, 0.08, 0.05, 0.07, 0.04, 0.04], [0.15, 0.12, 0.2, 0.28, 0.08, 0.07, 0.1]
        return np.where(seen[:, 1:2] < 42, idle, usual)

    def good(self, seen):
        return np.where(seen[:, 0] > 0, 4, 0)  # Call whoever has a ticket.

    def ruinous(self, seen):
        return np.where(seen[:, 1] > 50, 3, 0)  # Mail a deep discount to those who would have stayed.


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


class Placebo:
    """A world that ignores the actions and draws its own, so that no policy has any gain."""

    def __init__(self, world):
        self.world = world

    def __getattr__(self, name):
        return getattr(self.world, name)

    def step(self, state, action, rng):
        return self.world.step(state, rng.integers(self.actions, size=len(action)), rng)


def draw(chances, rng):
    below = chances.cumsum(1)
    return (below <= rng.random((len(below), 1)) * below[:, -1:]).sum(1)
