"""Trying settings: a model for each fold of the episodes, which is then asked about those that it did not see."""

import shutil
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import eq
from typing import NamedTuple

import numpy as np
import torch

from offrl.config.presets import PRESETS
from offrl.config.risk import Risk
from offrl.data.dataset import Dataset
from offrl.data.splits import into_folds, others
from offrl.data.store import Indices, Matrix
from offrl.errors import Interrupted
from offrl.intervals import Uncertain
from offrl.ope.constants import FEWEST
from offrl.policy.rule import allowed, plan_rule, rarity
from offrl.runs.folder import SEARCH
from offrl.runs.run import Run, solves
from offrl.runtime.hardware import threads
from offrl.runtime.processes import StopRequest
from offrl.training.advantage.solver import Solution
from offrl.training.architecture import reshaped
from offrl.training.defaults import FOLDS, folds_are_costly
from offrl.training.fit import Fit
from offrl.training.search.candidates import Settings, applied, behavior_weights, ways_to_learn
from offrl.training.trainer import Trainer

FEWEST_TRIED = 8  # Independent episodes: two for each fold.


class TrialAnswers(NamedTuple):
    """At some of the estimator's rows."""

    values: Matrix  # [M, A]
    chosen: dict[float | None, Indices]  # [M], by the behaviour weight that it acts with. None is its own.
    quantiles: Matrix | None = None  # [M, N], of its own action, if it has a risk.


class Trials:
    """Each model is a run inside the tuned run's folder, so a search that is begun again finds its work there.

    Attributes:
        folds: The folds that are tried. Where models are costly, that is only the first.
        estimator: Of the episodes in those. It has seen no candidate, and none of the run's own held-out episodes.
        fold_at: ``[M]`` the fold of each of its rows.
        gains: Those that have been estimated, by the policy's actions.
        baseline: What they are gains over.
        spread: About how much the objective differs between episodes.
    """

    def __init__(self, trainer: Trainer, run: Run, request: StopRequest) -> None:
        self.run, self.data, self._trainer, self._request = run, (data := trainer.data), trainer, request
        own = others(data.store.num_episodes, run.data.held_out)
        # The verdict's split too, so that what was solved here is kept. It takes off the luck of the choice.
        self._folds, seed = np.full(data.store.num_episodes, -1), run.plan.split_seed
        self._folds[own] = into_folds(data.select(own).clusters, FOLDS, seed)
        self.folds = range(1 if folds_are_costly(data, run.plan.channels) else FOLDS)
        learn = partial(trainer.estimators, run, np.flatnonzero(np.isin(self._folds, self.folds)))
        if solves(first := ways_to_learn(run, data)[0]):  # It is always tried, so other cores need not wait.
            trainer.solver([self._run(first, fold) for fold in self.folds], beside=learn)
        self.estimator = learn()
        log, order = self.estimator.log, data.store.first_rows.argsort()
        judged = order[np.searchsorted(data.store.first_rows, log.rows[log.starts], sorter=order)]
        if len(self.estimator.sample) < len(self.estimator.data) and log.clusters.max() < FEWEST**2:
            self._folds[judged] = into_folds(log.clusters, len(self.folds), seed)  # It has sampled few episodes.
        self.fold_at = self._folds[judged][log.episodes]
        self._answers: dict[tuple[str, int], TrialAnswers | None] = {}
        self.gains: dict[bytes, Uncertain | None] = {}
        self.risk, self.baseline = Risk.of(run.plan.risk, run.plan.risk_weight), Uncertain(np.zeros(1))
        self.spread = 0.5 if self.risk.kind == "target" else run.architecture.scale

    def answers(self, tried: Sequence[Settings], folds: Sequence[int], title: str) -> list[TrialAnswers | None]:
        """For each of the settings, at the rows in those folds, in order. None if a model diverged."""
        keys = [[(repr(settings), fold) for fold in folds] for settings in tried]
        wanted = {key: x for x, row in zip(tried, keys, strict=True) for key in row if key not in self._answers}
        runs = {} if self._request.signal else {key: self._run(settings, key[1]) for key, settings in wanted.items()}
        solved, trained = ({key: x for key, x in runs.items() if solves(wanted[key]) == kind} for kind in (True, False))
        solutions, fits = (
            self._trainer.solver(list(solved.values())),
            self._trainer.fit(list(trained.values()), title=title),
        )
        if signal := self._trainer.signal or self._request.signal:
            raise Interrupted("", signal)
        for key, fit in zip(trained, fits, strict=True):
            self._answers[key] = (
                None if fit.failure else self._ask(fit, key[1], behavior_weights(self.run, wanted[key]))
            )
        for (key, run), solution in zip(solved.items(), solutions, strict=True):
            self._answers[key] = self._ask_solved(run, solution, key[1], behavior_weights(self.run, wanted[key]))
        order = np.concatenate([np.flatnonzero(self.fold_at == fold) for fold in folds]).argsort()
        return [_joined([self._answers[key] for key in row], order) for row in keys]

    def hand_over(self, settings: Settings, run: Run) -> None:
        """The models that were tried become the decided ``run``'s folds, if they are the same in all but the choice."""
        trials, folds = [self._run(settings, x) for x in self.folds], run.folds(self.data.store.num_episodes)
        shapes = (
            [(x.architecture, x.data.held_out, x.plan.algo, x.plan.limit) for x in each] for each in (trials, folds)
        )
        if eq(*shapes) and all(x.saved_steps() == run.plan.steps for x in trials):
            for trial, fold in zip(trials, folds, strict=True):
                shutil.rmtree(fold.path, ignore_errors=True)
                fold.path.parent.mkdir(exist_ok=True)
                trial.path.rename(fold.path)
                fold.save()

    def _run(self, settings: Settings, fold: int) -> Run:
        """It learns no quantiles, unless it acts on them, and is no ensemble, unless one was asked for."""
        run, plan = self.run, applied(self.run.plan, settings, self.run.config.given)
        if not solves(settings):  # Candidates are compared before any limit.
            plan = replace(plan, limit="", price=0.0)
        if "ensemble" not in run.config.given:
            plan = replace(plan, ensemble=1)
        if PRESETS[plan.algo].solved and plan.risk == "mean":
            plan = replace(plan, quantiles=1)
        elif plan.risk == "mean" and not solves(settings):
            plan = replace(applied(plan, {"algo": "dqn", **PRESETS["dqn"].defaults}, {}), mean_head=False)
        plan = replace(plan, folds=0, eval_every=0, checkpoint_every=0, tensorboard=False, compile=False, tune=False)
        name = zlib.crc32(repr(replace(plan, device="", threads=0)).encode())
        return replace(
            run,
            path=run.path / SEARCH / f"{name:08x}-{fold + 1}",
            plan=plan,
            architecture=reshaped(run.architecture, plan, self.data),
            data=replace(run.data, held_out=np.flatnonzero(np.isin(self._folds, (-1, fold))).tolist(), folds=[]),
            origin="",
        )

    @torch.no_grad()
    @threads(1)
    def _ask(self, fit: Fit, fold: int, weights: Sequence[float]) -> TrialAnswers:
        policy, plan, log = fit.policy(), fit.run.plan, self.estimator.log
        readout = policy.readout
        rules = {None: readout.rule} | {
            x: plan_rule(replace(plan, behavior_weight=x), readout.network) for x in weights
        }
        values, chosen, quantiles = [], [], []
        for _, given in policy.batches(log.store, np.flatnonzero(self.fold_at == fold), log):
            features, mask = readout.features(given), readout.constraints.within(given)
            values.append(readout.q_values(features, given))
            chosen.append(torch.stack([rule.choose(readout.network, features, mask) for rule in rules.values()]))
            if fit.run.architecture.utility:
                quantiles.append(readout.quantiles_of(features, given, chosen[-1][0]))
        actions = dict(zip(rules, torch.cat(chosen, 1).numpy(), strict=True))
        return TrialAnswers(torch.cat(values).numpy(), actions, torch.cat(quantiles).numpy() if quantiles else None)

    @threads(1)
    def _ask_solved(self, run: Run, solution: Solution, fold: int, weights: Sequence[float]) -> TrialAnswers:
        """No network is trained for it, so the estimator's propensities stand in for the cloning head."""
        at, shape, advantage = (
            np.flatnonzero(self.fold_at == fold),
            run.architecture,
            getattr(solution.solved, run.plan.advantage),
        )
        inputs, mask = solution.inputs(rows := self.estimator.log.rows[at]), torch.from_numpy(solution.allowed(rows))
        logits = allowed(torch.from_numpy(self.estimator.state.propensities[at]).clamp(min=1e-30).log(), mask)
        effects, doubt = advantage.forward(inputs), advantage.error * rarity(logits)
        chosen = {
            x: allowed(effects - (run.plan.behavior_weight if x is None else x) * doubt, mask).argmax(1).numpy()
            for x in (None, *weights)
        }
        return TrialAnswers(
            (shape.center + shape.scale * (solution.solved.worth_at(inputs)[:, None] + effects)).numpy(), chosen
        )


def are_too_few(run: Run, data: Dataset) -> bool:
    """Whether the episodes that it may learn from cannot be split for trials."""
    return len(np.unique(np.delete(data.clusters, run.data.held_out))) < FEWEST_TRIED


def _joined(parts: Sequence[TrialAnswers | None], order: Indices) -> TrialAnswers | None:
    whole = [part for part in parts if part is not None]
    if len(whole) < len(parts):
        return None
    own = [part.quantiles for part in whole if part.quantiles is not None]
    chosen = {weight: np.concatenate([part.chosen[weight] for part in whole])[order] for weight in whole[0].chosen}
    return TrialAnswers(
        np.concatenate([part.values for part in whole])[order], chosen, np.concatenate(own)[order] if own else None
    )
