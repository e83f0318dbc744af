"""The worlds that only the benchmark of learning uses. ``worlds.py`` says what a world is."""

import gymnasium
import numpy as np
from mdps import Mdp
from worlds import Chain, Control, World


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


class Catch(World):
    """Images. A ball falls slantwise among specks, and the paddle below must meet it."""

    actions, gamma, episodes, skill, randomness, trials, side = 3, 0.97, 1_500, 0.5, (0.6, 0.6), 2_000, 9

    def start(self, count, rng):
        ball, paddle = rng.integers(self.side, size=(2, count))
        return np.column_stack([np.zeros(count, int), ball, rng.choice([-1, 1], count), paddle])

    def step(self, state, action, rng):
        row, ball, slant, paddle = state.T
        ball, paddle = (np.clip(x, 0, self.side - 1) for x in (ball + slant, paddle + action - 1))
        ended = row + 2 == self.side
        return np.column_stack([row + 1, ball, slant, paddle]), ended * np.where(ball == paddle, 1.0, -1.0), ended

    def observe(self, state, rng):
        (row, ball, slant, paddle), each = state.T, np.arange(len(state))
        frames = np.zeros((len(state), self.side, self.side, 4), bool)
        frames[each, row, ball, (slant > 0) * 1] = frames[each, -1, paddle, 2] = True
        frames[..., 3] = rng.random(frames.shape[:3]) < 0.02
        return frames

    def good(self, seen):
        row, ball, rightward = np.unravel_index(
            seen[..., :2].reshape(len(seen), -1).argmax(1), (self.side, self.side, 2)
        )
        landing = np.clip(ball + (2 * rightward - 1) * (self.side - 1 - row), 0, self.side - 1)
        return 1 + np.sign(landing - seen[:, -1, :, 2].argmax(1))

    def ruinous(self, seen):
        return 2 - self.good(seen)


class Acrobot(Control):
    name, actions, episodes, cut, randomness, trials = "Acrobot-v1", 3, 120, 300, (0.5, 0.9), 60

    def good(self, seen):
        return np.where(seen[:, 5] > 0, 2, 0)

    def ruinous(self, seen):
        return 2 - self.good(seen)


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


class Forage(World):
    """Images. Walk to the food, and not into the pit."""

    actions, gamma, episodes, cut, skill, randomness, trials, side = 4, 0.9, 1_500, 25, 0.7, (0.6, 0.6), 2_000, 7
    moves = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])

    def start(self, count, rng):
        cells = rng.random((count, self.side**2)).argsort(1)[:, :3]
        return np.stack(np.divmod(cells, self.side), 2)

    def step(self, state, action, rng):
        after = state.copy()
        after[:, 0] = np.clip(state[:, 0] + self.moves[action], 0, self.side - 1)
        fed, fallen = (after[:, 1:] == after[:, :1]).all(2).T
        return after, fed - 1.0 * fallen, fed | fallen

    def observe(self, state, rng):
        frames = np.zeros((len(state), self.side, self.side, 3), bool)
        frames[np.arange(len(state))[:, None], state[..., 0], state[..., 1], np.arange(3)] = True
        return frames

    def good(self, seen):
        return self._distances(seen).argmin(1)

    def ruinous(self, seen):
        return self._distances(seen).argmax(1)

    def _distances(self, seen):
        """To the food, after each move."""
        walker, food, _ = np.stack(np.divmod(seen.reshape(len(seen), -1, 3).argmax(1).T, self.side), 2)
        return np.square((walker - food)[:, None] + self.moves).sum(2)


def toy_text(name, *, gamma, episodes, cut, **arguments):
    """One of Gymnasium's small tasks, with integer states."""
    env = gymnasium.make(name, **arguments).unwrapped
    states = env.observation_space.n
    moves, rewards = np.zeros((2, states, env.action_space.n, states + 1))
    for state, action in np.ndindex(moves.shape[:2]):
        for chance, after, reward, ended in env.P[state][action]:
            moves[state, action, states if ended else after] += chance
            rewards[state, action, states if ended else after] += chance * reward
    rewards /= np.where(moves > 0, moves, 1)
    mdp = Mdp(moves=moves, rewards=rewards, start=env.initial_state_distrib, gamma=gamma, places=None, blur=0, cut=cut)
    world = Chain(mdp, "integer", episodes)
    world.skill, world.trials = 0.8, 2_000
    return world
