"""Other outcomes and segments, on logs whose answers are known."""

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.data.cells import Cells
from offrl.intervals import Uncertain
from offrl.ope.breakdown import Breakdown, Effect
from offrl.ope.breakdown.labels import segments_of
from offrl.ope.breakdown.segments import reconciled
from tests.evaluation.toys import facts, refusal, run
from tests.ope.logs import holds

FIELD = {"episode": "who", "time": "visit", "action": "care", "reward": "score", "observation": "stage"}
READING = {"field": FIELD, "episode_end": "terminated", "gamma": 0.5}
FLAGS = [*(f"--field={role}={name}" for role, name in FIELD.items()), "--episode-end=terminated", "--gamma=0.5"]


def clinic(count=1500, seed=0):
    """Two visits, each treated at random. Treating costs 10, and adds 1 in town but takes 2 off on the island.

    No feature shows the site, and everyone on the island scores 5 more whatever is done.
    """
    rng = np.random.default_rng(seed)
    site = rng.choice(["town", "island", None], count, p=[0.8, 0.15, 0.05])
    site[:4] = "ship"
    log = pd.DataFrame({"who": np.arange(2 * count) // 2, "visit": [0, 1] * count, "site": site.repeat(2)})
    treated, island = rng.random(2 * count) < 0.5, log.site == "island"
    return log.assign(
        stage=np.where(log.visit, "late", "early"),
        care=np.where(treated, "treat", "wait"),
        score=treated * np.where(island, -2, 1) + 5 * island + rng.normal(0, 1, 2 * count),
        cost=treated * rng.normal(10, 2, 2 * count),
        always="treat",
    )


def treat(rows):
    return ["treat"] * len(rows)


@pytest.fixture(scope="module")
def judged():
    return offrl.evaluate(treat, data=clinic(), by="Site", outcome=["cost", "care == 'wait'", "score"], **READING)


def test_a_harmed_segment_is_found_though_the_whole_gains_and_no_feature_shows_it(judged):
    town, island = (judged["segments"][site] for site in ("town", "island"))

    assert (judged["verdict"], town["verdict"], island["verdict"]) == ("better", "better", "worse")
    assert (judged["by"], judged["harmed"]) == ("site", ["island"])
    # The visits count 1 and 0.5, and the log treats half of them.
    for found, value, gain in ((town, 1.5, 0.75), (island, 4.5, -1.5)):
        assert holds(found["interval"], value)
        assert holds(found["gain_interval"], gain)
        assert np.ptp(found["gain_interval"]) < abs(gain)


def test_segments_add_up_to_the_whole_and_a_small_one_is_not_judged(judged):
    segments = pd.DataFrame(judged["segments"]).T

    assert segments.index.tolist() == ["island", "ship", "town", "(missing)"]
    assert segments.episodes.sum() == judged["episodes"]
    for key in ("value", "baseline", "gain"):
        assert np.average(segments[key], weights=segments.episodes) == pytest.approx(judged[key])
    assert segments.loc["ship", ["episodes", "verdict", "judged"]].tolist() == [4, "inconclusive", False]
    assert holds(segments.interval["ship"], 1.5)
    assert judged["segment_level"] == pytest.approx(1 - 0.05 / 3)


def test_an_outcome_is_summed_with_the_discount(judged):
    cost, waits, score = judged["outcomes"].values()

    assert holds(cost["interval"], 15)
    assert holds(cost["gain_interval"], 7.5)
    assert np.ptp(cost["interval"]) < 1
    assert (cost["verdict"], waits["verdict"]) == ("higher", "lower")
    assert waits["value"] == pytest.approx(0, abs=1e-6)
    assert (score["value"], score["baseline"]) == pytest.approx((judged["value"], judged["baseline"]))


def test_intervals_hold_together_in_most_logs_where_no_segment_gains():
    def called(seed):
        log = clinic(400, seed).assign(site=lambda x: x.who % 8, score=np.random.default_rng(seed).normal(size=800))
        found = offrl.evaluate(None, data=log, policy_column="always", by="site", **READING)["segments"]
        return [segment["verdict"] != "inconclusive" for segment in found.values()]

    # Eight separate 95% intervals would miss in a third of the logs.
    assert np.any([called(seed) for seed in range(20)], axis=1).sum() <= 3


def test_no_part_is_surer_than_a_whole_that_the_log_cannot_judge():
    log = clinic().assign(care=lambda x: x.care.where(x.visit == 0, "wait"))
    found = offrl.evaluate(treat, data=log, by="site", outcome="cost", **READING)
    parts = [*found["segments"].values(), *found["outcomes"].values()]

    assert found["support"]["unsupported_share"] > 0.3
    assert {part["verdict"] for part in parts} == {found["verdict"]} == {"inconclusive"}
    assert holds(found["outcomes"]["cost"]["interval"], 15)


def test_a_segment_with_features_of_many_values_and_cut_episodes_is_not_blamed_for_its_level():
    """The action does nothing. The island scores 3 more at each visit, so is worth 6 more."""
    log = clinic(600).assign(stage=np.random.default_rng(1).normal(size=1200))
    log = log.assign(score=log.stage + 3 * (log.site == "island"))
    found = offrl.evaluate(treat, data=log, by="site", outcome="cost", **READING | {"episode_end": "truncated"})
    island = found["segments"]["island"]

    assert found["support"]["method"] == "features"
    assert holds(island["interval"], 6)
    assert holds(island["gain_interval"], 0)
    assert not holds(island["interval"], found["value"])
    assert holds(found["outcomes"]["cost"]["interval"], 20)


def test_the_command_says_who_is_harmed_beside_the_verdict(tmp_path):
    clinic().replace("island", "is\x1b[2Jland").to_csv(tmp_path / "log.csv", index=False)
    command = ("eval", "--dataset", tmp_path / "log.csv", "--policy-column", "always", *FLAGS)
    lines = run(*command, "--by", "site", "--outcome", "cost").stdout.splitlines()

    assert lines[1].startswith("Verdict: better.")
    assert lines[2] == "The policy harms episodes that start with site is?[2Jland."
    assert "too few to judge" in next(line for line in lines if line.startswith("ship"))
    assert not {"segments", "outcomes"} & facts(*command).keys()
    assert "Did you mean 'site'" in refusal(*command, "--by", "sight")
    assert "Did you mean 'cost'" in refusal(*command, "--outcome", "2 * cots")
    assert "one column" in refusal(*command, "--by", "site", "--by", "stage")
    for column in ("care", "score"):
        assert "known before the first decision" in refusal(*command, "--by", column)


@pytest.mark.parametrize(
    ("limit", "verdict"),
    [
        ("cost <= 3", "kept"),
        ("cost <= 2.5", "probably kept"),
        ("cost <= 1.5", "probably broken"),
        ("cost <= 0.5", "broken"),
        ("cost >= 0.5", "kept"),
        ("4 < cost", "broken"),
    ],
)
def test_a_limit_is_kept_or_broken_only_if_the_whole_interval_says_so(limit, verdict):
    cost = Effect(value=2, interval=(1, 3), baseline=5, gain=-3, gain_interval=(-4, -2))
    found = Breakdown(outcomes={"cost": cost}, limit=limit)

    assert found.warnings == [f"The limit {limit} is {verdict}: it comes to 2.0 (likely 1.0 to 3.0)."]


def test_an_environment_has_no_columns():
    with pytest.raises(offrl.ConfigError, match="columns of a log"):
        offrl.evaluate(treat, env="CartPole-v1", outcome="cost")


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        (["Pro", "basic", "pro ", "pro", None, "NA"], {"basic": 1, "NA": 1, "pro": 3, "(missing)": 1}),
        ([10, 2, 2.5, np.nan, 2], {"2": 2, "2.5": 1, "10": 1, "(missing)": 1}),
        (["yes", "no", "n/a", "yes"], {"no": 1, "yes": 2, "(missing)": 1}),
        (["a", "(missing)", None], {"(missing)": 2, "a": 1}),
        ([np.nan] * 2, {"(missing)": 2}),
        (range(1, 101), {"1 to 25": 25, "26 to 50": 25, "51 to 75": 25, "76 to 100": 25}),
        (np.arange(400) / 10, {"under 10": 100, "10 to under 20": 100, "20 to under 30": 100, "30 or more": 100}),
        ([0] * 90 + [*range(1, 10)], {"0": 90, "1 to 2": 2, "3 to 4": 2, "5 to 6": 2, "7 to 9": 3}),
        ([f"2024-01-{day}" for day in range(10, 22)], {f"2024-01-{x} to 2024-01-{x + 2}": 3 for x in (10, 13, 16, 19)}),
        (["big"] * 10 + [f"id{number}" for number in range(30)], {"big": 10, "(other)": 30}),
    ],
)
def test_a_column_becomes_a_few_named_segments(values, counts):
    labels, places = segments_of(Cells.of("x", np.array(list(values), object)))

    assert dict(zip(labels, np.bincount(places), strict=True)) == counts
    assert labels[-1] == list(counts)[-1]


def test_the_less_certain_part_takes_more_of_the_gap_to_the_whole():
    sure, unsure = Uncertain(np.full(4, 10.0), variance=1), Uncertain(np.full(4, 20.0), variance=3)
    moved = reconciled([sure, unsure], np.array([0.5, 0.5]), Uncertain(np.full(4, 17.0)))

    # They average 15, so together they move by 2 * 2, as 1 to 3.
    assert [(part.mean, part.below) for part in moved] == [(11, 0), (23, 0)]
    assert [part.variance for part in moved] == [0.75, 0.75]  # The total is exact, so each pins the other.


def test_a_gap_beyond_noise_widens_the_parts_that_take_it():
    parts = [Uncertain(np.full(4, 10.0), variance=1), Uncertain(np.full(4, 20.0), variance=1)]
    moved = reconciled(parts, np.array([0.5, 0.5]), Uncertain(np.full(4, 115.0)))

    assert [part.mean for part in moved] == [110, 120]
    assert [part.below for part in moved] == pytest.approx([100 - 3.182] * 2, abs=1e-3)  # Student's t, for 3.
