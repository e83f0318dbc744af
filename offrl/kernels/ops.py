"""The kernels as torch custom ops, and the choice of one for each device and dtype."""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from offrl.kernels import cpu_adam, cpu_loss, cpu_picked, jit, reference

logger = logging.getLogger(__name__)

FUSED_DTYPES = {"cpu": (torch.float32,) if jit.ENABLED else (), "cuda": (torch.float32, torch.bfloat16, torch.float16)}


def kernel_name(device: torch.device) -> str:
    """What runs float32 work on ``device``: ``numba``, ``triton`` or ``reference``."""
    if device.type == "cpu" and jit.ENABLED:
        return "numba"
    return "triton" if device.type == "cuda" and _triton() else "reference"


def quantile_huber(quantiles: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> Tensor:
    """``reference.quantile_huber`` without its ``[B, M, N]`` tensors. ``targets`` get no gradient."""
    fused = FUSED_DTYPES.get(quantiles.device.type, ())
    inputs = quantiles, targets.detach(), taus
    # The kernel has no gradient for the levels, and no rule for `torch.func` to transform it by.
    plain = taus.requires_grad or torch._C._are_functorch_transforms_active()
    if plain or not len(quantiles) or any(tensor.dtype not in fused for tensor in inputs):
        return reference.quantile_huber(*inputs, kappa)
    loss: Tensor = _QuantileHuber.apply(*(tensor.contiguous() for tensor in inputs), float(kappa))  # type: ignore[no-untyped-call]
    return loss


def picked_linear(features: Tensor, weight: Tensor, action: Tensor) -> Tensor:
    """``reference.picked_linear`` for float32 on the CPU, with ``1 / A`` of a dense layer's work."""
    picked: Tensor = _PickedLinear.apply(features.contiguous(), weight.contiguous(), action.contiguous())  # type: ignore[no-untyped-call]
    return picked


def adam_for(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, reference.Adam], None]:
    """The fastest form of ``reference.adam`` on ``device``."""
    kernels: Any = cpu_adam if kernel_name(device) == "numba" else device.type == "cuda" and _triton()
    return kernels.adam if kernels else reference.adam


@cache
def _triton() -> ModuleType | None:
    try:
        kernels = import_module("offrl.kernels.triton_kernels")
        probe = torch.zeros(1, 1, device="cuda")
        kernels.quantile_huber(probe, probe, probe, 1.0)
    except Exception as error:  # No Triton, no C compiler and an old GPU each raise their own type.
        logger.warning("The Triton kernels cannot be built (%s), so plain torch runs instead.", error)
        return None
    return kernels


def _quantile_huber_cuda(quantiles: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> Any:
    if kernels := _triton():
        with torch.cuda.device(quantiles.device):
            return kernels.quantile_huber(quantiles, targets, taus, kappa)
    inputs = quantiles.float(), targets.float(), taus.float()
    return reference.quantile_huber(*inputs, kappa), reference.quantile_huber_gradient(*inputs, kappa)


def _define(schema: str, shapes: Callable[..., Any], **kernels: Callable[..., Any]) -> None:
    # `torch.library.custom_op` does the same, but its wrappers cost more than the small kernels do.
    name = _library.define(schema)
    for device, kernel in kernels.items():
        _library.impl(name, kernel, device)
    _library.impl(name, shapes, "Meta")


_library = torch.library.Library("offrl", "DEF")
_define(
    "quantile_huber(Tensor quantiles, Tensor targets, Tensor taus, float kappa) -> (Tensor, Tensor)",
    lambda q, *_: (q.new_empty(q.shape[0], dtype=torch.float32), q.new_empty(q.shape, dtype=torch.float32)),
    CPU=cpu_loss.quantile_huber,
    CUDA=_quantile_huber_cuda,
)
_define(
    "picked_linear(Tensor features, Tensor weight, Tensor action) -> Tensor",
    lambda features, weight, _: features.new_empty(features.shape[0], weight.shape[1]),
    CPU=cpu_picked.forward,
)
_define(
    "picked_linear_backward(Tensor upstream, Tensor features, Tensor weight, Tensor action) -> (Tensor, Tensor)",
    lambda _, features, weight, __: (torch.empty_like(features), torch.empty_like(weight)),
    CPU=cpu_picked.backward,
)


class _QuantileHuber(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, quantiles: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> Any:
        loss, gradient = torch.ops.offrl.quantile_huber.default(quantiles, targets, taus, kappa)
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return ctx.saved_tensors[0] * upstream[:, None], None, None, None


class _PickedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, action: Tensor) -> Any:
        ctx.save_for_backward(features, weight, action)
        return torch.ops.offrl.picked_linear.default(features, weight, action)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return *torch.ops.offrl.picked_linear_backward.default(upstream.contiguous(), *ctx.saved_tensors), None
