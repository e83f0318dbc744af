import numpy as np
import pytest
import torch
from tensordict import TensorDict

import offrl
from offrl.policy.rule import cvar
from offrl.replay import PaddedRollingWindow
from offrl.replay.transitions import Transitions
from tests.logs import TINY, VARIANTS, random_log


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return lambda data, **options: offrl.train(data, tmp_path_factory.mktemp("run"), steps=3, **TINY, **options)


@pytest.fixture(scope="module")
def policy(trained):
    return trained(random_log(), quantiles=5)


def test_cvar_weighs_the_boundary_quantile_by_its_part():
    quantiles = torch.tensor([0.0, 10.0, 20.0, 30.0])
    # At 0.3, all of the first quarter and a fifth of the second: 2 / 1.2.
    assert [cvar(quantiles, level).item() for level in (0.1, 0.3, 0.5, 1)] == pytest.approx([0, 2 / 1.2, 5, 15])


def test_answers_come_in_the_kind_that_was_given(policy, trained):
    observations = np.random.default_rng(0).normal(size=(7, 3))[::-1].astype(">f8")
    for method, shape in (policy.predict, (7,)), (policy.q_values, (7, 4)), (policy.quantiles, (7, 4, 5)):
        array, tensor = method(observations), method(torch.tensor(observations.tolist()))
        assert isinstance(array, np.ndarray) and isinstance(tensor, torch.Tensor) and array.shape == shape
        np.testing.assert_allclose(array, tensor, atol=1e-5)
        assert method(observations[:0]).shape == (0, *shape[1:])
    quantiles = policy.quantiles(observations)
    assert (np.diff(quantiles) >= 0).all()
    plain = trained(random_log(), mean_head=False)
    np.testing.assert_allclose(plain.quantiles(observations).mean(2), plain.q_values(observations), atol=1e-5)


def test_a_large_batch_is_answered_in_chunks_alike(policy, monkeypatch):
    observations, mask = torch.randn(50, 3), torch.rand(50, 4).argsort() > 1
    whole = policy.predict(observations, mask)
    monkeypatch.setattr("offrl.policy.policy.CHUNK_VALUES", 300)
    assert torch.equal(policy.predict(observations, mask), whole) and mask[range(50), whole].all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_actor_sees_what_training_saw(trained, variant):
    log, options = VARIANTS[variant]
    data = random_log(**log)
    policy = trained(data, **options)
    rows, actor = data.transitions()[:30], policy.actor()
    seen = Transitions(data.store, window=policy.window)(torch.arange(30)).before
    acted = []
    for index, row in enumerate(rows):
        if row["step"] == 0:
            actor.reset()
        mask = None if seen.action_mask is None else seen.action_mask[index]
        acted.append(actor.act(row["observation"], mask, reward=float(rows[index - 1]["reward"])))
    step, earned, _ = data.store.progress(policy.gamma)[data.store.rows[:30]].T
    so_far = {"padding_mask": seen.padding_mask, "step": step, "earned": earned}
    assert acted == policy.predict(seen.observation[0], seen.action_mask, **so_far).tolist()
    assert all(type(action) is int for action in acted)


def test_an_actors_window_is_padded_after_a_reset(trained):
    actor = trained(random_log((1,)), window=3).actor()
    windows = []
    for episode in [1.0, 2.0, 3.0, 4.0], [10.0]:
        actor.reset()
        windows += [actor._observe([value], None).observation[0].flatten().tolist() for value in episode]
    assert windows == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 10]]


def test_nested_observations_come_as_dicts_tuples_or_tensordicts(trained):
    room, speed = np.arange(12) % 3, np.random.default_rng(0).normal(size=(12, 2)).astype("f4")
    columns = {"actions": np.arange(12) % 2 + 1, "rewards": np.ones(12), "terminals": np.ones(12, bool)}
    policy = trained(offrl.Dataset.from_arrays(observations=(room, speed), action_base=1, **columns))
    expected = policy.q_values((room, speed))
    np.testing.assert_array_equal(policy.q_values({"1": speed, "0": room, "mission": "text"}), expected)
    np.testing.assert_array_equal(policy.q_values(TensorDict({"0": room, "1": speed}, [12])), expected)
    assert policy.predict((room, speed), np.tile([0, 1], (12, 1))).tolist() == [2] * 12
    assert policy.actor().act((0, speed[0]), [True, False]) == 1
    with pytest.raises(offrl.DatasetError, match="observation/1 is missing"):
        policy.predict({"0": room})
    with pytest.raises(offrl.DatasetError, match=r"holds 3 .* states 0\.\.2"):
        policy.predict((room + 1, speed))


@pytest.mark.parametrize(
    ("observations", "mask", "named"),
    [
        ([[0, np.nan, 0]], None, r"nan at index \[0, 1\]"),
        (np.full((1, 3), 1e300), None, "finite"),
        ([0.0, 0, 0], None, r"shape \[3\], but the policy takes \[B, 3\]"),
        ([["a", "b", "c"]], None, "numbers"),
        ([[0.0, 0, 0]], [[0, 0, 0, 0]], "allows no action in row 0"),
        ([[0.0, 0, 0]], [1, 1, 1, 1], "action_mask has shape"),
        ([[0.0, 0, 0]], [[0, -np.inf, 0, 0]], "only true or 1"),
    ],
)
def test_bad_input_is_an_error_and_not_action_0(policy, observations, mask, named):
    with pytest.raises(offrl.DatasetError, match=named):
        policy.predict(observations, mask)


def test_dqn_has_one_quantile_and_bc_has_no_values(trained):
    observations, dqn = torch.randn(2, 3), trained(random_log(), algo="dqn")
    assert torch.equal(dqn.quantiles(observations), dqn.q_values(observations)[:, :, None])
    with pytest.raises(offrl.ConfigError, match="no values"):
        trained(random_log(), algo="bc").q_values(observations)


@pytest.mark.parametrize("nested", [False, True])
def test_a_window_policy_takes_what_the_padded_view_gives(trained, nested):
    steps = torch.randn(2, 6, 3, generator=torch.Generator().manual_seed(0))
    steps = TensorDict({"a": steps, "b": steps[..., :2]}, [2, 6]) if nested else steps
    rows = steps.flatten(0, 1).to_dict() if nested else steps.flatten(0, 1)
    flags = np.arange(12) % 6 == 5
    data = offrl.Dataset.from_arrays(observations=rows, actions=np.arange(12) % 2, rewards=flags, terminals=flags)
    policy, view = trained(data, window=3), PaddedRollingWindow.apply_all(steps, 3)
    inputs = {key: view[key, "inputs"] for key in "ab"} if nested else view["inputs"]
    padding = (view["a"] if nested else view)["padding_mask"]

    assert torch.equal(policy.q_values(view), policy.q_values(inputs, padding_mask=padding))
    assert not torch.equal(policy.q_values(view), policy.q_values(inputs))
    with pytest.raises(offrl.DatasetError, match="masks differ"):
        policy.predict(view, padding_mask=~padding)
