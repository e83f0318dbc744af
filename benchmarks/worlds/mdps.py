"""Small MDPs whose values are known exactly, seen through several kinds of observation, and logs of them."""

from dataclasses import dataclass

import gymnasium
import numpy as np

import offrl
from benchmarks.worlds.world import World, draw

KINDS = ("integer", "one-hot", "noisy")


@dataclass(frozen=True, kw_only=True, eq=False)
class Mdp:
    moves: np.ndarray  # [S, A, S + 1]; the last column ends the episode.
    rewards: np.ndarray  # [S, A, S + 1]
    start: np.ndarray  # [S]
    gamma: float
    places: np.ndarray  # [S, D], what a noisy observation is centred on.
    blur: np.ndarray | float  # The standard deviation of its noise.
    reward_noise: float = 0.0
    cut: int | None = None  # The log truncates episodes here, and the value goes on.
    deadline: int | None = None  # Episodes terminate here, by a clock that is not observed.

    def q_values(self, table):
        """``[S, A]`` under a policy of ``[S, A]`` probabilities."""
        pay, moves = (self.moves * self.rewards).sum(2), self.gamma * self.moves[:, :, :-1]
        chain, mean = np.einsum("sa,sat->st", table, moves), (table * pay).sum(1)
        if self.deadline is None:
            return pay + moves @ np.linalg.solve(np.eye(len(chain)) - chain, mean)
        return pay + moves @ sum(np.linalg.matrix_power(chain, k) @ mean for k in range(self.deadline - 1))

    def value(self, table):
        return float(self.start @ (table * self.q_values(table)).sum(1))

    def extreme(self, sign):
        """The best (1) or the worst (-1) table, by policy iteration."""
        table = np.full(self.moves.shape[:2], 1 / self.moves.shape[1])
        for _ in range(20):
            table = np.eye(table.shape[1])[(sign * self.q_values(table)).argmax(1)]
        return table

    def observe(self, states, kind, rng):
        if kind == "noisy":
            return (self.places[states] + self.blur * rng.normal(size=self.places[states].shape)).astype(np.float32)
        return states if kind == "integer" else np.eye(len(self.start), dtype=np.float32)[states]

    def table_of(self, policy, kind):
        """An offrl policy's ``[S, A]`` probabilities. Noise is averaged out over 200,000 draws."""
        count, actions = self.moves.shape[:2]
        states = np.repeat(np.arange(count), 200_000 // count if kind == "noisy" else 1)
        chosen = policy.predict(self.observe(states, kind, np.random.default_rng(0)))
        return np.eye(actions)[chosen].reshape(count, -1, actions).mean(1)

    def log(self, table, episodes, kind, rng, *, probabilities=True):
        """A log of the policy ``table``, which acts on the true state."""
        count, steps = len(self.start), []
        episode, state = np.arange(episodes), rng.choice(count, episodes, p=self.start)
        while len(episode):
            action = draw(table[state], rng)
            after = draw(self.moves[state, action], rng)
            ended = (after == count) | (len(steps) + 1 == self.deadline)
            cut = ~ended & (len(steps) + 1 == self.cut)
            steps.append(np.stack([episode, state, action, after, ended, cut]))
            episode, state = episode[~ended & ~cut], after[~ended & ~cut]
        rows = np.concatenate(steps, 1)
        _, state, action, after, ended, cut = rows[:, rows[0].argsort(kind="stable")]
        seen, following = self.observe(state, kind, rng), self.observe(after % count, kind, rng)
        going = np.flatnonzero(ended + cut == 0)
        following[going] = seen[going + 1]
        return offrl.Dataset.from_arrays(
            observations=seen,
            next_observations=following,
            actions=action,
            rewards=self.rewards[state, action, after] + self.reward_noise * rng.normal(size=len(state)),
            terminals=ended > 0,
            timeouts=cut > 0,
            action_probs=table[state, action] if probabilities else None,
            num_actions=table.shape[1],
        )


def tangle(seed, *, states, actions, ending, gamma, **limits):
    """Random sparse moves. Pay depends on the state reached, so a good action shows only later."""
    rng = np.random.default_rng(seed)
    moves = rng.dirichlet(np.full(states, 2 / states), (states, actions))
    ends = ending * rng.uniform(0.5, 1.5, (states, actions, 1))
    pay = rng.random(states + 1) ** 2 + 0.2 * rng.random((states, actions, 1))
    return Mdp(
        moves=np.concatenate([(1 - ends) * moves, ends], 2),
        rewards=pay,
        start=rng.dirichlet(np.ones(states)),
        gamma=gamma,
        places=rng.normal(size=(states, 8)),
        blur=0.4,
        reward_noise=0.3,
        **limits,
    )


def ledge(length=10):
    """A corridor that pays 1 at its far end. Wait, walk or run: the faster, the likelier a fall."""
    rng, state = np.random.default_rng(0), np.arange(length)
    moves = np.zeros((length, 3, length + 1))
    rewards = np.zeros_like(moves)
    for action, (stride, fall) in enumerate([(-1, 0.02), (1, 0.02), (2, np.where(state % 3 == 1, 0.4, 0.02))]):
        moves[state, action, np.clip(state + stride, 0, length)] += (1 - fall) * 0.8
        moves[state, action, state] += (1 - fall) * 0.2
        moves[state, action, length] += fall
    # The far end is a state of its own, so that reaching it and falling differ in their pay.
    moves[-1], moves[-2, 2] = np.eye(length + 1)[length], moves[-2, 1]
    rewards[-1] = 1
    places = np.column_stack([np.eye(length), rng.normal(size=(length, 2)) * 0.1])
    return Mdp(moves=moves, rewards=rewards, start=np.eye(length)[0], gamma=1.0, places=places, blur=0.2)


def ridge(bins=120):
    """A position that drifts away from the middle and pays most there. Two more readings are pure noise."""
    place = np.linspace(-1, 1, bins)
    aim = 1.08 * place[:, None] + np.array([-0.12, 0.0, 0.12])
    density = np.exp(-0.5 * ((place - aim[..., None]) / 0.08) ** 2) / (0.08 * np.sqrt(2 * np.pi)) * (2 / (bins - 1))
    density /= np.maximum(density.sum(2, keepdims=True), 1)
    moves = np.concatenate([density, np.maximum(1 - density.sum(2, keepdims=True), 0)], 2)
    start = (np.abs(place) < 0.5) / (np.abs(place) < 0.5).sum()
    return Mdp(
        moves=moves,
        rewards=np.broadcast_to((1 - place**2)[:, None, None], moves.shape),
        start=start,
        gamma=0.98,
        places=np.column_stack([place, np.zeros((bins, 2))]),
        blur=np.array([0.01, 1.0, 1.0]),
        cut=60,
    )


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


def toy_text(name, *, gamma, episodes, cut, **arguments):
    """One of Gymnasium's small tasks, with integer states."""
    env = gymnasium.make(name, **arguments).unwrapped
    states = env.observation_space.n
    moves, rewards = np.zeros((2, states, env.action_space.n, states + 1))
    for state, action in np.ndindex(moves.shape[:2]):
        for probability, after, reward, ended in env.P[state][action]:
            moves[state, action, states if ended else after] += probability
            rewards[state, action, states if ended else after] += probability * reward
    rewards /= np.where(moves > 0, moves, 1)
    mdp = Mdp(moves=moves, rewards=rewards, start=env.initial_state_distrib, gamma=gamma, places=None, blur=0, cut=cut)
    world = Chain(mdp, "integer", episodes)
    world.skill, world.trials = 0.8, 2_000
    return world


MDPS = {
    "short": tangle(1, states=12, actions=3, ending=0.2, gamma=1.0),
    "long": tangle(2, states=30, actions=4, ending=0.005, gamma=0.99, cut=80),
    "deadline": tangle(3, states=8, actions=2, ending=0.0, gamma=1.0, deadline=12),
    "ledge": ledge(),
    "ridge": ridge(),
}
