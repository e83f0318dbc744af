import csv

import h5py
import numpy as np
import pytest

import offrl
from offrl.data.writing import write_dataset
from tests.data.logs import write
from tests.evaluation.toys import facts, refusal, run
from tests.logs import TINY, random_log


def read(path):
    with h5py.File(path) as file:
        return {name: column[:] for name, column in file.items()}


def test_every_row_gets_the_actors_answer_even_one_that_training_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setattr("offrl.policy.policy.CHUNK_VALUES", 10_000)
    data = random_log(masks=True)
    write_dataset(data, tmp_path / "log.h5")
    actor = offrl.train(data, tmp_path / "run", steps=3, window=3, **TINY).actor()
    result = facts("predict", tmp_path / "run", "--dataset", tmp_path / "log.h5", "--out", tmp_path / "out.h5")
    found, store, expected = read(tmp_path / "out.h5"), data.logged, []
    for row in range(240):
        if row % 6 == 0:
            actor.reset()
        expected.append(actor.act(store.observations[()][row], store.action_masks[row]))

    assert len(data) < result["rows"] == 240
    assert (found["actions"].tolist(), found["row"].tolist()) == (expected, list(range(240)))
    np.testing.assert_array_equal(found["values"], found["q_values"][np.arange(240), expected])


def test_values_and_quantiles_are_the_policys_and_the_risk_changes_the_actions(bets, tmp_path):
    command = ("predict", bets / "bold", "--dataset", bets / "fresh.h5", "--out", tmp_path / "out.h5")
    policy, observations = offrl.load_policy(bets / "bold"), read(bets / "fresh.h5")["observations"]
    run(*command)
    found = read(tmp_path / "out.h5")
    run(*command, "--risk", "cvar:0.2")

    np.testing.assert_allclose(found["quantiles"], policy.quantiles(observations), atol=1e-5)
    np.testing.assert_allclose(found["q_values"], policy.q_values(observations), atol=1e-5)
    assert (set(found["actions"]), set(read(tmp_path / "out.h5")["actions"])) == ({1}, {0})


def test_named_actions_are_matched_by_name_and_stay_text_in_a_table(tmp_path):
    header = "episode,observation,action,reward,terminated\n"
    rows = [f"{i},{i % 2}.5,{name},{int(name != 'wait')},1\n" for i, name in enumerate(["=1+1", "wait"] * 20)]
    (tmp_path / "log.csv").write_text(header + "".join(rows))
    (tmp_path / "new.csv").write_text(header + "a,0.5,Wait,0,0\nb,0.5,Wait,0,1\na,0.5,Wait,0,1\n")
    (tmp_path / "odd.csv").write_text(header + "a,0.5,run,0,1\n")
    offrl.train(tmp_path / "log.csv", tmp_path / "run", steps=60, lr=0.02, **TINY)
    command = ("predict", tmp_path / "run", "--dataset")
    for name in ("out.csv", "out.h5"):
        facts(*command, tmp_path / "new.csv", "--out", tmp_path / name)
    with (tmp_path / "out.csv").open() as file:
        table = list(csv.DictReader(file))

    assert [(row["step"], row["logged_action"], row["action_name"]) for row in table] == [
        ("0", "1", "'=1+1"),
        ("0", "1", "'=1+1"),
        ("1", "1", "'=1+1"),
    ]
    assert table[0]["value"] == table[0]["q_=1+1"]
    assert read(tmp_path / "out.h5")["action_names"].tolist() == [b"=1+1"] * 3
    assert "'run'" in refusal(*command, tmp_path / "odd.csv", "--out", tmp_path / "out.h5")


def test_a_cloning_policy_gives_actions_alone_in_the_logs_numbering(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(observations=np.ones((8, 2)), actions=[2] * 8, rewards=np.ones(8), terminals=np.ones(8))
    offrl.train(tmp_path / "log.h5", tmp_path / "run", algo="bc", steps=20, lr=0.05, action_base=1, **TINY)
    run("predict", tmp_path / "run", "--dataset", tmp_path / "log.h5", "--out", tmp_path / "out.h5")
    found = read(tmp_path / "out.h5")

    assert found["actions"].tolist() == found["logged_actions"].tolist() == [2] * 8
    assert "quantiles" not in found


@pytest.mark.parametrize("window", [1, 2])
def test_bare_observations_are_scored(window, tmp_path):
    policy = offrl.train(random_log(masks=True), tmp_path / "run", steps=3, window=window, **TINY)
    observations, masks = np.random.default_rng(0).random((6, 3)), np.eye(4)[[3, 1, 0, 2, 2, 1]]
    observations[4:] = 0
    trees = {
        "a column": {"obs": observations, "action_masks": masks, "episode": [5, 5, 5, 5, 2, 2]},
        "flags and actions": {"in/obs": observations, "in/action_mask": masks, "in/done": np.arange(6) == 3}
        | {"in/actions": np.zeros(6)},
        "groups": {"0/obs": observations[:4], "0/action_mask": masks[:4]}
        | {"1/obs": observations[4:], "1/action_mask": masks[4:]},
        "one row": {"observations": observations[:1], "action_masks": masks[:1]},
    }
    for kind, tree in trees.items():
        source = write(tmp_path / "rows.h5", tree)
        rows = facts("predict", tmp_path / "run", "--dataset", source, "--out", tmp_path / "out.h5")["rows"]
        found = read(tmp_path / "out.h5")

        assert rows == (1 if kind == "one row" else 6)
        assert found["step"].tolist() == [0, 1, 2, 3, 0, 1][:rows]
        assert found["actions"].tolist() == [3, 1, 0, 2, 2, 1][:rows]
        assert "logged_actions" not in found
        if window == 1:
            np.testing.assert_allclose(found["q_values"], policy.q_values(observations[:rows]), atol=1e-5)


def test_a_table_of_features_is_scored_with_the_columns_of_training(tmp_path):
    rows = "".join(f"{i},{i % 3},{i % 2}.5,{1 + i % 2},{i % 2},1\n" for i in range(20))
    (tmp_path / "log.csv").write_text("who,age,dose,choice,profit,left\n" + rows)
    (tmp_path / "new.csv").write_text(",Dose,Age\n0,0.5,2\n1,1.5,0\n")
    field = {"episode": "who", "observation": "age,dose", "action": "choice", "reward": "profit", "terminated": "left"}
    policy = offrl.train(tmp_path / "log.csv", tmp_path / "run", steps=3, field=field, action_base=1, **TINY)
    command = ("predict", tmp_path / "run", "--out", tmp_path / "out.h5", "--dataset")
    run(*command, tmp_path / "new.csv")
    found, features = read(tmp_path / "out.h5"), np.array([[2, 0.5], [0, 1.5]])

    np.testing.assert_allclose(found["q_values"], policy.q_values(features), atol=1e-5)
    assert found["actions"].tolist() == policy.predict(features).tolist()
    assert "observation=age,dose matches nothing" in refusal(*command, write(tmp_path / "x.h5", {"x": features}))


def test_a_large_file_is_announced_and_can_do_without_quantiles(bets, tmp_path, monkeypatch):
    command = ("predict", bets / "bold", "--dataset", bets / "fresh.h5", "--out")
    assert "GB" not in run(*command, tmp_path / "all.h5").stderr
    whole = read(tmp_path / "all.h5")
    monkeypatch.setattr("offrl.serving.predict.LARGE_BYTES", sum(column.nbytes for column in whole.values()) - 1)

    assert "GB. --no-quantiles writes less" in run(*command, tmp_path / "all.h5").stderr
    assert "GB" not in run(*command, tmp_path / "less.h5", "--no-quantiles").stderr
    np.testing.assert_equal(read(tmp_path / "less.h5") | {"quantiles": whole["quantiles"]}, whole)
    assert "quantiles" not in read(tmp_path / "less.h5")
    run(*command, tmp_path / "less.csv", "--no-quantiles")
    assert (tmp_path / "less.csv").read_text().partition("\n")[0].endswith(",value,q_0,q_1")
