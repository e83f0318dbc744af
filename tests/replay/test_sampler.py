from itertools import islice

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import offrl
from offrl.replay import PaddedRollingWindow, apply_rotation
from offrl.replay.augment import Augment
from offrl.replay.sampler import Sampler, Source, bits, tensors
from offrl.replay.transitions import Batch, PolicyInput, Transitions
from tests.logs import random_log


def log(*episodes):
    """Each episode is its observations, the final one included, its rewards, and whether it terminated."""
    columns = {name: [] for name in ("observations", "next_observations", "rewards", "terminals", "timeouts")}
    for seen, rewards, terminated in episodes:
        last = np.arange(len(rewards)) == len(rewards) - 1
        for name, values in zip(
            columns, (seen[:-1], seen[1:], rewards, last & terminated, last & (not terminated)), strict=True
        ):
            columns[name] += list(values)
    arrays = {name: np.array(values, "f4").reshape(len(values), -1) for name, values in columns.items()}
    return offrl.Dataset.from_arrays(actions=np.zeros(len(arrays["rewards"]), int), **arrays)


def everything(data, **options):
    return Transitions(data.store, **options)(torch.arange(len(data)))


def sampler_of(transitions, seed=0, **options):
    return Sampler(transitions, [Source(seed, np.arange(len(transitions)))], **options)


def test_an_n_step_sum_stops_at_a_time_limit_and_bootstraps_there():
    batch = everything(log(([0, 1, 2], [1, 1], False), ([10, 11], [100], True)), gamma=0.5, n_step=3)
    assert (batch.reward[0], batch.discount[0], batch.terminated[0], batch.after.observation[0][0]) == (
        1.5,
        0.25,
        False,
        2,
    )


def test_an_n_step_sum_is_discounted_and_stops_at_a_termination():
    batch = everything(log(([0, 1, 2, 3], [1, 2, 4], True)), gamma=0.5, n_step=2)
    assert batch.reward.tolist() == [2, 4, 4] and batch.terminated.tolist() == [False, True, True]
    assert (batch.discount[0], batch.after.observation[0][0]) == (0.25, 2)


def test_a_window_holds_nothing_of_the_episode_before():
    before = everything(log(([1, 2, 3, 4], [0, 0, 0], True), ([10, 11, 12], [0, 0], True)), window=3).before
    assert before.observation[0][3].flatten().tolist() == [0, 0, 10]
    assert before.padding_mask[3].tolist() == [True, True, False]


def test_the_next_window_ends_n_steps_later():
    after = everything(log(([1, 2, 3, 4, 5], [0, 0, 0, 0], False)), window=3, n_step=2).after
    assert after.observation[0].squeeze(2).tolist() == [[1, 2, 3], [2, 3, 4], [3, 4, 5], [3, 4, 5]]


def test_scaled_rewards_add_up_to_the_scaled_return():
    batch = Transitions(log(([0, 1, 2], [3, 8], True)).store, gamma=0.5)(torch.arange(2), center=5.0, scale=2.0)
    assert batch.reward[1] == (8 - 5) / 2
    assert batch.reward[0] + 0.5 * batch.reward[1] == (3 + 0.5 * 8 - 5) / 2


@pytest.mark.parametrize("seed", range(20))
def test_transitions_equal_the_padded_views_and_a_naive_loop(seed):
    random = np.random.default_rng(seed)
    window, n_step, gamma = int(random.integers(2, 6)), int(random.integers(1, 6)), random.random()
    episodes = [
        (random.normal(size=(n + 1, 2)), random.normal(size=n), random.random() < 0.5) for n in random.integers(1, 9, 6)
    ]
    batch, row = everything(log(*episodes), gamma=gamma, n_step=n_step, window=window), 0
    for seen, rewards, terminated in episodes:
        views = PaddedRollingWindow.apply_all(torch.tensor(seen, dtype=torch.float32)[None], window)
        for step in range(len(rewards)):
            end = min(step + n_step, len(rewards))
            assert batch.reward[row] == pytest.approx(
                sum(gamma**k * r for k, r in enumerate(rewards[step:end])), abs=1e-5
            )
            assert batch.discount[row] == pytest.approx(gamma ** (end - step))
            assert batch.terminated[row] == (terminated and end == len(rewards))
            for got, place in [(batch.before, step), (batch.after, end)][: 1 if batch.terminated[row] else 2]:
                assert torch.equal(got.observation[0][row], views["inputs"][place])
                assert torch.equal(got.padding_mask[row], views["padding_mask"][place])
            row += 1
    assert row == len(batch.action)


def test_the_random_bits_are_splitmix64s():
    # The first two outputs from the seed 0, less their last bit.
    assert bits(0, torch.tensor([1, 2])).tolist() == [0xE220A8397B1DCDAF >> 1, 0x6E789E6AA1B965F4 >> 1]


def test_every_transition_is_drawn_about_equally_often():
    data = log((np.arange(51), np.arange(50), True))
    batch, noise = sampler_of(Transitions(data.store), batch_size=100, seed=0, noise=10)(torch.arange(500))
    counts = batch.reward.flatten().long().bincount()
    assert len(counts) == 50 and ((counts - 1000) ** 2 / 1000).sum() < 90  # Chi-squared: 49, give or take 10.
    assert 0 < noise.min() < 0.01 and 0.99 < noise.max() < 1 and abs(noise.mean() - 0.5) < 0.02


def test_a_batch_depends_only_on_the_seed_and_its_number():
    transitions = Transitions(random_log(masks=True).store, window=2)
    sampler, other = (sampler_of(transitions, batch_size=8, seed=seed, noise=3) for seed in (0, 1))
    for number, draw in enumerate(islice(sampler.stream(61, torch.device("cpu")), 6), 61):
        assert_close(draw, tensors(sampler(torch.tensor(number))), rtol=0, atol=0)
        assert not torch.equal(draw[0], tensors(other(torch.tensor(number)))[0])


def test_each_source_draws_only_its_own_rows_in_its_own_units_as_if_alone():
    transitions = Transitions(log(*[([0, 1], [reward], True) for reward in range(10)]).store)
    sources = [Source(3, np.array([1, 2, 7])), Source(4, np.array([4, 8]), center=4.0, scale=2.0)]
    together = Sampler(transitions, sources, batch_size=64, noise=2)(torch.tensor(5))
    assert [set(rewards.tolist()) for rewards in together[0].reward] == [{1, 2, 7}, {0, 2}]
    alone = Sampler(transitions, sources[1:], batch_size=64, noise=2)(torch.tensor(5))
    assert_close([x[1:] for x in tensors(together)], tensors(alone), rtol=0, atol=0)


def test_the_ranks_batches_join_into_one_processs():
    transitions, number = Transitions(random_log().store), torch.tensor(3)
    parts = [sampler_of(transitions, batch_size=12, seed=0, rank=rank, ranks=3)(number)[0].reward for rank in range(3)]
    assert torch.equal(torch.cat(parts, 1), sampler_of(transitions, batch_size=12, seed=0)(number)[0].reward)


@pytest.mark.parametrize("channels_last", [False, True])
def test_augmenting_moves_boards_action_and_masks_together(channels_last):
    cells = torch.arange(9.0).view(1, 1, 3, 3)
    board = torch.cat([cells, -cells], 1).expand(9, 2, 3, 3)
    leaf = board.permute(0, 2, 3, 1) if channels_last else board
    mask = (torch.arange(10) % 8 == 1).expand(9, 10)  # Cell 1, and the pass.
    before, after = (
        PolicyInput((leaf, torch.ones(9, 1)), None, mask),
        PolicyInput((leaf + 100, torch.ones(9, 1)), None, ~mask),
    )
    batch = Batch(before, torch.tensor([1] * 8 + [9]), None, None, None, after)

    moved = Augment(3, 3, 10, (2 if channels_last else 1, None))(batch, torch.arange(9) + 3)

    boards = moved.before.observation[0].permute(0, 3, 1, 2) if channels_last else moved.before.observation[0]
    assert len(boards.unique(dim=0)) == 8 and torch.equal(boards[:, 1], -boards[:, 0])
    assert any(torch.equal(one, apply_rotation(board, mask, 90)[0][0]) for one in boards)
    assert torch.equal(moved.after.observation[0], moved.before.observation[0] + 100)
    assert boards[:, 0].flatten(1)[range(8), moved.action[:8]].tolist() == [1] * 8 and moved.action[8] == 9
    assert torch.equal(moved.before.action_mask[:, :9], boards[:, 0].flatten(1) == 1)
    assert torch.equal(moved.after.action_mask, ~moved.before.action_mask)
