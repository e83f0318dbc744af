import base64
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import offrl
from offrl.data.writing import write_dataset
from offrl.evaluation.evidence import Request
from offrl.reports.departures import departures_of, own_returns
from offrl.reports.findings import gather
from offrl.reports.page import write_report
from tests.evaluation.toys import Walk, constant_policy, facts
from tests.logs import TINY, bandit
from tests.ope.test_breakdown import FIELD, clinic

WALK = ("--env-factory", "tests.evaluation.toys:Walk")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(path.read_text("utf-8"))
        self.text = "".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def report(tmp_path, *arguments):
    return facts("report", *arguments, "--out", tmp_path / "report.html")["verdict"], Page(tmp_path / "report.html")


@pytest.fixture(scope="module")
def wards(tmp_path_factory):
    """A run on a table in which every name and label is markup. Treating helps, except on the island."""
    folder = tmp_path_factory.mktemp("wards")
    log = clinic().replace({"island": "<script>1</script>", "treat": r"$\frac{$ & 待つ", "late": "<iframe>"})
    log = log.rename(columns={"who": "patient_id", "site": "<b>site", "score": "<u>score", "care": "<s>care"})
    log.to_csv(folder / "<marquee>.csv", index=False)
    field = FIELD | {"episode": "patient_id", "reward": "<u>score", "action": "<s>care"}
    options = TINY | {"steps": 100, "lr": 0.02, "batch_size": 64, "holdout": 0.7, "gamma": 0.5, "behavior_weight": 0}
    forbid = ["stage == '<iframe>' and `<s>care` == 'wait'"]
    offrl.train(
        folder / "<marquee>.csv", folder / "<video>", field=field, episode_end="terminated", forbid=forbid, **options
    )
    return folder / "<video>"


def test_the_decision_comes_first_and_the_page_needs_no_other_file(bets, tmp_path):
    verdict, page = report(tmp_path, bets / "bold")
    titles = ["Launch the new policy", "How sure is it?", "What changes?", "What could go wrong?"]
    titles += ["Who gets which action", "How it decides", "The bad cases", "For the engineers", "Calibration"]
    titles += ["Where the policy departs from the log", "The data", "Learning curves", "Configuration"]

    assert verdict == facts("eval", bets / "bold")["verdict"]
    assert [text for text in page.texts if text in titles] == titles
    assert {address[:18] for address in page.addresses} == {"data:image/svg+xml"}


def test_a_harmed_segment_changes_the_recommendation_and_users_text_stays_text(wards, tmp_path):
    _, page = report(tmp_path, wards, "--by", "<b>site", "--outcome", "cost")
    first_screen, plot = page.text.partition("Who gains")[0], base64.b64decode(page.addresses[0].partition(",")[2])

    assert "only a trial can prove it" in first_screen and "A hidden factor that explained" in first_screen
    assert "Test it first, but not where <b>site is <script>1</script>" in first_screen
    assert "<u>score per patient" in first_screen
    assert r"<s>care is $\frac{$ & 待つ in 100% of them, up from " in first_screen
    assert "cost rises from 7." in first_screen
    assert {"Harmed", "Gains", "Too few", "What it will never do"} <= set(page.texts)
    assert not page.tags & {"script", "iframe", "marquee", "video", "u", "s"}
    assert "<u>score per patient" in ElementTree.fromstring(plot).itertext()


def test_a_runs_limit_is_checked_unasked_and_a_broken_one_stops_the_launch(wards, tmp_path, caplog):
    """The run treats everyone, at a cost of 15."""
    policy = offrl.load_policy(wards)
    curve = [
        {"price": x, "value": 2 - x, "interval": [1, 3], "cost": 15 - x, "cost_interval": [14, 16]} for x in (0, 1)
    ]
    budget = {"price": 0, "met": True, "logged": 7.5, "curve": curve}
    tuning = {"reason": "It won.", "screened": [], "candidates": [{"name": "a", "gain": 1, "score": 0, "chosen": True}]}
    policy.run = replace(policy.run, plan=replace(policy.run.plan, limit="cost <= 8"), budget=budget, tuning=tuning)
    write_report(gather(policy, Request()), tmp_path / "report.html")
    page, found = Page(tmp_path / "report.html"), offrl.evaluate(policy)

    assert (found["limit"]["verdict"], found["limit"]["value"]) == ("broken", found["outcomes"]["cost"]["value"])
    assert {"Do not launch at this budget", "The budget", "Tuning", "It won."} <= set(page.texts)
    assert "limit" not in offrl.evaluate(policy, gamma=0.9)
    assert "The limit cost <= 8 is not checked" in caplog.text


def test_an_environment_says_that_it_does_not_check_a_limit(bets, caplog):
    policy = offrl.load_policy(bets / "bold")
    policy.run = replace(policy.run, plan=replace(policy.run.plan, limit="action <= 1"))
    assert "limit" not in offrl.evaluate(policy, env=Walk, episodes=1)
    assert "The limit action <= 1 is not checked in an environment" in caplog.text


def test_a_forecast_is_checked_over_whole_episodes(wards, tmp_path):
    policy = offrl.load_policy(wards)
    policy.readout.network.architecture = replace(policy.architecture, center=policy.architecture.center + 2)
    write_report(found := gather(policy, Request()), tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text

    assert found.forecast.forecast - found.value == pytest.approx(2, abs=0.4)
    assert "Its own forecasts are too high" in text.partition("Who gets")[0]
    assert found.forecast.miss() in text


def test_an_environment_gives_a_verdict_even_once_the_log_is_gone(bets, tmp_path):
    verdict, page = report(tmp_path, bets / "safe", *WALK)
    assert (verdict, "Keep today's practice" in page.texts) == ("worse", True)
    verdict, page = report(tmp_path, bets / "bold", *WALK, "--episodes", 1)
    assert (verdict, "Do not launch yet" in page.texts) == ("inconclusive", True)

    log = shutil.copy(bets / "log.h5", tmp_path)
    offrl.train(log, tmp_path / "run", algo="dqn", steps=100, lr=0.02, **TINY)
    (tmp_path / "log.h5").unlink()
    verdict, page = report(tmp_path, tmp_path / "run", *WALK)
    assert verdict == "better"
    assert "The forecast is too low" in page.text  # It learnt from one step, and the walk has three.


def test_a_cloned_policy_has_no_forecast(tmp_path):
    write_dataset(replace(bandit(["a", "b"] * 20, [0.0, 1.0] * 20), env_id="<iframe>"), tmp_path / "log.h5")
    offrl.train(tmp_path / "log.h5", tmp_path / "run", algo="bc", steps=1, **TINY)
    _, page = report(tmp_path, tmp_path / "run")

    assert {"A bc policy makes no forecast, so there is nothing to check.", "<iframe>"} <= set(page.texts)


def test_departures_and_the_policys_own_returns_by_hand():
    policy = constant_policy([[0.0, 0.0], [1.0, 3.0]], shape=(1,), action_base=1)
    log = bandit([0, 1, 1, 1], [5.0, 0.0, 2.0, 2.0])

    assert departures_of(policy, log).commonest == [("1", "2", 0.25, 2.0)]
    assert own_returns(policy, log) == [1] * 50 + [3] * 50


def test_a_long_reward_is_spelt_out_once(tmp_path, hasty_estimator):
    reward = "score * (not missing(score)) - 0.01 * cost"
    clinic().to_csv(tmp_path / "log.csv", index=False)
    offrl.train(
        tmp_path / "log.csv", tmp_path / "run", field=FIELD | {"reward": reward}, episode_end="terminated", **TINY
    )
    _, page = report(tmp_path, tmp_path / "run")

    assert page.text.partition("Who gets")[0].count(reward) == 1 and "reward per episode" in page.text
