import pytest
import torch
from tensordict import TensorDict

from offrl.replay import (
    PaddedRollingWindow,
    RollingWindow,
    View,
    ViewRequirement,
    pad_last_sequence,
    pad_whole_sequence,
    rolling_window,
)

STEPS = torch.tensor([[1, 2, 3], [4, 5, 6]])


def nested():
    image = torch.arange(1, 49, dtype=torch.uint8).view(2, 3, 4, 2)
    return TensorDict({"steps": STEPS, "sensors": {"image": image, "flag": STEPS > 2}}, [2, 3])


def test_rolling_window_runs_from_oldest_to_newest():
    assert rolling_window(STEPS, 2).tolist() == [[[1, 2], [2, 3]], [[4, 5], [5, 6]]]


def test_rolling_window_steps_and_drops_the_remainder():
    assert rolling_window(torch.arange(8)[None], 3, step=2).tolist() == [[[0, 1, 2], [2, 3, 4], [4, 5, 6]]]


def test_the_window_axis_comes_before_the_features():
    x = torch.tensor([[[1, 10], [2, 20], [3, 30]]])  # As many features as steps in a window.
    assert rolling_window(x, 2).tolist() == [[[[1, 10], [2, 20]], [[2, 20], [3, 30]]]]


def test_rolling_window_shares_memory_with_every_leaf():
    x = nested()
    windows = rolling_window(x, 2)
    x["sensors", "image"][0, 1] = 99

    assert windows.shape == (2, 2, 2)
    assert windows["sensors", "image"].shape == (2, 2, 2, 4, 2)
    assert windows["sensors", "image"][0, :, :, 0, 0].tolist() == [[1, 99], [99, 17]]


@pytest.mark.parametrize(
    ("size", "inputs", "mask"),
    [(2, [2, 3], [0, 0]), (3, [1, 2, 3], [0, 0, 0]), (5, [0, 0, 1, 2, 3], [1, 1, 0, 0, 0])],
)
def test_pad_last_sequence_pads_on_the_left_only_when_short(size, inputs, mask):
    padded = pad_last_sequence(STEPS, size)

    assert padded.shape == (2, size)
    assert padded["inputs"][0].tolist() == inputs
    assert padded["padding_mask"].dtype == torch.bool
    assert padded["padding_mask"].tolist() == [mask, mask]


def test_pad_whole_sequence_does_not_take_a_logged_zero_for_padding():
    padded = pad_whole_sequence(torch.tensor([[0, 7]]), 3)

    assert padded["inputs"].tolist() == [[0, 0, 0, 7]]
    assert padded["padding_mask"].tolist() == [[True, True, False, False]]


def test_full_windows_never_cross_sequences():
    assert RollingWindow.apply_all(STEPS, 2).tolist() == [[1, 2], [2, 3], [4, 5], [5, 6]]
    assert RollingWindow.apply_last(STEPS, 2).tolist() == [[2, 3], [5, 6]]


def test_padded_windows_give_one_row_per_step():
    windows = PaddedRollingWindow.apply_all(STEPS, 2)

    assert windows["inputs"].tolist() == [[0, 1], [1, 2], [2, 3], [0, 4], [4, 5], [5, 6]]
    assert windows["padding_mask"].tolist() == [[1, 0], [0, 0], [0, 0]] * 2


@pytest.mark.parametrize("size", [1, 2, 5])
def test_each_leaf_becomes_a_pair_and_keeps_its_dtype(size):
    x = nested()
    windows = PaddedRollingWindow.apply_all(x, size)

    assert windows.shape == (6, size)
    for key, leaf in x.items(include_nested=True, leaves_only=True):
        assert set(windows[key].keys()) == {"inputs", "padding_mask"}
        assert windows[key, "inputs"].dtype == leaf.dtype
        assert (windows[key] == PaddedRollingWindow.apply_all(leaf, size)).all()


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_acting_sees_the_window_that_training_saw(size):
    x = nested()
    training = PaddedRollingWindow.apply_all(x, size).view(2, 3, size)

    for step in range(3):
        assert (PaddedRollingWindow.apply_last(x[:, : step + 1], size) == training[:, step]).all()


def test_gradients_count_the_windows_that_hold_a_step():
    x = torch.ones(1, 3, requires_grad=True)
    PaddedRollingWindow.apply_all(x, 2)["inputs"].sum().backward()

    assert x.grad.tolist() == [[2, 2, 1]]


@pytest.mark.parametrize(
    ("method", "view", "dropped"),
    [("rolling_window", RollingWindow, 2), ("padded_rolling_window", PaddedRollingWindow, 0)],
)
def test_a_requirement_is_a_window_of_shift_plus_one(method, view, dropped):
    batch, key = nested(), ("sensors", "image")
    requirement = ViewRequirement(shift=2, method=method)

    assert isinstance(view, View)
    assert requirement.drop_size == view.drop_size(3) == dropped
    assert len(requirement.apply_all(key, batch)) == 2 * (3 - dropped)
    assert (requirement.apply_all(key, batch) == view.apply_all(batch[key], 3)).all()
    assert (requirement.apply_last(key, batch) == view.apply_last(batch[key], 3)).all()


@pytest.mark.parametrize("method", ["rolling_window", "padded_rolling_window"])
def test_without_a_shift_there_is_no_window_axis(method):
    requirement = ViewRequirement(method=method)

    assert requirement.drop_size == 0
    assert requirement.apply_all("steps", nested()).tolist() == [1, 2, 3, 4, 5, 6]
    assert requirement.apply_last("steps", nested()).tolist() == [3, 6]
    assert requirement.apply_all("sensors", nested())["image"].shape == (6, 4, 2)
    assert requirement.apply_last("sensors", nested())["image"].shape == (2, 4, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ViewRequirement(shift=-1), "shift must be at least 0"),
        (lambda: ViewRequirement(method="sliding"), "padded_rolling_window, rolling_window"),
        (lambda: rolling_window(STEPS, 4), "at most the 3 steps"),
        (lambda: rolling_window(STEPS, 2, step=0), "step must be at least 1"),
        (lambda: pad_last_sequence(STEPS, 0), "size must be at least 1"),
        (lambda: pad_whole_sequence(STEPS[0], 2), "a batch and a time axis"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16, torch.bool])
def test_chosen_windows_stop_at_the_start_of_their_own_sequence(dtype):
    x = torch.tensor([1, 2, 3, 7, 8]).to(dtype)  # Two sequences: 1, 2, 3 and 7, 8.
    rows, steps = torch.tensor([4, 0, 2]), torch.tensor([1, 0, 2])
    inputs, padding = ViewRequirement(shift=2).apply_at(x, rows, steps)
    assert (
        inputs.dtype == dtype and inputs.tolist() == torch.tensor([[0, 7, 8], [0, 0, 1], [1, 2, 3]]).to(dtype).tolist()
    )
    assert padding.tolist() == [[True, False, False], [True, True, False], [False, False, False]]
    inputs, padding = ViewRequirement().apply_at(x, rows, steps)
    assert inputs.tolist() == torch.tensor([8, 1, 3]).to(dtype).tolist() and padding is None
