import pytest

from offrl import ConfigError
from offrl.config.config import Config
from offrl.config.file import read_config_file
from offrl.config.options import OPTIONS


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"stepz": 1}, "Did you mean 'steps'"),
        ({"steps": 0}, "--steps must be a whole number"),
        ({"steps": 1.5}, "--steps must be a whole number"),
        ({"steps": True}, "--steps"),
        ({"lr": float("nan")}, "--lr"),
        ({"lr": "fast"}, "--lr"),
        ({"gamma": 1.01}, "--gamma must be a number from 0 to 1"),
        ({"hidden": "64,x"}, "--hidden"),
        ({"hidden": 1_000_000}, "--hidden must be .* to 65,536"),
        ({"behavior_weight": 1e300}, "--behavior-weight must be a number from 0 to 1e.30"),
        ({"kappa": float("inf")}, "--kappa"),
        ({"hidden": []}, "--hidden"),
        ({"algo": "ppo"}, "one of qr-dqn"),
        ({"augment": "sometimes"}, "true or false"),
        ({"risk": "cvar:25"}, "cvar:0.25"),
        ({"risk": "cvar"}, "cvar:0.25"),
        ({"risk": "cvar:0.25", "algo": "dqn"}, "dqn learns none"),
        ({"risk": "cvar:0.25", "algo": "rem"}, "rem learns none"),
        ({"algo": "bc", "cql_weight": 1}, "bc learns none"),
        ({"algo": "dqn", "kappa": 0}, "zero everywhere"),
        ({"algo": "c51", "kappa": 1}, "no threshold"),
        ({"pessimism": 1, "ensemble": 1}, "--ensemble"),
        ({"encoder": "gru"}, "--window"),
    ],
)
def test_a_bad_option_is_named_with_its_remedy(options, named):
    with pytest.raises(ConfigError, match=named):
        Config.of(options)


def test_spellings_of_one_setting_give_one_config():
    typed = Config.of(
        {"algo": "QR_DQN", "hidden": "64, 32", "steps": 1e4, "risk": "CVaR: .250", "gamma": 1, "lr": None}
    )
    assert typed.given == {"algo": "qr-dqn", "hidden": (64, 32), "steps": 10_000, "risk": "cvar:0.25", "gamma": 1.0}
    assert Config.of(typed.given) == typed


@pytest.mark.parametrize(
    "text",
    [
        "batch_size = 8\nbehavior_weight = 0.5\n",
        "\ufeff# Mine\r\n\r\nBatch-Size = 8\r\nbehaviour-weight = 0.5",
        '[train]\nbatchSize = 8\n[train.offline]\n"behavior weight" = 0.5\n',
    ],
)
def test_a_config_file_reads_alike_however_it_is_typed(tmp_path, text):
    (path := tmp_path / "a.toml").write_bytes(text.encode())
    assert read_config_file(path, OPTIONS) == {"batch_size": 8, "behavior_weight": 0.5}


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"gama = 0.9", "Did you mean 'gamma'"),
        (b"gamma: 0.9", "not valid TOML"),
        (b"n_step = 1\nn-step = 2", "sets n_step twice"),
        ("gamma = 0.9".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_config_file_is_named_with_the_cause(tmp_path, content, named):
    (path := tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=f"a.toml.*{named}"):
        read_config_file(path, OPTIONS)


def test_numbers_and_truth_values_may_be_in_quotes_and_a_path_stays_text(tmp_path):
    (path := tmp_path / "a.toml").write_text('steps = "100"\nlr = "1e-3"\naugment = "True"\nout = "7"\n')
    found = read_config_file(path, ("steps", "lr", "augment", "out"))
    assert found == {"steps": 100, "lr": 0.001, "augment": True, "out": "7"}
