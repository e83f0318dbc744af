"""Fitting a short list of rules that loses as little value as it can.

Where should one action replace what the list does now? That is a classification, in which each row weighs what it
would gain or lose. scikit-learn's trees solve it, and each of their nodes proposes a rule. The one that gains most
joins the list, at its best place. Then each rule in turn is taken out and sought again, among the others.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from offrl.data.store import Flags, Indices, Matrix
from offrl.explanations.bins import Bins
from offrl.explanations.conditions import Condition
from offrl.explanations.rules import Clause

DEPTH = 3  # The most comparisons in a rule.
PRICE = 0.002  # A condition must win back this share of what the best single action loses to the policy.
ACTIONS = 3  # Those with the most to gain get a tree at each turn.
NAMED = 100  # Of more actions, a rule may name only so many.
FEATURES = 12  # Of more, a deeper tree picks so many.
TREE_ROWS = 1_000  # Enough to propose rules, which all the rows then choose among.
PASSES = 2


class Split(NamedTuple):
    feature: int
    bins: frozenset[int]  # Those that pass.


class Draft(NamedTuple):
    splits: tuple[Split, ...]
    action: int


def fit_rules(features: Sequence[Bins], regrets: Matrix, allowed: Flags, most: int) -> list[Clause]:
    """At most ``most`` clauses, from what each of the ``[N, A]`` actions loses, and which are allowed.

    The last clause has no condition, and ranks every action.
    """
    named = _promising(regrets, allowed)
    search = _Search(_relevant(features, regrets[:, named]), regrets[:, named], allowed[:, named])
    drafts = list[Draft]()
    for _ in range(PASSES):
        while len(drafts) < most - 1 and len(longer := search.extended(drafts)) > len(drafts):
            drafts = longer
        for old in list(drafts):
            other = search.extended([draft for draft in drafts if draft is not old], old)
            drafts = min(other, drafts, key=search.cost)
    deciders = search.deciders(drafts)
    clauses = [
        Clause(search.conditions(x.splits), (int(named[x.action]),)) for at, x in enumerate(drafts) if at in deciders
    ]
    return [*clauses, Clause((), tuple(_ranking(regrets, allowed, deciders == len(drafts)).tolist()))]


def _ranking(regrets: Matrix, allowed: Flags, rows: Flags) -> Indices:
    """The actions, from the one that loses least in those of the rows that allow it."""
    counts = allowed[rows].sum(0)
    losses = regrets[rows].sum(0) / np.maximum(counts, 1)
    return np.lexsort([losses, counts == 0])


def _promising(regrets: Matrix, allowed: Flags) -> Indices:
    """The best single action, and those that would gain most over it where they do gain."""
    ranking = _ranking(regrets, allowed, np.ones(len(regrets), np.bool_))
    losses = np.take_along_axis(regrets, ranking[allowed[:, ranking].argmax(1), None], 1)
    promise = (allowed * np.maximum(losses - regrets, 0)).sum(0)
    promise[ranking[0]] = np.inf
    return np.sort(np.argsort(-promise, kind="stable")[:NAMED])


def _relevant(features: Sequence[Bins], regrets: Matrix) -> list[Bins]:
    varied = [bins for bins in features if np.ptp(bins.codes)]
    if len(varied) <= FEATURES:
        return varied
    # The action that varies most lines up a category's labels.
    gains = regrets[:, regrets.var(0).argmax()]
    ranks = np.stack([np.argsort(bins.orders(gains)[0])[bins.codes] for bins in varied], 1, dtype=np.float32)
    tree = DecisionTreeRegressor(max_leaf_nodes=64, random_state=0).fit(ranks, regrets)
    return [varied[place] for place in np.sort(np.argsort(-tree.feature_importances_, kind="stable")[:FEATURES])]


class _Search:
    def __init__(self, features: Sequence[Bins], regrets: Matrix, allowed: Flags) -> None:
        self.features, self.regrets, self.allowed = features, regrets, allowed
        self.passing: dict[Split, Flags] = {}
        self.price = PRICE * float(self._losses([], self.deciders([])).sum())

    def extended(self, drafts: list[Draft], old: Draft | None = None) -> list[Draft]:
        """With the one more rule that gains most, if any is worth its price. It may be a variant of the ``old`` one."""
        deciders = self.deciders(drafts)
        gains = self.allowed * (self._losses(drafts, deciders)[:, None] - self.regrets)
        # A rule may be an exception to all the others, or take only what they leave.
        scopes = [gains, gains * (deciders == len(drafts))[:, None]][: 1 + bool(drafts)]
        promise = np.concatenate([np.maximum(scope, 0).sum(0) for scope in scopes])
        likely = [x for x in np.argsort(-promise, kind="stable")[:ACTIONS] if promise[x] > self.price]
        proposed = [path for x in likely for path in self._paths(np.concatenate(scopes, 1)[:, x])]
        proposed += [path[:at] + path[at + 1 :] for path in proposed for at in range(len(path))]
        if old:
            proposed += self._variants(old.splits, gains[:, old.action])
        if not (paths := [path for path in dict.fromkeys(proposed) if path and self._cover(path).any()]):
            return drafts
        covers = np.stack([self._cover(path) for path in paths], 1)
        # At each place, a rule takes rows only from the rules after it. The latest of equally good places wins.
        taken = [covers[deciders == at].T.astype(np.float32) @ gains[deciders == at] for at in range(len(drafts) + 1)]
        sizes = np.array([self._size(path) for path in paths])
        worth = np.cumsum(taken[::-1], 0) - self.price * sizes[:, None]
        back, path, action = map(int, np.unravel_index(worth.argmax(), worth.shape))
        place, best = len(drafts) - back, Draft(paths[path], action)
        return [*drafts[:place], best, *drafts[place:]] if worth.max() > 0 else drafts

    def cost(self, drafts: Sequence[Draft]) -> float:
        size = sum(self._size(draft.splits) for draft in drafts)
        return float(self._losses(drafts, self.deciders(drafts)).sum(dtype=np.float64)) + self.price * size

    def deciders(self, drafts: Sequence[Draft]) -> Indices:
        """``[N]`` the rule that decides each row, or one past the last."""
        applies = [self._cover(draft.splits) & self.allowed[:, draft.action] for draft in drafts]
        return np.asarray(np.stack([*applies, np.ones(len(self.regrets), bool)], 1).argmax(1))

    def conditions(self, splits: Iterable[Split]) -> tuple[Condition, ...]:
        """One for each feature."""
        merged: dict[int, frozenset[int]] = {}
        for feature, bins in splits:
            merged[feature] = merged.get(feature, bins) & bins
        return tuple(self.features[feature].condition(bins) for feature, bins in sorted(merged.items()))

    def _size(self, splits: Iterable[Split]) -> float:
        return sum(condition.size for condition in self.conditions(splits))

    def _losses(self, drafts: Sequence[Draft], deciders: Indices) -> Matrix:
        """``[N]``."""
        left = deciders == len(drafts)
        ranking = _ranking(self.regrets, self.allowed, left)
        chosen = np.array([*(draft.action for draft in drafts), 0])[deciders]
        chosen[left] = ranking[self.allowed[left][:, ranking].argmax(1)]
        return np.take_along_axis(self.regrets, chosen[:, None], 1)[:, 0]

    def _cover(self, splits: Iterable[Split]) -> Flags:
        cover = np.ones(len(self.regrets), bool)
        for split in splits:
            if split not in self.passing:
                self.passing[split] = np.isin(self.features[split.feature].codes, list(split.bins), kind="table")
            cover &= self.passing[split]
        return cover

    def _paths(self, gains: Matrix) -> list[tuple[Split, ...]]:
        """The way to each node of a tree that tells the rows which gain from those which lose."""
        orders = [(number, order) for number, bins in enumerate(self.features) for order in bins.orders(gains)]
        if not orders:
            return []
        # Drawn by their weights, so that a few rows with much at stake are not missed.
        weights = np.abs(gains).cumsum(dtype=np.float64)
        rows = np.searchsorted(weights, (np.arange(TREE_ROWS) + 0.5) / TREE_ROWS * weights[-1])
        ranks = np.stack([np.argsort(order)[self.features[x].codes[rows]] for x, order in orders], 1, dtype=np.float32)
        model = DecisionTreeClassifier(max_depth=DEPTH, random_state=0)
        tree, paths = model.fit(ranks, gains[rows] > 0).tree_, dict[int, tuple[Split, ...]]()
        for node in np.flatnonzero(tree.children_left >= 0).tolist():  # A parent comes before its children.
            feature, order = orders[tree.feature[node]]
            sides = _sides(feature, order, int(tree.threshold[node]) + 1)
            for child, side in zip((tree.children_left[node], tree.children_right[node]), sides, strict=True):
                paths[child] = (*paths.get(node, ()), side)
        return list(paths.values())

    def _variants(self, splits: tuple[Split, ...], gains: Matrix) -> Iterator[tuple[Split, ...]]:
        """With one split dropped or moved. A tree's threshold is the purest, which need not gain the most."""
        yield splits
        for at, (feature, _) in enumerate(splits):
            yield (others := splits[:at] + splits[at + 1 :])
            for order in self.features[feature].orders(gains * self._cover(others)):
                yield from ((*others, side) for cut in range(1, len(order)) for side in _sides(feature, order, cut))


def _sides(feature: int, order: Indices, cut: int) -> tuple[Split, Split]:
    return Split(feature, frozenset(order[:cut].tolist())), Split(feature, frozenset(order[cut:].tolist()))
