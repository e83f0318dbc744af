"""Small logs whose right answers are known, and a learner on them."""

import numpy as np
import torch

import offrl
from offrl.config.config import Config
from offrl.models.model import Network
from offrl.replay.transitions import Transitions
from offrl.runtime.processes import ProcessGroup
from offrl.runtime.step import Step
from offrl.training.architecture import limited_costs, plan_network
from offrl.training.defaults import resolve
from offrl.training.learner import Learner

TINY = {"hidden": (16,), "batch_size": 16, "device": "cpu", "folds": 0}


def random_log(shape=(3,), dtype="float32", actions=4, rows=240, masks=False, seed=0, highest=5):
    """Episodes of 6 steps, of which every other one is cut off."""
    random = np.random.default_rng(seed)
    taken = np.arange(rows) % actions
    mask = (random.random((rows, actions)) < 0.6) | (taken[:, None] == np.arange(actions))
    return offrl.Dataset.from_arrays(
        observations=(random.random((rows, *shape)) * highest - (dtype == "bool") * 2).clip(0).astype(dtype),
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


def learner(data, device="cpu", encoder=None, episodes=None, **options):
    world = ProcessGroup(torch.device(device))
    if encoder is not None:
        options["encoder"] = encoder if isinstance(encoder, str) else "custom"
    plan = resolve(Config.of({**TINY, "steps": 100, "compile": False, **options}), data, world)
    episodes = np.arange(len(data.store.first_rows)) if episodes is None else np.array(episodes)
    torch.manual_seed(plan.seed)
    network = Network(plan_network(plan, data.select(episodes)), None if isinstance(encoder, str) else encoder)
    if network.advantage:  # Any will do, so long as it is not the same for every seed.
        network.advantage.columns.random_(2)
        for tensor in (x for x in network.advantage.buffers() if x.is_floating_point()):
            tensor.uniform_(0, 0.3)
    return Learner(plan, network, data.store, episodes, world.device)


def transitions_for(data, plan):
    costs = limited_costs(data, plan.limit) if plan.limit else None
    shape = {"n_step": plan.n_step, "window": plan.window, "history": plan.history > 0}
    return Transitions(data.store, gamma=plan.gamma, costs=costs, **shape)


def step_of(data, *learners, capture=True):
    return Step(
        learners, transitions_for(data, learners[0].plan), ProcessGroup(learners[0].totals.device), capture=capture
    )


def single_step(data, device="cpu", **options):
    return step_of(data, learner(data, device, **options))


def unlike_learners(data, device="cpu", **options):
    """Three that can share a step, and differ in all that its members may."""
    found, count = [], len(data.store.first_rows)
    for index in range(3):
        own = {"seed": index, "lr": 1e-3 * (index + 1), "polyak": 0.1 * (index + 1), "weight_decay": 0.1 * index}
        own |= {
            name: options[name] * (index + 1)
            for name in ("cql_weight", "pessimism", "lapse", "lasso")
            if name in options
        }
        own |= {"risk": f"cvar:{0.2 * (index + 1)}"} if "risk" in options else {}
        own |= {} if options.get("algo") == "bc" else {"behavior_weight": 0.05 * 5**index}
        episodes = [episode for episode in range(count) if episode % 3 != index]
        found.append(learner(data, device, episodes=episodes, **{**options, **own, "steps": 100 + 50 * index}))
    return found


# Between them, every head, encoder and option that changes what the step computes.
VARIANTS = {
    "default": ({}, {}),
    "a planning head, with a lasso and masks": ({"masks": True}, {"lapse": 0.2, "lasso": 0.01}),
    "an advantage, in an ensemble": ({"masks": True}, {"advantage": "sparse", "ensemble": 2}),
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
# For the tests of a step. To be served, these need more than observations.
STEP_VARIANTS = VARIANTS | {
    "many actions": ({"actions": 300}, {"lapse": 0.2}),
    "a history and a limit": ({}, {"history": 2, "limit": "action <= 2", "price": 0.5, "n_step": 2}),
    "both beside an advantage": ({}, {"history": 1, "limit": "action <= 2", "price": 0.5, "advantage": "sparse"}),
}
