"""The loss and the optimiser as Triton kernels. ``TRITON_INTERPRET=1`` runs them on CPU tensors."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from offrl.runtime.kernels.reference import BETA1, BETA2, EPSILON

ADAM_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def quantile_huber_kernel(
    quantiles: tl.tensor,
    targets: tl.tensor,
    taus: tl.tensor,
    loss: tl.tensor,
    gradient: tl.tensor,
    kappa: tl.float32,
    taus_stride: tl.int32,
    N: tl.constexpr,
    M: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a row. Its quantiles stay in registers while the targets stream past."""
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, N, BLOCK):
        n = start + tl.arange(0, BLOCK)
        inside = n < N
        value = tl.load(quantiles + row * N + n, inside, other=0).to(tl.float32)
        tau = tl.load(taus + row * taus_stride + n, inside, other=0).to(tl.float32)
        terms = tl.zeros([BLOCK], tl.float32)
        slopes = tl.zeros([BLOCK], tl.float32)
        for m in tl.range(0, M, loop_unroll_factor=8):
            error = tl.load(targets + row * M + m).to(tl.float32) - value
            if PLAIN:
                slope = tl.where(error > 0, tau, tl.where(error < 0, tau - 1, 0.0))
                terms += slope * error
            else:
                clipped = tl.clamp(error, -kappa, kappa)
                slope = clipped * tl.where(error < 0, 1 - tau, tau)
                terms += slope * (error - 0.5 * clipped)
            slopes += slope
        tl.store(gradient + row * N + n, slopes * (-1.0 / M), inside)
        total += tl.where(inside, terms, 0.0)
    tl.store(loss + row, tl.sum(total) / M)


def quantile_huber(quantiles: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> tuple[Tensor, Tensor]:
    """``[B]`` losses and their ``[B, N]`` gradient, both float32, from contiguous inputs."""
    rows, width = quantiles.shape
    loss = quantiles.new_empty(rows, dtype=torch.float32)
    gradient = torch.empty_like(quantiles, dtype=torch.float32)
    block = min(max(1 << (width - 1).bit_length(), 32), 256)
    # Many rows fill the chip with one warp each, which shares a target's load among the most pairs.
    warps = 1 if rows >= 1024 else block // 32
    stride = width if len(taus) > 1 else 0
    shape = width, targets.shape[1], kappa == 0, block
    quantile_huber_kernel[(rows,)](
        quantiles, targets, taus, loss, gradient, kappa, stride, *shape, num_warps=warps, enable_fp_fusion=True
    )
    return loss, gradient


@triton.jit  # type: ignore[untyped-decorator]
def adam_kernel(
    state: tl.tensor,
    gradient: tl.tensor,
    count: tl.tensor,
    settings: tl.tensor,
    size: tl.int32,
    gradient_stride: tl.int64,
    mix1: tl.float32,
    mix2: tl.float32,
    log_beta1: tl.float32,
    log_beta2: tl.float32,
    epsilon: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    """The schedule is worked out here from ``count``, so that a captured launch needs no new argument."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = i < size
    member = tl.program_id(1).to(tl.int64)
    weights = state + 4 * member * size
    target = weights + size
    first = target + size
    second = first + size
    lr = tl.load(settings + 4 * member).to(tl.float32)
    steps = tl.load(settings + 4 * member + 1).to(tl.float32)
    polyak = tl.load(settings + 4 * member + 2).to(tl.float32)
    decay = tl.load(settings + 4 * member + 3).to(tl.float32)
    done = tl.load(count).to(tl.float32)
    slope = tl.load(gradient + member * gradient_stride + i, inside)
    mean = tl.load(first + i, inside)
    square = tl.load(second + i, inside, other=0)
    weight = tl.load(weights + i, inside)
    behind = tl.load(target + i, inside)
    mean += mix1 * (slope - mean)
    square += mix2 * (slope * slope - square)
    spread = tl.sqrt(square / (1 - tl.exp((done + 1) * log_beta2)))
    direction = mean / (1 - tl.exp((done + 1) * log_beta1)) / (spread + epsilon)
    weight -= lr * (1 - done / steps) * (direction + decay * weight)
    tl.store(first + i, mean, inside)
    tl.store(second + i, square, inside)
    tl.store(weights + i, weight, inside)
    tl.store(target + i, behind + polyak * (weight - behind), inside)


def adam(state: Tensor, gradient: Tensor, count: Tensor, settings: Tensor) -> None:
    """See ``reference.adam``."""
    members, _, size = state.shape
    scalars = 1 - BETA1, 1 - BETA2, math.log(BETA1), math.log(BETA2), EPSILON
    adam_kernel[(-(-size // ADAM_BLOCK), members)](
        state, gradient, count, settings, size, gradient.stride(0), *scalars, ADAM_BLOCK, enable_fp_fusion=True
    )
