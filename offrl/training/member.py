"""One run of a population while it trains: its folder, metrics, scores and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from offrl.data.dataset import Dataset
from offrl.errors import RunError
from offrl.policy.policy import Policy
from offrl.runs.checkpoint import read_checkpoint, write_checkpoint
from offrl.runs.folder import MetricsFile, claim, write_record
from offrl.runs.folds import planned_fold
from offrl.runs.lineage import remembered, starting_network
from offrl.runs.run import BEST, FINGERPRINTS, LAST, RECORD, Run
from offrl.runtime.processes import ProcessGroup
from offrl.training.learner import AnyLearner, Learner
from offrl.training.lookup import TableLearner

LOG_EVERY = 200  # Updates. The host waits for the device only then.
SAVE_SECONDS = 60


@dataclass(frozen=True)
class Scorer:
    """How ``eval_every`` rates a policy."""

    # Given the run, its whole log and an untrained policy to check, makes the function that scores.
    make: Callable[[Run, Dataset, Policy], Callable[[Policy], float]]
    flags: list[str] | None = None  # Those of `offrl train` that chose it; None for a Python function.
    on_log: Callable[[Dataset], bool] = lambda _: False  # Whether each run is scored on its own held-out episodes.


class Member:
    """It learns from every episode of the log but ``run.data.held_out``.

    Args:
        out: The run's folder, or None for a new one under ``runs/``.
        begun: Whether the folder already holds this run.

    Attributes:
        learner: There from ``opened`` until ``release``.
        done: Updates so far, those before a resume included.
        updates: Those made by this process.
        failure: Why it stopped, if it diverged.
        folds: The members that train beside it, each without one fold of the episodes.
    """

    def __init__(
        self, run: Run, out: Path | None, *, begun: bool, encoder: nn.Module | None, scorer: Scorer | None
    ) -> None:
        self.run, self.encoder, self._out, self._begun, self._scorer = run, encoder, out, begun, scorer
        self.done = self._saved = run.saved_steps() if begun else 0
        self.updates, self.failure = 0, ""
        self.folds: list[Member] = []
        self._learner: AnyLearner | None = None
        self._score: Callable[[Policy], float] | None = None
        self._metrics: MetricsFile | None = None  # Only in the process that writes.
        # The last row's step, the seconds of training until now, and the best score.
        self._logged, self._seconds, self._best = 0, 0.0, -math.inf

    @property
    def learner(self) -> AnyLearner:
        if self._learner is None:
            raise RuntimeError("the member is not open")
        return self._learner

    @contextmanager
    def opened(self, data: Dataset, processes: ProcessGroup) -> Iterator[None]:
        """Build the learner, and only then take the folder, so that a mistake leaves nothing behind."""
        run, fresh = self.run, self._learner is None
        if fresh:
            held_out = data.episode_numbers[run.data.held_out]
            episodes = np.flatnonzero(~np.isin(data.learnable.episode_numbers, held_out))
            learning = run.plan, run.architecture, data.learnable.store, episodes
            if run.plan.algo == "table":  # It is solved afresh, and on the CPU.
                self._learner = TableLearner(*learning)
            else:
                start = None if self.done else starting_network(run, self.encoder)
                self._learner = Learner(*learning, processes.device, self.encoder, start)
        if self._scorer and run.plan.eval_every and processes.leads and not self._score:
            self._score = self._scorer.make(run, data, self.policy())
        with ExitStack() as stack:
            if processes.leads:
                self._out = stack.enter_context(claim(self._out, resume=self._begun))
                self.run = replace(run, path=self._out)
            if fresh:
                self._restore(processes)
            self._saved_at = time.monotonic()
            self._stack, self._metrics, self._data = stack, None, data
            yield

    def begin(self, *, compiled: bool, leads: bool) -> None:
        """Write the record, now that it is known how the step runs."""
        run = self.run
        failed = run.compile_failed or (run.plan.compile and not compiled)
        self.run = replace(run, plan=replace(run.plan, compile=compiled), compile_failed=failed)
        self.learner.plan = self.run.plan
        if leads and not self._metrics:
            write_record(self.run)
            self._remember()
            self._metrics, self._begun = self._stack.enter_context(closing(MetricsFile(self.run, self.done))), True

    def release(self) -> None:
        """Free the learner's memory. It is read from the checkpoint if it is needed again."""
        self._learner = None
        for fold in self.folds:
            fold.release()

    def policy(self) -> Policy:
        return self.run.serve(self._learner.snapshot()) if self._learner else self.run.policy(encoder=self.encoder)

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

    def _remember(self) -> None:
        if not (self.run.path / FINGERPRINTS).exists():
            remembered(self.run, self._data).write(self.run.path)

    def _due(self, period: int) -> bool:
        return period > 0 and (self.done % period == 0 or self.done == self.run.plan.steps)

    def _scored(self) -> dict[str, float]:
        if self._score is None or not self._due(self.run.plan.eval_every):
            return {}
        network = self.learner.snapshot()
        with torch.random.fork_rng([]):
            score = float(self._score(self.run.serve(network)))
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


class Fold(Member):
    """Its folder lies in its parent's, which has a name only once the parent is open."""

    def __init__(self, parent: Member, number: int, episodes: int) -> None:
        self._parent, self._number, run = parent, number, planned_fold(parent.run, number, episodes)
        super().__init__(run, None, begun=parent._begun and (run.path / RECORD).exists(), encoder=None, scorer=None)

    def opened(self, data: Dataset, processes: ProcessGroup) -> AbstractContextManager[None]:  # type: ignore[override]
        if not self._parent._begun:  # A folder that holds a fold and no record could not be resumed.
            write_record(self._parent.run)
        self._out = planned_fold(self._parent.run, self._number, len(data.store.first_rows)).path
        return super().opened(data, processes)

    def _remember(self) -> None:
        """The parent does."""
