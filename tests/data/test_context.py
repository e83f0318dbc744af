"""Times, confounders, clusters and weights, from each kind of file."""

import h5py
import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.data.writing import write_dataset
from tests import cases

FIELD = {"episode": "who", "step": "visit", "observation": "age", "confounder": "ward,score", "cluster": "site"}
FIELD |= {"weight": "counts"}


def visits():
    who, rng = np.arange(60) // 2, np.random.default_rng(0)
    log = pd.DataFrame({"who": who, "visit": np.arange(60) % 2, "age": rng.normal(size=60), "counts": 1 + who % 3})
    log = log.assign(
        ward=rng.choice(["a", "b"], 60), score=rng.normal(size=60).round(2), site=[f"S{x % 5}" for x in who]
    )
    return log.assign(action=rng.integers(2, size=60), reward=rng.normal(size=60), done=log.visit, seen_on="2024-03-01")


def context(data):
    rows, firsts = data.store.rows, data.store.first_rows
    confounders = [cells.text().tolist() for cells in data.context.at("confounder", rows)]
    return confounders, data.clusters.tolist(), data.context.weights(firsts).tolist()


def test_every_form_of_a_log_has_the_same_context(tmp_path):
    log = visits()
    data = offrl.load_dataset(log, field=FIELD)
    for number, part in enumerate((log[:20], log[20:])):
        part.to_csv(tmp_path / f"{number}.csv", sep=";", decimal=",", index=False)
    write_dataset(data, tmp_path / "converted.h5")
    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        for name, column in log.items():
            file[name] = column.to_numpy() if column.dtype.kind in "if" else column.to_numpy("S")
    others = [
        offrl.load_dataset(x, field=FIELD) for x in ([tmp_path / "0.csv", tmp_path / "1.csv"], tmp_path / "arrays.h5")
    ]

    assert context(data)[1:] == ([0, 1, 2, 3, 4] * 6, [0.5, 1, 1.5] * 10) and data.feature_names == ("age",)
    assert context(data.select([7, 3, 2]))[1] == [0, 1, 0]
    for other in (*others, offrl.load_dataset(tmp_path / "converted.h5")):
        assert context(other) == context(data)


def test_a_column_called_weight_or_cluster_is_a_feature():
    log = visits().rename(columns={"counts": "weight", "site": "cluster"}).drop(columns="seen_on")

    assert {"weight", "cluster"} < set(offrl.load_dataset(log, field={"episode": "who", "step": "visit"}).feature_names)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"counts": -1}, "weight counts must be a finite number above 0, but is -1 at row 0"),
        ({"counts": np.nan}, "weight counts must be a finite number above 0"),
        ({"counts": np.arange(1, 61)}, r"weight counts changes within an episode \(1, 2\), at row 1"),
        ({"site": list("ab") * 30}, "cluster site changes within an episode"),
        ({"site": [None] + ["a"] * 59}, "site is missing at row 0"),
        ({"score": np.inf}, "confounder score must be a finite number"),
    ],
)
def test_a_faulty_column_is_refused_with_its_row(changes, cause):
    with pytest.raises(offrl.DatasetError, match=cause):
        offrl.load_dataset(visits().assign(**changes), field=FIELD)


def test_the_decisions_date_is_told_from_the_cases_other_dates():
    log = (
        cases.rollout(np.random.default_rng(0), 2000)
        .rename(columns={"date": "order_date"})
        .drop(columns=["chance", "rule"])
    )
    born = pd.Timestamp("1990-01-01") + pd.to_timedelta(np.random.default_rng(1).integers(9000, size=2000), "D")

    assert offrl.load_dataset(log.assign(birth_date=born), one_step=True).context.names("time") == ["order_date"]
    with pytest.raises(offrl.DatasetError, match="--field time=order_date or --field time=visit_date"):
        offrl.load_dataset(log.assign(visit_date=born), one_step=True)


def test_days_on_which_all_got_one_action_are_clusters_and_shops_where_each_case_was_drawn_are_not():
    log, rng = cases.rollout(np.random.default_rng(0), 3000).drop(columns=["chance", "rule"]), np.random.default_rng(1)
    shops = offrl.load_dataset(log.assign(shop_id=rng.integers(20, size=3000)), one_step=True)
    switchback = offrl.load_dataset(log.assign(action=log.date.dt.day % 2), one_step=True)

    assert (shops.num_clusters, switchback.num_clusters) == (3000, 70)
