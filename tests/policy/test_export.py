import json

import numpy as np
import onnxruntime
import pytest
import torch

import offrl
from offrl.serving import export as exporting
from tests.evaluation.toys import constant_policy
from tests.logs import TINY, VARIANTS, random_log


def nested_log():
    random = np.random.default_rng(0)
    observations = {
        "clock": 1.7e9 + random.random((60, 2)),
        "inner": {"room": np.arange(60) % 70, "count": random.integers(0, 9, (60, 2)).astype("int16")},
    }
    return offrl.Dataset.from_arrays(
        observations=observations,
        actions=np.arange(60) % 3 + 1,
        rewards=random.normal(size=60),
        terminals=np.arange(60) % 6 == 5,
        action_base=1,
    )


def load(path):
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda inputs: [output.numpy() for output in module(*map(torch.from_numpy, inputs.values()))]
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: session.run(None, inputs)


def assert_bad_input_is_an_error(exported, inputs):
    for name, array in inputs.items():
        # ONNX itself would count a state of -1 from the end.
        faults = {"f": [np.nan, np.inf], "i": [-1] * (array.dtype == np.int64)}.get(array.dtype.kind, [])
        for fault in [False] if name == "action_mask" else faults:
            spoilt = array.copy()
            spoilt[-1 if name == "action_mask" else (-1,) * array.ndim] = fault
            with pytest.raises(Exception, match="NaN, infinite or an unknown state, or a mask allows no action"):
                exported(inputs | {name: spoilt})


def assert_the_graph_says_what_it_serves(path, options):
    session = onnxruntime.InferenceSession(path)
    assert {value.shape[0] for value in session.get_inputs()} == {"batch"}
    assert json.loads(session.get_modelmeta().custom_metadata_map["offrl"])["risk"] == options.get("risk", "mean")


# An export takes seconds, so each is asked everything. The docs' examples export the default.
EXPORTED = ["guided, with a lasso and masks", "iqn with risk", "nested window"]
OTHERS = [pytest.param(name, marks=pytest.mark.long) for name in VARIANTS if name not in ("default", *EXPORTED)]


@pytest.mark.parametrize("name", [*EXPORTED, *OTHERS])
def test_an_export_gives_the_policys_answers_at_any_batch_size_and_refuses_bad_input(tmp_path, name):
    log, options = VARIANTS.get(name, (None, {"window": 2}))
    data = nested_log() if log is None else random_log(**log)
    policy, store = offrl.train(data, tmp_path / "run", steps=3, **TINY, **options), data.store
    # The ONNX graph is made from the very program that a .pt2 file holds, so the richest variants suffice for that.
    rich = policy.window > 1 or options.get("augment")
    for path in (tmp_path / "policy.onnx", tmp_path / "policy.pt2")[: 2 if rich else 1]:
        signature, exported = offrl.export(policy, path), load(path)
        for size in (1, 7):
            rows = np.arange(size) if policy.window == 1 else np.arange(size)[:, None] + np.arange(policy.window)
            leaves = {key: leaf[rows] for key, leaf in store.observations.items()}
            masks = {"padding_mask": rows == 0} if policy.window > 1 else {}
            allowed = {"action_mask": store.action_masks[:size]} if policy.uses_masks else {}
            inputs = {"/".join(("observation", *key)): leaf for key, leaf in leaves.items()} | masks | allowed
            if "risk" in options:
                masks |= {"step": np.arange(size), "earned": np.linspace(-1, 1, size, dtype="f4")}
                inputs |= masks
            given = (
                leaves.get(())
                if log is not None
                else {"clock": leaves["clock",], "inner": {key[1]: leaf for key, leaf in leaves.items() if key[1:]}}
            )
            action, *values = exported(inputs)

            assert list(signature["inputs"]) == list(inputs)
            np.testing.assert_array_equal(action, policy.predict(given, **masks, **allowed))
            assert len(values) == 2 * (options.get("algo") != "bc")
            if values:
                chosen = policy.q_values(given, **masks)[np.arange(size), action - policy.action_base]
                np.testing.assert_allclose(values[0], policy.quantiles(given, **masks), atol=1e-4)
                np.testing.assert_allclose(values[1], chosen, atol=1e-4)
        assert_bad_input_is_an_error(exported, inputs)
    assert_the_graph_says_what_it_serves(tmp_path / "policy.onnx", options)


@pytest.mark.parametrize(
    "spoil", [lambda a, q, v: (1 - a, q, v), lambda a, q, v: (a, q + 0.01, v), lambda a, q, v: (a, q, v + 0.01)]
)
def test_a_graph_with_other_answers_is_not_kept(tmp_path, monkeypatch, spoil):
    def build(program, served, metadata):
        return b"new", lambda rows: spoil(*served(*served.read(rows)))

    monkeypatch.setattr(exporting, "_pt2", build)
    (tmp_path / "policy.pt2").write_text("old")

    with pytest.raises(offrl.OffrlError, match="differs from the policy"):
        offrl.export(constant_policy([[0, 1], [2, 3]]), tmp_path / "policy.pt2")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
