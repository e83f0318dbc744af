"""A vector with categories, missing values or wild numbers, as inputs that a network can learn from.

``fit_encodings`` measures each column on the training rows, and ``FeatureEncoder`` applies that. The features decide
how many inputs there are, and the encodings only their values. So models that learnt from other rows of one log have
the same shape, and can share a step.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor, nn

from offrl.data.cells import Array
from offrl.data.schema import Encoding, Feature, Leaf, fewest_rows
from offrl.data.splits import some_rows
from offrl.data.store import Store

ONE_HOT = 64  # A category with more levels than this gets a learnt vector for each common one.
MOST_LEVELS = 10_000  # Of those that are common.
KNOTS = 27
FLAG_GAIN = 2.0  # Gives a flag that is set half of the time a spread of 1, as a number has.
MOST_COLUMNS = 2_048  # An unnamed vector that is wider than this is only standardised.
SAMPLED_VALUES = 2**25
# A column is wild if it follows its own normal scores less closely than this. A normal one has a correlation of 1,
# an exponential one 0.9, and one whose spread is half due to a single outlier 0.7.
TAME = 0.7

_GRID = (np.arange(1_000) + 0.5) / 1_000
_KNOTS = np.array([0, *map(NormalDist().cdf, np.linspace(-3, 3, KNOTS - 2)), 1])


def needs_feature_encoder(leaf: Leaf) -> bool:
    return bool(leaf.encodings) and (leaf.is_mixed or any(encoding.knots for encoding in leaf.encodings))


def encoded_sizes(leaf: Leaf) -> tuple[int, int, int]:
    """How many inputs it gives, how many categories have learnt vectors, and how many such vectors there are."""
    large = [_slot_count(x) for x in _features(leaf) if len(x.levels) > ONE_HOT]
    inputs = sum(_slot_count(x) if x.levels else 1 + x.missing for x in _features(leaf)) - sum(large)
    return inputs, len(large), sum(large)


class FeatureEncoder(nn.Module):
    """``[B, W, F]`` to the numbers, a flag for each that may be missing, and one for each level of a category.

    After those come the rows of the learnt vectors, one for each large category. Every input is centred, so that a
    missing number or an unknown label counts as the average.
    """

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.dtype = torch.float32 if leaf.dtype == "float32" else torch.float64
        self.scalar, self.size = not leaf.shape, encoded_sizes(leaf)[0]
        levels = [len(feature.levels) for feature in _features(leaf)]
        numbers = [place for place, count in enumerate(levels) if not count]
        groups = {
            _Linear: [place for place in numbers if not leaf.encodings[place].knots],
            _Ranks: [place for place in numbers if leaf.encodings[place].knots],
            _Gaps: [place for place, feature in enumerate(leaf.features) if feature.missing],
            _OneHot: [place for place, count in enumerate(levels) if 0 < count <= ONE_HOT],
            _Slots: [place for place, count in enumerate(levels) if count > ONE_HOT],
        }
        with torch.device("cpu"):  # Their tables need values, even in a network that is only being measured.
            self.parts = nn.ModuleList(part(leaf, places, self.dtype) for part, places in groups.items() if places)

    def forward(self, x: Tensor, padding_mask: Tensor | None) -> Tensor:
        x = (x.unsqueeze(-1) if self.scalar else x).to(self.dtype)
        inputs = torch.cat([part(x.index_select(-1, part.places)) for part in self.parts], -1)  # type: ignore[arg-type]
        return inputs if padding_mask is None else inputs * (~padding_mask).unsqueeze(-1)

    def input_names(self, leaf: Leaf) -> list[tuple[int, int | str]]:
        """Each input, and then each learnt vector, as its column's place and what it says of that column."""
        names: list[tuple[int, int | str]] = []
        for part in self.parts:
            for place in part.get_buffer("places").tolist():
                own: list[int | str] = ["missing" if isinstance(part, _Gaps) else "number"]
                if isinstance(part, _Slots):
                    common = leaf.encodings[place].common
                    own = [*common, *["unused"] * (_slot_count(leaf.features[place]) - len(common) - 1), "pooled"]
                names += [(place, name) for name in own]
        return names


class _Part(nn.Module):
    """The columns at ``places``, as ``[..., len(places)]``, to float32 inputs."""

    def __init__(self, leaf: Leaf, places: list[int], dtype: torch.dtype) -> None:
        super().__init__()
        self.encodings = [leaf.encodings[place] for place in places]
        self.hold(places=torch.tensor(places))

    def hold(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():  # The schema is their one home, so no checkpoint has them.
            self.register_buffer(name, tensor, persistent=False)


class _Linear(_Part):
    center: Tensor
    gain: Tensor

    def __init__(self, leaf: Leaf, places: list[int], dtype: torch.dtype) -> None:
        super().__init__(leaf, places, dtype)
        center = torch.tensor([x.center for x in self.encodings], dtype=dtype)
        self.hold(center=center, gain=torch.tensor([1 / x.spread for x in self.encodings]))

    def forward(self, x: Tensor) -> Tensor:
        return _or_zero((x - self.center).float() * self.gain)


class _Ranks(_Part):
    """The line through each column's knots, as a sum of ramps. It is flat beyond the first and the last."""

    starts: Tensor
    widths: Tensor
    rises: Tensor
    first: Tensor

    def __init__(self, leaf: Leaf, places: list[int], dtype: torch.dtype) -> None:
        super().__init__(leaf, places, dtype)
        knots, scores = (
            torch.tensor([row + row[-1:] * (KNOTS - len(row)) for row in rows], dtype=torch.float64)
            for rows in zip(*((x.knots, x.scores) for x in self.encodings), strict=True)
        )
        self.hold(starts=knots[:, :-1].to(dtype), widths=knots.diff().clamp(min=1e-30).to(dtype))
        self.hold(rises=scores.diff().float(), first=scores[:, 0].float())

    def forward(self, x: Tensor) -> Tensor:
        ramps = ((x.unsqueeze(-1) - self.starts) / self.widths).clamp(0, 1).float()
        return torch.where(x.float().isnan(), 0, self.first + (ramps * self.rises).sum(-1))


class _Gaps(_Part):
    shares: Tensor

    def __init__(self, leaf: Leaf, places: list[int], dtype: torch.dtype) -> None:
        super().__init__(leaf, places, dtype)
        self.hold(shares=torch.tensor([float(sum(x.shares)) for x in self.encodings]))

    def forward(self, x: Tensor) -> Tensor:
        return (x.float().isnan().float() - self.shares) * FLAG_GAIN


class _Slots(_Part):
    """Each category's code as the number of its input, counting on through the categories."""

    slots: Tensor
    offsets: Tensor
    lasts: Tensor

    def __init__(self, leaf: Leaf, places: list[int], dtype: torch.dtype) -> None:
        super().__init__(leaf, places, dtype)
        self.counts = [_slot_count(leaf.features[place]) for place in places]
        tables = []
        for place, count, end in zip(places, self.counts, accumulate(self.counts), strict=True):
            common = list(leaf.encodings[place].common)
            tables.append(torch.full((len(leaf.features[place].levels) + 1,), end - 1.0))  # The pool is the last.
            tables[-1][common] = end - count + torch.arange(float(len(common)))
        sizes = torch.tensor([len(table) for table in tables])
        self.hold(slots=torch.cat(tables), offsets=sizes.cumsum(0) - sizes, lasts=sizes - 1)

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.minimum(x.long().clamp(min=0), self.lasts)
        return self.slots.index_select(0, (codes + self.offsets).flatten()).view(codes.shape)


class _OneHot(_Slots):
    owners: Tensor
    numbers: Tensor
    shares: Tensor
    unlearnt: Tensor

    def __init__(self, leaf: Leaf, places: list[int], dtype: torch.dtype) -> None:
        super().__init__(leaf, places, dtype)
        counts = torch.tensor(self.counts)
        owners, pools = torch.arange(len(places)).repeat_interleave(counts), counts.cumsum(0) - 1
        pairs = zip((x.shares for x in self.encodings), self.counts, strict=True)
        shares = torch.tensor([x for row, count in pairs for x in (*row[:-1], *[0.0] * (count - len(row)), row[-1])])
        # Where no training row was pooled, the pool's input has learnt nothing.
        unlearnt = torch.where(shares[pools] == 0, pools.float(), -1.0)[owners]
        self.hold(owners=owners, numbers=torch.arange(float(len(owners))), shares=shares, unlearnt=unlearnt)

    def forward(self, x: Tensor) -> Tensor:
        slots = super().forward(x).index_select(-1, self.owners)
        return ((slots == self.numbers).float() - self.shares) * torch.where(slots == self.unlearnt, 0.0, FLAG_GAIN)


def _features(leaf: Leaf) -> Sequence[Feature]:
    return leaf.features or [Feature(name="")] * len(leaf.encodings)


def _slot_count(feature: Feature) -> int:
    return min(len(feature.levels), MOST_LEVELS) + 1


def _or_zero(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), 0, x)


def fit_encodings(leaf: Leaf, store: Store) -> tuple[Encoding, ...]:
    size = math.prod(leaf.shape)
    if len(leaf.shape) > 1 or leaf.dtype == "bool" or (size > MOST_COLUMNS and not leaf.features):
        return ()
    rows = store.rows[some_rows(len(store.actions), SAMPLED_VALUES // size)]
    columns = store.observations[leaf.key][rows].reshape(-1, size).T
    levels = [len(feature.levels) for feature in leaf.features] or [0] * size
    return tuple(_category(x, count) if count else _number(x) for x, count in zip(columns, levels, strict=True))


def _category(codes: Array, levels: int) -> Encoding:
    counts = np.bincount(codes.astype(np.int64), minlength=levels)[:levels]
    common = np.argsort(-counts, kind="stable")[:MOST_LEVELS]
    common = np.sort(common[counts[common] >= fewest_rows(len(codes))])
    shares = np.append(counts[common], len(codes) - counts[common].sum()) / len(codes)
    return Encoding(common=tuple(common.tolist()), shares=tuple(shares.round(7).tolist()))


def _number(column: Array) -> Encoding:
    values = np.sort(column.astype(np.float64))
    values = values[: np.searchsorted(values, np.inf)]  # NaN sorts last.
    gaps = (1 - len(values) / len(column),) * (len(values) < len(column))
    if not len(values):
        return Encoding(shares=gaps)
    center, spread = float(values.mean()), float(values.std())
    grid = _at(values, _GRID)
    scores = _normal_scores(values, grid)
    wild = spread > 1e-30 and np.mean((grid - grid.mean()) * scores) <= TAME * spread * scores.std()
    knots = np.unique(_at(values, _KNOTS)) if wild else np.empty(0)
    return Encoding(
        low=float(values[0]),
        high=float(values[-1]),
        center=center,
        spread=spread if spread > 1e-30 else max(abs(center), 1.0),
        knots=tuple(knots.tolist()),
        scores=tuple(_normal_scores(values, knots).round(4).tolist()),
        shares=gaps,
    )


def _at(values: Array, levels: Array) -> Array:
    return np.asarray(values[np.minimum((levels * len(values)).astype(np.int64), len(values) - 1)])


def _normal_scores(values: Array, points: Array) -> Array:
    """Where the middle of each point's rank among the sorted ``values`` lies in a normal distribution."""
    ranks = (np.searchsorted(values, points, "left") + np.searchsorted(values, points, "right")) / (2 * len(values))
    return np.array([NormalDist().inv_cdf(rank) for rank in ranks])
