"""Turning a module that computes gradients into one compiled graph."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, fx, nn

from offrl.runtime.tape import Untapeable, noted, taped

OPTIONS = {
    "size_asserts": False,
    # Builds no trial programs, which take a third of a first compilation. If the compiler lacks the
    # processor's instructions, it fails instead.
    "cpp.vec_isa_ok": True,
}


def trace(module: nn.Module, example: Sequence[Tensor]) -> tuple[fx.GraphModule, list[Tensor]]:
    """The forward and backward passes as one graph, and the module's own tensors, its first inputs.

    Tracing runs on tensors without values, so it fails on any read by the host or any shape that
    depends on data.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    own: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}

    def run(*inputs: Tensor) -> Tensor:
        result: Tensor = torch.func.functional_call(module, dict(zip(own, inputs, strict=False)), inputs[len(own) :])
        return result

    graph = make_fx(run, tracing_mode="fake")(*own.values(), *example)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph, [tensor.detach() for tensor in own.values()]


def compiled(module: nn.Module, example: Sequence[Tensor]) -> Callable[..., Tensor]:
    """``module`` for arguments shaped like ``example``. Inductor keeps what it builds in its cache."""
    from torch import _inductor

    graph, own = trace(module, example)
    # Straight to Inductor: the graph is traced and its shapes are fixed, so guards would only cost time.
    options = {name: value for name, value in OPTIONS.items() if name in _inductor.list_options()}  # Versions differ.
    # Its advice, such as to lower the precision of products, is not for the person who trains.
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=UserWarning):
        function = _inductor.compile(graph, [*own, *example], options)

    def run(*arguments: Tensor) -> Tensor:
        result: Tensor = function(*own, *arguments)
        return result

    run(*example)
    return _replayed(run, example, own) if own[0].device.type == "cpu" else run


def _replayed(run: Callable[..., Tensor], example: Sequence[Tensor], own: list[Tensor]) -> Callable[..., Tensor]:
    """A tape of the compiled step, whose calls of offrl's kernels otherwise cost as much as fusing has saved."""
    from torch._inductor.codecache import PyCodeCache

    with ExitStack() as restore:
        for module in PyCodeCache.modules:
            for name, loop in list(vars(module).items()):
                if name.startswith("cpp_fused"):
                    restore.callback(setattr, module, name, loop)
                    setattr(module, name, partial(noted, loop))
        try:
            replay = taped(run, [torch.zeros_like(tensor) for tensor in example], own)
        except Untapeable:  # A custom encoder's dropout.
            return run
    # Those names are Inductor's own affair. If they change, the tape misses the loops, and gives another answer.
    return replay if torch.allclose(replay(*example), run(*example), rtol=1e-4, atol=1e-7) else run
