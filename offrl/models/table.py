"""A vector with categories, missing values or wild numbers, as inputs that a network can learn from."""

import torch
from torch import Tensor, nn

from offrl.schema import Encoding, Leaf

ONE_HOT = 64  # A category with more common levels than this gets a learnt vector for each.
FLAG_GAIN = 2.0  # Gives a flag that is set half of the time a spread of 1, as a number has.


def needs_table_scaler(leaf: Leaf) -> bool:
    return bool(leaf.encodings) and (leaf.is_mixed or any(encoding.knots for encoding in leaf.encodings))


def table_sizes(leaf: Leaf) -> tuple[int, int, int]:
    """How many inputs it gives, how many categories have learnt vectors, and how many such vectors there are."""
    large = [len(x.shares) for x in leaf.encodings if len(x.common) > ONE_HOT]
    numbers = sum(not is_category for is_category in _categories(leaf))
    return numbers + sum(len(x.shares) for x in leaf.encodings) - sum(large), len(large), sum(large)


class TableScaler(nn.Module):
    """``[B, W, F]`` to the numbers, a flag for each that may be missing, and one for each common level.

    After those come the rows of the learnt vectors, one for each large category. All is made from the schema, and
    every input is centred, so that a missing number or an unknown label counts as the average.
    """

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.dtype = torch.float32 if leaf.dtype == "float32" else torch.float64
        self.scalar, self.size = not leaf.shape, table_sizes(leaf)[0]
        each = list(enumerate(zip(leaf.encodings, _categories(leaf), strict=True)))
        numbers = {place: x for place, (x, is_category) in each if not is_category}
        groups = {
            _Linear: {place: x for place, x in numbers.items() if not x.knots},
            _Ranks: {place: x for place, x in numbers.items() if x.knots},
            _Gaps: {place: x for place, x in numbers.items() if x.shares},
            _OneHot: {place: x for place, (x, is_category) in each if is_category and len(x.common) <= ONE_HOT},
            _Slots: {place: x for place, (x, is_category) in each if len(x.common) > ONE_HOT},
        }
        with torch.device("cpu"):  # Their tables need values, even in a network that is only being measured.
            self.parts = nn.ModuleList(part(chosen, self.dtype) for part, chosen in groups.items() if chosen)

    def forward(self, x: Tensor, padding_mask: Tensor | None) -> Tensor:
        x = (x.unsqueeze(-1) if self.scalar else x).to(self.dtype)
        inputs = torch.cat([part(x) for part in self.parts], -1)
        return inputs if padding_mask is None else inputs * (~padding_mask).unsqueeze(-1)


class _Part(nn.Module):
    """Some columns of ``[..., F]`` to float32 inputs."""

    places: Tensor

    def __init__(self, chosen: dict[int, Encoding], dtype: torch.dtype) -> None:
        super().__init__()
        self.hold(places=torch.tensor(list(chosen)))

    def hold(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class _Linear(_Part):
    center: Tensor
    gain: Tensor

    def __init__(self, chosen: dict[int, Encoding], dtype: torch.dtype) -> None:
        super().__init__(chosen, dtype)
        center = torch.tensor([x.center for x in chosen.values()], dtype=dtype)
        self.hold(center=center, gain=torch.tensor([1 / x.spread for x in chosen.values()]))

    def forward(self, x: Tensor) -> Tensor:
        return _or_zero((x.index_select(-1, self.places) - self.center).float() * self.gain)


class _Ranks(_Part):
    """The line through each column's knots, as a sum of ramps. It is flat beyond the first and the last."""

    starts: Tensor
    widths: Tensor
    rises: Tensor
    first: Tensor

    def __init__(self, chosen: dict[int, Encoding], dtype: torch.dtype) -> None:
        super().__init__(chosen, dtype)
        count = max(len(x.knots) for x in chosen.values())
        knots, scores = (
            torch.tensor([row + row[-1:] * (count - len(row)) for row in rows], dtype=torch.float64)
            for rows in zip(*((x.knots, x.scores) for x in chosen.values()), strict=True)
        )
        widths = knots.diff().clamp(min=1e-30).to(dtype)
        self.hold(
            starts=knots[:, :-1].to(dtype), widths=widths, rises=scores.diff().float(), first=scores[:, 0].float()
        )

    def forward(self, x: Tensor) -> Tensor:
        values = x.index_select(-1, self.places)
        ramps = ((values.unsqueeze(-1) - self.starts) / self.widths).clamp(0, 1).float()
        return torch.where(values.float().isnan(), 0, self.first + (ramps * self.rises).sum(-1))


class _Gaps(_Part):
    shares: Tensor

    def __init__(self, chosen: dict[int, Encoding], dtype: torch.dtype) -> None:
        super().__init__(chosen, dtype)
        self.hold(shares=torch.tensor([x.shares[0] for x in chosen.values()]))

    def forward(self, x: Tensor) -> Tensor:
        return (x.index_select(-1, self.places).float().isnan().float() - self.shares) * FLAG_GAIN


class _Slots(_Part):
    """Each category's code as the number of its input, counting on through the categories."""

    slots: Tensor
    offsets: Tensor
    lasts: Tensor

    def __init__(self, chosen: dict[int, Encoding], dtype: torch.dtype) -> None:
        super().__init__(chosen, dtype)
        tables, start = [], 0
        for encoding in chosen.values():
            table = torch.full((max(encoding.common, default=-1) + 2,), float(start + len(encoding.common)))
            table[list(encoding.common)] = start + torch.arange(float(len(encoding.common)))
            tables.append(table)
            start += len(encoding.shares)
        sizes = torch.tensor([len(table) for table in tables])
        self.hold(slots=torch.cat(tables), offsets=sizes.cumsum(0) - sizes, lasts=sizes - 1)

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.minimum(x.index_select(-1, self.places).long().clamp(min=0), self.lasts)
        return self.slots.index_select(0, (codes + self.offsets).flatten()).view(codes.shape)


class _OneHot(_Slots):
    owners: Tensor
    numbers: Tensor
    shares: Tensor
    unlearnt: Tensor

    def __init__(self, chosen: dict[int, Encoding], dtype: torch.dtype) -> None:
        super().__init__(chosen, dtype)
        sizes = torch.tensor([len(x.shares) for x in chosen.values()])
        owners = torch.arange(len(chosen)).repeat_interleave(sizes)
        shares = torch.tensor([share for x in chosen.values() for share in x.shares])
        # Where no training row was pooled, the pool's input has learnt nothing.
        unlearnt = torch.where(shares[sizes.cumsum(0) - 1] == 0, sizes.cumsum(0) - 1.0, -1.0)
        self.hold(owners=owners, numbers=torch.arange(float(len(owners))), shares=shares, unlearnt=unlearnt[owners])

    def forward(self, x: Tensor) -> Tensor:
        slots = super().forward(x).index_select(-1, self.owners)
        return ((slots == self.numbers).float() - self.shares) * (FLAG_GAIN * (slots != self.unlearnt))


def _categories(leaf: Leaf) -> list[bool]:
    return [bool(feature.levels) for feature in leaf.features] or [False] * len(leaf.encodings)


def _or_zero(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), 0, x)
