import json

import pytest
from click.testing import CliRunner

from offrl_cli.main import main
from tests.data.logs import flat, write


@pytest.fixture
def inspect(tmp_path):
    def run(tree, *options):
        return CliRunner().invoke(main, ["inspect", str(write(tmp_path / "log.h5", tree)), *options])

    return run


def test_json_holds_the_counts_returns_and_coverage(inspect):
    result = json.loads(inspect(flat(), "--json", "--num-actions", "4").stdout)

    assert (result["layout"], result["episodes"], result["transitions"], result["left_out"]) == ("flat", 2, 5, 1)
    assert (result["num_actions"], result["action_counts"]) == (4, [1, 2, 2, 0])
    assert result["returns"]["mean"] == (6 + 15) / 2
    assert [(each["low"], each["episodes"]) for each in result["returns"]["histogram"]] == [(6, 1), (15, 1)]
    assert "action 3" in result["warnings"][0]


def test_the_text_says_what_was_left_out_and_uses_the_logs_own_numbers(inspect):
    result = inspect(flat(actions=flat()["actions"] + 1, timeouts=None), "--action-base", "1")

    assert "1 (the last step of a truncated episode" in result.stdout
    assert "  3  2   40.0%  ####" in result.stdout
    assert "Warning: The last episode" in result.stdout


def test_a_field_can_be_given_in_several_parts(inspect):
    tree = flat(observations=None, x=flat()["rewards"], y=flat()["rewards"])
    result = inspect(tree, "--json", "--field", "observation=x", "--field", "observation=y")

    assert json.loads(result.stdout)["observations"]["observation"]["shape"] == [2]


def test_a_name_from_the_file_cannot_steer_the_terminal(inspect):
    assert "?[2J" in inspect(flat(actions=[b"\x1b[2J", b"b"] * 3)).stdout


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--num-actions", "2"], 1, "outside 0..1"),
        (["--field", "reward=profit"], 1, "matches nothing"),
        (["--field", "colour=x"], 1, "The roles are"),
        (["--field", "reward"], 2, "ROLE=NAME"),
    ],
)
def test_a_mistake_gives_a_message_and_no_traceback(options, status, words, inspect):
    result = inspect(flat(), *options)

    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr
