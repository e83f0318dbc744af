"""ICU-Sepsis, from ``datasets/sepsis.py``."""

import numpy as np

from benchmarks.worlds.world import World, recipe


class Sepsis(World):
    actions, gamma, episodes, trials = 25, 1.0, 2_000, 100_000

    def __init__(self):
        sepsis = recipe("sepsis")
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
