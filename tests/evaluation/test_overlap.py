"""Folds, and episodes that were trained on, wherever they turn up again."""

import shutil

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.data.splits import into_folds
from offrl.evaluation.evidence import Request
from offrl.ope import Estimator, assess
from offrl.runs.fingerprints import Fingerprints
from offrl.runs.opening import trained_folds
from tests.evaluation.toys import facts, refusal, run
from tests.logs import TINY, random_log
from tests.ope.logs import holds, log

DEFAULT = TINY | {"folds": None}
READING = {"field": {"episode": "id", "time": "month", "observation": "shop,plan"}, "categorical": ["shop"]}


def export(months, seed=0):
    """No action matters, but a model can learn by heart which was lucky in each of 36 shops."""
    rng, count = np.random.default_rng(seed), 300
    frame = pd.DataFrame({"id": np.tile(np.arange(count), 4), "month": np.repeat(np.arange(4), count)})
    frame["shop"], frame["plan"] = rng.integers(36, size=len(frame)), "basic"
    frame["action"], frame["reward"] = rng.choice(["call", "wait"], len(frame)), rng.normal(size=len(frame)).round(4)
    return frame.assign(terminated=frame.month == 3)[frame.month < months]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlap")
    export(3).to_csv(folder / "log.csv", index=False)
    options = {**TINY, **READING, "steps": 200, "batch_size": 128, "lr": 0.02, "gamma": 0.0, "behavior_weight": 0}
    for name, split in {"folds": {"folds": None}, "split": {"holdout": 0.3}, "all": {"holdout": 0}}.items():
        offrl.train(folder / "log.csv", folder / name, **options | split)
    return folder


def test_by_default_every_episode_judges_a_model_that_did_not_learn_from_it(runs):
    served, found = offrl.load_policy(runs / "folds").run, facts("eval", runs / "folds")
    unseen = [fold.data.held_out for fold in trained_folds(served)]

    assert served.data.held_out == [] and len(unseen) == 4
    assert sorted(np.concatenate(unseen)) == list(range(300))
    assert (found["episodes"], found["overlap"], found["trained_on"]) == (300, 1, False)
    assert holds(found["gain_interval"], 0)
    assert facts("eval", runs / "folds", "--held-out") == found


def test_the_same_model_without_folds_is_flattered_and_so_never_better(runs):
    found, rows = facts("eval", runs / "all"), export(1)

    assert (
        offrl.load_policy(runs / "all")
        .decide(rows)
        .action.equals(offrl.load_policy(runs / "folds").decide(rows).action)
    )
    assert found["gain_interval"][0] > 0
    assert (found["verdict"], found["trained_on"], found["episodes_needed"]) == ("inconclusive", True, None)
    assert "fresh log" in found["advice"]


@pytest.mark.parametrize(
    ("frame", "share"),
    [
        pytest.param(export(4).sample(frac=1, random_state=0), 1, id="grown and shuffled"),
        pytest.param(export(4).query("month > 0 and id % 2 == 0").assign(id=lambda x: -x.id), 1, id="slice, new ids"),
        pytest.param(pd.concat([export(3), export(3, 1).assign(id=lambda x: x.id + 300)]), 0.5, id="beside others"),
        pytest.param(export(4, 1), 0, id="fresh"),
    ],
)
def test_episodes_are_known_by_their_content(runs, frame, share):
    found = offrl.evaluate(runs / "folds", data=frame)

    assert (found["overlap"], found["trained_on"]) == (pytest.approx(share, abs=0.03), False)
    assert holds(found["gain_interval"], 0)


@pytest.mark.parametrize(("episodes", "room"), [(range(300), 2), (range(200, 600), 0.5), (range(300, 600), 0)])
def test_the_luck_of_tuning_widens_the_lower_end_by_the_share_of_episodes_that_it_saw(runs, episodes, room):
    frame = pd.concat([export(3), export(3, 1).assign(id=lambda x: x.id + 300)])
    policy, found = offrl.load_policy(runs / "folds"), []
    for tuning in {}, {"selection_bias": 2.0}:
        vars(policy.run)["tuning"] = tuning
        (logged,) = Request(data=frame[frame.id.isin(episodes)]).episodes_for([policy])
        found.append(assess(Estimator(logged.chosen, gamma=0), logged.candidate, tails=False).uncertain)
    plain, tuned = found

    assert (tuned.mean, tuned.below, tuned.above) == pytest.approx((plain.mean, plain.below + room, plain.above))


def test_without_folds_the_trained_on_episodes_are_left_out_and_it_is_said(runs):
    found = offrl.evaluate(runs / "split", data=export(4))

    assert (found["episodes"], found["overlap"], found["trained_on"]) == (90, pytest.approx(0.7), False)
    assert "210 of the log's episodes are left out" in found["notes"][0]


def test_a_run_without_its_record_of_episodes_makes_one_from_its_log(runs, tmp_path):
    copy = shutil.copytree(runs / "split", tmp_path / "run")
    (copy / "episodes.safetensors").write_bytes(b"junk")
    export(4).to_csv(tmp_path / "next.csv", index=False)

    assert "episodes.safetensors is damaged" in refusal("eval", copy, "--dataset", tmp_path / "next.csv")
    (copy / "episodes.safetensors").unlink()
    assert facts("eval", copy, "--dataset", tmp_path / "next.csv")["episodes"] == 90


def _copy_weights(run):
    shutil.copy(run / "folds/1/checkpoint.safetensors", run / "folds/2")


def _copy_fold(run):
    shutil.copytree(run / "folds/1", run / "folds/2", dirs_exist_ok=True)


@pytest.mark.parametrize("spoil", [lambda run: shutil.rmtree(run / "folds/2"), _copy_weights, _copy_fold])
def test_a_lost_or_swapped_fold_is_named_and_can_be_trained_again(runs, tmp_path, spoil):
    spoil(run := shutil.copytree(runs / "folds", tmp_path / "run"))
    with pytest.raises(offrl.RunError, match=r"folds/2.*--resume"):
        offrl.evaluate(run)

    shutil.rmtree(run / "folds/2", ignore_errors=True)
    offrl.train(out=run, resume=True)
    assert offrl.evaluate(run)["value"] == pytest.approx(offrl.evaluate(runs / "folds")["value"], rel=1e-3)


def test_every_count_of_episodes_is_explained(runs):
    found = offrl.evaluate(runs / "folds", data=pd.concat([export(3), export(1, 1).assign(id=lambda x: x.id + 300)]))

    assert found["episodes"] == 300
    assert any("300 of the log's 600 episodes stop after one row" in note for note in found["notes"])


def small_world(seed, length):
    rng = np.random.default_rng(seed)
    return log(*[[tuple(rng.integers(2, size=3)) for _ in range(length)] for _ in range(400)])


@pytest.mark.parametrize("length", [1, 3, 12])
def test_in_a_small_world_chance_repeats_are_not_overlap(length):
    data, order = small_world(0, length), np.random.default_rng(0).permutation(400)
    seen = Fingerprints.of(data)
    shuffled = seen.find(Fingerprints.of(data.select(order)))

    assert (seen.find(Fingerprints.of(small_world(1, length))) == -1).all()
    assert sorted(shuffled) == list(range(400))
    assert data.returns()[shuffled].tolist() == data.returns()[order].tolist()
    assert seen.find(Fingerprints.of(data.select(range(100, 300)))).tolist() == list(range(100, 300))


def test_folds_are_even_and_resume_with_their_run(tmp_path):
    data, options = random_log(), {**TINY, "folds": 3, "polyak": 0.05}
    offrl.train(data, tmp_path / "run", steps=2, **options)
    longer = offrl.train(data, tmp_path / "run", steps=4, resume=True).run

    assert sorted(np.bincount(into_folds(np.arange(40), 3, 0))) == [13, 13, 14]
    assert [fold.saved_steps() for fold in trained_folds(longer)] == [4] * 3


@pytest.mark.parametrize("options", [{"holdout": 0.2}, {"folds": 0}, {"eval_every": 1, "score": lambda _: 0.0}])
def test_some_runs_keep_a_single_split(options, tmp_path):
    assert offrl.train(random_log(), tmp_path / "run", steps=1, **DEFAULT | options).run.plan.folds == 0
    assert not (tmp_path / "run/folds").exists()


def test_images_keep_a_single_split(tmp_path):
    plan = offrl.train(random_log((6, 6, 2), "uint8", rows=600), tmp_path / "run", steps=1, **DEFAULT).run.plan

    assert (plan.folds, plan.holdout) == (0, 0.1)


@pytest.mark.parametrize(("options", "cause"), [((1,), "2 or more"), ((2, "--holdout", 0.1), "leave --holdout out")])
def test_folds_that_cannot_be_are_refused(runs, options, cause):
    assert cause in run("train", "--dataset", runs / "log.csv", "--folds", *options).stderr
