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


@pytest.mark.parametrize("name", [*VARIANTS, "nested window"])
def test_an_export_gives_the_policys_answers_at_any_batch_size(tmp_path, name):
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
            given = (
                leaves.get(())
                if log is not None
                else {"clock": leaves["clock",], "inner": {key[1]: leaf for key, leaf in leaves.items() if key[1:]}}
            )
            action, *quantiles = exported(inputs)

            assert list(signature["inputs"]) == list(inputs)
            np.testing.assert_array_equal(action, policy.predict(given, **masks, **allowed))
            assert len(quantiles) == (options.get("algo") != "bc")
            for found in quantiles:
                np.testing.assert_allclose(found, policy.quantiles(given, **masks), atol=1e-4)


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_a_nan_or_an_empty_mask_is_an_error_and_not_an_action(tmp_path, name):
    offrl.export(constant_policy([[0, 1], [2, 3]], uses_masks=True), tmp_path / name)
    exported = load(tmp_path / name)

    def act(value, mask):
        return exported({"observation": np.array([[0, value]], "f4"), "action_mask": np.array([mask])})[0].tolist()

    assert (act(0, [True, True]), act(0, [True, False])) == ([1], [0])
    for value, mask in ((np.nan, [True, True]), (np.inf, [True, True]), (0, [False, False])):
        with pytest.raises(Exception, match="NaN, infinite or an unknown state, or a mask allows no action"):
            act(value, mask)


def test_an_unknown_state_is_an_error_and_the_graph_says_what_it_serves(tmp_path):
    policy = offrl.train(random_log((), "int64"), tmp_path / "run", steps=1, risk="cvar:0.5", **TINY)
    offrl.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    assert [value.shape for value in session.get_inputs()] == [["batch"]]
    assert json.loads(session.get_modelmeta().custom_metadata_map["offrl"])["cvar_level"] == 0.5
    with pytest.raises(Exception, match="unknown state"):  # ONNX itself would count from the end.
        session.run(None, {"observation": np.array([-1])})


@pytest.mark.parametrize(
    "spoil", [lambda action, quantiles: (1 - action, quantiles), lambda action, quantiles: (action, quantiles + 0.01)]
)
def test_a_graph_with_other_answers_is_not_kept(tmp_path, monkeypatch, spoil):
    monkeypatch.setattr(exporting, "_pt2", lambda _, served, __: (b"new", lambda inputs: spoil(*served(*inputs))))
    (tmp_path / "policy.pt2").write_text("old")

    with pytest.raises(offrl.OffrlError, match="differs from the checkpoint"):
        offrl.export(constant_policy([[0, 1], [2, 3]]), tmp_path / "policy.pt2")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
