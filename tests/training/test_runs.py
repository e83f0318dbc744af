import json
import os
import resource
import signal
import time

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import offrl
from offrl.data.writing import write_dataset
from offrl.errors import Interrupted
from offrl.runs.folder import BEST, LAST, METRICS, RECORD, claim, read_checkpoint
from offrl.runs.opening import open_trained
from offrl.runs.run import Run
from offrl.runtime.step import Step
from offrl_cli.main import main
from tests.logs import TINY, VARIANTS, random_log
from tests.processes import Command

OBSERVATIONS = np.linspace(0, 5, 12, dtype="f4").reshape(4, 3)


def train(out, data=None, **options):
    return offrl.train(data or random_log(), out, **{**TINY, "steps": 20, **options})


def saved(path):
    """The checkpoint's bits, and the metrics without their clock."""
    tensors = {name: tensor.numpy().tobytes() for name, tensor in read_checkpoint(path / LAST)[0].items()}
    return tensors, [{**row, "seconds": None} for row in Run.open(path).metrics()]


@pytest.fixture
def at_update(monkeypatch):
    """Makes something happen once, after the given update."""

    def arrange(number, happen):
        pending, update = [happen], Step.__call__

        def hooked(step):
            update(step)
            if int(step.population.count) == number and pending:
                pending.pop()()

        monkeypatch.setattr(Step, "__call__", hooked)

    return arrange


@pytest.fixture
def log_file(tmp_path):
    write_dataset(random_log(), tmp_path / "log.h5")
    return tmp_path / "log.h5"


def test_seven_steps_are_seven_updates(tmp_path, log_file):
    result = CliRunner().invoke(
        main, ["train", "--dataset", str(log_file), "--out", str(tmp_path / "a"), "--steps", "7", "--json"]
    )
    summary = json.loads(result.stdout)
    assert summary.keys() >= {"run", "steps", "seconds", "updates_per_second", "device", "kernel"}
    assert summary["steps"] == read_checkpoint(tmp_path / "a" / LAST)[0]["count"] == 7
    assert result.stderr == ""  # No bar in a pipe.


def test_a_loaded_policy_answers_as_the_trained_one(tmp_path):
    policy = train(tmp_path, ensemble=2)
    np.testing.assert_array_equal(offrl.load_policy(tmp_path).quantiles(OBSERVATIONS), policy.quantiles(OBSERVATIONS))


def test_settings_do_not_drift_over_five_saves(tmp_path):
    train(tmp_path, risk="cvar:0.1", lr=1 / 3000, gamma=1)
    first = Run.open(tmp_path)
    for _ in range(5):
        Run.open(tmp_path).save()
    assert Run.open(tmp_path) == first


def test_a_run_is_never_overwritten_and_the_newest_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(None, seed=1), train(None, seed=2)
    newest = open_trained(None)
    assert newest.plan.seed == 2 and len(list(tmp_path.glob("runs/*"))) == 2
    with pytest.raises(offrl.RunError, match="--resume"):
        train(newest.path)
    with pytest.raises(offrl.RunError, match="not an empty folder"):
        train(tmp_path, resume=True)


def test_training_leaves_the_callers_generator_and_threads_alone(tmp_path):
    state = torch.get_rng_state()
    train(tmp_path, threads=2), offrl.load_policy(tmp_path)
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == 1


def test_flags_override_a_config_file(tmp_path, log_file):
    (config := tmp_path / "a.toml").write_text(f"dataset = '{log_file}'\nsteps = 3\nseed = 4\nnum-actions = 6\n")
    CliRunner().invoke(main, ["train", "--config", str(config), "--out", str(tmp_path / "a"), "--seed", "5"])
    run = Run.open(tmp_path / "a")
    assert (run.plan.steps, run.plan.seed, run.architecture.actions) == (3, 5, 6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path, at_update, variant):
    log, options = VARIANTS[variant]
    data = random_log(**log)
    train(tmp_path / "whole", data, steps=30, **options)
    at_update(15, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted, match=r"update 15 of 30.*resume=True"):
        train(tmp_path / "parts", data, steps=30, **options)
    offrl.train(data, tmp_path / "parts", resume=True)
    assert saved(tmp_path / "parts") == saved(tmp_path / "whole")


def test_interrupted_folds_resume_to_the_same_bits(tmp_path, at_update):
    options = {"steps": 30, "folds": 2, "checkpoint_every": 10}
    train(tmp_path / "whole", **options)
    at_update(15, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        train(tmp_path / "parts", **options)
    offrl.train(random_log(), tmp_path / "parts", resume=True)
    for model in (".", "folds/1", "folds/2"):
        assert saved(tmp_path / "parts" / model) == saved(tmp_path / "whole" / model)


def test_sigterm_saves_and_its_advice_works(tmp_path, at_update, log_file):
    at_update(5, lambda: signal.raise_signal(signal.SIGTERM))
    stopped = CliRunner().invoke(
        main, ["train", "--dataset", str(log_file), "--out", str(tmp_path / "a"), "--steps", "9", "--folds", "0"]
    )
    assert stopped.exit_code == 143
    assert "4 updates" in CliRunner().invoke(main, stopped.stderr.partition("To go on: offrl ")[2]).stdout


def test_a_killed_process_resumes_to_the_same_bits(tmp_path, log_file):
    options = ["--dataset", str(log_file), "--steps", "450", "--hidden", "16", "--batch-size", "8", "--threads", "1"]
    options += ["--device", "cpu", "--checkpoint-every", "170", "--resume", "--out"]
    process = Command(["train", *options, tmp_path / "parts"], tmp_path)
    metrics = tmp_path / "parts" / METRICS
    while process.is_alive() and not (metrics.exists() and metrics.stat().st_size):  # A row past a checkpoint.
        time.sleep(0.005)
    process.kill()
    assert process.finish()[0] == -signal.SIGKILL
    with metrics.open("a") as file:
        file.write('{"step": 4')
    for name in "parts", "whole":
        assert CliRunner().invoke(main, ["train", *options, str(tmp_path / name)]).exit_code == 0
    assert saved(tmp_path / "parts") == saved(tmp_path / "whole")


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, at_update):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    at_update(15, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1])))
    try:
        with pytest.raises(offrl.OffrlError, match="Cannot write"):
            train(tmp_path / "parts", checkpoint_every=10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_checkpoint(tmp_path / "parts" / LAST)[1]["step"] == 10 and not list(tmp_path.glob("*/.partial*"))
    train(tmp_path / "parts", resume=True), train(tmp_path / "whole")
    assert saved(tmp_path / "parts") == saved(tmp_path / "whole")


def test_a_finished_run_is_left_alone_and_more_steps_extend_it(tmp_path):
    train(tmp_path, resume=True)
    written = (tmp_path / LAST).stat().st_mtime_ns
    train(tmp_path, resume=True)
    assert (tmp_path / LAST).stat().st_mtime_ns == written
    train(tmp_path, resume=True, steps=210)
    run = Run.open(tmp_path)
    assert run.plan.steps == 210 and [row["step"] for row in run.metrics()] == [20, 200, 210]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"lr": 0.5}, "--lr was .* and is now 0.5"),
        ({"steps": 10}, "only be extended"),
        ({"compile": True}, "--compile"),
        ({"data": random_log(seed=1)}, "values differ"),
        ({"data": random_log(rows=120)}, "220 transitions and now has 110"),
    ],
)
def test_a_resume_names_what_changed(tmp_path, changes, named):
    train(tmp_path)
    with pytest.raises(offrl.RunError, match=named):
        train(tmp_path, resume=True, **changes)


def test_two_writers_cannot_share_a_run(tmp_path):
    with claim(tmp_path), pytest.raises(offrl.RunError, match="Another process"):
        train(tmp_path, resume=True)


def test_a_loss_that_is_not_finite_stops_with_advice(tmp_path):
    with pytest.raises(offrl.RunError, match="lower --lr"):
        train(tmp_path, lr=1e30)
    assert not (tmp_path / LAST).exists()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"device": "cuda:63"}, "--device cpu"),
        ({"device": "tpu"}, "auto, cpu, cuda"),
        ({"hidden": (2**16,) * 8}, "GB of memory.*--hidden"),
        ({"eval_every": 5}, "needs score"),
        ({"augment": True}, "--augment"),
        ({"encoder": nn.Linear(7, 7)}, r"encoder fails on .*\[3\]"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, options, named):
    with pytest.raises(offrl.ConfigError, match=named):
        train(tmp_path / "a", **options)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("name", "damage", "named"),
    [
        (LAST, lambda data: data[:-9], "damaged"),
        (LAST, lambda data: b"", "damaged"),
        (LAST, lambda data: data[:-9000] + bytes(9000), "damaged"),
        (LAST, lambda data: b"\x80\x04cos\nsystem\n.", "damaged"),
        (RECORD, lambda data: data[:50], "damaged"),
        (RECORD, lambda data: b"[]", "damaged"),
        (RECORD, lambda data: data.replace(b'"head": "qr-dqn"', b'"head": "os.system"'), "damaged"),
        (RECORD, lambda data: data.replace(b'"count": 4', b'"count": 5'), "damaged"),
        (RECORD, lambda data: data.replace(b'"scale": ', b'"scale": 1'), "damaged"),
        (RECORD, lambda data: data.replace(b'"format": 3', b'"format": 4'), "Upgrade offrl"),
    ],
)
def test_a_damaged_or_newer_run_gets_a_clear_message(tmp_path, name, damage, named):
    train(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(offrl.RunError, match=named):
        offrl.load_policy(tmp_path)
    with pytest.raises(offrl.RunError, match=named):
        train(tmp_path, resume=True, steps=30)


def test_the_best_weights_are_kept_beside_the_last(tmp_path):
    scores, answers = iter([1.0, 3.0, 2.0]), []

    def score(policy):
        answers.append(policy.q_values(OBSERVATIONS))
        return next(scores)

    train(tmp_path / "a", eval_every=8, score=score), train(tmp_path / "unscored")
    assert [(row["step"], row["score"]) for row in Run.open(tmp_path / "a").metrics()] == [(8, 1), (16, 3), (20, 2)]
    np.testing.assert_array_equal(offrl.load_policy(tmp_path / "a" / BEST).q_values(OBSERVATIONS), answers[1])
    assert saved(tmp_path / "a")[0] == saved(tmp_path / "unscored")[0]


def test_a_custom_encoder_resumes_and_loads_without_its_code_being_stored(tmp_path, at_update):
    def encoder():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))

    policy = train(tmp_path / "whole", encoder=encoder())
    at_update(9, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        train(tmp_path / "parts", encoder=encoder())
    train(tmp_path / "parts", encoder=encoder(), resume=True)
    loaded = offrl.load_policy(tmp_path / "parts", encoder=encoder())
    np.testing.assert_array_equal(loaded.q_values(OBSERVATIONS), policy.q_values(OBSERVATIONS))
    assert not torch.equal(loaded.readout.network.encoder.custom[0].weight, encoder()[0].weight)
    with pytest.raises(offrl.RunError, match="encoder=YourEncoder"):
        offrl.load_policy(tmp_path / "parts")
    with pytest.raises(offrl.RunError, match="not the one"):
        offrl.load_policy(tmp_path / "parts", encoder=nn.Linear(3, 8))


def test_tensorboard_gets_the_metrics(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tmp_path, tensorboard=True)
    (event,) = EventAccumulator(os.fspath(tmp_path / "tensorboard")).Reload().Scalars("bellman")
    assert (event.step, event.value) == (20, pytest.approx(Run.open(tmp_path).metrics()[0]["bellman"]))


def test_a_scored_run_resumes_only_as_it_was_scored(tmp_path, at_update):
    log, out = str(tmp_path / "log.h5"), str(tmp_path / "a")
    write_dataset(random_log(shape=(4,), actions=2), log)
    (tmp_path / "poles.py").write_text("import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')\n")
    factory = ["--eval-env-factory", f"{tmp_path / 'poles.py'}:make"]
    start = ["train", "--dataset", log, "--steps", "9", "--eval-every", "9", "--hidden", "8", "--holdout", "0.2"]
    at_update(5, lambda: signal.raise_signal(signal.SIGINT))
    advice = CliRunner().invoke(main, [*start, "--out", out, *factory]).stderr.partition("To go on: offrl ")[2]
    bare = ["train", "--resume", "--out", out]
    assert f"Resume it with {' '.join(factory)}" in CliRunner().invoke(main, bare).stderr
    assert "4 updates" in CliRunner().invoke(main, advice).stdout
    assert "already made" in CliRunner().invoke(main, bare).stdout

    CliRunner().invoke(main, [*start, "--out", f"{out}2", "--eval-env", "CartPole-v1"])
    resumed = CliRunner().invoke(main, ["train", "--resume", "--out", f"{out}2", "--steps", "10"])
    assert resumed.exit_code == 0 and "episodes of CartPole-v1" in resumed.stderr


def test_a_run_that_could_not_be_compiled_resumes_with_the_same_options(tmp_path, monkeypatch):
    monkeypatch.setattr("offrl.runtime.step.compiled", None)
    for steps in 20, 21, 22:
        train(tmp_path, compile=True, resume=True, steps=steps)
    run = Run.open(tmp_path)
    assert (run.saved_steps(), run.plan.compile) == (22, False)


def test_a_run_stores_what_was_asked_apart_from_what_was_decided(tmp_path):
    offrl.train(random_log(), tmp_path, algo="c51", steps=2, lr=1e-3)
    run = Run.open(tmp_path)
    assert run.config.given == {"algo": "c51", "steps": 2, "lr": 1e-3}
    assert (run.plan.quantiles, run.plan.hidden, run.plan.gamma) == (51, (128, 128), 0.99)
    assert None not in json.loads((tmp_path / RECORD).read_text())["config"].values()


@pytest.mark.parametrize("line", [b"oops", b"\xff\xfe", b"[]", b"{}", b'{"step": "4", "seconds": 1, "bellman": 1}'])
def test_a_bad_line_of_metrics_is_a_warning(tmp_path, caplog, line):
    train(tmp_path)
    (tmp_path / METRICS).write_bytes(line + b"\n" + (tmp_path / METRICS).read_bytes())
    assert [row["step"] for row in Run.open(tmp_path).metrics()] == [20]
    assert "1 damaged line(s) left out, from line 1" in caplog.text
    train(tmp_path, resume=True, steps=21)
    assert [json.loads(row)["step"] for row in (tmp_path / METRICS).read_text().splitlines()] == [20, 21]


def of_states(states):
    rows = np.arange(len(states))
    return offrl.Dataset.from_arrays(observations=states, actions=rows % 2, rewards=rows % 3, terminals=rows % 10 == 9)


def test_the_members_of_an_ensemble_have_their_own_embeddings(tmp_path):
    encoder = train(tmp_path, of_states(np.arange(200) % 100), ensemble=2).readout.network.encoder
    features = encoder([torch.arange(100)], None)
    table = encoder.stems[0].table
    table[: len(table) // 2] += 1
    changed = encoder([torch.arange(100)], None)
    assert not torch.equal(changed[0], features[0]) and torch.equal(changed[1], features[1])


@pytest.mark.parametrize("kinds", [5, 100])
def test_a_run_is_as_large_as_the_states_that_occur_and_answers_for_the_others(tmp_path, kinds):
    train(tmp_path, of_states(np.r_[999_999, np.arange(199) % kinds]))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 300_000
    values = offrl.load_policy(tmp_path).q_values(np.array([0, 999_999, 500, 501]))
    assert np.isfinite(values).all() and len(np.unique(values, axis=0)) == 3 and (values[2] == values[3]).all()
