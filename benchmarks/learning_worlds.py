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
