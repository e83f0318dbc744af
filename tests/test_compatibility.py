"""What the first release promised. The files in ``compatibility`` are never written again, only added to."""

import inspect
import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np

import offrl
from offrl.training.runs.run import Run
from offrl_cli.main import COMMANDS, main

HOME = Path(__file__).parent / "compatibility"
OBSERVATIONS = np.array([[1, 0.5], [2, 1.5], [3, 0.5], [4, 2.5], [5, 1.5]])


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def surface():
    """A line for each public function, class, method and flag."""
    for module in map(import_module, ("offrl", "offrl.losses", "offrl.replay", "offrl.specs")):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            # Users get the classes of `offrl` from its functions, and build those of the blocks themselves.
            built = inspect.isfunction(value) or (module is not offrl and not name.endswith(("View", "Window")))
            yield label + (signature(value) if built else "")
            for member, method in inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else ():
                if not member.startswith("_") and (getattr(method, "__module__", None) or "").startswith("offrl"):
                    yield f"{label}.{member}{signature(method)}"
    for name in COMMANDS:
        for parameter in main.get_command(None, name).params:
            flags = [flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-")]
            yield f"offrl {name} {'/'.join(flags) or parameter.human_readable_name}"


def test_the_public_names_signatures_and_flags_are_as_listed():
    assert sorted(surface()) == sorted((HOME / "surface.txt").read_text().splitlines())


def test_a_converted_dataset_reads_as_it_was_written():
    data = offrl.load_dataset(HOME / "converted.h5")
    rows = data.transitions()
    assert (data.action_names, data.feature_names) == (("treat", "wait"), ("obs_age", "obs_dose"))
    assert rows["observation"].tolist() == OBSERVATIONS.tolist()
    assert rows["action"].tolist() == [0, 1, 1, 0, 0]
    assert rows["reward"].tolist() == [0, 1, 0, 2, -1]
    assert rows["terminated"].tolist() == [False, True, False, False, True]


def test_a_stored_run_gives_the_same_answers():
    policy, answers = offrl.load_policy(HOME / "run"), json.loads((HOME / "answers.json").read_text())
    assert policy.predict(OBSERVATIONS).tolist() == answers["actions"]
    np.testing.assert_allclose(policy.quantiles(OBSERVATIONS), answers["quantiles"], atol=1e-5)


def test_a_stored_run_resumes(tmp_path):
    folder = shutil.copytree(HOME / "run", tmp_path / "run")
    before = offrl.load_policy(folder).quantiles(OBSERVATIONS)
    after = offrl.train(HOME / "converted.h5", folder, resume=True, steps=41).quantiles(OBSERVATIONS)
    assert [row["step"] for row in Run.open(folder).metrics()] == [40, 41]
    assert 0 < np.abs(after - before).max() < 0.1  # One small update, from the stored weights.
