"""torch's small operations as instructions for offrl's own loops. Any that is not known here is left to torch."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import inf
from typing import Any

import torch
from torch import Tensor

from offrl.runtime.kernels.cpu_arrays import ARGMAX, COUNT, GATHER, MAP, REDUCE, SCATTER_ADD, WHERE, Map, Reduction
from offrl.runtime.kernels.instructions import Instruction

aten = torch.ops.aten

Operand = Tensor | float
Instructions = list[Instruction]

SHORT_ROW = 8  # Values, below which starting a row costs more than its gaps would.
LONGEST_SCALAR = 2**14  # Values, above which torch's vector loops repay its cost of entry.
# Of an axis, above which torch's exponential is faster. It rounds otherwise, so a population's size must not decide.
LONGEST_EXP = 15


class _Unsuited(Exception):
    """The loops do not take this type or layout."""


def lowered(op: Any, out: Tensor, arguments: Sequence[Any], options: dict[str, Any]) -> Instructions | None:
    """What writes the result of ``op`` in ``out``, or None."""
    rule = RULES.get(getattr(op, "overloadpacket", None))
    plain = not any(options.get(name) for name in ("dtype", "rounding_mode"))
    try:
        return rule(out, *arguments, **options) if rule and plain and out.numel() else None
    except _Unsuited:
        return None


def _float(x: Operand) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.tensor(x, dtype=torch.float32)
    if x.dtype != torch.float32:
        raise _Unsuited
    return x


def _merged(tensors: Sequence[Tensor], axes: Sequence[int]) -> list[tuple[int, ...]]:
    """Those axes, as few as all the tensors allow. Each is its size, and then its stride in each tensor."""
    found: list[tuple[int, ...]] = []
    for axis in sorted((x for x in axes if tensors[0].shape[x] > 1), key=tensors[0].stride().__getitem__, reverse=True):
        size, strides = tensors[0].shape[axis], [x.stride(axis) for x in tensors]
        if found and all(outer == size * inner for outer, inner in zip(found[-1][1:], strides, strict=True)):
            size *= found.pop()[0]
        found.append((size, *strides))
    return found


def _padded(axes: list[tuple[int, ...]], count: int, tensors: int) -> list[tuple[int, ...]]:
    if len(axes) > count:
        raise _Unsuited
    return [(1,) * (1 + tensors)] * (count - len(axes)) + axes


def _alike(out: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The inputs and then ``out``, broadcast to three axes, with a long one last."""
    tensors = [_float(out), *(x.expand(out.shape) for x in inputs)]
    axes = _padded(_merged(tensors, range(out.ndim)), 3, len(tensors))
    sizes, *strides = zip(*(sorted(axes) if axes[-1][0] < SHORT_ROW else axes), strict=True)
    out, *others = (x.as_strided(sizes, own) for x, own in zip(tensors, strides, strict=True))
    return [*others, out]


def _along(axis: int, *tensors: Tensor) -> list[Tensor]:
    """With that axis in the middle of three. They must be of one size on the others, of which the longer goes last."""
    others = [x for x in range(tensors[0].ndim) if x != axis % max(tensors[0].ndim, 1)]
    if not tensors[0].ndim or any(x.shape[i] != tensors[0].shape[i] for x in tensors for i in others):
        raise _Unsuited
    axes = _padded(_merged(tensors, others), 2, len(tensors))
    outer, inner = sorted(axes) if axes[-1][0] < SHORT_ROW else axes
    return [
        x.as_strided((outer[0], x.shape[axis], inner[0]), (outer[i], x.stride(axis), inner[i]))
        for i, x in enumerate(tensors, 1)
    ]


def _map(kind: Map, out: Tensor, *operands: Operand, k: float = 0.0) -> Instructions:
    *inputs, out = _alike(out, *map(_float, operands))
    return [MAP.bound(kind, k, *inputs, *[out[:0]] * (3 - len(inputs)), out)]


def _clamp(out: Tensor, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Instructions:
    return _map(Map.CLAMP, out, x, -inf if min is None else min, inf if max is None else max)


def _only(condition: bool) -> None:
    if not condition:
        raise _Unsuited


def _power(out: Tensor, x: Tensor, exponent: Any) -> Instructions:
    _only(isinstance(x, Tensor) and not isinstance(exponent, Tensor) and exponent in (1, 2))
    return _map(Map.MULTIPLY, out, x, x if exponent == 2 else 1)


def _add_in_place(out: Tensor, x: Tensor, y: Operand, alpha: float = 1) -> Instructions:
    if x.dtype == torch.int64 and x.numel() == 1 and isinstance(y, int):
        return [COUNT.bound(out.view(1), y * alpha)]
    return _map(Map.ADD, out, x, y, k=alpha)


def _exp(out: Tensor, x: Tensor) -> Instructions:
    _only(x.ndim > 1 and x.shape[-1] <= LONGEST_EXP)
    return _map(Map.EXP, out, x)


def _log_softmax(out: Tensor, x: Tensor, dim: int, _: bool) -> Instructions:
    _only(x.ndim > 0 and x.shape[dim] <= LONGEST_EXP)
    each, shares = _float(x).sum(dim, keepdim=True), torch.empty_like(out)
    shifted = [REDUCE.bound(Reduction.MAX, *_reduced(each, x, [dim], True)), *_map(Map.ADD, out, x, each, k=-1)]
    summed = _map(Map.EXP, shares, out) + _reduction(Reduction.SUM)(each, shares, [dim], True)
    return shifted + summed + _map(Map.LOG, each, each) + _map(Map.ADD, out, out, each, k=-1)


def _log_softmax_slope(out: Tensor, upstream: Tensor, logs: Tensor, dim: int, _: Any) -> Instructions:
    _only(logs.ndim > 0 and logs.shape[dim] <= LONGEST_EXP)
    each = _float(upstream).sum(dim, keepdim=True)
    parts = _reduction(Reduction.SUM)(each, upstream, [dim], True) + _map(Map.EXP, out, logs)
    return parts + _map(Map.MULTIPLY, out, out, each) + _map(Map.ADD, out, upstream, out, k=-1)


def _huber(out: Tensor, x: Tensor, y: Tensor, reduction: int = 1, delta: float = 1.0) -> Instructions:
    _only(reduction == 0)
    return _map(Map.HUBER, out, x, y, k=delta)


def _huber_slope(out: Tensor, upstream: Tensor, x: Tensor, y: Tensor, reduction: int, delta: float) -> Instructions:
    _only(reduction == 0)
    return _map(Map.HUBER_SLOPE, out, x, y, upstream, k=delta)


def _where(out: Tensor, condition: Tensor, x: Operand, y: Operand) -> Instructions:
    _only(condition.dtype == torch.bool and out.numel() <= LONGEST_SCALAR)
    return [WHERE.bound(*_alike(out, condition, _float(x), _float(y)))]


def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Instructions:
    parts = [x for x in parts if x.numel()]
    starts = accumulate((x.shape[dim] for x in parts), initial=0)
    return [_map(Map.COPY, out.narrow(dim, at, x.shape[dim]), x)[0] for at, x in zip(starts, parts, strict=False)]


def _reduced(out: Tensor, x: Tensor, dim: Sequence[int] | None, keepdim: bool) -> list[Tensor]:
    """``x`` and ``out`` with the reduced axes as the middle one."""
    _only(x.ndim > 0 and x.numel() > 0)
    axes = sorted(i % x.ndim for i in dim or range(x.ndim))
    for axis in () if keepdim else axes:
        out = out.unsqueeze(axis)
    ((size, stride),) = _padded(_merged([x], axes), 1, 1)
    sizes, strides = list(out.shape), list(x.stride())
    sizes[axes[0]], strides[axes[0]] = size, stride
    return _along(axes[0], _float(x).as_strided(sizes, strides), out)


def _reduction(kind: Reduction) -> Callable[..., Instructions]:
    def rule(out: Tensor, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> Instructions:
        _only(kind != Reduction.MAX or x.numel() <= LONGEST_SCALAR)
        return [REDUCE.bound(kind, *_reduced(out, x, dim, keepdim))]

    return rule


def _argmax(out: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Instructions:
    _only(dim is not None)
    return [ARGMAX.bound(*_reduced(out, x, [dim or 0], keepdim))]


def _gather(out: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> Instructions:
    _only(index.dtype == torch.int64)
    return [GATHER.bound(*_along(dim, _float(x), index, out))]


def _scatter_add(out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Instructions:
    _only(index.dtype == torch.int64)
    return [*_map(Map.COPY, out, x), SCATTER_ADD.bound(*_along(dim, _float(source), index, out))]


RULES: dict[Any, Callable[..., Instructions]] = {
    aten.clone: lambda out, x, **_: _map(Map.COPY, out, x),
    aten.add: lambda out, x, y, alpha=1: _map(Map.ADD, out, x, y, k=alpha),
    aten.add_: _add_in_place,
    aten.sub: lambda out, x, y, alpha=1: _map(Map.ADD, out, x, y, k=-alpha),
    aten.rsub: lambda out, x, y, alpha=1: _map(Map.ADD, out, y, x, k=-alpha),
    aten.mul: lambda out, x, y: _map(Map.MULTIPLY, out, x, y),
    aten.div: lambda out, x, y, **_: _map(Map.DIVIDE, out, x, y),
    aten.neg: lambda out, x: _map(Map.MULTIPLY, out, x, -1),
    aten.sqrt: lambda out, x: _map(Map.ROOT, out, x),
    aten.relu: lambda out, x: _clamp(out, x, 0),
    aten.threshold_backward: lambda out, x, y, threshold: _map(Map.GATE, out, x, y, k=threshold),
    aten.clamp: _clamp,
    aten.pow: _power,
    aten.exp: _exp,
    aten._log_softmax: _log_softmax,
    aten._log_softmax_backward_data: _log_softmax_slope,
    aten.huber_loss: _huber,
    aten.huber_loss_backward: _huber_slope,
    aten.where: _where,
    aten.cat: _cat,
    aten.stack: lambda out, parts, dim=0: _cat(out, [x.unsqueeze(dim) for x in parts], dim),
    aten.sum: _reduction(Reduction.SUM),
    aten.mean: _reduction(Reduction.MEAN),
    aten.amax: _reduction(Reduction.MAX),
    aten.argmax: _argmax,
    aten.gather: _gather,
    aten.scatter_add: _scatter_add,
}
