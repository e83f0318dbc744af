"""From a hint to proof: giving out a trial's arms, and comparing them."""

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.ope import trial
from tests.evaluation.toys import facts, refusal, run
from tests.logs import TINY
from tests.ope.logs import holds

FIELD = {"episode": "customer_id", "time": "week", "reward": "spend"}
FLAGS = [f"--field={role}={name}" for role, name in FIELD.items()]


def weeks(effect=0.0, seed=0, joining=100, count=8, share=lambda week: 0.5, season=0.0):
    """Customers join each week, and stay. Each has a level of their own."""
    rng = np.random.default_rng(seed)
    start = np.repeat(np.arange(count), joining)
    treated, level = rng.random(len(start)) < share(start), rng.normal(size=len(start))
    who, week = np.nonzero(np.arange(count) >= start[:, None])
    spend = level[who] + effect * treated[who] + season * week + rng.normal(size=len(who))
    arm = np.where(treated[who], "policy", "control")
    return pd.DataFrame({"customer_id": who, "week": week, "arm": arm, "spend": spend, "plan": who % 2})


def compared(log, **options):
    return offrl.evaluate(None, data=log, arm="arm", **{"field": FIELD, "gamma": 1} | options)


def test_the_boundary_is_worked_by_hand():
    assert trial.boundary(200) == pytest.approx((2 * np.log(2 / 0.05**2)) ** 0.5)
    assert min(map(trial.boundary, np.geomspace(1, 1e9))) > 3


def test_arms_are_compared_within_strata():
    # The first stratum gains 1 and the second 3, with weights of 1 * 1 / 2 and 1 * 3 / 4. The third has one arm.
    returns, treated = np.array([1.0, 0, 13, 10, 10, 10, 99]), np.array([1, 0, 1, 0, 0, 0, 1], bool)
    policy, control = trial.compare(returns, treated, np.ones(7), np.array([0, 0, 1, 1, 1, 1, 2]), np.arange(7))

    assert (policy - control).mean == pytest.approx((0.5 * 1 + 0.75 * 3) / 1.25)


def test_a_real_gain_is_launched_and_a_loss_is_not():
    found = compared(weeks(0.5), by="plan", outcome="spend > 0")

    assert [found[key] for key in ("verdict", "evidence", "recommendation")] == ["better", "randomised", "launch"]
    assert holds(found["gain_interval"], 0.5 * 4.5) and sum(found["arms"].values()) == found["episodes"] == 800
    assert found["outcomes"]["spend > 0"]["verdict"] == "higher" and list(found["segments"]) == ["0", "1"]
    assert compared(weeks(-0.5))["recommendation"] == "keep"


@pytest.mark.long
def test_looked_at_every_week_a_trial_with_no_effect_seldom_gives_a_verdict():
    def alarmed(seed):
        log = weeks(seed=seed, joining=30, count=20, share=lambda _: 0.2)
        return any(compared(log[log.week <= week])["verdict"] != "inconclusive" for week in range(20))

    assert sum(map(alarmed, range(60))) <= 3


def test_a_share_that_grows_with_the_season_is_no_effect():
    found = compared(weeks(share=lambda week: 0.1 + 0.1 * week, season=1))

    assert holds(found["gain_interval"], 0) and np.ptp(found["gain_interval"]) < 4


def test_a_share_that_differs_by_a_confounder_is_no_effect():
    rng = np.random.default_rng(0)
    pro = rng.random(5000) < 0.5
    log = pd.DataFrame({"id": np.arange(5000), "pro": pro, "arm": rng.random(5000) < np.where(pro, 0.5, 0.1)})
    log["reward"] = pro + rng.normal(size=5000)

    assert holds(offrl.evaluate(None, data=log, arm="arm", field={"confounder": "pro"})["gain_interval"], 0)


def test_an_arm_that_has_met_no_rare_outcome_yet_is_not_worse():
    log = pd.DataFrame({"arm": ["policy"] * 30 + ["control"] * 3000, "reward": [0] * 2970 + [1] * 60})

    assert offrl.evaluate(None, data=log, arm="arm", one_step=True)["verdict"] == "inconclusive"


def test_schools_count_as_schools():
    rng, school = np.random.default_rng(0), np.arange(4000) // 100
    log = pd.DataFrame(
        {"school_id": school, "arm": school % 2, "reward": rng.normal(size=40)[school] + rng.normal(size=4000)}
    )

    assert np.ptp(offrl.evaluate(None, data=log, arm="arm", one_step=True)["gain_interval"]) > 1.5


def test_rows_from_before_the_trial_and_other_spellings_change_nothing():
    log = weeks(0.5)
    earlier = log[log.week == 0].assign(week=-1, arm=None, spend=100.0)
    spelt = pd.concat([earlier, log.assign(arm=log.arm.map({"policy": "Treatment", "control": "Control "}))])

    assert compared(spelt.sample(frac=1, random_state=0))["gain_interval"] == pytest.approx(
        compared(log)["gain_interval"]
    )


def test_outcomes_that_one_arm_lacks_more_often_give_no_verdict():
    rng, arm = np.random.default_rng(0), np.arange(2000) % 2
    score = np.where((score := rng.normal(size=2000)) < np.where(arm, -0.5, -9), np.nan, score)
    first = pd.DataFrame({"episode": np.arange(2000), "step": 0, "arm": arm, "reward": np.nan})
    found = offrl.evaluate(None, data=pd.concat([first, first.assign(step=1, reward=score)]), arm="arm")

    assert found["verdict"] == "inconclusive" and "missing more often" in found["reason"]


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (lambda log: log.assign(arm=log.arm.map({"policy": "A", "control": "B"})), "Call today's practice 'control'"),
        (lambda log: log.assign(arm="policy"), "both arms"),
        (lambda log: log.assign(arm=log.arm.where(log.week < 5, "policy")), "changes within an episode"),
        (lambda log: log.drop(columns="arm"), "there is no 'arm'"),
    ],
)
def test_arms_in_doubt_are_refused(changed, cause):
    with pytest.raises(offrl.DatasetError, match=cause):
        compared(changed(weeks()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("trial"), weeks(joining=40).drop(columns="arm")
    log.assign(offer=np.random.default_rng(0).choice(["none", "cut"], len(log))).to_csv(folder / "log.csv", index=False)
    offrl.train(folder / "log.csv", folder / "run", field=FIELD | {"action": "offer", "observation": "plan"}, **TINY)
    return folder


def assigned(folder, rows, *flags, out="arms.csv"):
    rows.to_csv(folder / "rows.csv", index=False)
    facts("predict", folder / "run", "--dataset", folder / "rows.csv", "--out", folder / out, *flags)
    return pd.read_csv(folder / out).set_index("customer_id") if out.endswith("csv") else folder / out


def test_an_id_keeps_its_arm_and_the_control_gets_no_recommendation(folder):
    rows = pd.DataFrame({"customer_id": np.arange(3000), "week": 9, "plan": 1})
    first = assigned(folder, rows, "--trial", 0.2)
    later = assigned(
        folder, rows[::-3].assign(week=10, plan=0, customer_id=lambda x: 1.0 * x.customer_id), "--trial", 0.2
    )
    wider, other = assigned(folder, rows, "--trial", 0.5), assigned(folder, rows, "--trial", 0.2, "--seed", 1)
    treated = first.arm == "policy"

    assert treated.mean() == pytest.approx(0.2, abs=0.025) and (later.arm == first.arm[later.index]).all()
    assert (wider.arm[treated] == "policy").all() and (other.arm[treated] == "policy").mean() < 0.3
    assert first.loc[~treated, "recommended_offer":].drop(columns="row").isna().all(axis=None)
    assert first.recommended_offer[treated].equals(assigned(folder, rows).recommended_offer[treated])


def test_predicts_own_output_with_the_outcomes_is_a_trials_log(folder):
    rows = assigned(
        folder, pd.DataFrame({"customer_id": np.arange(2000), "week": 9, "plan": [0, 1] * 1000}), "--trial", 0.5
    )
    rows.assign(spend=(rows.arm == "policy") + np.random.default_rng(0).normal(size=2000)).to_csv(folder / "joined.csv")

    for reading in [folder / "run"], ["--one-step", "--field=reward=spend"]:
        assert holds(facts("eval", *reading, "--dataset", folder / "joined.csv", "--arm", "arm")["gain_interval"], 1)


def test_rows_that_name_nobody_are_refused_for_a_trial_of_episodes(folder):
    pd.DataFrame({"plan": [0, 1]}).to_csv(folder / "bare.csv", index=False)
    command = "predict", folder / "run", "--dataset", folder / "bare.csv", "--out", folder / "no.csv", "--trial", 0.5

    assert "--field episode=NAME" in refusal(*command) and not (folder / "no.csv").exists()


def test_the_command_compares_arms_with_a_runs_reading_options_or_without_a_run(folder):
    weeks(0.5).to_csv(folder / "trial.csv", index=False)
    command = "eval", "--dataset", folder / "trial.csv", "--arm", "arm"

    assert facts(*command, *FLAGS)["gain_interval"] == facts(*command, folder / "run")["gain_interval"]
    assert run(*command, *FLAGS).stdout.splitlines()[2] == "Recommendation: launch."
    assert "--dataset" in refusal("eval", "--arm", "arm")
