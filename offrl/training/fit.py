"""One run while it trains: its learner, metrics, scores and checkpoints."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from offrl.data.dataset import Dataset
from offrl.data.store import Floats
from offrl.errors import ConfigError, RunError
from offrl.models.model import LookupTable, Model, Network, build_model
from offrl.models.transfer import carry
from offrl.policy.policy import Policy
from offrl.runs.folder import BEST, LAST, MetricsFile, claim, read_checkpoint, write_checkpoint
from offrl.runs.run import Run
from offrl.runtime.processes import ProcessGroup
from offrl.training.advantage.solve import Solved
from offrl.training.learner import Learner
from offrl.training.lookup import TableLearner

LOG_EVERY = 200  # Updates. The host waits for the device only then.
SAVE_SECONDS = 60

Score = Callable[[Policy], float]


@dataclass(frozen=True)
class Scorer:
    """How ``eval_every`` rates a policy."""

    # Given the run, its whole log and an untrained policy to check, makes the function that scores.
    make: Callable[[Run, Dataset, Policy], Score]
    flags: list[str] | None = None  # Those of `offrl train` that chose it; None for a Python function.
    on_log: Callable[[Dataset], bool] = lambda _: False  # Whether each run is scored on its own held-out episodes.


def initial_model(run: Run, encoder: nn.Module | None) -> Model:
    """Drawn from the run's seed, with which it seeds torch, and then given the weights of any origin."""
    start = (
        Run.open(run.origin).policy(encoder=encoder).readout.network if run.origin and not run.saved_steps() else None
    )
    torch.manual_seed(run.plan.seed)
    try:
        model = build_model(run.architecture, copy.deepcopy(encoder))
    except (RuntimeError, TypeError, ValueError) as error:
        if encoder is None:
            raise
        shapes = ", ".join(str(list(field.shape)) for field in run.architecture.fields)
        raise ConfigError(f"The encoder fails on a batch of observations of shape {shapes}: {error}") from error
    if isinstance(start, Network) and isinstance(model, Network):
        carry(start, model)
    return model


class Fit:
    """It learns from every episode of the log but ``run.data.held_out``, up to update ``end``.

    Attributes:
        learner: There from ``opened`` until it is released.
        done: Updates so far, those before a resume included.
        updates: Those made by this process.
        failure: Why it stopped, if it diverged.
        folds: Those that train beside it, each without one fold of the episodes.
    """

    def __init__(self, run: Run, until: int | None, encoder: nn.Module | None, folds: Sequence["Fit"] = ()) -> None:
        self.run, self.encoder, self.folds = run, encoder, folds
        self.end, self.updates, self.failure = min(run.plan.steps, until or run.plan.steps), 0, ""
        self.done = self._saved = run.saved_steps()
        self.learner: Any = None
        self.score: Score | None = None
        self.solved: Solved | None = None  # The advantage that a new model starts with.
        self._metrics: MetricsFile | None = None  # Only in the process that writes.
        # The last row's step, the seconds of training until now, and the best score.
        self._logged, self._seconds, self._best = 0, 0.0, -math.inf

    @property
    def goes_on(self) -> bool:
        return not self.failure and self.done < self.end

    @contextmanager
    def opened(self, data: Dataset, weights: Floats | None, processes: ProcessGroup) -> Iterator[None]:
        """With its learner at the last checkpoint, and its folder locked. ``weights`` are those of the steps."""
        run, model, store = self.run, initial_model(self.run, self.encoder), data.learnable.store
        episodes = np.flatnonzero(~np.isin(data.learnable.episode_numbers, data.episode_numbers[run.data.held_out]))
        if (solved := self.solved) and model.advantage:
            model.advantage.load_state_dict(getattr(solved, run.plan.advantage).state_dict())
        if solved and solved.cost and model.cost_advantage:
            model.cost_advantage.load_state_dict(solved.cost.state_dict())
        if isinstance(model, Network):
            self.learner = Learner(run.plan, model, store, episodes, processes.device, weights)
        elif isinstance(model, LookupTable):
            self.learner = TableLearner(run.plan, model, store, episodes, weights)
        with ExitStack() as stack:
            if processes.leads:
                stack.enter_context(claim(run.path))
                run.save()
                metrics = MetricsFile(run.path, run.metrics(), self.done, tensorboard=run.plan.tensorboard)
                self._metrics = stack.enter_context(closing(metrics))
            self._restore(processes)
            self._saved_at = time.monotonic()
            yield

    def note_compiling(self, compiled: bool) -> None:
        """A step that could not be compiled is not tried again, here or after a resume."""
        if self.run.plan.compile and not compiled:
            self.run = replace(self.run, plan=replace(self.run.plan, compile=False), compile_failed=True)
            self.learner.plan = self.run.plan
            if self._metrics:
                self.run.save()

    def policy(self) -> Policy:
        return self.run.serve(self.learner.snapshot()) if self.learner else self.run.policy(encoder=self.encoder)

    def next_pause(self) -> int:
        plan = self.run.plan
        periods = [n for n in (LOG_EVERY, plan.checkpoint_every, plan.eval_every) if n]
        return min(plan.steps, *((self.done // n + 1) * n for n in periods))

    def advanced(self, updates: int, seconds: float) -> dict[str, float]:
        """Count those updates, then log, score and save if any is due. Gives the row of metrics, if one was."""
        self.done, self.updates, self._seconds = self.done + updates, self.updates + updates, self._seconds + seconds
        plan, learner, row = self.run.plan, self.learner, {}
        if not learner.is_finite():
            self.failure = (
                f"The loss stopped being finite by update {self.done:,}; any earlier checkpoint is kept. "
                f"Train again with a lower --lr than {plan.lr:g}, or a lower --gamma, and look "
                "for extreme values with `offrl inspect`."
            )
            return {}
        if self.done > self._logged and (self._due(LOG_EVERY) or self._due(plan.eval_every)):
            means = [total / (self.done - self._logged) for total in learner.totals.tolist()]
            row = dict(zip(learner.names, means, strict=True)) | self._scored()
            self._logged = self.done
            learner.totals.zero_()
            if self._metrics:
                self._metrics.append({"step": self.done, "seconds": round(self._seconds, 3), **row})
        late = not plan.checkpoint_every and time.monotonic() - self._saved_at > SAVE_SECONDS
        if late or self._due(plan.checkpoint_every or plan.steps):
            self.save()
        return row

    def save(self) -> None:
        if not self._metrics or self.failure or self._saved == self.done:
            return
        self._metrics.sync()
        tensors, device = self.learner.state(), self.learner.totals.device
        if self.encoder is not None:  # Only a custom encoder draws from torch's generator, as dropout does.
            random = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
            tensors[f"random.{device.type}"] = random
        facts = {"step": self.done, "logged": self._logged, "seconds": self._seconds, **self.run.stamp()}
        write_checkpoint(self.run.path / LAST, tensors, facts)
        self._saved, self._saved_at = self.done, time.monotonic()

    def _due(self, period: int) -> bool:
        return period > 0 and (self.done % period == 0 or self.done == self.run.plan.steps)

    def _scored(self) -> dict[str, float]:
        if self.score is None or not self._due(self.run.plan.eval_every):
            return {}
        network = self.learner.snapshot()
        with torch.random.fork_rng([]):
            score = float(self.score(self.run.serve(network)))
        if not math.isfinite(score):
            raise RunError(f"The score at update {self.done:,} is {score}; it must be a finite number.")
        if score >= self._best:  # A tie goes to the weights that were trained for longer.
            self._best = score
            facts = {"step": self.done, "score": score, **self.run.stamp()}
            write_checkpoint(self.run.path / BEST, network.state_dict(prefix="online."), facts)
        return {"score": score}

    def _restore(self, processes: ProcessGroup) -> None:
        state, path = self.learner.state(), self.run.path
        if processes.leads and (path / LAST).exists():
            tensors, facts = read_checkpoint(path / LAST)
            if any(name not in tensors or tensors[name].shape != x.shape for name, x in state.items()):
                raise RunError(f"The checkpoint of {path} does not fit its network. Train a new run.")
            for name, tensor in state.items():
                tensor.copy_(tensors[name])
            if (random := tensors.get(f"random.{processes.device.type}")) is not None:
                (torch.cuda.set_rng_state if processes.device.type == "cuda" else torch.set_rng_state)(random)
            self._logged, self._seconds = facts["logged"], facts["seconds"]
        if processes.leads and (path / BEST).exists():
            self._best = read_checkpoint(path / BEST, "online.")[1]["score"]
        processes.follow(*state.values())
        self._logged, self.done = processes.highest(self._logged), int(state["count"])
