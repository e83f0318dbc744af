import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.data.loading import read_dataset
from offrl.data.options import ReadOptions
from offrl.data.tables import database, large
from offrl.errors import Question

ROWS = 4_000


@pytest.fixture
def frame():
    rng, place = np.random.default_rng(0), np.arange(ROWS)
    log = pd.DataFrame({"episode": place % 1_000, "step": place // 1_000, "x": rng.normal(size=ROWS)})
    log = log.assign(plan=rng.choice(["a", "b"], ROWS), action=rng.integers(2, size=ROWS), terminated=log.step == 3)
    return log.assign(reward=log.action * log.x + rng.normal(size=ROWS))


@pytest.fixture
def path(frame, tmp_path):
    frame.to_parquet(tmp_path / "log.parquet", row_group_size=700)
    return tmp_path / "log.parquet"


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(large, "SAMPLED", (1_000, 10**6))
    monkeypatch.setattr(large, "FEWEST_SAMPLED", 50)


def customers(data):
    return set(data.at_starts("episode").values.tolist())


def sampled(path, **options):
    return read_dataset(path, ReadOptions(**options))


def test_a_large_table_is_sampled_in_whole_episodes(frame, path, little_memory):
    data = sampled(path)

    assert data.options.sample == 0.25 and 200 < data.num_episodes < 300 and set(data.logged.lengths) == {4}
    assert "The table has 4,000 rows, and a random 25% of its episodes" in "".join(data.warnings)
    same = offrl.load_dataset(frame[frame.episode.isin(customers(data))])
    assert data.fingerprint() == same.fingerprint()
    assert np.allclose(frame.reward[data.file_rows], data.logged.rewards)
    assert customers(data) < customers(offrl.load_dataset(path, sample=0.5))
    rest = customers(offrl.load_dataset(path, sample=-0.75))
    assert rest == set(frame.episode) - customers(data)


def test_a_few_long_episodes_are_not_sampled(frame, path, little_memory):
    frame.assign(episode=frame.index % 5, step=frame.index // 5, terminated=False).to_parquet(path)
    assert sampled(path).num_episodes == 5


def test_the_spellings_of_an_id_stay_together(frame, path, little_memory):
    forms = np.array(["\xe9{}", "e\u0301{}", "\t\xe9{}\xa0", "\xe9{} "])[frame.step]
    frame.assign(episode=list(map(str.format, forms, frame.episode))).to_parquet(path)
    assert set(sampled(path).logged.lengths) == set(offrl.load_dataset(path).logged.lengths) == {4}


def test_a_sample_of_partitions_keeps_their_column(frame, path, tmp_path):
    frame.to_parquet(tmp_path / "parts", partition_cols=["plan"])
    parts, whole = (offrl.load_dataset(x, sample=0.3, observation="x,plan") for x in (tmp_path / "parts", path))
    assert customers(parts) == customers(whole)
    plans = [dict(zip(x.amounts("x"), x.amounts("plan == 'a'"), strict=True)) for x in (parts, whole)]
    assert plans[0] == plans[1]


def test_without_an_id_a_sample_asks_and_single_decisions_are_sampled_by_the_row(frame, path, little_memory):
    frame.drop(columns=["step", "terminated"]).rename(columns={"episode": "user_id"}).to_parquet(path)
    with pytest.raises(Question, match=r"--field episode=user_id\. If each row stands alone, give --one-step"):
        sampled(path, sample=0.5)
    assert 900 < len(sampled(path, one_step=True)) < 1_100


def test_a_table_whose_episodes_have_no_ids_is_read_whole(frame, path, little_memory):
    frame.sort_values(["episode", "step"]).drop(columns=["episode", "step"]).to_parquet(path)
    assert sampled(path).num_episodes == 1_000


def test_copies_are_never_dropped_from_only_a_sample(frame, path, little_memory):
    pd.concat([frame, frame[:500]]).drop(columns=["step", "terminated"]).to_parquet(path)
    with pytest.raises(Question, match="copies share"):
        sampled(path, one_step=True, duplicates="drop", sample=0.5)
    assert len(sampled(path, one_step=True, duplicates="drop")) == ROWS


def test_a_fault_in_a_sample_is_named_by_its_row_in_the_file(frame, path, little_memory):
    row = int(sampled(path).file_rows.max())
    frame.assign(x=frame.x.mask(frame.index == row, np.inf)).to_parquet(path)
    with pytest.raises(offrl.DatasetError, match=rf"x is infinite .* at row {row:,}\."):
        sampled(path)


@pytest.mark.parametrize("role", ["action_prob", "action_mask"])
def test_columns_for_each_action_are_not_matched_to_fewer_actions(frame, role):
    chances = {"p_call": 0.2, "p_gift": 0.1, "p_mail": 0.7} if role == "action_prob" else dict.fromkeys("abc", True)
    log = frame.assign(action=np.where(frame.action, "mail", "call"), **chances)
    options = {"observation": "x", "field": {role: list(chances)}}
    with pytest.raises(Question, match="takes only call, mail"):
        offrl.load_dataset(log, **options)
    store = offrl.load_dataset(log, **options, actions="call,gift,mail").store
    assert set(store.actions) == {0, 2}
    assert store.action_probs is None or np.allclose(store.action_probs, np.where(store.actions, 0.7, 0.2))


@pytest.mark.parametrize("sample", [0, 1.5, "half"])
def test_a_sample_is_a_share(path, sample):
    with pytest.raises(offrl.ConfigError, match="share above 0"):
        offrl.load_dataset(path, sample=sample)


def test_only_parquet_is_sampled(frame):
    with pytest.raises(offrl.ConfigError, match="Only a Parquet table"):
        offrl.load_dataset(frame, sample=0.5)


def test_a_run_reads_its_sample_again_and_scores_every_row(path, tmp_path, little_memory, monkeypatch):
    options = {"observation": "x,plan", "steps": 20, "folds": 0, "hidden": (8,)}
    policy = offrl.train(path, tmp_path / "run", **options)
    facts = offrl.predict(policy, path, tmp_path / "sliced.csv", keep="x")
    offrl.predict(policy, path, tmp_path / "parts.csv", capacity={"action == 1": 5})
    monkeypatch.undo()

    offrl.predict(policy, path, tmp_path / "whole.csv", keep="x")
    offrl.predict(policy, path, tmp_path / "rationed.csv", capacity={"action == 1": 5})

    sliced, whole = (pd.read_csv(tmp_path / name) for name in ("sliced.csv", "whole.csv"))
    assert facts["rows"] == ROWS and sliced.row.tolist() == list(range(ROWS))
    shared = ["episode", "x", "action", "value", "q_1", "quantile_0.015625"]
    pd.testing.assert_frame_equal(sliced[shared], whole[shared], atol=1e-4)
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name) for name in ("parts.csv", "rationed.csv")))
    assert len(policy.run.dataset()) == policy.run.data.transitions < ROWS / 3
    assert offrl.train(path, tmp_path / "run", resume=True).run.data.transitions == policy.run.data.transitions
    assert policy.run.data.reading_with({}).get("sample") is None


def test_shards_that_differ_in_order_and_type_are_sampled_and_scored_as_one(frame, path, tmp_path, little_memory):
    (shards := tmp_path / "shards").mkdir()
    frame = frame.assign(order_id=np.arange(ROWS), plan=frame.plan.mask(frame.index == 1_311, "Total"))
    frame[:2_000].to_parquet(shards / "a.parquet")
    frame[2_000:].astype({"episode": float}).iloc[:, ::-1].to_parquet(shards / "b.parquet")
    policy = offrl.train(shards, tmp_path / "run", observation="x,plan", steps=2, folds=0, hidden=(8,))

    offrl.predict(policy, shards, tmp_path / "out.csv", keep="order_id")

    assert set(policy.run.dataset().logged.lengths) == {4}
    scored = pd.read_csv(tmp_path / "out.csv")
    assert scored.order_id.tolist() == scored.row.tolist() == list(range(ROWS))
    assert scored.episode.tolist() == frame.episode.tolist()


def test_a_verdict_on_a_sample_says_so_and_the_same_call_gives_the_same_run(frame, path, tmp_path, little_memory):
    options = {"observation": "x,plan", "steps": 2, "folds": 0, "hidden": (8,)}
    first, again = (offrl.train(path, tmp_path / "run", **options) for _ in range(2))
    frame.assign(arm=np.where(frame.episode % 2, "policy", "control")).to_parquet(trial := tmp_path / "trial.parquet")

    assert first.run.started == again.run.started
    assert "a random 8.3% of the table's episodes" in "".join(offrl.evaluate(first, path, held_out=True)["notes"])
    assert "a random" not in "".join(offrl.evaluate(first, trial, arm="arm")["notes"])
    assert "a random 50%" in "".join(offrl.evaluate(first, trial, arm="arm", sample=0.5)["notes"])


def test_a_run_that_learnt_from_a_sample_is_judged_on_another(frame, path, tmp_path, little_memory):
    # In so small a world, every episode resembles one that was learnt from.
    frame.assign(x=0, reward=frame.action, plan="a", action=frame.episode % 2).to_parquet(path)
    policy = offrl.train(path, tmp_path / "run", observation="x", steps=2, folds=0, hidden=(8,))
    learnt, other = policy.run.dataset(), offrl.load_dataset(path, sample=-0.25 / 3)

    for result in offrl.evaluate(policy), offrl.evaluate(policy, path):
        assert (result["episodes"], result["overlap"], result["trained_on"]) == (other.num_episodes, 0, False)
    assert not customers(learnt) & customers(other)
    assert offrl.evaluate(policy, path, sample=0.25)["episodes"] == len(policy.run.data.held_out)


def test_what_only_other_episodes_hold_leaves_the_verdict_to_the_held_out_ones(
    frame, path, tmp_path, little_memory, caplog
):
    row = offrl.load_dataset(path, sample=-0.25 / 3).file_rows[0]
    frame.assign(x=frame.x.mask(frame.index == row, np.inf)).to_parquet(path)
    policy = offrl.train(path, tmp_path / "run", observation="x", steps=2, folds=0, hidden=(8,))
    assert offrl.evaluate(policy)["episodes"] == len(policy.run.data.held_out)
    assert "other episodes cannot judge it" in caplog.text and "x is infinite" in caplog.text


def test_a_run_that_learnt_from_a_whole_large_table_knows_it_again(path, tmp_path, little_memory):
    policy = offrl.train(offrl.load_dataset(path, observation="x"), tmp_path / "run", steps=2, folds=0, hidden=(8,))
    assert offrl.evaluate(policy, path, held_out=True)["episodes"] == 100


def test_a_later_large_table_may_bring_a_new_action(frame, path, tmp_path, little_memory):
    policy = offrl.train(path, tmp_path / "run", observation="x", steps=2, folds=0, hidden=(8,))
    frame.assign(x=-frame.x, action=frame.action.mask(frame.index % 7 == 0, 2)).to_parquet(
        later := tmp_path / "b.parquet"
    )
    assert 200 < offrl.evaluate(policy, later)["episodes"] < 300


def test_a_risk_scores_a_large_log_by_what_each_episode_has_earned(path, tmp_path, little_memory):
    policy = offrl.train(path, tmp_path / "run", observation="x", risk="cvar:0.3", steps=2, folds=0, hidden=(8,))
    offrl.predict(policy, path, tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").step.tolist() == [row // 1_000 for row in range(ROWS)]


def test_another_sample_does_not_judge_where_it_would_share_clusters(frame, path, tmp_path, little_memory):
    frame.assign(shop=frame.episode % 200).to_parquet(path)
    policy = offrl.train(
        path, tmp_path / "run", observation="x", field={"cluster": "shop"}, steps=2, folds=0, hidden=(8,)
    )
    assert offrl.evaluate(policy)["episodes"] == len(policy.run.data.held_out)


def test_an_empty_cell_that_only_a_later_slice_has_is_never_written_as_a_number(frame, path, tmp_path, little_memory):
    frame.assign(ref=pd.array([*range(ROWS - 1), None], "Int64")).to_parquet(path)
    policy = offrl.train(path, tmp_path / "run", observation="x", steps=2, folds=0, hidden=(8,))
    with pytest.raises(offrl.OffrlError, match="ref has empty cells only in later rows"):
        offrl.predict(policy, path, tmp_path / "out.h5", keep="ref")


def test_text_that_cannot_fit_in_memory_is_refused_before_it_fills_it(frame, tmp_path, monkeypatch):
    frame.to_csv(tmp_path / "log.csv", index=False)
    monkeypatch.setattr(database, "memory_bytes", lambda: 10**5)
    with pytest.raises(offrl.DatasetError, match=r"4,000 rows need .* Parquet table and --sample"):
        offrl.load_dataset(tmp_path / "log.csv")
