"""Tiny environments, policies with weights set by hand, and the command line."""

import json
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from click.testing import CliRunner
from gymnasium import spaces

from offrl.data.actions import Actions
from offrl.data.schema import Leaf, Schema
from offrl.models.model import Architecture, Network
from offrl.policy.policy import Policy
from offrl.policy.readout import Readout
from offrl.policy.rule import Rule
from offrl_cli.main import main


class Walk(gymnasium.Env):
    """Three steps, or with ``length=None`` no end. It observes the step and a coin, and pays the action's index."""

    made: ClassVar[list] = []

    def __init__(self, length=3, actions=2, start=0, mask=None):
        self.length, self.mask, self.closed, self.taken = length, mask, False, []
        self.action_space = spaces.Discrete(actions, start=start)
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.state = np.zeros(2, np.float32)  # Written over at each step, as some simulators do.
        self.made.append(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        assert not self.closed
        self.state[:] = 0, self.np_random.random()
        return self.state, self.info()

    def step(self, action):
        assert action in self.action_space
        self.taken.append(action)
        self.state[0] += 1
        return self.state, float(action - self.action_space.start), self.state[0] == self.length, False, self.info()

    def info(self):
        return {} if self.mask is None else {"action_mask": np.array(self.mask, np.int8)}

    def close(self):
        self.closed = True


def endless():
    return Walk(length=None)


def constant_policy(quantiles, *, shape=(2,), gamma=1.0, window=1, action_base=0, uses_masks=False):
    """A policy with the same ``[A, N]`` quantiles everywhere."""
    table = torch.tensor(quantiles, dtype=torch.float32)
    leaves = (Leaf(key=(), shape=shape, dtype="float32"),)
    schema = Schema(leaves=leaves, actions=Actions(count=len(table), base=action_base), masked=uses_masks)
    network = Network(
        Architecture(schema=schema, hidden=(4,), head="qr-dqn", outputs=table.shape[1], window=window)
    ).requires_grad_(False)
    network.head.linear.weight.zero_()
    network.head.linear.bias.copy_(table)
    return Policy(Readout(network, Rule()), gamma=gamma)


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
    return result


def facts(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(*arguments, status=1):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (status, "")
    return result.stderr
