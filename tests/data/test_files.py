"""Several files, large files, links, limits and damage."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

from offrl import Dataset, DatasetError, load_dataset
from tests.data.logs import assert_same, flat, pairs, write

FIXTURES = Path(__file__).parent / "fixtures"


def is_mapped(data):
    return isinstance(data.store.observations[()].base, np.memmap)


def test_shards_are_one_dataset_in_numeric_order_and_no_episode_spans_two(tmp_path):
    for shard in range(40):  # More than are held open at once.
        tree = flat(timeouts=None, observations=np.arange(6.0)[:, None].repeat(3000, 1) + 10 * shard)
        write(tmp_path / f"part_{shard}.h5", tree)
    (tmp_path / "README.txt").write_text("notes")
    data = load_dataset(tmp_path)

    assert (data.num_episodes, len(data), len(data.sources)) == (80, 200, 40)
    assert pairs(data)[4:6] == [(4, 5), (10, 11)]
    assert pairs(data)[-1] == (394, 395)


def test_files_of_different_layouts_can_be_joined():
    data = load_dataset([FIXTURES / "d3rlpy_v2.h5", FIXTURES / "minari/cartpole-v0", FIXTURES / "r_hdf5r.h5"])

    assert (len(data), data.layout, data.env_id) == (293 + 297 + 293, "d3rlpy2+minari+flat", "CartPole-v1")


def test_action_names_are_numbered_across_files(tmp_path):
    write(tmp_path / "a.h5", flat(actions=[b"up", b"stay"] * 3))
    write(tmp_path / "b.h5", flat(actions=[b"down", b"UP"] * 3))
    data = load_dataset(tmp_path)

    assert data.action_names == ("down", "stay", "up")
    assert data.logged.actions.tolist() == [2, 1] * 3 + [0, 2] * 3


@pytest.mark.parametrize(
    ("tree", "attributes", "words"),
    [
        (flat(observations=np.ones((6, 3))), {}, r"observations: .*a.h5 has .*\(2,\), and .*b.h5 has .*\(3,\)"),
        (flat(), {"num_actions": 4}, "number of actions"),
        (flat(actions=[0, 1, 2, 3, 4, 5]), {}, "declares 3 actions"),
        (flat(rewards=[np.nan] * 6), {}, r"b.h5: rewards"),
        (flat(observations=np.full((6, 2), np.nan)), {}, r"b.h5: observations"),
    ],
)
def test_files_that_disagree_or_are_faulty_are_named(tree, attributes, words, tmp_path):
    paths = [write(tmp_path / "a.h5", flat(), {"num_actions": 3}), write(tmp_path / "b.h5", tree, attributes)]

    with pytest.raises(DatasetError, match=words):
        load_dataset(paths)


def test_a_path_that_gives_no_data_says_why(tmp_path):
    with pytest.raises(DatasetError, match="holds no HDF5"):
        load_dataset(tmp_path)
    with pytest.raises(DatasetError, match="does not exist"):
        load_dataset(tmp_path / "absent.h5")
    with pytest.raises(DatasetError, match="given twice"):
        load_dataset([write(tmp_path / "a.h5", flat()), tmp_path])


@pytest.mark.parametrize(
    ("content", "words"), [(b"\n<!DOCTYPE html>", "web page"), (b"\x80\x04K\x01.", "pickle"), (b"a,b", "not HDF5")]
)
def test_a_file_that_is_not_hdf5_is_identified(content, words, tmp_path):
    (tmp_path / "log.h5").write_bytes(content)

    with pytest.raises(DatasetError, match=words):
        load_dataset(tmp_path / "log.h5")


def test_a_file_that_another_program_is_writing_is_refused(tmp_path):
    path = write(tmp_path / "log.h5", flat())
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        with pytest.raises(DatasetError, match="open for writing"):
            load_dataset(path)


@pytest.mark.parametrize("userblock", [0, 512])
def test_large_plain_observations_are_mapped_in_place(userblock, tmp_path, little_memory):
    with h5py.File(tmp_path / "log.h5", "w", userblock_size=userblock) as file:
        file.update(flat())
    data = load_dataset(tmp_path / "log.h5")

    assert is_mapped(data)
    assert not little_memory.exists()
    assert_same(data, Dataset.from_arrays(**flat()))


def test_mapped_observations_are_still_validated(read, little_memory):
    observations = flat()["observations"].repeat(5, axis=1)
    observations[[4, 5], 7] = np.nan

    with pytest.raises(DatasetError, match=r"2 of 60 values.*row 4 \(episode 1, step 1\), in column 7"):
        read(flat(observations=observations))


def test_packed_observations_are_unpacked_once_and_again_when_the_source_changes(tmp_path, little_memory):
    path = write(tmp_path / "log.h5", flat(), compression="gzip")
    before = path.read_bytes()
    assert is_mapped(load_dataset(path))
    (cached,) = little_memory.rglob("*.bin")
    written = cached.stat().st_mtime_ns

    assert_same(load_dataset(path), Dataset.from_arrays(**flat()))
    assert (cached.stat().st_mtime_ns, path.read_bytes()) == (written, before)

    write(path, flat(observations=-flat()["observations"]), compression="gzip")
    assert pairs(load_dataset(path))[0] == (0, -1)
    assert len(list(little_memory.rglob("*.bin"))) == 1


def test_a_failed_unpacking_leaves_nothing_in_the_cache(read, little_memory):
    with pytest.raises(DatasetError, match="NaN"):
        read(flat(observations=np.array([[1.0] * 9] * 5 + [[np.nan] * 9])))

    assert not [path for path in little_memory.rglob("*") if path.is_file()]


def test_a_cache_that_cannot_be_written_names_the_remedy(read, little_memory):
    little_memory.write_text("not a folder")

    with pytest.raises(DatasetError, match="OFFRL_CACHE"):
        read(flat(observations=np.eye(6, 2)))


def test_a_large_file_is_read_in_a_small_part_of_its_size(tmp_path, little_memory, monkeypatch):
    monkeypatch.setattr("offrl.data.columns.BLOCK_BYTES", 2**18)
    frames = np.arange(3001 * 64 * 64, dtype=np.float32).reshape(-1, 64, 64)
    tree = {name: np.tile(value, 500) for name, value in flat(observations=None).items()}
    path = write(tmp_path / "log.h5", tree | {"obs": frames[:-1], "next_obs": frames[1:]})
    tracemalloc.start()
    data = load_dataset(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < frames.nbytes / 10
    assert np.array_equal(data.store.observations[()][data.store.rows + 1], frames[1:])


def borrow(path, kind, source):
    """A log whose observations are in another file."""
    write(path, flat(observations=None))
    with h5py.File(path, "a") as file:
        if kind == "link":
            file["observations"] = h5py.ExternalLink(source + ".h5", "observations")
        elif kind == "soft link to a link":
            file["other"] = h5py.ExternalLink(source + ".h5", "/")
            file["observations"] = h5py.SoftLink("/other/observations")
        elif kind == "virtual":
            layout = h5py.VirtualLayout((6, 2), "f4")
            layout[:] = h5py.VirtualSource(source + ".h5", "observations", (6, 2))
            file.create_virtual_dataset("observations", layout)
        else:
            file.create_dataset("observations", (6, 2), "f4", external=[(source + ".bin", 0, 48)])
    return path


def lend(stem, rows=6):
    write(stem.with_suffix(".h5"), {"observations": flat()["observations"][:rows]})
    flat()["observations"][:rows].tofile(stem.with_suffix(".bin"))


KINDS = ["link", "soft link to a link", "virtual", "external storage"]


@pytest.mark.parametrize("kind", KINDS)
def test_other_files_are_followed_inside_the_folder(kind, tmp_path):
    lend(tmp_path / "source")

    assert_same(load_dataset(borrow(tmp_path / "log.h5", kind, "source")), Dataset.from_arrays(**flat()))


@pytest.mark.parametrize("kind", KINDS)
def test_other_files_are_not_followed_out_of_the_folder(kind, tmp_path):
    lend(tmp_path / "source")
    (folder := tmp_path / "inner").mkdir()
    for suffix in (".h5", ".bin"):
        (folder / f"alias{suffix}").symlink_to(tmp_path / f"source{suffix}")

    for source in ("../source", str(tmp_path / "source"), "alias"):
        with pytest.raises(DatasetError, match=r"observations refers to .* outside the dataset's folder"):
            load_dataset(borrow(folder / "log.h5", kind, source))


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_or_short_source_is_an_error_and_not_zeros(kind, tmp_path):
    path = borrow(tmp_path / "log.h5", kind, "source")
    with pytest.raises(DatasetError, match=r"source\.(h5|bin), which is missing"):
        load_dataset(path)

    lend(tmp_path / "source", rows=4)
    with pytest.raises(DatasetError, match=r"has 4 rows|hold only 8"):
        load_dataset(path)


def test_a_link_that_is_not_needed_is_not_followed(read):
    links = {"video": h5py.ExternalLink("/elsewhere.h5", "x"), "infos": h5py.SoftLink("/nowhere")}

    assert len(read(flat() | links)) == 5
    assert len(read({f"run/{name}": value for name, value in flat().items()} | links)) == 5


def test_cycles_end(tmp_path):
    with pytest.raises(DatasetError, match="cycle"):
        load_dataset(write(tmp_path / "soft.h5", flat(observations=h5py.SoftLink("/observations"))))

    path = write(tmp_path / "hard.h5", flat(observations=None) | {"obs/x": np.ones(6)})
    with h5py.File(path, "a") as file:
        file["obs/left"] = file["obs/right"] = file["obs"]
    with pytest.raises(DatasetError, match="limit"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("tree", "attributes", "words"),
    [
        (flat(observations=None) | {"obs/" + "a/" * 40 + "x": np.ones(6)}, {}, "more than 32 groups"),
        (flat(observations=None) | {f"obs/{i}": np.ones(6) for i in range(1001)}, {}, "more than 1,000 arrays"),
        (flat(), {"num_actions": 10**12}, "limit is 65,536"),
        (flat(), {"num_actions": "many"}, "num_actions must be a whole number"),
        (flat(), {"offrl_format": 4}, "version 4.*Upgrade offrl"),
    ],
)
def test_a_file_past_a_limit_is_refused(tree, attributes, words, read):
    with pytest.raises(DatasetError, match=words):
        read(tree, attributes)


@pytest.mark.parametrize("chunks", [None, (1, 1000)])
def test_a_shape_far_beyond_what_is_stored_is_refused(chunks, tmp_path):
    path = write(tmp_path / "log.h5", flat(observations=None))
    with h5py.File(path, "a") as file:
        array = file.create_dataset("observations", (6, 10**7), "f4", chunks=chunks)
        if chunks:
            array[0, 0] = 1

    with pytest.raises(DatasetError, match=r"declares shape \(6, 10000000\)"):
        load_dataset(path)


def test_many_unwritten_arrays_are_refused_by_their_sum(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        for episode in range(100):
            for name in flat():
                file.create_dataset(f"{episode}/{name}", (10**7,), "f4")

    with pytest.raises(DatasetError, match="declares shape"):
        load_dataset(tmp_path / "log.h5")


@pytest.mark.parametrize(
    "name",
    [
        "d4rl_next_obs.hdf5",
        "d3rlpy_v2.h5",
        "tianshou_wrapped.hdf5",
        "torchrl_ted_batched.h5",
        "pandas_fixed.h5",
        "minari/image_jpeg-v0/data/main_data.hdf5",
    ],
)
def test_a_damaged_copy_gives_a_dataset_or_a_dataset_error(name, tmp_path):
    rng, content, refused = np.random.default_rng(0), np.fromfile(FIXTURES / name, np.uint8), 0
    for trial in range(30):
        damaged = content.copy()
        if trial % 3:
            damaged[rng.integers(0, len(content), 10)] = rng.integers(0, 256, 10)
        else:
            damaged[(start := rng.integers(len(content))) : start + 500] = 0
        damaged.tofile(path := tmp_path / f"{trial}.h5")
        try:
            data = load_dataset(path)
        except DatasetError:
            refused += 1
        else:
            assert data.spec.is_in(data.transitions())

    assert refused
