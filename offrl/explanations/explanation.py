"""The whole explanation, from a policy and a log."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Unpack

import numpy as np

from offrl.config.keywords import Location, Serving, with_keywords
from offrl.config.limit import Limit
from offrl.config.risk import MEAN
from offrl.data.dataset import Dataset
from offrl.data.finding import Source
from offrl.data.store import Store
from offrl.errors import ConfigError
from offrl.evaluation.evidence import Request
from offrl.evaluation.logs import Logged, run_of
from offrl.explanations.bins import binned, partition
from offrl.explanations.distiller import Distiller
from offrl.explanations.regrets import importance, past_names, regrets_at
from offrl.explanations.result import Explanation, RowGroup, ShortRule, limit_json
from offrl.explanations.rules import worded
from offrl.explanations.variables import Variable, variables
from offrl.online.rollouts import Schedule
from offrl.ope import Candidate, Estimate, Estimator, assess
from offrl.ope.assessment import QUICK
from offrl.ope.breakdown import Questions, break_down
from offrl.ope.breakdown.result import Spending
from offrl.ope.rows import sample
from offrl.policy.policy import Policy
from offrl.results.kinds import Explained
from offrl.runs.opening import policy_of
from offrl.runtime.hardware import threads

RULES = 8
DESCRIBED = (300_000, 2**31)  # The most steps, and the most observed numbers in them.
GROUPED = 3  # The most important features, by which the rows are grouped.


@threads(1)
def explanation(
    policy: Policy, logged: Logged, estimator: Estimator | None, *, rules: int = RULES, seed: int = 0, limit: str = ""
) -> Explanation:
    """``estimator`` is that of ``logged.chosen``. Without one, the rules get no estimate, nor a check of ``limit``."""
    policy = logged.policy or policy
    each, actions, rng = variables(policy.schema), policy.schema.actions, np.random.default_rng(seed)
    spoken = [variable for variable in each if variable.single]
    steps, values = DESCRIBED if spoken else QUICK
    store = sample(logged.data, steps=steps, values=values // policy.window, seed=seed).store
    regrets = regrets_at(policy, store, np.arange(len(store.actions)))
    costs, allowed = importance(policy, store, regrets, rng), regrets.allowed
    shares = costs / costs.sum() if costs.any() else np.full(len(costs), 1 / len(costs))
    order, names = np.argsort(-shares, kind="stable"), [*(x.feature.name for x in each), *past_names(policy)]
    group = partial(RowGroup.of, chosen=regrets.chosen, logged=store.actions, actions=actions.count)
    leading = [each[x] for x in order if x < len(each) and each[x].single and costs[x]][:GROUPED]
    found = Explanation(
        importance={names[x]: float(shares[x]) for x in order},
        actions=actions.titles,
        everyone=group("All rows", np.ones(len(store.actions), bool)),
        groups={variable.feature.name: tuple(_groups(variable, store, group)) for variable in leading},
        notes=_notes(policy, each, restricted=not allowed.all(), driven=bool(costs.any())),
    )
    if not spoken:
        return found
    distiller = Distiller(store, spoken, rules, rng)
    clauses = distiller.clauses(policy, allowed)
    chosen, deciders = distiller.follow(clauses, store, allowed)
    sentences, listed = worded(clauses, actions, np.asarray(~allowed.all(0))), []
    for number, (clause, sentence) in enumerate(zip(clauses, sentences, strict=True)):
        rows = deciders == number
        alike = (float((chosen == x)[rows].sum() / max(rows.sum(), 1)) for x in (regrets.chosen, store.actions))
        listed.append(ShortRule(clause, sentence, group(sentence, rows), *alike))
    found = replace(found, rules=tuple(listed), agreement=float((chosen == regrets.chosen).mean()))
    if not estimator:
        return found
    estimate, spending = _estimated(estimator, distiller.candidate(clauses, policy, logged, allowed), limit)
    return replace(found, estimate=estimate, spending=spending)


def _estimated(estimator: Estimator, candidate: Candidate, limit: str) -> tuple[Estimate, Spending | None]:
    candidate = replace(candidate, choose=cache(candidate.choose), risk=MEAN)
    estimate = assess(estimator, candidate, tails=False)
    questions = Questions((Limit.of(limit).expression,), limit=limit) if limit else Questions()
    return estimate, break_down(estimate, questions).spending


def _groups(variable: Variable, store: Store, group: Callable[..., RowGroup]) -> Iterator[RowGroup]:
    values = variable.values(store, store.rows)
    return (group(x.text, x.holds(values)) for x in partition(binned(variable.feature, values)))


def _notes(policy: Policy, each: Sequence[Variable], *, restricted: bool, driven: bool) -> tuple[str, ...]:
    leaves, single = policy.schema.leaves, [variable.single for variable in each]
    forbidden = policy.architecture.forbid
    notes = {
        "No feature changes a decision in this log, so all are given the same importance.": not driven,
        "Rules need single features, and cannot speak of an image or a long array. For rules about what one shows, "
        "train on a table of measurements from it.": not all(single),
        "The log does not name its features, so they are called by their place. A table's columns keep their names.": (
            any(variable.single and variable.place and not leaves[variable.leaf].features for variable in each)
        ),
        "A state that is only a number can be spoken of only by listing numbers. For rules that say more, train on "
        "the features that it stands for.": any(leaf.states is not None for leaf in leaves),
        f"The policy looks back over {policy.window} steps. A feature's importance is that of its whole history, but "
        "the groups and the rules see only the present step.": policy.window > 1,
        "The policy also acts on what its episode has earned, which the groups and the rules do not see. Their "
        "gains are in the mean.": bool(policy.tracker.needed),
        "A bc policy has no values, so a changed decision counts by how much less likely today's practice was to "
        "make it.": policy.readout.network.head is None,
        "Some actions are not always allowed. A rule is passed over where its action is not, and a feature gets no "
        "importance for what it allows.": restricted,
        f"The rules may never choose what the run forbids: {'; '.join(forbidden)}.": bool(forbidden),
    }
    return tuple(note for note, applies in notes.items() if applies)


def explained(policy: Policy, request: Request, rules: int) -> Explained:
    """The same estimator also evaluates the policy itself."""
    request = replace(request, held_out=request.held_out or request.data is None)
    request.environment_for([])  # Refuses reading options that have no log to read.
    (logged,), seed, estimator = request.episodes_for([policy]), request.schedule.seed, None
    run, gamma, limit = run_of(policy), request.discount([policy]), ""
    if any(variable.single for variable in variables(policy.schema)):
        estimator = request.estimator(logged, gamma)
        limit = Questions().about(run.plan, logged.data, gamma).limit
    found = explanation(policy, logged, estimator, rules=rules, seed=seed, limit=limit)
    own, spending = _estimated(estimator, logged.candidate, limit) if estimator else (None, None)
    facts = {"run": run.name, "evidence": logged.describe(), "trained_on": logged.candidate.trained_on}
    gains = {f"policy_{key}": own and own.to_json()[key] for key in ("gain", "gain_interval", "verdict")}
    text = f"Run: {run.name}\n\n{found.text(own, logged.describe(), spending)}"
    return Explained(facts | found.to_json() | gains | limit_json("policy", spending), text)


@with_keywords
def explain(
    policy: Policy | Location,
    data: Dataset | Source | None = None,
    *,
    rules: int = RULES,
    seed: int = 0,
    gamma: float | None = None,
    **options: Unpack[Serving],
) -> Explained:
    """Say what a policy or a run folder does, and to whom. Returns what ``offrl explain --json`` prints.

    Args:
        data: A log to explain it on: a dataset, a data frame, or its path or paths. By default, its own.
        rules: The most rules, with the last one, which takes all other rows.
        gamma: The discount of the estimates. By default, the run's.
        unfinished: Use a run folder even if its training has not ended.
        options: Also a risk, as for ``load_policy``, and the reading options for ``data``.
    """
    if isinstance(rules, bool) or not isinstance(rules, int | np.integer) or rules < 1:
        raise ConfigError(f"rules must be a whole number, at least 1. Got {rules!r}.")
    reading: dict[str, Any] = dict(options)
    policy = policy_of(policy, reading)
    return explained(policy, Request(data=data, reading=reading, schedule=Schedule(seed=seed), gamma=gamma), rules)
