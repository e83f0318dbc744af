"""The one trainer. A run, its folds, the search's trials and a sweep's runs are all runs that it takes to an update."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache, partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from offrl.data.dataset import Dataset
from offrl.data.store import Floats
from offrl.ope.adjustment import adjustment
from offrl.policy.compliance import permitted
from offrl.progress_bar import progress_bar
from offrl.replay.transitions import Transitions
from offrl.runs.run import Run
from offrl.runtime.hardware import free_bytes, threads, workers_and_threads
from offrl.runtime.processes import ProcessGroup, StopRequest, deferred_stops
from offrl.runtime.step import Step
from offrl.runtime.team import Team
from offrl.training.advantage.solver import Solver
from offrl.training.architecture import limited_costs
from offrl.training.estimators import Estimators
from offrl.training.fit import Fit, Score, Scorer, initial_model

PART_SHARE = 0.25  # Of the memory, for the models that train at once. Recording a step takes more for a moment.
MOST_AT_ONCE = 128  # Each holds a file open.
SLICE_SECONDS = 0.5  # Several models stop at the same update, and look for a signal about this often.


class Trainer:
    """Trains runs on one log. All their state is in their folders, so a later call goes on where one stopped.

    Attributes:
        updates, seconds: Of all models and calls. The seconds are those spent on updates alone.
        signal: The one that stopped it, after every model was saved. Otherwise 0.
        captured: Whether the steps were CUDA graphs.
    """

    def __init__(
        self,
        data: Dataset,
        processes: ProcessGroup,
        encoder: nn.Module | None,
        scorer: Scorer | None,
        *,
        quiet: bool,
        team: Team | None = None,
    ) -> None:
        """The ``processes`` split each batch, and a ``team`` shares out whole models."""
        self.data, self.processes, self._encoder, self._scorer, self._quiet = data, processes, encoder, scorer, quiet
        self._team = team or Team()
        self.updates, self.seconds, self.signal, self.captured = 0, 0.0, 0, False
        self._scores: dict[Path, Score] = {}
        self._transitions = cache(partial(_transitions, data.learnable))
        self._weights = cache(partial(_weights, data.learnable))
        self.solver, self.estimators = Solver(data, self._weights, self._team), Estimators(data)

    def fit(self, runs: Sequence[Run], until: int | None = None, *, title: str = "") -> list[Fit]:
        """Take each run and its folds to update ``until`` or to their last, unless they diverge, and save them."""
        folds = ([Fit(fold, until, None) for fold in run.folds(self.data.store.num_episodes)] for run in runs)
        fits = [Fit(run, until, self._encoder, own) for run, own in zip(runs, folds, strict=True)]
        models = [model for fit in fits for model in (fit, *fit.folds)]
        going, total = [model for model in models if model.goes_on], sum(x.end for x in models)
        with (
            deferred_stops() as request,
            progress_bar(
                desc=title,
                total=total,
                initial=total - sum(x.end - x.done for x in going),
                unit=" updates",
                hidden=self._quiet or not going,
                leave=not title,
            ) as self._bar,
        ):
            new = [model for model in going if model.run.architecture.advantages and not model.done]
            for model, solution in zip(new, self.solver([x.run for x in new]), strict=True):
                model.solved = solution.solved
            for model in (x for x in going if x in fits):
                model.score = self._score(model.run)
            shares = self._team.shares(going)
            _, *others = self._team.spread("train", shares, partial(self._train, request=request))
            for share, (progress, signal) in zip(shares[1:], others, strict=False):
                for model, (done, failure) in zip(share, progress, strict=True):
                    made = done - model.done
                    model.done, model.updates, model.failure = done, model.updates + made, failure
                    self.updates += made
                    self._bar.update(made)
                self.signal = self.signal or signal
        self.signal = self.signal or request.signal
        return fits

    def follow(self) -> bool:
        """Do what the team's leader hands out. Gives whether its job succeeded."""
        with deferred_stops() as request, progress_bar(hidden=True) as self._bar:
            return self._team.follow({"train": partial(self._train, request=request), "solve": self.solver.solved})

    def _train(self, models: Sequence[Fit], request: StopRequest) -> tuple[list[tuple[int, str]], int]:
        """Gives the update that each has reached with any failure, and the signal."""
        parts = list(self._parts(models))
        for part in (part for part in parts if not self.signal):
            with ExitStack() as stack:
                for model in part:
                    weights = self._weights(model.run.plan.window, model.run.plan.adjust)
                    stack.enter_context(model.opened(self.data, weights, self.processes))
                while not self.signal and (going := [model for model in part if model.goes_on]):
                    # After a kill some may be ahead, and they wait for the others.
                    behind = [model for model in going if model.done == min(x.done for x in going)]
                    self._together(behind, min(x.end if x in behind else x.done for x in going), request)
            for model in part if len(parts) > 1 else ():
                model.learner = None
        return [(model.done, model.failure) for model in models], self.signal

    def _score(self, run: Run) -> Score | None:
        if self._scorer and run.plan.eval_every and self.processes.leads and run.path not in self._scores:
            self._scores[run.path] = self._scorer.make(run, self.data, run.serve(initial_model(run, self._encoder)))
        return self._scores.get(run.path)

    def _parts(self, fits: Sequence[Fit]) -> Iterator[list[Fit]]:
        """As many at a time as fit in memory. A custom encoder owns torch's generator, so it trains alone."""
        free, part, used = PART_SHARE * free_bytes(self.processes.device), list[Fit](), 0.0
        for fit in fits:
            need = free if fit.encoder is not None else fit.run.architecture.training_bytes(fit.run.plan.batch_size)
            need += 8 * len(self.data)  # The numbers of its rows, twice.
            if part and (used + need > free or len(part) == MOST_AT_ONCE):
                yield part
                part, used = [], 0
            part.append(fit)
            used += need
        if part:
            yield part

    def _together(self, fits: list[Fit], end: int, request: StopRequest) -> None:
        """From the update that all are at to ``end``, or until one diverges or a signal comes. Then all are saved."""
        processes, large = self.processes, any(fit.learner.is_large for fit in fits)
        workers, each = workers_and_threads(len(fits), large, fits[0].run.plan.threads, processes.device)
        with threads(each), ExitStack() as stack, ThreadPoolExecutor(workers) as pool:
            steps = [stack.enter_context(closing(step)) for step in self._steps(fits, workers)]
            self.captured = all(step.captured for step in steps)
            # Populations exchange nothing, and their kernels let go of Python's lock, so plain threads serve.
            apply = partial(pool.map if workers > 1 else map, _repeat, steps)
            while fits[0].done < end and not self.signal and not any(fit.failure for fit in fits):
                due = min(end, *(fit.next_pause() for fit in fits)) - fits[0].done
                updates, seconds = self._update(apply, due, request, sliced=len(fits) > 1)
                self.updates, self.seconds = self.updates + updates * len(fits), self.seconds + seconds
                rows = [fit.advanced(updates, seconds) for fit in fits]
                self._bar.update(updates * len(fits))
                if len(rows) == 1 and rows[0]:
                    self._bar.set_postfix(rows[0], refresh=False)
                self.signal = processes.highest(request.signal)
            for fit in fits:
                fit.save()
            self.signal = processes.highest(request.signal)

    def _steps(self, fits: list[Fit], workers: int) -> Iterator[Step]:
        """Every worker takes a share of every shape, so that they finish together whatever each shape costs."""
        alike: defaultdict[object, list[Fit]] = defaultdict(list)
        for fit in fits:
            alike[fit.learner.shape].append(fit)
        for population in filter(None, (same[place::workers] for same in alike.values() for place in range(workers))):
            learners, plan = [fit.learner for fit in population], population[0].run.plan
            transitions = self._transitions(
                plan.gamma, plan.n_step, plan.window, bool(plan.history), plan.forbid, plan.limit
            )
            step = learners[0].step(learners, transitions, self.processes)
            for fit in population:
                fit.note_compiling(step.compiled)
            yield step

    def _update(self, apply: Callable[..., Any], due: int, request: StopRequest, *, sliced: bool) -> tuple[int, float]:
        """Make ``due`` updates, or fewer if a signal comes. Gives their number and their seconds."""
        made, size, began = 0, 1, time.perf_counter()
        # Several processes must stop at the same update, so they stop only at a pause.
        while made < due and not (request.signal and self.processes.size == 1):
            list(apply(repeat(size)))
            made += size
            if sliced:
                size = min(due - made, int(SLICE_SECONDS * made / (time.perf_counter() - began)) + 1)
        if self.processes.device.type == "cuda":
            torch.cuda.synchronize(self.processes.device)
        return made, time.perf_counter() - began


def _repeat(step: Step, updates: int) -> None:
    for _ in range(updates):
        step()


def _weights(data: Dataset, window: int, adjust: bool) -> Floats | None:
    """``[N]`` how much each transition counts, unless all count alike."""
    weights = adjustment(data, window) if adjust else None
    if data.context.columns:
        weights = data.context.weights(data.store.first_rows)[data.store.episodes] * (1 if weights is None else weights)
    return weights if weights is not None and np.ptp(weights) else None


def _transitions(
    data: Dataset, gamma: float, n_step: int, window: int, history: bool, rules: Sequence[str], limit: str
) -> Transitions:
    costs = limited_costs(data, limit) if limit else None
    allowed = permitted(data, rules) if rules else None
    return Transitions(
        data.store, gamma=gamma, n_step=n_step, window=window, history=history, permitted=allowed, costs=costs
    )
