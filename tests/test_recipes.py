import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import offrl

DATASETS = Path(__file__).parents[1] / "datasets"


def recipe(name):
    return SimpleNamespace(**runpy.run_path(str(DATASETS / name)))


def test_the_sepsis_log_returns_its_policys_exact_value():
    sepsis = recipe("sepsis.py")
    clinicians, data = sepsis.load_mdp().clinicians, sepsis.draw_log(10_000, seed=0)
    likeliest = clinicians.argmax(1)

    assert sepsis.exact_value(clinicians) == pytest.approx(0.7818, abs=1e-4)
    assert sepsis.exact_value(likeliest) == pytest.approx(sepsis.exact_value(np.eye(25)[likeliest]))
    assert data.returns().mean() == pytest.approx(0.7818, abs=0.015)  # Its standard error is 0.004.
    assert (data.num_episodes, data.num_actions, data.store.terminated.sum()) == (10_000, 25, 10_000)


def test_the_cartpole_recipe_draws_a_log_like_the_example():
    data, example = recipe("cartpole.py").draw_log(200, seed=1), offrl.load_dataset(DATASETS / "cartpole.h5")

    assert data.env_id == example.env_id
    assert data.returns().mean() == pytest.approx(example.returns().mean(), rel=0.3)
    # With true probabilities, the mean of their inverse is the number of actions.
    assert (1 / data.store.action_probs).mean() == pytest.approx(2, abs=0.03)
