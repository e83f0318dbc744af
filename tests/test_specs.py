import json
from math import inf, nan

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from offrl import DatasetError
from offrl.specs import (
    BinaryDiscreteTensorSpec,
    BoundedTensorSpec,
    CompositeSpec,
    DiscreteTensorSpec,
    MultOneHotDiscreteTensorSpec,
    OneHotDiscreteTensorSpec,
    TensorSpec,
    UnboundedContinuousTensorSpec,
)
from offrl.specs.base import BLOCK, check_chunks

LEAVES = [
    BoundedTensorSpec(-0.1, 0.7),
    BoundedTensorSpec(-0.1, 0.7, 2, dtype=torch.float16),
    BoundedTensorSpec(-0.1, 0.7, 2, dtype=torch.bfloat16),
    BoundedTensorSpec([0, -inf, -inf, 2], [inf, 1, inf, 2]),
    BoundedTensorSpec([-1e308, 0], 1e308, shape=(3, 2), dtype=np.float64),
    BoundedTensorSpec(0, 255, shape=(2, 2), dtype=torch.uint8),
    BoundedTensorSpec([-3, 1], [inf, 2], dtype=torch.int64),
    BoundedTensorSpec(1, 60_000, dtype="uint16"),
    UnboundedContinuousTensorSpec(shape=(2, 3)),
    UnboundedContinuousTensorSpec(2, dtype=torch.int64),
    DiscreteTensorSpec(4),
    DiscreteTensorSpec(1),
    DiscreteTensorSpec(3, shape=2, dtype=torch.float32),
    BinaryDiscreteTensorSpec(3),
    BinaryDiscreteTensorSpec(3, dtype=torch.bool),
    OneHotDiscreteTensorSpec(3),
    OneHotDiscreteTensorSpec(3, shape=(2, 3), dtype=torch.bool),
    MultOneHotDiscreteTensorSpec([2, 1, 3], dtype=torch.float32),
    MultOneHotDiscreteTensorSpec([3]),
]


def composite():
    return CompositeSpec(
        observation={"speed": BoundedTensorSpec(0, 1, 2), "gear": OneHotDiscreteTensorSpec(3)},
        action=DiscreteTensorSpec(4),
    )


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def failure(spec, value, *args, **options):
    with pytest.raises(DatasetError) as caught:
        spec.assert_is_in(value, *args, **options)
    return str(caught.value)


@pytest.mark.parametrize("spec", [*LEAVES, composite()], ids=repr)
class TestLawsOfEverySpec:
    @pytest.mark.parametrize("batch", [(), (0,), (50,), (2, 3)])
    def test_random_values_are_valid_and_survive_projection_and_numpy(self, spec, batch):
        value = spec.rand(batch, generator=seeded())

        assert value.shape == (*batch, *spec.shape)
        assert spec.is_in(value) is True
        spec.type_check(value)
        assert (spec.project(value) == value).all()
        assert (spec.encode(spec.to_numpy(value)) == value).all()
        assert (spec.rand(batch, generator=seeded()) == value).all()

    def test_strict_json_gives_back_an_equal_spec(self, spec):
        restored = TensorSpec.from_json(json.loads(json.dumps(spec.to_json(), allow_nan=False)))

        assert restored == spec
        assert (restored.rand(9, generator=seeded()) == spec.rand(9, generator=seeded())).all()
        assert sum(other == spec for other in [*LEAVES, composite(), None]) == 1

    def test_moving_makes_an_equal_copy(self, spec):
        moved = spec.to("meta")

        assert moved == spec
        assert (moved.device.type, spec.device.type) == ("meta", "cpu")


@pytest.mark.parametrize("spec", LEAVES, ids=repr)
class TestLawsOfEveryLeaf:
    def test_projection_mends_anything_and_leaves_its_input_alone(self, spec):
        wild = 3 * torch.randn(40, *spec.shape, generator=seeded(), dtype=torch.float64)
        wild.view(-1)[:25:5] = torch.tensor([nan, inf, -inf, 1e300, -1e300], dtype=torch.float64)
        before = wild.clone()
        projected = spec.project(wild)

        assert spec.is_in(projected)
        assert projected.dtype == spec.dtype
        assert torch.equal(spec.project(wild.numpy()), projected)
        torch.testing.assert_close(wild, before, equal_nan=True, rtol=0, atol=0)

    def test_no_valid_value_is_nearer_than_the_projection(self, spec):
        wild = 3 * torch.randn(200, *spec.shape, generator=seeded(), dtype=torch.float64)

        def distance(value):
            return (value.double() - wild).reshape(200, -1).square().sum(-1)

        assert (distance(spec.project(wild)) <= distance(spec.rand(200, generator=seeded(1)))).all()

    @pytest.mark.parametrize("bad", [nan, inf, -inf])
    def test_one_value_that_is_not_finite_spoils_a_batch(self, spec, bad):
        value = spec.rand(5, generator=seeded()).double()
        value.view(-1)[-1] = bad

        assert spec.is_in(value) is False
        assert "at row 4" in failure(spec, value)

    def test_things_that_are_not_numbers_are_not_in(self, spec):
        assert not any(map(spec.is_in, ["left", None, [[0], [0, 1]], {"a": 0}, np.zeros(spec.shape, complex)]))


def test_the_failure_counts_and_places_the_bad_values():
    actions = np.zeros(50_000, np.int64)
    actions[[412, 413, 49_999]] = 7, -1, 4
    message = failure(
        DiscreteTensorSpec(4),
        actions,
        "actions",
        locate=lambda row: f"episode {row // 31 - 1}, step {row - 372}",
    )

    assert message == "actions: 3 of 50,000 values are outside 0..3; the first is 7, at row 412 (episode 12, step 40)"


@pytest.mark.parametrize(
    ("spec", "value", "message"),
    [
        (DiscreteTensorSpec(4), 4, "1 of 1 values is outside 0..3; the first is 4"),
        (DiscreteTensorSpec(4), [1, 1.5], "is not among the integers in 0..3; the first is 1.5, at row 1"),
        (BoundedTensorSpec(0, 0.7), [0.8], "is outside 0.0..0.7; the first is 0.8, at row 0"),
        (
            BoundedTensorSpec(0, [1, 5]),
            [[2, 2]],
            "is outside the bounds; the first is 2, at row 0, in column 0",
        ),
        (UnboundedContinuousTensorSpec(), [0, nan, inf], "are not finite; the first is NaN, at row 1"),
        (UnboundedContinuousTensorSpec((1, 2)), [[[0, -inf]]], "is -inf, at row 0, in element [0, 1]"),
        (OneHotDiscreteTensorSpec(3), [[2, -1, 0]], "is not one-hot; the first is [2, -1, 0], at row 0"),
        (BinaryDiscreteTensorSpec(3), [[0, 1]], "expected a shape that ends in [3], got [1, 2]"),
    ],
)
def test_the_failure_says_what_is_wrong(spec, value, message):
    assert failure(spec, value).endswith(message)


def test_a_failure_is_also_an_assertion_error():
    with pytest.raises(AssertionError):
        DiscreteTensorSpec(2).assert_is_in(2)


def test_rows_and_counts_carry_across_blocks_and_chunks():
    chunks = [np.zeros(10), np.zeros(2 * BLOCK), np.zeros(5)]
    chunks[1][BLOCK + 3] = chunks[2][0] = nan
    expected = f"rewards: 2 of {2 * BLOCK + 15:,} values are not finite; the first is NaN, at row {BLOCK + 113:,}"

    with pytest.raises(DatasetError, match=f"^{expected}$"):
        check_chunks(UnboundedContinuousTensorSpec(), iter(chunks), "rewards", first_row=100)


@pytest.mark.parametrize("dtype", ["i1", "u1", "u2", "u4", "u8", ">i4", "i8", "f2", ">f4", "f8"])
def test_values_are_checked_in_any_dtype(dtype):
    value = np.array([0, 3, 100], dtype)[::-1]
    for form in (value, torch.from_numpy(value.astype(value.dtype.name))):
        assert DiscreteTensorSpec(1000).is_in(form)  # The bound does not fit in a byte.
        assert BoundedTensorSpec(-0.5, 100).is_in(form)
        assert not BoundedTensorSpec(0.5, 100).is_in(form)
        assert not DiscreteTensorSpec(100).is_in(form)
        assert DiscreteTensorSpec(3).project(form).tolist() == [2, 2, 0]


def test_large_integers_are_compared_exactly():
    spec = BoundedTensorSpec(0, 2**60, dtype=torch.int64)

    assert spec.is_in(2**60)
    assert not spec.is_in(2**60 + 1)
    assert spec.project([2**60 - 1, 2**60 + 1]).tolist() == [2**60 - 1, 2**60]
    assert not spec.is_in(np.uint64(2**64 - 1))


def test_bounds_are_inclusive_and_per_element():
    spec = BoundedTensorSpec(torch.tensor([0.0, -0.7]), [0.7, 5])

    assert spec.shape == (2,)
    assert spec.minimum.tolist() == pytest.approx([0, -0.7])
    assert spec.is_in([[0, -0.7], [0.7, 5]])
    assert not spec.is_in([0.7001, 0])
    assert spec.project([[2, 2], [-2, nan]]).flatten().tolist() == pytest.approx([0.7, 2, 0, 0])


def test_the_trailing_shape_is_never_broadcast():
    spec = BoundedTensorSpec(0, 1, shape=3)

    assert spec.is_in(torch.zeros(4, 2, 3))
    assert not any(spec.is_in(torch.zeros(shape)) for shape in [(), (1,), (3, 1), (3, 2)])
    with pytest.raises(ValueError, match=r"ends in \[3\], got \[1\]"):
        spec.project(torch.zeros(1))


def test_discrete_projection_rounds_and_clamps():
    assert DiscreteTensorSpec(4).project([-2, 0.4, 1.6, 9, nan]).tolist() == [0, 0, 2, 3, 0]
    assert BinaryDiscreteTensorSpec(3).project([-1, 0.4, 0.6]).tolist() == [0, 0, 1]


def test_random_integers_reach_both_ends_evenly():
    counts = DiscreteTensorSpec(4).rand(8000, generator=seeded()).bincount()
    assert (counts - 2000).abs().max() < 200  # Five standard deviations.


@pytest.mark.parametrize("vector", [[2, -1, 0], [0, 0, 0], [1, 1, 0], [0.5, 0.5, 0], [1, 1, -1], [0, 2, 0]])
def test_only_a_single_one_among_zeros_is_one_hot(vector):
    assert not OneHotDiscreteTensorSpec(3).is_in(vector)


def test_one_hot_specs_encode_indices_and_give_them_back():
    single, several = OneHotDiscreteTensorSpec(3), MultOneHotDiscreteTensorSpec([2, 3])

    assert single.encode(np.array([2, 0])).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert single.to_numpy(torch.tensor([0, 1, 0])) == 1
    assert several.encode([1, 2]).tolist() == [0, 1, 0, 0, 1]
    assert several.to_numpy([[1, 0, 0, 1, 0]]).tolist() == [[0, 1]]
    assert not several.is_in([1, 1, 0, 0, 0])
    assert several.project([0.2, 0.2, nan, -3, -1]).tolist() == [1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        (OneHotDiscreteTensorSpec(3), -1),
        (MultOneHotDiscreteTensorSpec([2, 3]), [2, 0]),
        (DiscreteTensorSpec(3), 1.5),
        (BoundedTensorSpec(0, 255, dtype=torch.uint8), 256),
        (UnboundedContinuousTensorSpec(), 1e300),
    ],
)
def test_encoding_never_wraps_truncates_or_overflows(spec, value):
    with pytest.raises(ValueError, match="the first is"):
        spec.encode(value)


@pytest.mark.parametrize(
    ("spec", "index", "expected"),
    [
        (DiscreteTensorSpec(3), [2, 0], [12, 20]),
        (DiscreteTensorSpec(3), [[2], [0]], [[12], [20]]),
        (DiscreteTensorSpec(3), 1, [11, 21]),
        (OneHotDiscreteTensorSpec(3), [[0, 0, 1], [1, 0, 0]], [12, 20]),
        (OneHotDiscreteTensorSpec(3), [0, 1, 0], [11, 21]),
        (MultOneHotDiscreteTensorSpec([1, 2]), [[1, 0, 1], [1, 1, 0]], [[10, 12], [20, 21]]),
        (BinaryDiscreteTensorSpec(3), [1, 0, 1], [[10, 12], [20, 22]]),
        (BinaryDiscreteTensorSpec(3), [[0, 1, 1], [1, 1, 0]], [[11, 12], [20, 21]]),
    ],
)
def test_index_selects_along_the_last_axis(spec, index, expected):
    assert spec.index(torch.tensor(index), torch.tensor([[10, 11, 12], [20, 21, 22]])).tolist() == expected


def test_index_ignores_infinities_elsewhere_and_passes_gradients():
    values = torch.tensor([[-inf, 5.0]], requires_grad=True)
    picked = OneHotDiscreteTensorSpec(2).index(torch.tensor([[0, 1]]), values)
    picked.sum().backward()

    assert (picked.tolist(), values.grad.tolist()) == ([5], [[0, 1]])


def test_index_refuses_what_it_cannot_line_up():
    with pytest.raises(ValueError, match=r"expected shape \[2, 3\], got \[4, 3\]"):
        DiscreteTensorSpec(3).index([0, 1], torch.zeros(4, 3))
    with pytest.raises(ValueError, match="as many flags"):
        BinaryDiscreteTensorSpec(2).index([[1, 1], [0, 1]], torch.zeros(2, 2))
    with pytest.raises(NotImplementedError, match="discrete or one-hot"):
        BoundedTensorSpec(0, 1).index(0, torch.zeros(2))


def test_type_check_follows_a_cast():
    spec = BoundedTensorSpec(0, 1).to(torch.float64)

    spec.type_check(np.zeros(2))
    with pytest.raises(TypeError, match="reward: expected dtype float64, got float32"):
        spec.type_check(torch.zeros(2), "reward")


def test_no_dtype_means_the_default_of_the_class():
    assert DiscreteTensorSpec(2, dtype=None).dtype == OneHotDiscreteTensorSpec(2, dtype=None).dtype == torch.int64
    assert BoundedTensorSpec(0, 1, dtype=None).dtype == torch.float32


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BoundedTensorSpec(1, 0), "no finite value"),
        (lambda: BoundedTensorSpec(nan, 1), "no finite value"),
        (lambda: BoundedTensorSpec([0, 0], 1, shape=()), "does not fit shape"),
        (lambda: BoundedTensorSpec(0, 256, dtype=torch.uint8), "that uint8 holds"),
        (lambda: DiscreteTensorSpec(0), "at least 1"),
        (lambda: OneHotDiscreteTensorSpec(3, shape=(3, 2)), "must end in 3"),
        (lambda: MultOneHotDiscreteTensorSpec([]), "at least one"),
        (lambda: TensorSpec.from_json({"type": "pathlib.Path"}), "not the JSON of a spec"),
    ],
)
def test_impossible_specs_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_composite_is_a_mapping_with_nested_keys():
    spec = composite()
    spec["infos", "lives"] = DiscreteTensorSpec(5)
    del spec["observation", "gear"]

    assert list(spec) == ["observation", "action", "infos"]
    assert list(spec.keys(True, True)) == [("observation", "speed"), "action", ("infos", "lives")]
    assert spec["infos"]["lives"] == spec["infos", "lives"] == DiscreteTensorSpec(5)
    assert ("action", "deeper") not in spec


def test_fields_may_have_any_name():
    spec = CompositeSpec(**dict.fromkeys(["shape", "device", "type", "specs", "self"], DiscreteTensorSpec(2)))

    assert len(spec) == 5
    assert spec.is_in(spec.rand(3))
    assert TensorSpec.from_json(spec.to_json()) == spec


def test_a_composite_names_the_nested_field_that_fails():
    spec = composite()
    value = spec.rand(3)
    value["observation", "speed"][2, 1] = 4

    assert failure(spec, value).startswith("observation/speed: 1 of 6 values is outside 0.0..1.0")
    assert failure(spec, value.exclude("observation")) == "observation: missing; found the keys ['action']"
    assert not spec.is_in(torch.zeros(3))
    with pytest.raises(ValueError, match=r"^observation/speed: 1 of 6"):
        spec.encode(value)


def test_a_composite_projects_into_a_new_tensordict_and_keeps_other_keys():
    spec = CompositeSpec(action=DiscreteTensorSpec(4))
    value = TensorDict({"action": torch.tensor([9, 1]), "note": torch.tensor([5, 6])}, [2])
    projected = spec.project(value)

    assert spec.is_in(projected)
    assert (projected["action"].tolist(), projected["note"].tolist()) == ([3, 1], [5, 6])
    assert value["action"].tolist() == [9, 1]


def test_a_composite_encodes_a_dict_and_finds_its_batch_size():
    encoded = composite().encode({"observation": {"speed": np.zeros((2, 2)), "gear": [2, 0]}, "action": [1, 3]})

    assert encoded.shape == encoded["observation"].shape == (2,)
    assert encoded["observation", "gear"].tolist() == [[0, 0, 1], [1, 0, 0]]
