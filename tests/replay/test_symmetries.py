from collections import Counter
from functools import partial

import pytest
import torch

from offrl.replay import (
    apply_horizontal_flip,
    apply_random_transformation,
    apply_rotation,
    apply_vertical_flip,
)
from offrl.replay.symmetries import symmetry_sources


def numbered(height, width, rows=1):
    """Boards whose cells hold 1, 2, ... and ten times that, with the same numbers and a pass as policy."""
    policy = torch.arange(1, height * width + 2).repeat(rows, 1)
    board = policy[:, :-1].reshape(rows, 1, height, width)
    return torch.cat([board, 10 * board], dim=1), policy


@pytest.mark.parametrize("with_pass", [False, True])
@pytest.mark.parametrize(
    ("transform", "expected"),
    [  # From [[1, 2, 3], [4, 5, 6]].
        (apply_horizontal_flip, [[3, 2, 1], [6, 5, 4]]),
        (apply_vertical_flip, [[4, 5, 6], [1, 2, 3]]),
        (partial(apply_rotation, angle=90), [[3, 6], [2, 5], [1, 4]]),
        (partial(apply_rotation, angle=180), [[6, 5, 4], [3, 2, 1]]),
        (partial(apply_rotation, angle=270), [[4, 1], [5, 2], [6, 3]]),
    ],
)
def test_state_and_policy_move_together_and_the_pass_stays(transform, expected, with_pass):
    state, policy = numbered(2, 3)
    moved, moved_policy = transform(state, policy if with_pass else policy[:, :-1])

    assert moved[0, 0].tolist() == (moved[0, 1] // 10).tolist() == expected
    assert moved_policy[0].tolist() == [cell for row in expected for cell in row] + [7] * with_pass
    assert all(map(torch.equal, (state, policy), numbered(2, 3)))


@pytest.mark.parametrize(("height", "width", "count"), [(3, 3, 8), (2, 3, 4)])
def test_each_row_draws_evenly_from_all_symmetries(height, width, count):
    state, policy = numbered(height, width, rows=4000)
    value = torch.zeros(4000)
    moved, moved_policy, same = apply_random_transformation(
        state, policy, value, generator=torch.Generator().manual_seed(0)
    )
    drawn = Counter(map(tuple, moved_policy.tolist()))

    assert same is value
    assert torch.equal(moved[:, 1].flatten(1), 10 * moved_policy[:, :-1])
    assert torch.equal(moved_policy[:, -1], policy[:, -1])
    assert len(drawn) == count
    assert all(abs(times - 4000 / count) < 140 for times in drawn.values())  # Five standard deviations.


def test_the_generator_decides_the_draw_whatever_the_memory_layout():
    state, policy = numbered(3, 3, rows=32)

    def draw(state, seed):
        return apply_random_transformation(state, policy, None, generator=torch.Generator().manual_seed(seed))[0]

    assert torch.equal(draw(state, 0), draw(state.contiguous(memory_format=torch.channels_last), 0))
    assert not torch.equal(draw(state, 0), draw(state, 1))


def test_permutations_are_the_four_turns_and_their_mirrors():
    board = torch.arange(9).view(3, 3)
    expected = [side.rot90(turns).flatten().tolist() for side in (board, board.flip(1)) for turns in range(4)]

    assert sorted(symmetry_sources(3, 3, 9).tolist()) == sorted(expected)
    assert symmetry_sources(3, 3, 9)[0].tolist() == list(range(9))


def test_permutations_of_an_oblong_board_keep_its_shape():
    expected = [[0, 1, 2, 3, 4, 5], [2, 1, 0, 5, 4, 3], [3, 4, 5, 0, 1, 2], [5, 4, 3, 2, 1, 0]]
    assert symmetry_sources(2, 3, 6).tolist() == expected


def test_bad_arguments_are_named():
    state, policy = numbered(2, 2)
    with pytest.raises(ValueError, match="90, 180 or 270, got 45"):
        apply_rotation(state, policy, 45)
    with pytest.raises(ValueError, match=r"\[1, 4\], or \[1, 5\] with a pass move, got \[1, 3\]"):
        apply_random_transformation(state, policy[:, :3], None)
    with pytest.raises(ValueError, match=r"\[B, C, H, W\]"):
        apply_vertical_flip(state[0], policy)
