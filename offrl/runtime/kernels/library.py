"""The kernels as torch custom ops, so that a tracer, a compiler and a tape each see one as a single call."""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from offrl.runtime.kernels import cpu_adam, cpu_dense, cpu_loss, cpu_picked, reference
from offrl.runtime.kernels.instructions import Kernel

logger = logging.getLogger(__name__)

Tensors = tuple[Tensor, ...]

CPU_KERNELS: dict[Any, Kernel] = {}
"""By op. Each takes the op's arguments, and then the tensors to write its results in."""

_library = torch.library.Library("offrl", "DEF")


@cache
def triton_kernels() -> ModuleType | None:
    try:
        kernels = import_module("offrl.runtime.kernels.triton_kernels")
        probe = torch.zeros(1, 1, device="cuda")
        kernels.quantile_huber(probe, probe, probe, 1.0)
    except Exception as error:  # No Triton, no C compiler and an old GPU each raise their own type.
        logger.warning("The Triton kernels cannot be built (%s), so plain torch runs instead.", error)
        return None
    return kernels


def _op(schema: str, kernel: Kernel) -> Callable[[Callable[..., Tensors]], Any]:
    """Make an op of a function that allocates its results. ``torch.library.custom_op`` costs more a call."""

    def define(allocate: Callable[..., Tensors]) -> Any:
        def run(*arguments: Any) -> Tensors:
            results = allocate(*arguments)
            kernel(*arguments, *results)
            return results

        name = _library.define(allocate.__name__ + schema)
        single = schema.endswith("-> Tensor")
        _library.impl(name, (lambda *arguments: run(*arguments)[0]) if single else run, "CPU")
        _library.impl(name, (lambda *arguments: allocate(*arguments)[0]) if single else allocate, "Meta")
        op = getattr(torch.ops.offrl, name).default
        CPU_KERNELS[op] = kernel
        return op

    return define


@_op("(Tensor quantiles, Tensor targets, Tensor taus, float kappa) -> (Tensor, Tensor)", cpu_loss.QUANTILE_HUBER)
def quantile_huber(quantiles: Tensor, *_: Any) -> Tensors:
    """``[B]`` losses and their ``[B, N]`` gradient, from contiguous inputs."""
    return tuple(quantiles.new_empty(shape, dtype=torch.float32) for shape in (quantiles.shape[:1], quantiles.shape))


@torch.library.impl(_library, "quantile_huber", "CUDA")
def _quantile_huber_cuda(quantiles: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> Any:
    if kernels := triton_kernels():
        with torch.cuda.device(quantiles.device):
            return kernels.quantile_huber(quantiles, targets, taus, kappa)
    inputs = quantiles.float(), targets.float(), taus.float()
    return reference.quantile_huber(*inputs, kappa), reference.quantile_huber_gradient(*inputs, kappa)


@_op(
    "(Tensor x, Tensor weight, Tensor bias, bool norm, bool relu, bool keep) -> (Tensor, Tensor, Tensor)",
    cpu_dense.FORWARD,
)
def dense(x: Tensor, weight: Tensor, bias: Tensor, norm: bool, relu: bool, keep: bool) -> Tensors:
    """The layer's output, and with ``keep`` what the gradient of its norm needs."""
    members, rows, width = x.shape[0], x.shape[1], weight.shape[2]
    return (
        x.new_empty(members, rows, width),
        x.new_empty(members, rows * keep, width),
        x.new_empty(members, rows * keep),
    )


@_op(
    "(Tensor upstream, Tensor x, Tensor weight, Tensor kept, Tensor gains, bool norm, bool relu, bool to_input)"
    " -> (Tensor, Tensor, Tensor)",
    cpu_dense.BACKWARD,
)
def dense_backward(upstream: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Tensors:
    """The gradients of ``x``, if ``to_input``, and of the weight and the bias."""
    members, inputs, width = weight.shape
    # Transposed if the weight is, which spares a copy, or if it is narrow, which makes the product wide.
    turned = weight.stride(2) > 1 or width <= 4
    to_weight = x.new_empty(members, width, inputs).mT if turned else x.new_empty(weight.shape)
    return x.new_empty(members, x.shape[1] * rest[-1], inputs), to_weight, x.new_empty(members, 1, width)


@_op("(Tensor features, Tensor weight, Tensor bias, Tensor action) -> Tensor", cpu_picked.FORWARD)
def picked_linear(features: Tensor, weight: Tensor, *_: Tensor) -> Tensors:
    return (features.new_empty(*features.shape[:2], weight.shape[2]),)


@_op(
    "(Tensor upstream, Tensor features, Tensor weight, Tensor action) -> (Tensor, Tensor, Tensor)", cpu_picked.BACKWARD
)
def picked_linear_backward(upstream: Tensor, features: Tensor, weight: Tensor, action: Tensor) -> Tensors:
    """The gradients of the features, the weight and the bias."""
    return tuple(features.new_empty(shape) for shape in (features.shape, weight.shape, weight.shape[:3]))


adam = getattr(
    torch.ops.offrl, _library.define("adam(Tensor(a!) state, Tensor gradient, Tensor count, Tensor settings) -> ()")
).default
_library.impl("adam", cpu_adam.ADAM, "CPU")
CPU_KERNELS[adam] = cpu_adam.ADAM
