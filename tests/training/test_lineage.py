import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import offrl
from offrl.data.schema import align
from offrl.evaluation.logs import overlap
from offrl.models.model import Network
from offrl.models.transfer import carry
from offrl.runs.drift import drift
from offrl.runs.lineage import widened
from offrl.runs.opening import trained_folds
from offrl.runs.run import Run
from tests.logs import TINY, VARIANTS, learner, random_log

ROLES = {"episode": "id", "time": "month", "action": "offer", "reward": "paid", "observation": "plan,shop,usage"}
OPTIONS = {**TINY, "steps": 5, "lr": 0.01, "gamma": 0.9, "folds": 2, "forbid": "plan == 'basic' and offer == 'gift'"}


def months(first, last, plans=("basic", "pro"), offers=("gift", "none"), shops=70):
    """Three rows for each of those customers."""
    random, rows = np.random.default_rng(first), 3 * (last - first)
    columns = {"id": np.arange(first, last).repeat(3), "month": np.arange(rows) % 3, "plan": random.choice(plans, rows)}
    columns |= {"shop": [f"s{x}" for x in random.integers(shops, size=rows)], "usage": random.normal(size=rows)}
    return pd.DataFrame(columns | {"offer": random.choice(offers, rows), "paid": random.normal(size=rows)})


FIRST, SECOND = months(0, 300), months(300, 600)
# It has lost the first hundred customers, and has a plan, an offer, shops and gaps that are new.
LATER = months(600, 700, ("basic", "max"), ("call", "gift", "none"), 75)
NEWER = pd.concat([FIRST[300:], LATER.assign(usage=LATER.usage.mask(LATER.month == 1))])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return offrl.train(FIRST, tmp_path_factory.mktemp("old"), field=ROLES, episode_end="terminated", **OPTIONS).run


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    before = contents(old.path)
    run = offrl.train(NEWER, tmp_path_factory.mktemp("new"), from_run=old.path, lr=1e-12).run
    assert contents(old.path) == before
    return Run.open(run.path)


def read(run, frame):
    return offrl.load_dataset(frame, **run.data.options)


def test_it_takes_the_options_and_appends_new_labels(old, new):
    assert new.plan == replace(old.plan, lr=1e-12, device="auto")
    assert "polyak" not in new.config.given  # It was decided, and never asked for.
    assert new.architecture.schema.actions.titles == ("gift", "none", "call")
    assert new.drift["new_actions"] == ["call"]
    assert new.drift["new_categories"]["plan"] == ["max"]
    assert new.drift["new_steps"] == 300


def test_each_model_starts_from_its_own_forerunner(old, new):
    def weights(run):
        return run.policy().readout.network.head.linear.weight[:, :2]

    before, now = ([weights(each) for each in (run, *trained_folds(run))] for run in (old, new))
    assert [[torch.allclose(a, b) for a in before] for b in now] == np.eye(3, dtype=bool).tolist()


def test_an_episode_is_judged_by_the_same_fold_even_if_only_the_old_run_learnt_from_it(old, new, tmp_path):
    third = offrl.train(SECOND, tmp_path, from_run=new.path, steps=1).run
    before = overlap(old, old.aligned(read(old, FIRST)), True)
    for run in (new, third):
        now = overlap(run, run.aligned(read(old, FIRST)), False)
        assert now.learnt.all()
        assert [unseen.tolist() for _, unseen in now.folds] == [unseen.tolist() for _, unseen in before.folds]
    assert not overlap(new, new.aligned(read(old, SECOND)), False).learnt.any()


def test_a_holdout_has_only_episodes_that_the_weights_never_saw(old, tmp_path):
    first = offrl.train(NEWER, tmp_path / "a", from_run=old.path, holdout=0.2).run
    assert len(first.data.held_out) == 20
    assert min(first.data.held_out) >= 200
    # Half of those leave the log, and stay unseen. The others stay held out.
    cut = 400 + first.data.held_out[10]
    second = offrl.train(NEWER[NEWER.id >= cut], tmp_path / "b", from_run=first.path)
    assert len(second.run.data.held_out) == 10
    learnt = overlap(second.run, second.run.aligned(read(old, NEWER)), False).learnt
    assert np.flatnonzero(~learnt).tolist() == first.data.held_out
    with pytest.raises(offrl.ConfigError, match=r"needs episodes that .* did not learn from"):
        offrl.train(FIRST, tmp_path / "c", from_run=old.path, holdout=0.2)


def test_other_folds_start_from_nothing(old, tmp_path):
    run = offrl.train(FIRST, tmp_path, from_run=old.path, folds=3, steps=1).run
    assert [bool(each.origin) for each in (run, *trained_folds(run))] == [True, False, False, False]


def test_it_resumes_from_before_its_first_checkpoint_and_a_sweep_takes_it(old, tmp_path):
    (policy,) = offrl.sweep(NEWER, tmp_path, seeds=[1], from_run=old.path, folds=0)
    (policy.run.path / "checkpoint.safetensors").unlink()
    again = offrl.train(NEWER, policy.run.path, resume=True, from_run=old.path, folds=0)
    np.testing.assert_array_equal(again.q_values(NEWER), policy.q_values(NEWER))
    with pytest.raises(offrl.RunError, match="did not start from"):
        offrl.train(NEWER, policy.run.path, resume=True, from_run=policy.run.path)


def test_what_cannot_be_carried_on_is_refused(old, tmp_path):
    (config := tmp_path / "a.toml").write_text(f"from = {json.dumps(str(old.path))}\nhidden = [8]")
    with pytest.raises(offrl.ConfigError, match="are for --hidden 16"):
        offrl.train(NEWER, tmp_path / "a", config=config)
    with pytest.raises(offrl.RunError, match="leaves untouched"):
        offrl.train(NEWER, old.path / "a", from_run=old.path)
    with pytest.raises(offrl.DatasetError, match="Missing: usage"):
        offrl.train(NEWER.drop(columns="usage"), tmp_path / "a", from_run=old.path)


@pytest.mark.parametrize(
    ("before", "now", "titles"),
    [([0, 1], [0, 2], "0 1 2"), ([0, 10, 25], [0, 15], "0 10 25 15"), ([0, 2, 50], [0, 2], "0 2 50")],
)
def test_numbered_actions_keep_their_numbers(old, before, now, titles):
    first, newer = (read(old, months(0, 9, offers=offers)) for offers in (before, now))
    data = widened(replace(old, architecture=replace(old.architecture, schema=first.schema)), newer)
    assert data.schema.actions.titles == tuple(titles.split())
    assert sorted(set(data.schema.actions.answers[data.store.actions])) == now


def test_a_run_of_the_first_release_can_be_carried_on(tmp_path):
    home = Path(__file__).parent.parent / "compatibility/format_1"
    old = offrl.load_policy(home / "runs/few_states")
    new = offrl.train(home / "logs/few_states.h5", tmp_path, from_run=old.run.path, folds=0, lr=1e-12, steps=1)
    states = [torch.arange(old.architecture.fields[0].states)]
    torch.testing.assert_close(*(x.readout.network.encoder(states, None) for x in (new, old)))


def test_states_keep_their_learnt_vectors_when_others_join_them():
    plan = learner(random_log((), "int64"), ensemble=2).architecture

    def network(seen):
        leaf = replace(plan.fields[0], states=1000, seen_states=tuple(seen))
        return Network(replace(plan, schema=replace(plan.schema, leaves=(leaf,))))

    carry(before := network(range(0, 400, 4)), now := network(range(0, 400, 2)))
    states = [torch.arange(0, 400, 4)]
    torch.testing.assert_close(now.encoder(states, None), before.encoder(states, None))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_network_carried_to_more_actions_values_the_old_ones_alike(variant):
    log, options = VARIANTS[variant]
    before = learner(random_log(**log), **options).snapshot()
    schema = before.architecture.schema
    more = replace(schema, actions=replace(schema.actions, count=schema.actions.count + 1))
    carry(before, now := Network(replace(before.architecture, schema=more)))
    for name, tensor in before.named_parameters():
        torch.testing.assert_close(now.get_parameter(name)[tuple(map(slice, tensor.shape))], tensor)


@pytest.mark.parametrize("options", [{}, {"window": 2, "ensemble": 2}, {"window": 2, "encoder": "gru"}])
def test_new_levels_and_gaps_leave_what_the_old_inputs_mean(old, options):
    log = pd.concat([FIRST, SECOND])
    before = learner(data := read(old, log), **options).snapshot()
    torch.nn.init.normal_(before.encoder.stems[0].embedding.table)
    (leaf,) = before.architecture.fields
    (plan, shop, usage), (plans, shops, _) = leaf.features, leaf.encodings
    features = replace(plan, levels=(*plan.levels, "max")), replace(shop, levels=(*shop.levels, "s99"))
    # The new levels come first among the common ones, so that every old input moves.
    encodings = [
        replace(x, common=(len(y.levels), *x.common), shares=(0, *x.shares)) for x, y in ((plans, plan), (shops, shop))
    ]
    wider = replace(leaf, features=(*features, replace(usage, missing=True)), encodings=(*encodings, leaf.encodings[2]))
    carry(before, now := Network(replace(before.architecture, schema=replace(data.schema, leaves=(wider,)))))
    rows, padding = torch.from_numpy(align(leaf, log[:40])), None
    if options:
        rows, padding = rows.unflatten(0, (20, 2)), torch.zeros(20, 2, dtype=torch.bool)
    torch.testing.assert_close(now.encoder([rows], padding), before.encoder([rows], padding))


def test_drift_is_found_where_it_is_and_nowhere_else(old):
    def drifted(frame):
        facts = drift(old, widened(old, read(old, pd.concat([FIRST, frame]))))
        changes = facts["features"] | {name: facts[name] for name in ("actions", "reward")}
        return {name: (x["measure"], x["before"], x["now"]) for name, x in changes.items() if x["drifted"]}

    assert drifted(SECOND) == {}
    changed = SECOND.assign(
        usage=SECOND.usage + 1, paid=4 * SECOND.paid, offer=SECOND.offer.where(SECOND.month > 1, "none")
    )
    found = drifted(changed.assign(plan="pro"))
    assert found.keys() == {"usage", "plan", "actions", "reward"}
    assert found["usage"] == ("mean", pytest.approx(FIRST.usage.mean()), pytest.approx(changed.usage.mean()))
    assert found["reward"] == ("standard deviation", *(pytest.approx(x.paid.std(ddof=0)) for x in (FIRST, changed)))
    assert found["actions"][1:] == pytest.approx([(x.offer == "gift").mean() for x in (FIRST, changed)])
