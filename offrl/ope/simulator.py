"""A simulator that is learnt from the log: where each action leads, what it pays, and whether the episode ends."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from offrl.data.store import Matrix
from offrl.ope.networks import Perceptron, apply
from offrl.ope.rows import LogRows

WIDTH, UPDATES = 96, 2_500


@dataclass(frozen=True, kw_only=True, eq=False)
class Simulator:
    """From a state and an action: the mean and the spread of each input's change, the reward and the end."""

    log: LogRows
    inputs: Tensor  # [M, D]
    network: Perceptron
    actions: Tensor  # [A, A], each action as an input.
    moving: Tensor  # [C], the inputs that change within episodes.
    scale: Tensor  # [C + 1], of their changes and of the reward.
    middle: Tensor  # [C + 1]
    ending: float  # The logit of the share of steps that terminate.
    surprises: Tensor  # [K, C], logged changes less their forecast, over its spread.

    @classmethod
    def learn(cls, log: LogRows, numbers: Matrix, actions: int, rng: np.random.Generator) -> "Simulator":
        store, inputs = log.store, torch.from_numpy(numbers)
        going = torch.from_numpy(~store.terminated)
        changes = (inputs[log.following] - inputs[: log.acted]) * going[:, None]
        moving, rewards = changes.abs().amax(0).nonzero()[:, 0], torch.tensor(store.rewards)[:, None]
        changes, size, codes = changes[:, moving], len(moving), 2 * torch.eye(actions)
        middle = torch.cat([changes[going].mean(0), rewards[going].mean(0)])
        scale = torch.cat([changes[going].std(0, correction=0), rewards.std(0, correction=0)]).clamp(min=1e-20)
        targets = torch.cat([(torch.cat([changes, rewards], 1) - middle) / scale, ~going[:, None]], 1)
        given = torch.cat([inputs[: log.acted], codes[store.actions.tolist()]], 1)
        ending = float(torch.logit(targets[:, -1].mean(), 1e-9))

        def loss(outputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            # The spread is learnt as the size of the change's error, and moves no mean.
            change, spread, paid, end = outputs.split([size, size, 2, 1], 1)
            changed, reward, ended = targets.index_select(0, rows).split([size, 1, 1], 1)
            error, chance = (change - changed) * (1 - ended), (end + ending).sigmoid().clamp_(1e-9, 1 - 1e-6)
            unpaid = (paid - reward) * torch.cat([1 - ended, ended], 1)
            misfit = (
                error.square().sum() + unpaid.square().sum() - 8 * (1 - (chance - ended).abs()).add_(1e-9).log().sum()
            )
            return misfit, torch.cat(
                [error, 0.2 * (spread - error.abs()) * (1 - ended), unpaid, 4 * (chance - ended)], 1
            )

        network = Perceptron(given.shape[1], WIDTH, 2 * size + 3, rng)
        network.fit(given, loss, store.episodes, UPDATES, rng)
        some = rng.permutation(np.flatnonzero(going))[:20_000]
        outputs = apply(network, given[some])
        surprises = (targets[some, :size] - outputs[:, :size]) / _spread(outputs, size)
        return cls(
            log=log,
            inputs=inputs,
            network=network,
            actions=codes,
            moving=moving,
            scale=scale,
            middle=middle,
            ending=ending,
            surprises=surprises - surprises.mean(0),
        )

    def step(self, state: Tensor, action: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The next ``[B, D]`` inputs, the ``[B]`` expected rewards, and the ``[B]`` expected discounts."""
        size, outputs = len(self.moving), self.network(torch.cat([state, self.actions[action]], 1))
        surprises = self.surprises[torch.from_numpy(rng.integers(len(self.surprises), size=len(state)))]
        change = (outputs[:, :size] + _spread(outputs, size) * surprises) * self.scale[:-1] + self.middle[:-1]
        end = (outputs[:, -1] + self.ending).sigmoid()
        reward = torch.lerp(outputs[:, -3], outputs[:, -2], end) * self.scale[-1] + self.middle[-1]
        following = state.index_add(1, self.moving, change).clamp_(*self._range)
        return following, reward, self.log.gamma * (1 - end)

    @cached_property
    def _range(self) -> tuple[Tensor, Tensor]:
        return self.inputs.amin(0), self.inputs.amax(0)


def _spread(outputs: Tensor, size: int) -> Tensor:
    return outputs[:, size : 2 * size].clamp(min=0.02)
