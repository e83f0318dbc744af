import ast
import re
from pathlib import Path

import pytest

import offrl
from offrl.spelling import in_python, in_shell
from offrl_cli.main import COMMANDS, main


@pytest.mark.parametrize(
    ("shell", "python"),
    [
        ("Use a --gamma below 1.", "Use a gamma= below 1."),
        ("Give --per day with --gamma 0.997, or --per step.", 'Give per="day" with gamma=0.997, or per="step".'),
        ("give --field time=time, or --field time= for none", 'give time="time", or time="" for none'),
        ("Give --field 'reward=a - b' --one-step.", 'Give reward="a - b", one_step=True.'),
        ("Give --one-step --field gamma=NAME.", 'Give one_step=True, field={"gamma": "NAME"}.'),
        ("Give --dataset PATH. --no-tune is quicker", 'Give data="PATH". tune=False is quicker'),
        ("To go on: offrl train --resume --out runs/a", 'To go on: offrl.train(resume=True, out="runs/a")'),
        ("Look with `offrl inspect`.", "Look with offrl.inspect."),
        ("plan holds '--gamma' and --odd--", "plan holds '--gamma' and --odd--"),
    ],
)
def test_a_message_has_keywords_in_python(shell, python):
    assert in_python(shell) == python and in_python(python) == python


def test_every_flag_in_the_librarys_messages_has_a_keyword():
    trees = (ast.parse(path.read_text("utf-8")) for path in Path(offrl.__file__).parent.rglob("*.py"))
    texts = (
        x.value for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Constant) and isinstance(x.value, str)
    )
    flags = {flag for text in texts for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z]", text)}
    of_commands = {
        x for name in COMMANDS for y in main.get_command(None, name).params for x in (*y.opts, *y.secondary_opts)
    }

    assert {flag for flag in flags & of_commands if in_python(flag) == flag} == {"--json"}


def test_one_error_speaks_both_languages():
    with pytest.raises(offrl.ConfigError) as caught:
        offrl.train("unread.h5", gamma=2)

    assert str(caught.value).startswith("--gamma must be")
    with in_shell(False):
        assert str(caught.value).startswith("gamma= must be")
