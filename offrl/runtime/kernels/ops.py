"""The kernels with their gradients, and the choice of one for each device and dtype."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from offrl.runtime.kernels import jit, library, reference

FUSED_DTYPES = {"cpu": (torch.float32,) if jit.ENABLED else (), "cuda": (torch.float32, torch.bfloat16, torch.float16)}

_in_step = ContextVar("in_step", default=False)


@contextmanager
def training_step() -> Iterator[None]:
    """Let the layers use their kernels. Elsewhere they are plain torch, which exports and needs no compiling."""
    token = _in_step.set(True)
    try:
        yield
    finally:
        _in_step.reset(token)


def kernel_name(device: torch.device) -> str:
    """What runs float32 work on ``device``: ``numba``, ``triton`` or ``reference``."""
    if device.type == "cpu" and jit.ENABLED:
        return "numba"
    return "triton" if device.type == "cuda" and library.triton_kernels() else "reference"


def has_layer_kernels(x: Tensor) -> bool:
    """Whether ``dense`` and ``picked_linear`` have a kernel for ``x`` here."""
    if not (_in_step.get() and x.device.type == "cpu"):
        return False
    return x.dtype in FUSED_DTYPES["cpu"] and not torch.is_autocast_enabled("cpu")


def dense(x: Tensor, weight: Tensor, bias: Tensor, *, norm: bool = False, relu: bool = False) -> Tensor:
    """``reference.dense``, in one pass where there is a kernel."""
    if not has_layer_kernels(x):
        return reference.dense(x, weight, bias, norm, relu)
    if not torch.is_grad_enabled():  # The kernel then keeps nothing for a backward pass.
        weight, bias = weight.detach(), bias.detach()
    return _apply(_Dense, x, weight, bias, norm, relu)


def picked_linear(features: Tensor, weight: Tensor, bias: Tensor, action: Tensor) -> Tensor:
    """``reference.picked_linear`` for float32 on the CPU, with ``1 / A`` of a dense layer's work."""
    return _apply(_PickedLinear, features, weight, bias, action)


def quantile_huber(quantiles: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> Tensor:
    """``reference.quantile_huber`` without its ``[B, M, N]`` tensors. ``targets`` get no gradient."""
    fused = FUSED_DTYPES.get(quantiles.device.type, ())
    inputs = quantiles, targets.detach(), taus
    transformed = torch._C._are_functorch_transforms_active()
    # The kernel has no gradient for the levels, and of `torch.func` it knows only a population's vmap.
    plain = taus.requires_grad or (transformed and not _in_step.get())
    if plain or not len(quantiles) or any(tensor.dtype not in fused for tensor in inputs):
        return reference.quantile_huber(*inputs, kappa)
    return _apply(_QuantileHuber, *inputs[:2], taus.expand_as(quantiles) if transformed else taus, float(kappa))


def adam_for(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
    """The fastest form of ``reference.adam`` on ``device``."""
    if kernel_name(device) == "numba":
        return lambda state, gradient, count, settings: library.adam(state, gradient, count.view(1), settings)
    kernels: Any = device.type == "cuda" and library.triton_kernels()
    return kernels.adam if kernels else reference.adam


def _apply(function: Any, *arguments: Any) -> Tensor:
    if torch._C._are_functorch_transforms_active():
        function, arguments = _Folded, (function, *arguments)
    result: Tensor = function.apply(*arguments)
    return result


class _Folded(torch.autograd.Function):
    """A kernel under ``vmap``. Each treats its first axis as independent work, so the mapped axis joins that one."""

    @staticmethod
    def forward(function: Any, *arguments: Any) -> Any:
        return function.apply(*arguments)

    @staticmethod
    def setup_context(*_: Any) -> None:
        """The gradient is taken outside the ``vmap``, where only the kernel's own function is seen."""

    @staticmethod
    def vmap(info: Any, axes: Any, function: Any, *arguments: Any) -> Any:
        def folded(x: Any, axis: int | None) -> Any:
            if not isinstance(x, Tensor):
                return x
            return (x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)).flatten(0, 1)

        return function.apply(*map(folded, arguments, axes[1:])).unflatten(0, (info.batch_size, -1)), 0


class _QuantileHuber(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, quantiles: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> Any:
        taus = taus if taus.stride(0) else taus[:1]  # One row that was only repeated.
        loss, gradient = library.quantile_huber(quantiles.contiguous(), targets.contiguous(), taus.contiguous(), kappa)
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return ctx.saved_tensors[0] * upstream[:, None], None, None, None


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: bool, relu: bool) -> Any:
        out, kept, gains = library.dense(x, weight, bias, norm, relu, norm and any(ctx.needs_input_grad))
        ctx.save_for_backward(x, weight, kept if norm else out, gains)
        ctx.options = norm, relu
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        to_input = ctx.needs_input_grad[0]
        to_x, *others = library.dense_backward(upstream.contiguous(), *ctx.saved_tensors, *ctx.options, to_input)
        return to_x if to_input else None, *others, None, None


class _PickedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, action: Tensor) -> Any:
        features, weight = features.contiguous(), weight if weight.stride(3) == 1 else weight.contiguous()
        ctx.save_for_backward(features, weight, action)
        return library.picked_linear(features, weight, bias, action)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return *library.picked_linear_backward(upstream.contiguous(), *ctx.saved_tensors), None
