import numpy as np
import pytest
import torch

import offrl
from offrl.runtime import hardware
from tests.logs import STEP_VARIANTS, learner, random_log, step_of, unlike_learners


def state_after(updates, data, *learners):
    step = step_of(data, *learners)
    for _ in range(updates):
        step()
    return step.population.state


LARGE_TABLE = {"an ensemble with embeddings": ({"shape": (), "dtype": "int64", "highest": 90}, {"ensemble": 2})}


@pytest.mark.parametrize(
    ("log", "options"), [*STEP_VARIANTS.values(), *LARGE_TABLE.values()], ids=[*STEP_VARIANTS, *LARGE_TABLE]
)
def test_each_member_makes_the_updates_that_it_would_make_alone(log, options):
    data = random_log(**log)
    together, apart = unlike_learners(data, **options), unlike_learners(data, **options)
    assert len({each.shape for each in together}) == 1
    state_after(8, data, *together)
    for member, alone in zip(together, apart, strict=True):
        state_after(8, data, alone)
        torch.testing.assert_close(member.state(), alone.state(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"algo": "c51", "window": 3, "n_step": 2}])
def test_an_episode_changes_nothing_in_a_member_that_must_not_see_it(options):
    random, rows = np.random.default_rng(0), np.arange(120)
    arrays = {"observations": random.random((120, 3)), "actions": rows % 4, "rewards": random.random(120)}
    data, changed = (
        offrl.Dataset.from_arrays(
            **{name: (x.T * np.where(rows // 6 == 3, factor, 1)).T for name, x in arrays.items()},
            terminals=rows % 12 == 5,
            timeouts=rows % 12 == 11,
        )
        for factor in (1, 0)  # Episode 3 is wiped, and only the first member holds it out.
    )
    before, after = (state_after(30, log, *unlike_learners(log, **options)) for log in (data, changed))
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, False]


def test_the_members_that_are_left_go_on_as_they_would_have():
    data = random_log()
    whole, cut = unlike_learners(data), unlike_learners(data)
    state_after(5, data, *cut)
    assert torch.equal(state_after(5, data, cut[2], cut[0]), state_after(10, data, *whole)[[2, 0]])
    assert [int(each.weights.count) for each in cut] == [10, 5, 10]


@pytest.mark.parametrize(
    "other",
    [{"hidden": 8}, {"cql_weight": 1}, {"behavior_weight": 0}, {"risk": "cvar:0.5"}, {"gamma": 0.5}, {"kappa": 1}],
)
def test_other_layers_terms_or_batches_need_a_step_of_their_own(other):
    first, second = learner(random_log()), learner(random_log(), **other)
    assert first.shape != second.shape


@pytest.mark.parametrize(
    ("members", "options", "expected"),
    [
        (1, {}, (1, 1)),
        (1, {"threads": 3}, (1, 3)),
        (1, {"hidden": (512, 512), "batch_size": 512}, (1, 8)),
        (4, {"hidden": (512, 512), "batch_size": 512}, (4, 4)),
        (4, {}, (4, 1)),
        (40, {}, (16, 1)),
        (40, {"threads": 2}, (2, 1)),
    ],
)
def test_members_take_cores_first_and_only_a_large_model_takes_several(monkeypatch, members, options, expected):
    one = learner(random_log(), **options)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    assert hardware.workers_and_threads(members, one.is_large, one.plan.threads, torch.device("cpu")) == expected
