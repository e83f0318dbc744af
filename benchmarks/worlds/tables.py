"""Noisy tables, as businesses and clinics log them."""

import numpy as np

from benchmarks.worlds.world import World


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
        taken = rng.random(len(state)) < self._uptake(state)[np.arange(len(state)), action]
        return state, taken * self.pays[action], np.ones(len(state), bool)

    def good(self, seen):
        return (self._uptake(seen) * self.pays).argmax(1)

    def ruinous(self, seen):
        return (self._uptake(seen) * self.pays).argmin(1)

    def _uptake(self, state):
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


class Clinic(World):
    """A noisy table. Each treatment has a price, and slightly helps some patients. Most features are idle."""

    gamma, cut, skill, randomness, trials = 0.9, 12, 0.5, (0.6, 0.6), 40_000

    def __init__(self, seed, *, features, actions, episodes):
        rng = np.random.default_rng(seed)
        self.features, self.actions, self.episodes = features, actions, episodes
        self.suits = rng.normal(size=(3, actions)) * (np.arange(actions) > 0)
        self.prices = rng.uniform(0.1, 0.4, actions) * (np.arange(actions) > 0)

    def start(self, count, rng):
        return rng.normal(size=(count, self.features))

    def step(self, state, action, rng):
        health, after = state[:, 0], state.copy()
        effect = self._effects(state)[np.arange(len(state)), action]
        after[:, 0] = 0.8 * health + effect + rng.normal(0, 0.5, len(state))
        after[:, 3::2] = 0.7 * state[:, 3::2] + rng.normal(0, 0.7, state[:, 3::2].shape)
        lost = rng.random(len(state)) < 1 / (1 + np.exp(2.5 + 0.7 * health))
        return after, 2 + 0.5 * np.tanh(health) - self.prices[action] + rng.normal(0, 1.5, len(state)), lost

    def good(self, seen):
        return (3 * self._effects(seen) - self.prices).argmax(1)

    def ruinous(self, seen):
        return (3 * self._effects(seen) - self.prices).argmin(1)

    def _effects(self, state):
        traits = np.column_stack([state[:, 1], np.sign(state[:, 2] - 0.3), np.abs(state[:, 3]) - 0.8])
        return 0.2 * np.tanh(traits @ self.suits)


class Tutor(World):
    """A noisy table. A lesson teaches most when it fits the pupil's level, and a tired pupil may leave."""

    actions, gamma, episodes, cut, skill, randomness, trials = 5, 0.93, 2_500, 20, 0.55, (0.5, 0.5), 20_000

    def start(self, count, rng):
        return np.column_stack([rng.uniform(0, 2.5, count), rng.uniform(0, 1, count), rng.normal(size=(count, 14))])

    def step(self, state, action, rng):
        (level, tired), after = state.T[:2], state.copy()
        learnt = (action > 0) * 0.12 * np.exp(-np.square(action - 1 - level)) / (1 + tired)
        after[:, 0] = np.clip(level + learnt + rng.normal(0, 0.05, len(state)), 0, 4)
        after[:, 1] = np.where(action > 0, 0.9 * tired + 0.05 * action, 0.3 * tired)
        after[:, 9:] = rng.normal(size=after[:, 9:].shape)
        left = rng.random(len(state)) < 0.02 + 0.06 * tired**2
        return after, rng.poisson(0.4 + 0.3 * level) * 1.0, left

    def good(self, seen):
        return np.where(seen[:, 1] > 0.5, 0, 1 + np.clip(seen[:, 0].round(), 0, 3)).astype(int)

    def ruinous(self, seen):
        return np.where(seen[:, 0] > 2.5, 1, 4)


class Seats(World):
    """Twenty days to sell a flight's seats, at one of five fares each day. Two more readings are idle."""

    actions, gamma, episodes, skill, randomness, trials = 5, 1.0, 1_200, 0.5, (0.4, 0.4), 10_000
    fares = np.array([50.0, 80, 110, 150, 200])

    def start(self, count, rng):
        return np.column_stack([rng.integers(15, 40, count), np.full(count, 20), rng.normal(size=(count, 3))])

    def step(self, state, action, rng):
        seats, days, interest = state.T[:3]
        patience = 70 + 60 / (1 + days / 4)
        sold = np.minimum(seats, rng.poisson(5 * np.exp(0.35 * interest - self.fares[action] / patience)))
        after = np.column_stack([seats - sold, days - 1, state[:, 2:]])
        return after, sold * self.fares[action], (days == 1) | (sold == seats)

    def good(self, seen):
        fare = 90 * (np.log(5 * np.maximum(seen[:, 1], 1) / np.maximum(seen[:, 0], 1)) + 0.35 * seen[:, 2])
        return np.abs(np.maximum(fare, 90)[:, None] - self.fares).argmin(1)

    def ruinous(self, seen):
        return np.where(seen[:, 2] > 0, 0, 4)
