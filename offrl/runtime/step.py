"""One update of a population: draw its batches, take the gradient, share it between processes, and apply it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat

import torch
from torch import Tensor

from offrl.replay.sampler import Sampler, tensors
from offrl.replay.transitions import Transitions
from offrl.runtime.compiler import compiled
from offrl.runtime.hardware import free_bytes
from offrl.runtime.kernels.ops import adam_for, kernel_name
from offrl.runtime.lowering import lowered
from offrl.runtime.population import Population, Trainable
from offrl.runtime.processes import ProcessGroup
from offrl.runtime.tape import taped

logger = logging.getLogger(__name__)

# The share of a GPU's free memory that a log may take.
RESIDENT_SHARE = 0.6


class Step:
    """Calling it makes every learner's next update, without waiting for the device. Load any saved state first.

    Args:
        learners: Of one ``step_shape``, and all at the same update.
        transitions: Of the store that they were built on.
        capture: Whether to record the step and replay it: as a CUDA graph, or on a CPU as a tape.

    Attributes:
        totals: ``[M, T]``, the learners' own.
        compiled, captured: Whether it came to be compiled, and to be a CUDA graph.
    """

    def __init__(
        self, learners: Sequence[Trainable], transitions: Transitions, processes: ProcessGroup, *, capture: bool = True
    ) -> None:
        device, plan = processes.device, learners[0].plan
        sampler = _sampler(learners, transitions, processes)
        draw = sampler(torch.tensor(0, device=sampler.keys.device))
        # On a GPU the sampler is part of the step. On the host it feeds the step.
        self.population = population = Population(learners, draw, sampler if sampler.keys.is_cuda else None)
        self.totals, self.compiled, self.captured = population.totals, False, False
        self._share = processes.average if processes.size > 1 else None
        self._adam = adam_for(device)
        self._settings = torch.tensor([learner.adam for learner in learners], dtype=torch.float64, device=device)
        self._gradient: Callable[..., Tensor] = population.forward
        self._update: Callable[..., object] = self._apply
        self._feed: Iterator[Sequence[Tensor]]
        if population.sampler:
            example = [population.count]
            self._feed = repeat(example)
        else:
            example = [tensor.to(device) for tensor in tensors(draw)]
            self._feed = sampler.stream(int(population.count), device)
        # Updates made while preparing are taken back.
        changing = [population.state, population.count, self.totals, *population.objective.online.buffers()]
        saved = [tensor.clone() for tensor in changing]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            if plan.compile:
                self._compile(example)
            # A custom encoder may branch on a value or draw random numbers, which a tape would not repeat.
            if capture and device.type == "cpu" and not self.compiled and plan.encoder != "custom":
                self._tape(example)
            self._update(*example)  # Builds the kernels, before the clock starts and before any capture.
            if capture and device.type == "cuda":
                self._capture(example)
        for tensor, value in zip(changing, saved, strict=True):
            tensor.copy_(value)

    def __call__(self) -> None:
        self._update(*next(self._feed))

    def close(self) -> None:
        """Free any graph and the step's memory now. Left to the garbage collector, that could break another capture."""
        del self._update, self._gradient, self._feed, self.population

    def _apply(self, *arguments: Tensor) -> Tensor:
        flat, population = self._gradient(*arguments), self.population
        if self._share:
            self._share(flat)
        self._adam(population.state, flat, population.count, self._settings)
        self.totals.add_(flat[:, population.state.shape[2] :])
        population.count.add_(1)
        return flat

    def _tape(self, example: list[Tensor]) -> None:
        lower = lowered if kernel_name(example[0].device) == "numba" else None
        if self._share:
            self._gradient = taped(self.population, example, [self.population.state], lower)
        else:
            self._update = taped(self._apply, example, [], lower)

    def _compile(self, example: list[Tensor]) -> None:
        logger.info("Compiling the step. Later runs of the same shape reuse it.")
        try:
            self._gradient = compiled(self.population, example)
            self.compiled = True
        except Exception as error:  # A missing compiler and an untraceable encoder raise many types.
            logger.warning("The step cannot be compiled, so it runs eagerly: %s", _first_line(error))

    def _capture(self, example: list[Tensor]) -> None:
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

        def replay(*arguments: Tensor) -> None:
            if not self.population.sampler:
                for static, fresh in zip(example, arguments, strict=True):
                    static.copy_(fresh)
            graph.replay()

        self._update, self.captured = replay, True


def _sampler(learners: Sequence[Trainable], transitions: Transitions, processes: ProcessGroup) -> Sampler:
    first = learners[0]
    sampler = Sampler(
        transitions,
        [learner.source for learner in learners],
        batch_size=first.plan.batch_size,
        noise=first.noise,
        augment=first.augment,
        stocks=first.stocks,
        rank=processes.rank,
        ranks=processes.size,
    )
    size = sum(column.nbytes for column in transitions.buffers())
    fits = processes.device.type == "cuda" and size < RESIDENT_SHARE * free_bytes(processes.device)
    # Another population may have taken the same transitions there already.
    return sampler.to(processes.device) if fits or transitions.links.is_cuda else sampler


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
