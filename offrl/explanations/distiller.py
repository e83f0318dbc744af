"""A policy's rules, and a way to evaluate them that their fitting cannot bias."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offrl.data.store import Flags, Indices, Store
from offrl.evaluation.logs import Logged
from offrl.explanations.bins import binned
from offrl.explanations.regrets import allowed_at, regrets_at
from offrl.explanations.rule_search import fit_rules
from offrl.explanations.rules import Clause, Columns, follow
from offrl.explanations.variables import Variable
from offrl.ope.candidates import Candidate, Choices
from offrl.ope.rows import LogRows
from offrl.policy.policy import Policy

FITTED_ROWS = 10_000


class Distiller:
    """Fits at most ``most`` clauses to any model, all at the same random steps of the store."""

    def __init__(self, store: Store, variables: Sequence[Variable], most: int, rng: np.random.Generator) -> None:
        self.store, self.variables, self.most = store, variables, most
        self.at = rng.permutation(len(store.actions))[:FITTED_ROWS]
        rows = store.rows[self.at]
        self.bins = [binned(variable.feature, variable.values(store, rows)) for variable in variables]

    def clauses(self, model: Policy, allowed: Flags) -> list[Clause]:
        """The last keeps only the fallbacks that are needed, by what is ``allowed`` at each of the store's steps."""
        regrets = regrets_at(model, self.store, self.at)
        *clauses, last = fitted = fit_rules(self.bins, regrets.losses, regrets.allowed, self.most)
        chosen, deciders = self.follow(fitted, self.store, allowed)
        needed = np.unique(chosen[deciders == len(clauses)])
        return [*clauses, Clause((), tuple(x for x in last.actions if x in needed) or last.actions[:1])]

    def follow(self, clauses: Sequence[Clause], store: Store, allowed: Flags) -> tuple[Indices, Indices]:
        """The action and the deciding clause at each step of any store of the same log."""
        used, rows = {x.feature.name for clause in clauses for x in clause.conditions}, store.rows
        columns: Columns = {x.feature.name: x.values(store, rows) for x in self.variables if x.feature.name in used}
        return follow(clauses, columns, allowed)

    def candidate(self, clauses: Sequence[Clause], policy: Policy, logged: Logged, allowed: Flags) -> Candidate:
        """Rules see no reward, but they copy a model that did, luck and all. So they are cross-fitted as it is.

        An episode that it learnt from gets the rules of the fold model that did not. ``clauses`` are what is served.
        """
        folds = [(self.clauses(model, allowed), first_rows) for model, first_rows in logged.models]

        def choose(log: LogRows) -> Choices:
            store, sure = log.store, np.eye(policy.num_actions, dtype=np.float32)
            allowed = allowed_at(policy, store, np.arange(log.acted))
            served = chosen = self.follow(clauses, store, allowed)[0]
            for own, first_rows in folds:
                unseen = np.isin(store.first_rows, first_rows)[store.episodes]
                chosen = np.where(unseen, self.follow(own, store, allowed)[0], chosen)
            return Choices(sure[chosen], sure[served] if (chosen != served).any() else None, None, len(folds))

        return replace(logged.candidate, choose=choose)
