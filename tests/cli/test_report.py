import base64
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import offrl
from offrl.data.writing import write_dataset
from offrl.evaluation.report.departures import study
from tests.evaluation.toys import constant_policy, facts
from tests.logs import TINY, bandit

WALK = ("--env-factory", "tests.evaluation.toys:Walk")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def report(tmp_path, *arguments):
    return facts("report", *arguments, "--out", tmp_path / "report.html")["verdict"], Page(tmp_path / "report.html")


def test_the_page_gives_evals_verdict_first_and_needs_no_other_file(bets, tmp_path):
    verdict, page = report(tmp_path, bets / "bold")
    titles = ["Better than the log", "The data", "Learning curves", "Return distributions", "Calibration"]
    titles += ["Where the policy departs from the log", "Configuration"]

    assert verdict == facts("eval", bets / "bold")["verdict"]
    assert [text for text in page.texts if text in titles] == titles
    assert [address[:18] for address in page.addresses] == ["data:image/svg+xml"] * 4


def test_an_environment_gives_a_verdict_even_once_the_log_is_gone(bets, tmp_path):
    assert report(tmp_path, bets / "safe", *WALK)[0] == "worse"
    assert report(tmp_path, bets / "bold", *WALK, "--episodes", 1)[0] == "inconclusive"

    log = shutil.copy(bets / "log.h5", tmp_path)
    offrl.train(log, tmp_path / "run", algo="dqn", steps=100, lr=0.02, **TINY)
    (tmp_path / "log.h5").unlink()
    verdict, page = report(tmp_path, tmp_path / "run", *WALK)
    assert verdict == "better"
    assert "dqn learns no distribution, so there is nothing to check." in page.texts


def test_text_from_files_stays_text(tmp_path):
    names = ("<script>1</script>", r"$\frac{$ & 待つ")
    data = replace(bandit(list(names) * 20, [0.0, 1.0] * 20), env_id="<iframe>")
    write_dataset(data, tmp_path / "<marquee>.h5")
    offrl.train(tmp_path / "<marquee>.h5", tmp_path / "<video>", algo="bc", steps=1, **TINY)
    _, page = report(tmp_path, tmp_path / "<video>")
    plot = ElementTree.fromstring(base64.b64decode(page.addresses[-1].partition(",")[2]))

    assert not page.tags & {"script", "iframe", "marquee", "video"}
    assert {*names, "<iframe>"} <= set(page.texts)
    assert set(names) <= set(plot.itertext())


def test_departures_and_the_one_step_check_by_hand():
    policy = constant_policy([[0.0, 0.0], [1.0, 3.0]], shape=(1,), action_base=1)
    departures, calibration = study(policy, bandit([0, 1, 1, 1], [5.0, 0.0, 2.0, 2.0]))

    assert departures.commonest(8) == [("1", "2", 0.25, 2.0)]
    assert calibration.below == [0.25, 0.75]  # 0 is below 1; 0, 2 and 2 are below 3; 5 is below nothing.
