"""The policy, played in the learnt simulator.

That gives values which extrapolate as the dynamics do, for the solve to correct. It is also a second estimate:
it sees a policy drift out of the log one supported step at a time, which no sum over logged steps can.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offrl.data.store import Floats, Matrix
from offrl.ope.basis import WIDTH, Features
from offrl.ope.networks import Perceptron, apply, cross_entropy
from offrl.ope.rows import chunks
from offrl.ope.simulator import Simulator

UPDATES = 400  # For the copy of the policy, and for its values.
WALKS = 256  # From the starts, and as many from anywhere in the log. More, if episodes are short.
FAINT = 0.02  # The discount at which walks end.
LONGEST, HELD_VALUES = 1_000, 2**27  # The most steps in a walk, and numbers in all of them.
DRAWS = 4  # Simulated steps beside each logged one.
FAMILIAR = 0.999  # The share of the behaviour policy's visits that count as inside the log.

Act = Callable[[Tensor], Tensor]


class Simulation(NamedTuple):
    returns: Floats  # [W], simulated from the log's starts.
    forecast: Floats  # [M], the values in the simulator.
    errors: Floats  # [N], the forecast's temporal-difference errors as the simulator expects them.
    drift: float  # The share of the policy's visits that lie outside the log.


class Walks(NamedTuple):
    """``T`` steps of ``W`` walks, of which the first half begin at the log's starts."""

    states: Tensor  # [T, W, D]
    alive: Tensor  # [T, W], the discounted chance of getting there.
    returns: Tensor  # [T, W], from there on.


@dataclass(frozen=True, eq=False)
class ModelBased:
    simulator: Simulator
    features: Features
    border: Tensor  # [2 * D + 1], the distances beyond which a state is outside the log.

    @classmethod
    @torch.inference_mode()
    def of(cls, simulator: Simulator, features: Features, behavior: Matrix, rng: np.random.Generator) -> "ModelBased":
        """The behaviour policy is simulated too, so that the simulator's own errors do not count as drift."""
        simulated = _visits(_walk(simulator, _copy(simulator, behavior, rng), rng), rng)
        logged = simulator.inputs[rng.permutation(len(simulator.inputs))[:50_000]]
        borders = [np.quantile(_distances(features, x).numpy(), FAMILIAR, 0) for x in (simulated, logged)]
        return cls(simulator, features, torch.from_numpy(np.maximum(*borders).astype(np.float32)))

    @torch.inference_mode()
    def simulate(self, policy: Matrix, used: NDArray[np.bool_], seed: int) -> Simulation:
        """On a policy's ``[N, A]`` chances. Errors are simulated only at the ``[N]`` steps that are ``used``."""
        simulator, rng = self.simulator, np.random.default_rng(seed)
        act = _copy(simulator, policy, rng)
        walks = _walk(simulator, act, rng)
        value = _values(walks, rng)
        forecast, errors, steps = (
            apply(value, simulator.inputs).double().numpy(),
            np.zeros(len(used)),
            np.flatnonzero(used),
        )
        for part in chunks(len(steps), 1024 * DRAWS):
            state = simulator.inputs[np.tile(steps[part], DRAWS)]
            following, reward, discount = simulator.step(state, act(state), rng)
            targets = (reward + discount * value(following)).view(DRAWS, -1).mean(0)
            errors[steps[part]] = targets.numpy() - forecast[steps[part]]
        drift = float((_distances(self.features, _visits(walks, rng)) > self.border).float().mean(0).max())
        returns = walks.returns[0].chunk(2)[0].double().numpy()
        return Simulation(returns, forecast, errors, max(drift - (1 - FAMILIAR), 0))


def _copy(simulator: Simulator, policy: Matrix, rng: np.random.Generator) -> Act:
    """A network that acts as the ``[N, A]`` chances do, since a column cannot be asked about new states."""
    inputs, chances = simulator.inputs, torch.from_numpy(policy)
    copy, sure = Perceptron(inputs.shape[1], WIDTH, policy.shape[1], rng), policy.max(1).mean() > 0.99
    copy.fit(inputs, lambda x, rows: cross_entropy(x, chances[rows]), simulator.log.store.episodes, UPDATES, rng)

    def act(state: Tensor) -> Tensor:
        logits = copy(state)
        return (logits if sure else logits + torch.from_numpy(rng.gumbel(size=logits.shape))).argmax(1)

    return act


def _walk(simulator: Simulator, act: Act, rng: np.random.Generator) -> Walks:
    log = simulator.log
    count = int(np.clip(40 * WALKS / log.store.lengths.mean(), WALKS, 8 * WALKS))
    most_steps = min(-math.log(FAINT) / (1 - log.gamma), LONGEST) if log.gamma < 1 else LONGEST
    count = min(count, int(HELD_VALUES / (2 * most_steps * simulator.inputs.shape[1])) + 1)
    begins = np.concatenate([np.resize(rng.permutation(log.starts), count), rng.integers(len(log.rows), size=count)])
    state, alive, steps = simulator.inputs[begins], torch.ones(2 * count), list[tuple[Tensor, ...]]()
    left = torch.from_numpy(log.store.lengths.max() - log.steps[begins])
    while len(steps) < LONGEST and alive.mean() > FAINT:
        following, reward, discount = simulator.step(state, act(state), rng)
        if log.timed:
            discount *= left > len(steps) + 1
        steps.append((state, alive, reward, discount))
        state, alive = following, alive * discount + 1e-20
    states, alives, returns, discounts = map(torch.stack, zip(*steps, strict=True))
    # What is left goes on as the last steps did.
    late = slice(len(steps) * 3 // 4, None)
    ending = ((1 - discounts[late]) * alives[late]).sum(0).maximum(alives[late].sum(0) / LONGEST)
    ahead = (returns[late] * alives[late]).sum(0) / ending
    for time in reversed(range(len(steps))):
        ahead = returns[time].addcmul_(discounts[time], ahead)
    return Walks(states, alives, returns)


def _values(walks: Walks, rng: np.random.Generator) -> Callable[[Tensor], Tensor]:
    """A network that is fitted to the walks' returns."""
    time, walk = (torch.from_numpy(rng.random(walks.alive.shape, np.float32)) < walks.alive).nonzero().T
    returns = walks.returns[time, walk][:, None]
    middle, spread = returns.mean(), returns.std(correction=0).clamp(min=1e-20)
    network, targets = Perceptron(walks.states.shape[2], WIDTH, 1, rng), (returns - middle) / spread

    def loss(outputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        errors = outputs - targets[rows]
        return errors.square().sum(), errors

    network.fit(walks.states[time, walk], loss, walk.numpy(), UPDATES, rng)
    return lambda state: network(state)[:, 0] * spread + middle


def _visits(walks: Walks, rng: np.random.Generator) -> Tensor:
    """``[B, D]`` states, as often as an episode from the log's starts meets them."""
    alive = walks.alive.chunk(2, 1)[0]
    time, walk = (torch.from_numpy(rng.random(alive.shape, np.float32)) < alive).nonzero().T
    return walks.states[time, walk]


def _distances(features: Features, states: Tensor) -> Tensor:
    """``[B, 2 * D + 1]``: each input upwards and downwards, and the squared Mahalanobis distance of the features."""
    return apply(lambda rows: torch.cat([rows, -rows, features.of(rows).square().sum(1, keepdim=True)], 1), states)
