"""Judging from images, of which the estimator makes out little."""

import numpy as np
import pytest

import offrl
from offrl.ope import Estimator, assess
from offrl.ope.bias import unseen_bias
from offrl.ope.candidates import Candidate, Choices
from offrl.ope.candidates import trained as candidate_of
from tests.ope.logs import holds, log, trained


def test_the_bias_bound_is_worked_by_hand():
    # Three steps an episode, and half of them unlike the logger's: 1 / (1 - 2/3 * 1/2) = 1.5 come before a departure.
    visits, ratios, errors = np.full(4, 0.75), np.array([2, 0, 2, 0]), np.array([2.0, 9, -2, 9])

    assert unseen_bias(visits, ratios, errors) == pytest.approx(0.75 * 0.5 * 12**0.5)
    assert unseen_bias(visits, np.ones(4), errors) == unseen_bias(visits / 3, ratios, errors) == 0


@pytest.fixture(scope="module")
def hidden():
    """Two coins in a row. It pays 1 if both are heads, and the second frame shows the first coin in a single pixel."""
    rng = np.random.default_rng(0)
    coins, frames = rng.integers(2, size=(600, 2)), rng.integers(256, size=(600, 2, 40, 40), dtype=np.uint8)
    frames[:, :, 0, 0] = coins[:, :1] * [0, 1]
    data = offrl.Dataset.from_arrays(
        observations=frames.reshape(-1, 40, 40),
        actions=coins.ravel(),
        rewards=(coins.prod(1, keepdims=True) * [0.0, 1.0]).ravel(),
        terminals=np.tile([False, True], 600),
        action_probs=np.full(1200, 0.5),
    )
    return Estimator(data, gamma=1), np.stack([np.ones(600), coins[:, 0]], 1).ravel()


def always_heads(estimator, values):
    choices = Choices(np.tile(np.float32([0, 1]), (1200, 1)), values=values)
    return assess(estimator, Candidate(choose=lambda _: choices), tails=False)


def test_what_the_estimator_cannot_see_widens_the_interval(hidden):
    found = always_heads(hidden[0], None)

    assert holds(found.interval, 1) and found.uncertain.above > 0.1 and found.support["high_dimensional"]


def test_a_models_true_values_all_but_settle_the_estimate_and_wild_ones_do_no_harm(hidden):
    estimator, values = hidden
    found, wild = always_heads(estimator, values), np.random.default_rng(0).normal(5, 3, 1200)

    assert found.value == pytest.approx(1, abs=0.01) and found.uncertain.above < 0.1 and found.verdict == "better"
    assert always_heads(estimator, wild).interval == pytest.approx(always_heads(estimator, None).interval, abs=0.02)


def test_no_model_forecasts_the_episodes_that_it_learnt_from_or_at_another_discount():
    paying = [log(*[[(0, 0, paid), (1, 1, paid)]] * 4) for paid in (1.0, -1.0)]
    (served, fold), points = (
        (trained(x, algo="dqn", steps=20, gamma=1) for x in paying),
        Estimator(paying[0], gamma=1).log,
    )
    values = candidate_of(served, [(fold, points.store.first_rows[:1])]).choose(points).values

    def own(policy):
        return policy.q_values(np.arange(2))[np.arange(2), policy.predict(np.arange(2))]

    assert values == pytest.approx([*own(fold), *np.tile(own(served), 3)], abs=1e-5)
    assert candidate_of(served, trained_on=True).choose(points).values is None
    assert candidate_of(served).choose(Estimator(paying[0], gamma=0.5).log).values is None


@pytest.mark.parametrize(
    ("shape", "high_dimensional"), [((8, 9), False), ((8, 8), False), ((9, 9), True), ((1025,), True)]
)
def test_a_matrix_of_features_or_a_small_board_is_no_image(shape, high_dimensional):
    seen, steps = np.random.default_rng(0).normal(size=(200, *shape)), np.arange(200)
    data = offrl.Dataset.from_arrays(
        observations=seen, actions=steps % 2, rewards=steps * 1.0, terminals=steps % 4 == 3
    )

    assert Estimator(data, gamma=1).high_dimensional == high_dimensional


def test_a_note_says_that_images_show_little():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=400)
    data = offrl.Dataset.from_arrays(
        observations=rng.integers(256, size=(400, 40, 40), dtype=np.uint8),
        actions=actions,
        rewards=actions * 1.0,
        terminals=np.arange(400) % 2 == 1,
    )
    found = offrl.evaluate(lambda seen: np.ones(len(seen), int), data=data, gamma=1)

    assert any("Images" in note for note in found["notes"])
    assert holds(found["interval"], 2)
