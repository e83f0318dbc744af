"""Files from each library's writer, against counts and sums that were worked out when they were made."""

import json
from pathlib import Path

import numpy as np
import pytest

from offrl import DatasetError, load_dataset, train
from offrl.data.writing import write_dataset
from offrl.specs import DiscreteTensorSpec
from tests.data.logs import assert_same, leaf_specs

FIXTURES = Path(__file__).parent / "fixtures"
FAULTY = Path(__file__).parent / "faulty"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())["files"]
LOADABLE = [name for name, entry in EXPECTED.items() if entry["expect"] != "refuse"]
CASES = json.loads((FAULTY / "cases.json").read_text())


def load(name):
    return load_dataset(FIXTURES / name, **EXPECTED[name].get("hints", {}))


@pytest.mark.parametrize("name", LOADABLE)
def test_a_fixture_gives_its_counts_and_sums(name):
    entry, data = EXPECTED[name], load(name)
    batch = data.transitions()
    action, reward, step = (batch[key].double().numpy() for key in ("action", "reward", "step"))
    going = ~batch["terminated"].numpy()

    def close(value):
        return pytest.approx(value, rel=entry.get("rtol", 1e-5), abs=1e-5)

    assert data.layout == entry["layout"]
    assert (data.num_episodes, len(data)) == (entry["episodes"], entry["transitions"])
    assert data.num_actions == entry["num_actions"]
    assert data.logged.lengths.tolist() == entry["episode_lengths"]
    assert (~going).sum() == entry["terminals"]
    assert reward.sum() == close(entry["reward_sum"])
    assert (action * step).sum() == entry["action_index_sum"]
    assert (reward * step).sum() == close(entry["reward_index_sum"])
    assert {"/".join(key) for key in leaf_specs(data)} == set(entry["obs"])
    pairs = 0
    for key, spec in leaf_specs(data).items():
        leaf = entry["obs"]["/".join(key)]
        now, after = (
            batch[role, *key].double().reshape(len(data), -1).sum(1).numpy()
            for role in ("observation", "next_observation")
        )
        assert (list(spec.shape), str(spec.dtype)) == (leaf["shape"], f"torch.{leaf['dtype']}")
        assert now.sum() == close(leaf["sum"])
        assert after[going].sum() == close(leaf["next_sum_nonterminal"])
        pairs += ((action + 1) * (after - now))[going].sum()
    if "rtol" not in entry:
        assert pairs == close(entry["pair_sum"])
    for key, states in entry.get("discrete_obs", {}).items():
        assert leaf_specs(data)[(key,) if key else ()] == DiscreteTensorSpec(states)
    for leaf in entry.get("text_leaves", []):
        assert any(leaf in warning for warning in data.warnings)
    assert data.spec.is_in(batch)


@pytest.mark.parametrize("name", LOADABLE)
def test_a_converted_fixture_is_the_same_dataset(name, tmp_path):
    data = load(name)
    write_dataset(data, tmp_path / "flat.h5")

    assert_same(load_dataset(tmp_path / "flat.h5"), data)
    # A run remembers its options, and may apply them to the converted file.
    assert_same(load_dataset(tmp_path / "flat.h5", **EXPECTED[name].get("hints", {})), data)


@pytest.mark.parametrize("name", LOADABLE)
def test_a_fixture_trains_and_its_policy_answers_for_its_observations(name, tmp_path):
    data = load(name)
    policy = train(data, tmp_path / "run", steps=2, hidden=(8,), batch_size=4)
    actions = policy.predict(data.transitions()["observation"]) - data.action_base

    assert actions.shape == (len(data),)
    assert 0 <= actions.min() <= actions.max() < data.num_actions


@pytest.mark.parametrize("rule", ["all", "drop_open_ends"])
def test_the_same_transitions_have_one_fingerprint_in_every_layout(rule):
    names = [
        name
        for name in LOADABLE
        if (EXPECTED[name]["rule"], EXPECTED[name]["terminals"], EXPECTED[name]["episodes"]) == (rule, 8, 12)
        and "" in EXPECTED[name]["obs"]
    ]

    assert len(names) > 5
    assert len({load(name).fingerprint() for name in names}) == 1


@pytest.mark.parametrize("name", [name for name in LOADABLE if EXPECTED[name]["expect"] == "load"])
def test_a_plain_cartpole_fixture_raises_no_false_alarm(name):
    if EXPECTED[name]["terminals"] in (6, 8) and EXPECTED[name]["transitions"] >= 200:
        assert load(name).warnings == []
    else:
        assert not any("--autoreset" in warning for warning in load(name).warnings)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("minari/continuous_pendulum-v0", "Box.*continuous"),
        ("minari/damaged_053-v0", "lossy JPEG"),
        ("rollout_same_step.h5", "--autoreset same_step.*suggests same_step"),
        ("rollout_next_step.h5", "--autoreset next_step.*is always 0"),
    ],
)
def test_a_fixture_that_cannot_be_read_says_why(name, words):
    with pytest.raises(DatasetError, match=words):
        load_dataset(FIXTURES / name)


@pytest.mark.parametrize("name", ["d4rl_unmarked_timeouts.hdf5", "d4rl_done_as_terminal.hdf5"])
def test_a_hidden_time_limit_is_pointed_out(name):
    assert any("--max-episode-steps 30" in warning for warning in load_dataset(FIXTURES / name).warnings)


def test_a_step_limit_turns_terminals_at_the_limit_into_time_limits():
    data = load_dataset(FIXTURES / "d4rl_done_as_terminal.hdf5", max_episode_steps=30)

    assert (data.store.terminated.sum(), len(data)) == (12 - 5, 297 - 5)  # Five episodes have 30 steps.
    assert np.array_equal(data.returns(), EXPECTED["d4rl_timeouts.hdf5"]["episode_lengths"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_a_faulty_file_gets_its_verdict(case):
    path = FAULTY / "files" / case["file"]
    if case["expect"] == "refuse":
        with pytest.raises(DatasetError) as caught:
            load_dataset(path)
        message = str(caught.value).removeprefix(str(path))
    else:
        message = " ".join(load_dataset(path).warnings)
        assert bool(message) == (case["expect"] == "warn")

    for word in case["must_contain"]:
        assert word.lower() in message.lower().replace(",", "")
