"""Turning a module that computes gradients into one compiled graph."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx, nn

CPU_OPTIONS = {
    "cpp_wrapper": True,  # One C++ file, with no Python between the kernels. On a GPU the capture does that.
    # Each of these spares a first compilation about a third of its time.
    "cpp.vec_isa_ok": True,  # Builds no trial programs. If the compiler lacks the processor's instructions, it fails.
    "cpp_cache_precompile_headers": False,  # Headers that one file uses are not worth compiling apart.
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
    options = {"size_asserts": False, **(CPU_OPTIONS if own[0].device.type == "cpu" else {})}
    options = {name: value for name, value in options.items() if name in _inductor.list_options()}  # Versions differ.
    # Its advice, such as to lower the precision of products, is not for the person who trains.
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=UserWarning):
        function = _inductor.compile(graph, [*own, *example], options)

    def run(*arguments: Tensor) -> Tensor:
        result: Tensor = function(*own, *arguments)
        return result

    run(*example)
    return run
