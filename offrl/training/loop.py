"""The training loop: updates, and between them metrics, scores and checkpoints."""

import math
import shlex
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace

import torch
from tqdm import tqdm

from offrl.errors import Interrupted, RunError
from offrl.policy.policy import Policy
from offrl.training.learner import Learner
from offrl.training.runs.checkpoint import read_checkpoint, write_checkpoint
from offrl.training.runs.folder import MetricsFile, write_record
from offrl.training.runs.run import BEST, LAST, Run
from offrl.training.signals import deferred_stops

LOG_EVERY = 200  # Updates. The host waits for the device only then.
SAVE_SECONDS = 60


class Loop:
    """Takes a learner from the run's checkpoint, if it has one, to the run's last step.

    Attributes:
        done: Updates so far, those before a resume included.
        updates, seconds: This call's updates, and the time spent on them alone.
    """

    def __init__(self, run: Run, learner: Learner, score: Callable[[Policy], float] | None) -> None:
        self.run, self.learner, self.score, self.world = run, learner, score, learner.world
        self.updates, self.seconds = 0, 0.0
        # The terms' sums since the last row, that row's step, the seconds before this call, and the best score.
        self.totals = torch.zeros(len(learner.objective.names), device=self.world.device)
        self.logged, self.elapsed, self.best = 0, 0.0, -math.inf
        self._restore()
        self.done = int(learner.weights.count)
        self.compiled, self.captured = run.plan.compile, False

    def finish(self) -> None:
        plan, leads = self.run.plan, self.world.leads
        if self.done >= plan.steps:
            return
        step = self.learner.step()
        self.totals = step.totals.copy_(self.totals)
        self.compiled, self.captured = step.compiled, step.captured
        if leads:
            failed = self.run.compile_failed or (plan.compile and not step.compiled)
            write_record(replace(self.run, plan=replace(plan, compile=step.compiled), compile_failed=failed))
        with (
            deferred_stops() as request,
            closing(MetricsFile(self.run, self.done)) if leads else nullcontext() as metrics,
            tqdm(total=plan.steps, initial=self.done, unit=" updates", disable=None if leads else True) as bar,
        ):
            saved = time.monotonic()
            while self.done < plan.steps:
                periods = [n for n in (LOG_EVERY, plan.checkpoint_every, plan.eval_every) if n]
                pause = min(plan.steps, *((self.done // n + 1) * n for n in periods))
                start, began = self.done, time.perf_counter()
                # Several processes must stop at the same update, so they stop only at a pause.
                while self.done < pause and not (request.signal and self.world.size == 1):
                    step()
                    self.done += 1
                totals = self.totals.tolist()
                self.updates += self.done - start
                self.seconds += time.perf_counter() - began
                self._check(all(map(math.isfinite, totals)))
                bar.update(self.done - start)
                if self.done > self.logged and (self._due(LOG_EVERY) or self._due(plan.eval_every)):
                    means = [total / (self.done - self.logged) for total in totals]
                    row = dict(zip(self.learner.objective.names, means, strict=True))
                    self.logged = self.done
                    self.totals.zero_()
                    if metrics:
                        row |= self._scored()
                        metrics.append({"step": self.done, "seconds": round(self.elapsed + self.seconds, 3), **row})
                        bar.set_postfix(row, refresh=False)
                signal = self.world.highest(request.signal)
                late = not plan.checkpoint_every and time.monotonic() - saved > SAVE_SECONDS
                if metrics and (signal or late or self._due(plan.checkpoint_every or plan.steps)):
                    metrics.sync()
                    self._save()
                    saved = time.monotonic()
                if signal and self.done < plan.steps:
                    self.world.highest(0)  # torchrun ends the job at the first exit, so wait for the save.
                    raise Interrupted(self._advice() if leads else "", signal)

    def _advice(self) -> str:
        run = self.run
        if run.score_flags is None or not run.data.sources or run.plan.encoder == "custom":
            how = f"call offrl.train again with out={str(run.path)!r} and resume=True"
        else:
            how = shlex.join(["offrl", "train", "--resume", "--out", str(run.path), *run.score_flags])
        return f"Stopped and saved at update {self.done:,} of {run.plan.steps:,}. To go on: {how}"

    def _due(self, period: int) -> bool:
        return period > 0 and (self.done % period == 0 or self.done == self.run.plan.steps)

    def _check(self, finite: bool) -> None:
        if not finite:
            raise RunError(
                f"The loss stopped being finite by update {self.done:,}; any earlier checkpoint is kept. "
                f"Train again with a lower --lr than {self.run.plan.lr:g}, or a lower --gamma, and look "
                "for extreme values with `offrl inspect`."
            )

    def _scored(self) -> dict[str, float]:
        if self.score is None or not self._due(self.run.plan.eval_every):
            return {}
        network = self.learner.snapshot()
        with torch.random.fork_rng([]):
            score = float(self.score(self.run.serve(network)))
        if not math.isfinite(score):
            raise RunError(f"The score at update {self.done:,} is {score}; it must be a finite number.")
        if score >= self.best:  # A tie goes to the weights that were trained for longer.
            self.best = score
            facts = {"step": self.done, "score": score}
            write_checkpoint(self.run.path / BEST, network.state_dict(prefix="online."), facts)
        return {"score": score}

    def _save(self) -> None:
        self._check(bool(self.learner.weights.state.isfinite().all()))
        device = self.world.device
        # Only a custom encoder draws from torch's generator, as dropout does.
        random = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
        tensors = {**self.learner.state(), "totals": self.totals, f"random.{device.type}": random}
        facts = {"step": self.done, "logged": self.logged, "seconds": self.elapsed + self.seconds}
        write_checkpoint(self.run.path / LAST, tensors, facts)

    def _restore(self) -> None:
        state = {**self.learner.state(), "totals": self.totals}
        if self.world.leads and (self.run.path / LAST).exists():
            tensors, facts = read_checkpoint(self.run.path / LAST)
            if any(name not in tensors or tensors[name].shape != x.shape for name, x in state.items()):
                raise RunError(f"The checkpoint of {self.run.path} does not fit its network. Train a new run.")
            for name, tensor in state.items():
                tensor.copy_(tensors[name])
            if (random := tensors.get(f"random.{self.world.device.type}")) is not None:
                (torch.cuda.set_rng_state if self.world.device.type == "cuda" else torch.set_rng_state)(random)
            self.logged, self.elapsed = facts["logged"], facts["seconds"]
        if self.world.leads and (self.run.path / BEST).exists():
            self.best = read_checkpoint(self.run.path / BEST, "online.")[1]["score"]
        self.world.follow(*state.values())
        self.logged = self.world.highest(self.logged)
