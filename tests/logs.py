"""Small logs whose right answers are known, and a learner on them."""

import numpy as np
import torch

import offrl
from offrl.training.config import Config
from offrl.training.defaults import decide
from offrl.training.learner import Learner
from offrl.training.planning import plan_network
from offrl.training.world import World

TINY = {"hidden": (16,), "batch_size": 16, "device": "cpu"}


def random_log(shape=(3,), dtype="float32", actions=4, rows=240, masks=False, seed=0):
    """Episodes of 6 steps, of which every other one is cut off."""
    random = np.random.default_rng(seed)
    taken = np.arange(rows) % actions
    mask = (random.random((rows, actions)) < 0.6) | (taken[:, None] == np.arange(actions))
    return offrl.Dataset.from_arrays(
        observations=(random.random((rows, *shape)) * 5 - (dtype == "bool") * 2).clip(0).astype(dtype),
        actions=taken,
        rewards=random.normal(size=rows),
        terminals=np.arange(rows) % 12 == 5,
        timeouts=np.arange(rows) % 12 == 11,
        action_masks=mask if masks else None,
    )


def bandit(actions, rewards):
    """One-step episodes in one state."""
    rows = len(rewards)
    return offrl.Dataset.from_arrays(
        observations=np.zeros((rows, 1), "f4"), actions=actions, rewards=rewards, terminals=np.ones(rows, bool)
    )


def learner(data, device="cpu", encoder=None, **options):
    world = World(torch.device(device))
    if encoder is not None:
        options["encoder"] = encoder if isinstance(encoder, str) else "custom"
    plan = decide(Config.of({**TINY, "steps": 100, "compile": False, **options}), data, world)
    torch.manual_seed(0)
    return Learner(plan, plan_network(plan, data), data.store, world, None if isinstance(encoder, str) else encoder)


# Between them, every head, encoder and option that changes what the step computes.
VARIANTS = {
    "default": ({}, {}),
    "dqn with cql and masks": ({"masks": True}, {"algo": "dqn", "cql_weight": 1.0}),
    "iqn with risk": ({}, {"algo": "iqn", "risk": "cvar:0.3", "n_step": 3}),
    "c51 with risk and a gru": ({}, {"algo": "c51", "risk": "cvar:0.5", "window": 3, "encoder": "gru"}),
    "rem ensemble on states": ({"shape": (), "dtype": "int64"}, {"algo": "rem", "ensemble": 3, "pessimism": 1.0}),
    "bc on frames": ({"shape": (24, 24), "dtype": "uint8"}, {"algo": "bc", "window": 2}),
    "board ensemble": (
        {"shape": (5, 5, 2), "dtype": "bool", "actions": 26, "masks": True},
        {"augment": True, "ensemble": 2, "kappa": 0.0},
    ),
}
