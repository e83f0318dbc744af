"""Actions as tables have them."""

import numpy as np
import pytest

from offrl import DatasetError, load_dataset
from tests.data.logs import flat
from tests.data.tables import columns


@pytest.mark.parametrize("labels", [(0, 10, 25), (199, 499, 999), (1.99, 2.49), (-1, 1)], ids=str)
def test_numbers_are_labels(labels, read):
    actions = np.resize(labels[::-1], 6)
    for data in load_dataset(columns(action=actions)), read(flat(actions=actions)):
        assert data.schema.actions.answers.tolist() == list(labels)
        assert data.schema.actions.answers[data.logged.actions].tolist() == actions.tolist()


def test_an_environment_a_mask_or_a_count_makes_numbers_indices(read):
    tree = flat(actions=np.resize([0, 10, 25], 6))
    masks = {f"can_{action}": 1 for action in range(26)}

    assert read(tree, {"env_id": "Doses-v0"}).num_actions == 26
    assert load_dataset(columns(action=[0, 10, 25]), num_actions=30).num_actions == 30
    assert load_dataset(columns(action=[0, 10, 25], **masks), field={"action_mask": "can_*"}).num_actions == 26


def test_actions_may_list_an_arrays_numbers_or_give_them_names(read):
    listed, named = read(flat(), actions=[2, 1, 0, 7]), read(flat(), actions="stay,left,right")

    assert (listed.schema.actions.titles, listed.logged.actions.tolist()) == (("2", "1", "0", "7"), [2, 1, 0, 0, 1, 2])
    assert (named.action_names, named.logged.actions.tolist()) == (("stay", "left", "right"), [0, 1, 2, 2, 1, 0])


def test_one_hot_columns_are_one_action_each():
    data = load_dataset(columns(b=[1, 0, 1], a=[0, 1, 0], c=[0] * 3), field={"action": "b,a,c"})

    assert (data.num_actions, data.store.actions.tolist()) == (3, [0, 1, 0])


def test_a_continuous_action_is_still_refused():
    with pytest.raises(DatasetError, match="look continuous"):
        load_dataset(columns(action=np.random.default_rng(0).random(50)))


def test_actions_sets_the_order_of_a_mask_and_the_error_suggests_it():
    doses = ["none", "low", "medium", "high"]
    frame = columns(action=doses[:3], **{f"may_{dose}": np.arange(3) == place for place, dose in enumerate(doses)})
    with pytest.raises(DatasetError, match="--actions"):
        load_dataset(frame, field={"action_mask": "may_*"})
    data = load_dataset(frame, field={"action_mask": "may_*"}, actions=doses)

    assert (data.action_names, data.store.actions.tolist()) == (tuple(doses), [0, 1, 2])
    with pytest.raises(DatasetError, match="'medium', which --actions does not list"):
        load_dataset(frame, actions="none,low")


def test_an_action_in_several_columns_is_each_combination_that_occurs():
    frame, field = columns(channel=["mail", "none", "mail", "call"], cut=[10, None, 5, 10]), {"action": "channel,cut"}
    listed = load_dataset(frame, field=field, actions=["none/", ("mail", 5), "mail/10.0", "call/10", "call/5"])

    assert load_dataset(frame, field=field).schema.actions.labels == (
        ("call", 10),
        ("mail", 5),
        ("mail", 10),
        ("none", None),
    )
    assert (listed.store.actions.tolist(), listed.schema.actions.labels[4]) == ([2, 0, 1, 3], ("call", 5))
