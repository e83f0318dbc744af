"""Comparisons with the reference, for every backend. As a script, it checks the Triton kernels."""

import sys

import torch

from offrl.runtime.kernels import reference

SIZES = [(1, 1, 1), (3, 5, 7), (7, 33, 2), (5, 8, 201), (2, 300, 13)]  # B, N, M


def check_loss(kernel, device="cpu", dtype=torch.float32, sizes=SIZES):
    generator = torch.Generator().manual_seed(0)
    for rows, width, samples in sizes:
        for kappa, shared in (0.0, True), (0.02, False), (1.0, True):
            # Rounded, so that there are exact ties and errors that fall exactly on kappa.
            quantiles, targets = (torch.randn(rows, n, generator=generator).round(decimals=1) for n in (width, samples))
            taus = torch.rand(1 if shared else rows, width, generator=generator)
            inputs = [tensor.to(device, dtype) for tensor in (quantiles, targets, taus)]
            exact = [tensor.double() for tensor in inputs]
            expected = reference.quantile_huber(exact[0].requires_grad_(), *exact[1:], kappa)
            slope = torch.autograd.grad(expected.sum(), exact[0])[0]

            loss, gradient = kernel(*inputs, kappa)

            torch.testing.assert_close(loss, expected.float(), rtol=2e-5, atol=1e-6)
            torch.testing.assert_close(gradient, slope.float(), rtol=2e-5, atol=1e-6)


def check_adam(kernel, device="cpu", size=1237):
    generator = torch.Generator().manual_seed(0)
    members = [reference.Adam(lr=0.01, steps=8, polyak=0.1, weight_decay=0.3), reference.Adam(0.1, 20, 0.5)]
    settings = torch.tensor([*members, members[0]], dtype=torch.float64, device=device)
    state = torch.cat([torch.randn(3, 2, size, generator=generator), torch.zeros(3, 2, size)], 1).to(device)
    expected = state.double()
    for count in torch.arange(6, device=device):
        gradient = torch.randn(3, size + 2, generator=generator).to(device)
        gradient[:, ::5] = 0
        kernel(state, gradient, count, settings)
        reference.adam(expected, gradient.double(), count.double(), settings)
    torch.testing.assert_close(state, expected.float(), rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    from offrl.runtime.kernels import triton_kernels

    check_loss(triton_kernels.quantile_huber)
    check_loss(triton_kernels.quantile_huber, dtype=torch.float16, sizes=SIZES[:3])
    check_adam(triton_kernels.adam)
    sys.stdout.write("equal")
