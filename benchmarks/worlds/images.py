"""Worlds that are seen as small images."""

import numpy as np

from benchmarks.worlds.world import World


class Catch(World):
    """A ball falls slantwise among specks, and the paddle below must meet it."""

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


class Forage(World):
    """Walk to the food, and not into the pit."""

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
