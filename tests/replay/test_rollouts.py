import pytest
import torch
from tensordict import TensorDict

import offrl
from offrl.replay import iterate_minibatches, transition_view
from offrl.replay.sampler import Sampler, Source
from offrl.replay.transitions import Transitions


def make_rollout():
    value = torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    fields = {
        "observation": {"position": 10 * value[..., None]},
        "value": value,
        "terminated": value == 2,
        "truncated": value == 4,
    }
    return TensorDict(fields, [2, 3])


def test_the_view_drops_the_last_slot_and_keeps_every_key():
    view = transition_view(make_rollout())

    assert view.shape == (2, 2)
    assert set(view.keys()) == {"observation", "value", "next_value", "terminated", "truncated"}
    assert view["value"].tolist() == [[1, 2], [4, 5]]
    assert view["next_value"].tolist() == [[2, 3], [5, 6]]
    assert view["terminated"].tolist() == [[False, True], [False, False]]
    assert view["truncated"].tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize("locked", [False, True])
def test_the_view_shares_memory_and_adds_no_key_to_the_rollout(locked):
    rollout = make_rollout().lock_() if locked else make_rollout()
    view = transition_view(rollout)
    rollout["value"][0, 1] = rollout["observation", "position"][0, 1] = -1

    assert view["value"][0, 1] == view["next_value"][0, 0] == view["observation", "position"][0, 1] == -1
    assert rollout.get("next_value", None) is None


def test_flattening_never_pairs_two_environments():
    view = transition_view(make_rollout(), flatten=True)

    assert view.shape == (4,)
    assert view["next_value"].tolist() == [2, 3, 5, 6]
    assert view["observation", "position"].tolist() == [[10], [20], [40], [50]]


def test_there_is_no_next_value_without_a_value():
    assert set(transition_view(make_rollout().select("terminated")).keys()) == {"terminated"}


@pytest.mark.parametrize("flatten", [False, True])
def test_minibatches_hold_every_row_once_with_its_own_fields(flatten):
    batches = list(iterate_minibatches(transition_view(make_rollout(), flatten), 3))
    rows = torch.cat(batches)

    assert [batch.shape for batch in batches] == [(3,), (1,)]
    assert sorted(rows["value"].tolist()) == [1, 2, 4, 5]
    assert torch.equal(rows["observation", "position"][:, 0], 10 * rows["value"])


def test_the_generator_alone_decides_the_order():
    rows = TensorDict({"row": torch.arange(50)}, [50])
    global_state = torch.get_rng_state()

    def order(seed):
        batches = iterate_minibatches(rows, 7, generator=torch.Generator().manual_seed(seed))
        return [row for batch in batches for row in batch["row"].tolist()]

    assert order(0) == order(0) != order(1)
    assert order(0) != sorted(order(0))
    assert torch.equal(torch.get_rng_state(), global_state)


def test_minibatches_move_to_the_device():
    assert next(iterate_minibatches(make_rollout(), 2, "meta"))["value"].is_meta


def test_an_empty_rollout_has_no_minibatch():
    assert list(iterate_minibatches(TensorDict({"row": torch.zeros(0)}, [0]), 4)) == []


def test_bad_arguments_are_refused_at_the_call():
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        iterate_minibatches(make_rollout(), 0)
    with pytest.raises(ValueError, match="must have a batch size"):
        iterate_minibatches(TensorDict({"row": torch.zeros(4)}), 2)
    with pytest.raises(ValueError, match=r"\[envs, T \+ 1\], got \[3\]"):
        transition_view(make_rollout()[0])


def test_the_trainers_transitions_are_the_transition_view_and_its_draws_are_the_minibatches_rows():
    envs, length = 3, 4
    seen = torch.arange(envs * (length + 1.0)).view(envs, -1)
    rollout = TensorDict({"value": seen, "reward": seen * 2, "action": seen.long() % 3}, seen.shape)
    view = transition_view(rollout, flatten=True)
    data = offrl.Dataset.from_arrays(
        observations=view["value"][:, None].numpy(),
        next_observations=view["next_value"][:, None].numpy(),
        actions=view["action"].numpy(),
        rewards=view["reward"].numpy(),
        terminals=torch.zeros(len(view)).bool().numpy(),
        timeouts=(torch.arange(len(view)) % length == length - 1).numpy(),
    )

    def of_trainer(batch):
        columns = batch.before.observation[0], batch.action, batch.reward, batch.after.observation[0]
        return list(zip(*(column.flatten().tolist() for column in columns), strict=True))

    def of_blocks(rows):
        return list(zip(*(rows[key].tolist() for key in ("value", "action", "reward", "next_value")), strict=True))

    transitions = Transitions(data.store)
    assert of_trainer(transitions(torch.arange(len(view)))) == of_blocks(view)
    drawn, _ = Sampler(transitions, [Source(0, torch.arange(len(view)).numpy())], batch_size=200)(torch.tensor(0))
    assert set(of_trainer(drawn)) == {row for batch in iterate_minibatches(view, 5) for row in of_blocks(batch)}
