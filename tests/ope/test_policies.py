"""The policy that is judged is the one that is served, and a log that does not fit it is refused."""

import json

import numpy as np
import pytest

import offrl
from offrl.ope.candidates import trained as candidate
from offrl.ope.rows import LogRows
from tests.ope.logs import estimate, log, taking, trained

STEPS, LENGTH = 120, 4
RNG = np.random.default_rng(0)
VECTORS = RNG.normal(50, 1, (STEPS, 3)).astype(np.float32)
STATES = RNG.integers(3, size=STEPS)
IMAGES = RNG.integers(128, size=(STEPS, 12, 12, 2), dtype=np.uint8)
IMAGES[STATES == 1, :, :, 0] += 128
IMAGES[STATES == 2, :, :, 1] += 128
ACTIONS = RNG.integers(3, size=STEPS)
MASKS = (RNG.random((STEPS, 3)) < 0.5) | np.eye(3, dtype=bool)[ACTIONS]


def arrays(observations=VECTORS, actions=ACTIONS, **options):
    terminals = np.arange(STEPS) % LENGTH == LENGTH - 1
    # So that the best action varies, whichever observation a policy sees.
    rewards = VECTORS[np.arange(STEPS), ACTIONS] - 50 + np.equal(ACTIONS, STATES)
    return offrl.Dataset.from_arrays(
        observations=observations, actions=actions, rewards=rewards, terminals=terminals, **options
    )


@pytest.mark.parametrize(
    ("observations", "masks", "options"),
    [
        pytest.param(VECTORS, None, {}, id="vector with a mean of 50"),
        pytest.param(IMAGES, None, {}, id="image"),
        pytest.param({"state": STATES, "vector": VECTORS, "image": IMAGES}, None, {"window": 2, "lr": 1e-3}, id="dict"),
        pytest.param(VECTORS, None, {"window": 3, "encoder": "gru"}, id="recurrent"),
        pytest.param(STATES, None, {"window": 2}, id="window of states"),
        pytest.param(VECTORS, MASKS, {}, id="masked"),
        pytest.param(VECTORS, None, {"risk": "cvar:0.25"}, id="risk"),
        pytest.param(VECTORS, None, {"ensemble": 3, "algo": "c51"}, id="ensemble"),
        pytest.param(VECTORS, None, {"algo": "bc", "hidden": (200,)}, id="bc"),
    ],
)
def test_the_evaluator_sees_the_actions_that_the_actor_takes(observations, masks, options):
    data = arrays(observations, action_masks=masks)
    policy = trained(data, steps=80, gamma=0.7, **{"lr": 0.003} | options)
    actor, served = policy.actor(), []
    for row in range(STEPS):
        if row % LENGTH == 0:
            actor.reset()
        parts = isinstance(observations, dict)
        seen = {name: leaf[row] for name, leaf in observations.items()} if parts else observations[row]
        earned = {"reward": data.logged.rewards[row - 1]} if row % LENGTH and "risk" in options else {}
        served.append(actor.act(seen, None if masks is None else masks[row], **earned))
    found = json.loads(json.dumps(estimate(policy, data).to_json(), allow_nan=False))

    assert len(set(served)) > 1
    assert candidate(policy).choose(LogRows.of(data, gamma=0.7)).chances.argmax(1).tolist() == served
    assert found["diagnostics"]["agreement"] == pytest.approx(np.mean(np.equal(served, ACTIONS)))
    assert (found["diagnostics"]["bellman_loss"] is None) == (options.get("algo") == "bc")
    assert found["logged_value"] == pytest.approx((data.store.rewards.reshape(-1, 4) @ 0.7 ** np.arange(4)).mean())
    assert found["interval"][0] < found["value"] < found["interval"][1]


def test_a_window_tells_apart_histories_that_end_alike():
    # The first observation says which of the second step's actions pays.
    episodes = [[(cue, first, 0), (2, last, last == cue)] for cue in (0, 1) for first in (0, 1) for last in (0, 1)]
    data = log(*episodes * 30)
    found = estimate(trained(data, window=2, gamma=1.0, steps=300), data)

    assert (found.estimators["fitted_q"], found.logged_value, found.verdict) == (pytest.approx(1), 0.5, "better")


def test_diagnostics_are_the_policys_own_forecasts_and_errors():
    data = log([(0, 0, 1), (1, 1, 2)], [(0, 1, 3)])
    policy = trained(data, gamma=0.5, steps=3)
    values, actions = policy.q_values(np.arange(2)), policy.predict(np.arange(2))
    errors = [1 + 0.5 * values[1, actions[1]] - values[0, 0], 2 - values[1, 1], 3 - values[0, 1]]
    found = estimate(policy, data).diagnostics

    assert found["bellman_loss"] == pytest.approx(np.square(errors).mean(), rel=1e-4)
    assert found["start_value"] == pytest.approx(values[0, actions[0]], rel=1e-4)


def test_only_the_named_episodes_are_judged():
    found = estimate(taking(0), log([(0, 0, 1)], [(0, 0, 100)], [(0, 0, 3)]), episodes=[0, 2])

    assert (found.value, found.logged_value) == pytest.approx((2, 2))


@pytest.fixture(scope="module")
def policy():
    return trained(arrays(), steps=5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": VECTORS[:, :2]}, r"shape \[3\], but the log's has shape \[2\]"),
        ({"observations": {"position": VECTORS}}, "the log has observation/position"),
        ({"num_actions": 5}, "has 3 actions, but the log has 5"),
        ({"actions": ACTIONS + 1, "action_base": 1}, "--action-base 0"),
        ({"actions": ACTIONS % 2, "action_masks": np.ones((STEPS, 2), bool)}, "has 3 actions, but the log has 2"),
    ],
)
def test_a_log_of_another_task_is_refused(policy, changes, message):
    with pytest.raises(offrl.DatasetError, match=message):
        estimate(policy, arrays(**changes))


def test_a_state_that_the_policy_does_not_know_is_refused():
    with pytest.raises(offrl.DatasetError, match=r"holds 2 .* not one of the states 0\.\.1"):
        estimate(taking(0, 1), log([(2, 0, 0)]))


def test_a_log_that_never_takes_the_last_action_or_visits_the_last_state_fits():
    found = estimate(taking(0, 2, num_actions=3), log([(0, 0, 4)], [(0, 0, 2)], num_actions=1))

    assert found.value == pytest.approx(3)


def test_parts_are_matched_by_name_and_others_ignored():
    data = arrays({"a": VECTORS, "b": STATES})
    policy = trained(data, steps=5)

    assert estimate(policy, arrays({"c": IMAGES, "b": STATES, "a": VECTORS})).value == estimate(policy, data).value


def test_named_actions_are_matched_by_name():
    names = np.array(["down", "stay", "up"])
    policy = trained(arrays(actions=names[ACTIONS]), steps=5)
    later = np.maximum(ACTIONS, 1)

    found = estimate(policy, arrays(actions=names[later]))

    assert found.diagnostics["agreement"] == pytest.approx(np.mean(policy.predict(VECTORS) == later))
    with pytest.raises(offrl.DatasetError, match="'left'"):
        estimate(policy, arrays(actions=np.array(["left", "stay", "up"])[ACTIONS]))
