"""Small logs for the tests to write and compare."""

import h5py
import numpy as np
import torch


def write(path, tree, attributes=None, **settings):
    """An HDF5 file from names, which may be paths, and arrays or links."""
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes or {})
        for name, value in tree.items():
            if isinstance(value, h5py.SoftLink | h5py.ExternalLink):
                file[name] = value
            elif value is not None:
                file.create_dataset(name, data=value, **(settings if np.ndim(value) else {}))
    return path


def flat(**changes):
    """Two episodes of three steps: the first terminates and the second times out. ``None`` drops a field."""
    fields = {
        "observations": np.array([[0, 5], [1, 4], [2, 3], [10, 2], [11, 1], [12, 0]], np.float32),
        "actions": np.array([0, 1, 2, 2, 1, 0]),
        "rewards": np.array([1, 2, 3, 4, 5, 6], np.float32),
        "terminals": np.array([0, 0, 1, 0, 0, 0], bool),
        "timeouts": np.array([0, 0, 0, 0, 0, 1], bool),
    }
    return {name: value for name, value in (fields | changes).items() if value is not None}


def pairs(data):
    """The first feature of each observation and of the next, which is ``None`` after a termination."""
    batch = data.transitions()
    now, after = (batch[key].reshape(len(data), -1)[:, 0].tolist() for key in ("observation", "next_observation"))
    return [(a, None if end else b) for a, b, end in zip(now, after, batch["terminated"], strict=True)]


def assert_same(found, expected):
    """The same transitions, the same left-out steps, and the same facts about the task."""
    first, second = (dict(data.transitions().items(True, True)) for data in (found, expected))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name in ("actions", "rewards", "terminated", "offsets"):
        assert np.array_equal(getattr(found.logged, name), getattr(expected.logged, name)), name
    for key, leaf in expected.logged.observations.items():
        assert np.array_equal(found.logged.observations[key][found.logged.rows], leaf[expected.logged.rows])
    for name in ("spec", "num_episodes", "env_id", "action_base", "action_names"):
        assert getattr(found, name) == getattr(expected, name), name
    assert found.fingerprint() == expected.fingerprint()


def leaf_specs(data):
    return {leaf.key: leaf.spec for leaf in data.schema.leaves}
