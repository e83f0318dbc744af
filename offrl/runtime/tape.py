"""Recording a step's calls once and replaying them: on a CPU, what a CUDA graph is on a GPU.

A replay runs no module, no autograd and no view, and returns to Python only for an operation that offrl has no
loop for. It needs no compiler. Like a graph, it is right only for code that reads no value on the host and takes
no shape from one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from offrl.runtime.kernels.instructions import Instruction, Program
from offrl.runtime.kernels.library import CPU_KERNELS

aten = torch.ops.aten

Lower = Callable[[Any, Tensor, Sequence[Any], dict[str, Any]], list[Instruction] | None]
"""From an op, the tensor for its result, its arguments and its options, to any instructions that do it."""

READ_ONLY_A_SHAPE = {aten.ones_like, aten.zeros_like, aten.empty_like, aten.new_zeros, aten.new_empty}

# The common ops that torch's own functions take with the same arguments. Those parse them in half the time.
ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar}
DIRECT = ARITHMETIC | {
    *(aten.sum.dim_IntList, aten.mean.dim, aten.mean.default, aten.amax.default, aten.argmax.default),
    *(aten.exp.default, aten.neg.default, aten.sqrt.default, aten.pow.Tensor_Scalar, aten.where.self),
    *(aten.clamp.default, aten.clamp.Tensor, aten.gather.default, aten.scatter_add.default),
    *(aten.cat.default, aten.stack.default, aten._log_softmax.default, aten._log_softmax_backward_data.default),
}


class Untapeable(RuntimeError):
    """The code does something that a replay would not repeat."""


@dataclass(frozen=True)
class Place:
    """Where a tensor lies. Views of one tensor share a block."""

    block: int
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    """One op, with places for its tensors."""

    op: Any  # Or a plain function, which may write in any of its arguments.
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    results: tuple[Place | None, ...]

    @property
    def in_place(self) -> bool:
        return not hasattr(self.op, "_schema") or self.op._schema.is_mutable

    @property
    def reads(self) -> set[int]:
        blind = not self.in_place and self.op.overloadpacket in READ_ONLY_A_SHAPE
        return set() if blind else _blocks((self.arguments, self.options))

    @property
    def writes(self) -> set[int]:
        return _blocks(self.results)


class Recorder(TorchDispatchMode):
    """Notes each call that computes something, as it is after autograd and vmap have had their say."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.memory: dict[int, torch.UntypedStorage] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports the compiler, which takes a second or two.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded} & set(func.tags):
            raise Untapeable(f"{func} reads a value on the host or draws a random number")
        arguments, options = tree_map_only(Tensor, self.place, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        results = tree_map_only(Tensor, self.place, tuple(result) if isinstance(result, tuple | list) else (result,))
        if func._schema.is_mutable and result is None:
            results = arguments[:1]
        is_view = _blocks(results) <= _blocks(arguments) and not func._schema.is_mutable
        if not is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append(Call(func, arguments, options, results))
        return result

    def place(self, tensor: Tensor) -> Place:
        storage = tensor.untyped_storage()
        self.memory[storage._cdata] = storage
        return Place(storage._cdata, int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.dtype)

    def tensor(self, place: Place) -> Tensor:
        return torch.empty(0, dtype=place.dtype).set_(
            self.memory[place.block], place.offset, place.shape, place.strides
        )


def noted(function: Callable[..., None], *arguments: Tensor) -> None:
    """Call a function that torch does not see, such as a compiled loop, so that a tape records it too."""
    function(*arguments)
    if isinstance(recorder := _get_current_dispatch_mode(), Recorder):
        places = tuple(map(recorder.place, arguments))
        recorder.calls.append(Call(function, places, {}, places))


def taped(
    function: Callable[..., Tensor], example: Sequence[Tensor], changing: Iterable[Tensor], lower: Lower | None = None
) -> Callable[..., Tensor]:
    """``function`` for arguments shaped like ``example``. Its result is good until the next call.

    Of the other tensors that it reads, only those in ``changing``, or that it writes, may change between calls.
    Without ``lower``, torch runs its own operations, so the result is the same bit for bit.
    """
    inputs = [tensor.clone() for tensor in example]
    with Recorder() as recorder:
        result = function(*inputs)
    calls = _varying(recorder.calls, {recorder.place(tensor).block for tensor in (*inputs, *changing)})
    calls = _distinct(calls, last := recorder.place(result).block)
    _reuse_memory(calls, recorder.memory, last)
    replays: list[Callable[[], object]] = []
    each = (replay for call in calls for replay in _replays(call, recorder.tensor, lower))
    for joins, group in groupby(each, lambda x: isinstance(x, Instruction) and x.parts == 1):
        members: list[Any] = list(group)
        replays += [Program(members)] if joins else members

    def run(*arguments: Tensor) -> Tensor:
        with torch._C._InferenceMode(True):  # Each call then skips autograd's layers.
            torch._foreach_copy_(inputs, arguments)
            for replay in replays:
                replay()
        return result

    return run


def _varying(calls: list[Call], changing: set[int]) -> list[Call]:
    """Without the calls whose results are the same every time, and so are already in place."""
    changing = changing.union(*(call.writes for call in calls if call.in_place))
    kept = []
    for call in calls:
        if changing & (call.reads | call.writes):
            changing |= call.writes
            kept.append(call)
    return kept


def _distinct(calls: list[Call], result: int) -> list[Call]:
    """Without the calls that repeat an earlier one, such as a head's weights for each of its uses."""
    written = {result}.union(*(call.writes for call in calls if call.in_place))
    first: dict[str, Call] = {}
    same: dict[int, int] = {}
    kept = []

    def moved(place: Place) -> Place:
        return replace(place, block=same.get(place.block, place.block))

    for given in calls:
        call = Call(**tree_map_only(Place, moved, vars(given)))
        if call.in_place:  # It may change what an earlier call read.
            first.clear()
        elif not call.writes & written and None not in call.results:
            earlier = first.setdefault(repr((call.op, call.arguments, call.options)), call)
            if earlier is not call:
                same |= {x.block: y.block for x, y in zip(call.results, earlier.results, strict=True) if x and y}
                continue
        kept.append(call)
    return kept


def _reuse_memory(calls: list[Call], memory: dict[int, torch.UntypedStorage], result: int) -> None:
    """Give each temporary the memory of one that is no longer needed, which is likely to be in the cache."""
    last_use = {block: index for index, call in enumerate(calls) for block in call.reads | call.writes}
    free: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)
    live: set[int] = set()
    for index, call in enumerate(calls):
        for block in sorted(call.writes - call.reads - {result}):
            live.add(block)
            if spare := free[memory[block].nbytes()]:
                memory[block] = spare.pop()
        for block in [block for block in live if last_use[block] == index]:
            live.remove(block)
            free[memory[block].nbytes()].append(memory[block])


def _replays(call: Call, tensor: Callable[[Place], Tensor], lower: Lower | None) -> Sequence[Callable[[], object]]:
    """The call, writing its results where they were."""
    arguments, options, results = tree_map_only(Place, tensor, (call.arguments, call.options, call.results))
    if call.op in CPU_KERNELS:
        return [CPU_KERNELS[call.op].bound(*arguments, *results * (not call.in_place))]
    own = lower(call.op, results[0], arguments, options) if lower and len(results) == 1 else None
    return own or [_in_torch(call, arguments, options, results)]


def _in_torch(call: Call, arguments: Any, options: dict[str, Any], results: Any) -> Callable[[], object]:
    op = call.op
    if call.in_place:
        return partial(getattr(op, "_op", op), *arguments, **options)
    if op.overloadpacket in (aten.clone, aten._to_copy):
        return partial(results[0].copy_, arguments[0])
    if op in ARITHMETIC and results[0].dtype == torch.float32:  # Or each call would make its number a tensor anew.
        arguments = tree_map_only((int, float), results[0].new_tensor, arguments)
    if op in DIRECT:
        return partial(getattr(torch, op.overloadpacket.__name__), *arguments, **options, out=results[0])
    if (found := _out_form(op)) and all(result is not None for result in results):
        return partial(found[0]._op, *arguments, **options, **dict(zip(found[1], results, strict=True)))

    def copy_results() -> None:
        for old, new in zip(results, tree_leaves(op(*arguments, **options)), strict=True):
            if old is not None:
                old.copy_(new)

    return copy_results


@cache
def _out_form(op: Any) -> tuple[Any, list[str]] | None:
    """The overload of ``op`` that takes tensors for its results, and the names of those arguments."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments if not argument.is_out]

    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        outs = [argument.name for argument in other._schema.arguments if argument.is_out]
        if outs and inputs(other) == inputs(op):
            return other, outs
    return None


def _blocks(tree: Any) -> set[int]:
    return {leaf.block for leaf in tree_leaves(tree) if isinstance(leaf, Place)}
