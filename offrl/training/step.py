"""One update: draw a batch, take the gradient, share it between processes, and apply it."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from offrl.kernels.ops import adam_for
from offrl.kernels.reference import Adam
from offrl.replay.sampler import Sampler
from offrl.training.compiling import compiled, tensors
from offrl.training.objective import Objective
from offrl.training.weights import Weights, flatten, trainable

logger = logging.getLogger(__name__)


class Gradient(nn.Module):
    """The flat gradient, followed by the loss terms. With a sampler, it takes a batch's number."""

    def __init__(self, objective: Objective, sampler: Sampler | None) -> None:
        super().__init__()
        self.objective, self.sampler = objective, sampler

    def forward(self, *arguments: Any, parameters: list[nn.Parameter] | None = None) -> Tensor:
        parameters = parameters or trainable(self.objective.online)  # Given, it saves the search.
        with torch.enable_grad():
            loss, terms = self.objective.forward(*(self.sampler(*arguments) if self.sampler else arguments))
            return flatten([*torch.autograd.grad(loss, parameters, materialize_grads=True), terms])


class Step:
    """Calling it makes the next update, without waiting for the device.

    Args:
        sampler: On the weights' device it is part of the step. On the host it feeds the step.
        share: Averages a tensor over the processes, in place.

    Attributes:
        totals: The sum of each of the objective's terms, since it was last zeroed.
        compiled, captured: What came of asking for each.
    """

    def __init__(
        self,
        objective: Objective,
        weights: Weights,
        sampler: Sampler,
        settings: Adam,
        *,
        compile: bool = False,
        capture: bool = True,
        share: Callable[[Tensor], None] | None = None,
    ) -> None:
        device = weights.state.device
        self.weights, self.settings, self.share = weights, settings, share
        self.totals = torch.zeros(len(objective.names), device=device)
        self.compiled = self.captured = False
        self._adam = adam_for(device)
        self._module = Gradient(objective, sampler if sampler.keys.is_cuda else None)
        self._gradient: Callable[..., Tensor] = partial(self._module.forward, parameters=weights.parameters)
        self._update: Callable[..., None] = self._apply
        self._feed: Iterator[tuple[Any, ...]]
        if self._module.sampler:
            example: tuple[Any, ...] = (weights.count,)
            self._feed = iter(lambda: example, None)
        else:
            example = tree_map_only(Tensor, lambda x: x.to(device), sampler(torch.tensor(0)))
            self._feed = sampler.stream(int(weights.count), device)
        # Updates made while preparing are taken back.
        changing = [weights.state, weights.count, self.totals, *objective.online.buffers()]
        saved = [tensor.clone() for tensor in changing]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            if compile:
                self._compile(example)
            self._apply(*example)  # Builds the kernels, before the clock starts and before any capture.
            if capture and device.type == "cuda":
                self._capture(example)
        for tensor, value in zip(changing, saved, strict=True):
            tensor.copy_(value)

    def __call__(self) -> None:
        self._update(*next(self._feed))

    def _apply(self, *arguments: Any) -> None:
        flat = self._gradient(*arguments)
        if self.share:
            self.share(flat)
        size = self.weights.state.shape[1]
        self._adam(self.weights.state, flat[:size], self.weights.count, self.settings)
        self.totals += flat[size : size + len(self.totals)]
        self.weights.count += 1

    def _compile(self, example: tuple[Any, ...]) -> None:
        logger.info("Compiling the step. Later runs of the same shape reuse it.")
        try:
            self._gradient = compiled(self._module, example)
            self.compiled = True
        except Exception as error:  # A missing compiler and an untraceable encoder raise many types.
            logger.warning("The step cannot be compiled, so it runs eagerly: %s", _first_line(error))

    def _capture(self, example: tuple[Any, ...]) -> None:
        graph, home = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        generator = torch.cuda.default_generators[home.device_index]
        random = generator.clone_state()
        try:
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._apply(*example)
        except RuntimeError as error:
            # A failed capture leaves its own stream current, and the generator unable to draw.
            torch.cuda.set_stream(home)
            generator.graphsafe_set_state(random)
            logger.warning("The step cannot be captured, so it runs without a CUDA graph: %s", _first_line(error))
            return
        inputs = tensors(example)

        def replay(*arguments: Any) -> None:
            if not self._module.sampler:
                for static, fresh in zip(inputs, tensors(arguments), strict=True):
                    static.copy_(fresh)
            graph.replay()

        self._update, self.captured = replay, True


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
