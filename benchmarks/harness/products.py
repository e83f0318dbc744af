"""The matrix products and convolutions of a step, to be run again with nothing between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from offrl.runtime.kernels import library


class Products(TorchDispatchMode):
    """Records them. The picked layer counts as if every row took one action, which is the same arithmetic."""

    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self.convolutions: list[Callable[[], Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        inputs = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
        if name in ("convolution", "convolution_backward"):
            self.convolutions.append(partial(func, *inputs))
        elif name in ("bmm", "dense"):
            self.pairs.append((inputs[0], inputs[1]))
        elif name == "baddbmm":
            self.pairs.append((inputs[1], inputs[2]))
        elif name == "dense_backward":
            upstream, x, weight, *_, to_input = inputs
            self.pairs += [(x.mT, upstream), *[(upstream, weight.mT)] * to_input]
        elif name == "picked_linear":
            self.pairs.append((inputs[0], inputs[1][:, 0].mT))
        elif name == "picked_linear_backward":
            self.pairs += [(inputs[0], inputs[2][:, 0]), (inputs[0].mT, inputs[1])]
        return func(*args, **(kwargs or {}))

    def in_torch(self) -> Callable[[], None]:
        return _all([partial(torch.bmm, *pair) for pair in self.pairs] + self.convolutions)

    def in_offrls_kernel(self) -> Callable[[], None]:
        calls = list(self.convolutions)
        for left, right in self.pairs:
            arguments = left, right, torch.zeros_like(right[:, :1]), False, False, False
            calls.append(library.CPU_KERNELS[library.dense].bound(*arguments, *library.dense(*arguments)))
        return _all(calls)


def _all(calls: list[Callable[[], Any]]) -> Callable[[], None]:
    def run() -> None:
        for call in calls:
            call()

    return run
