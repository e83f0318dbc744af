"""The rules of ``--forbid``, as a mask that is worked out from the raw observation.

Each is compiled once into nested tensor operations, which serve training, Python and the exported graphs alike.
Every value in them is a float64, with NaN for a missing one, and a label is a number that stands for it.

A value that cannot be placed never escapes a rule: a comparison with it counts in whichever way forbids more.
"""

import ast
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from offrl.data.cells import Cells, folded, parse_number, spell
from offrl.data.expressions import OPERATORS, Evaluator, Expression, ticked
from offrl.data.lookup import column_features
from offrl.data.names import MissingFieldError, listing, typed
from offrl.data.schema import GAPS, Feature, Schema
from offrl.errors import ConfigError, DatasetError, Question
from offrl.replay.transitions import PolicyInput

EXACT = 2**17  # Up to here, float32 tells hundredths apart.


@dataclass(frozen=True)
class FeatureColumn:
    """A feature, and where an observation has it."""

    feature: Feature
    leaf: int
    place: int | None  # None if the leaf is one number.
    narrow: bool  # Whether it is taken at the precision of float32, as an exported graph is given it.

    def __call__(self, leaves: Sequence[Tensor]) -> Tensor:
        leaf = leaves[self.leaf]
        values = leaf if self.place is None else leaf[:, self.place]
        return (values.float() if self.narrow else values).double()[:, None]


@dataclass(frozen=True, eq=False)
class Term:
    """A function of other terms, of columns and of constants. Its value broadcasts to ``[B, A]``."""

    function: Callable[..., Tensor]
    parts: tuple[Any, ...]

    def __call__(self, leaves: Sequence[Tensor]) -> Tensor:
        return self.function(*(part(leaves) if isinstance(part, Term | FeatureColumn) else part for part in self.parts))


class Constraints:
    """It is false if there are no rules.

    Args:
        others: The log's other columns, so that a rule which names one can be told why it may not.

    Attributes:
        wide: The features that a rule needs in float64.
        edges: For each feature, the numbers that the rules compare it with.
        labels: For each category, the levels that the rules can match.
    """

    def __init__(self, schema: Schema, rules: Sequence[str], others: Iterable[str] = ()) -> None:
        self.rules, self._actions = tuple(rules), schema.actions.count
        compilers = [_Compiler(schema, rule, others) for rule in rules]
        self._terms = [compiler.truth(compiler.expression.tree) for compiler in compilers]
        self.columns = {name: column for compiler in compilers for name, column in compiler.features.items()}
        self.wide = {name for each in compilers for name, x in each.features.items() if not x.narrow}
        self.edges = {name: [x for each in compilers for x in each.edges[name]] for name in self.columns}
        self.labels = {name: [x for each in compilers for x in each.matches[name]] for name in self.columns}
        self._questions = [question for compiler in compilers if (question := compiler.question())]

    def ask_about_gaps(self) -> None:
        """Whether a rule holds where its feature is missing is for the user to say."""
        if self._questions:
            raise Question(self._questions[0])

    def __bool__(self) -> bool:
        return bool(self.rules)

    def broken(self, leaves: Sequence[Tensor]) -> Iterator[Tensor]:
        """For each rule, ``[B, A]``: true where it forbids. The leaves are ``[B, ...]``."""
        return (term(leaves).expand(leaves[0].shape[0], self._actions) for term in self._terms)

    def within(self, given: PolicyInput) -> Tensor | None:
        """``[B, A]``: what both the rules and the given mask allow at the present step. A row may allow nothing."""
        if not self.rules:
            return given.action_mask
        allowed = ~reduce(torch.logical_or, self.broken(given.present))
        return allowed if given.action_mask is None else allowed & given.action_mask

    def checked(self, given: PolicyInput, name: Callable[[int], str] = lambda _: "a row") -> Tensor | None:
        """``within``, or an error with the ``name`` of the first row that allows nothing."""
        mask = self.within(given)
        if not self.rules or mask is None or (some := mask.any(1)).all():
            return mask
        row = int((~some).nonzero()[0])
        leaves = [leaf[row : row + 1] for leaf in given.present]
        rules = [repr(rule) for rule, broken in zip(self.rules, self.broken(leaves), strict=True) if broken.any()]
        cells = [x.feature.decode(leaves[x.leaf].numpy().reshape(-1)[[x.place or 0]]) for x in self.columns.values()]
        facts = listing(f"{each.name} is {each.text()[0] or 'missing'}" for each in cells)
        masked = given.action_mask is not None and not given.action_mask[row].all()
        raise DatasetError(
            f"No action is allowed in {name(row)}{f', where {facts}' * bool(cells)}: all are ruled out by --forbid "
            f"{' and '.join(rules)}{', or by the action mask' * masked}. Leave such rows out, or train with rules that "
            "always allow one action."
        )


def with_empty_levels(schema: Schema, rules: Sequence[str]) -> Schema:
    """Each category that a rule names gets a level for an empty cell, which would else pass for an unseen label."""
    named = [x.feature for x in Constraints(schema, rules).columns.values()]
    lacking = [feature for feature in named if feature.levels and set(GAPS).isdisjoint(feature.levels)]
    leaves = [
        replace(leaf, features=tuple(replace(x, levels=(*x.levels, "")) if x in lacking else x for x in leaf.features))
        for leaf in schema.leaves
    ]
    return replace(schema, leaves=tuple(leaves))


class _Compiler(Evaluator):
    """One rule as a ``Term``, and what the rule says of each feature."""

    library = torch

    def __init__(self, schema: Schema, rule: str, others: Iterable[str]) -> None:
        self.actions, columns = schema.actions.by_column(), dict(_columns(schema))
        try:
            others = others if schema.feature_names else ()
            self.expression = Expression.parse(rule, dict.fromkeys([*self.actions, *columns, *others]))
        except MissingFieldError as error:
            hint = " The log names no features, so a vector's go by their place, and an image has none."
            raise ConfigError(f"{error}{hint * (not schema.feature_names)}") from None
        named = [name for name in self.expression.columns.values() if name not in self.actions]
        for name in (name for name in named if name not in columns):
            raise ConfigError(
                f"The rule {rule!r} names {name}, which is no feature, so the policy cannot know it when it decides. "
                f"List it in --field observation, or use one of {listing([*self.actions, *columns], 40)}."
            )
        if len(named) == len(self.expression.columns):
            raise ConfigError(f"The rule {rule!r} names no action. Add a condition on {' or '.join(self.actions)}.")
        nodes = list(ast.walk(self.expression.tree))
        constants = [parse_number(word) for node in nodes if (word := _literal(node))]
        self.narrow = all(columns[name].narrow for name in named) and not any(abs(x) >= EXACT for x in constants)
        self.features = {x: replace(columns[x], narrow=self.narrow or bool(columns[x].feature.levels)) for x in named}
        self.asked = {self.name(node.args[0]) for node in nodes if isinstance(node, ast.Call)}
        self.tests: list[tuple[ast.expr, bool]] = []  # Each comparison, and whether its being true forbids.
        self.edges: dict[str, list[float]] = defaultdict(list)
        self.matches: dict[str, list[str]] = defaultdict(list)
        self.numbers: dict[str, float] = {"": math.nan}  # What stands for each label, in any spelling.

    def apply(self, function: Callable[..., Any], *operands: Any) -> Term:
        return Term(function, operands)

    def constant(self, value: float) -> Tensor:
        return _constant(value)

    def as_number(self, truth: Term) -> Term:
        return Term(Tensor.double, (truth,))

    def nonzero(self, number: Any) -> Term:
        return Term(_unequal, (number, _constant(0)))

    def column(self, node: ast.Name, compared: bool) -> Any:
        if self.levels(node):
            self.refuse(node, f"uses {self.name(node)} as a number, but its labels are only equal or not")
        return self.features.get(self.name(node)) or _constant(self.actions[self.name(node)])

    def missing(self, node: ast.Name) -> Term:
        return Term(_is_missing, (self.label(node) if self.levels(node) else self.number(node),))

    def test(self, node: ast.expr, truth: Term, negated: bool) -> Any:
        """Where a value cannot be placed, it counts in whichever way forbids."""
        self.tests.append((node, not negated))
        if not (doubts := list(self.unplaced(node))):
            return truth
        doubt = self.joined(False, doubts)
        return self.joined(negated, (truth, Term(torch.logical_not, (doubt,)) if negated else doubt))

    def unplaced(self, node: ast.expr) -> Iterator[Term]:
        """Where a feature of the comparison is text that training never saw, or has a gap that training never had."""
        quoted = any(_literal(part) is not None for part in ast.walk(node))
        for name, column in ((x, self.features[x]) for x in self.names_in(node) if x in self.features):
            feature = column.feature
            if feature.kind == "text" and quoted:  # It may be one more spelling of the rule's label.
                yield Term(torch.ge, (column, _constant(len(feature.levels))))
            if name not in self.asked and not _has_gaps(feature):
                yield Term(_is_missing, (self.labelled(name) if feature.levels else column,))

    def question(self) -> str:
        """About the features with gaps of which the rule says nothing. It is empty if there are none."""
        gaps = [name for name, x in self.features.items() if _has_gaps(x.feature) and name not in self.asked]
        if not gaps:
            return ""
        forbidding, allowing = (typed(self.settled(gaps, forbid)) for forbid in (True, False))
        return (
            f"Does the rule {self.expression.text!r} hold where {' or '.join(gaps)} is missing? The log has such rows."
            f"\nTo forbid there too, give: --forbid {forbidding}"
            f"\nTo allow there, give: --forbid {allowing}"
        )

    def settled(self, gaps: Sequence[str], forbid: bool) -> str:
        """The rule's text, with each comparison saying what it is where those features are missing."""
        text, tests = self.expression.text.encode(), dict(self.tests)
        inner = {part for node in tests for part in ast.walk(node) if part is not node}
        for node in sorted(tests.keys() - inner, key=lambda node: -node.col_offset):
            joint = "or" if tests[node] == forbid else "and not"
            if said := "".join(f" {joint} missing({ticked(x)})" for x in self.names_in(node) if x in gaps):
                start, end = node.col_offset, node.end_col_offset
                text = text[:start] + b"(" + text[start:end] + f"{said})".encode() + text[end:]
        return text.decode()

    def names_in(self, node: ast.expr) -> list[str]:
        return list(dict.fromkeys(self.name(part) for part in ast.walk(node) if isinstance(part, ast.Name)))

    def compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Term:
        function = _unequal if isinstance(op, ast.NotEq) else OPERATORS[type(op)]
        if isinstance(op, ast.Eq | ast.NotEq):
            for column, other in ((left, right), (right, left)):
                if (word := _literal(other)) is not None and (self.levels(column) or self.name(column) in self.actions):
                    return Term(function, self.matched(column, other, word))
            if all(isinstance(x, ast.Name) for x in (left, right)) and (self.levels(left) or self.levels(right)):
                for name, other in ((self.name(left), right), (self.name(right), left)):
                    self.matches[name] += self.levels(other) if self.name(other) in self.actions else ()
                return Term(function, (self.label(left), self.label(right)))
        sides = self.quantity(left, right), self.quantity(right, left)
        for name, side in ((self.name(right), sides[0]), (self.name(left), sides[1])):
            self.edges[name] += side.tolist() if isinstance(side, Tensor) else []
        return Term(function, tuple(Term(_rounded, (side, self.narrow)) for side in sides))

    def quantity(self, node: ast.expr, other: ast.expr) -> Any:
        """Beside a feature, quoted text may be a number, a flag or a date, as in that feature's own cells."""
        word, column = _literal(node), self.features.get(self.name(other))
        fixed = not any(isinstance(part, ast.Name) for part in ast.walk(node))
        # Without quotes, 2024-10-11 is a subtraction. With them, 01/02/2024 may still be either of two days.
        if column and column.feature.kind == "time" and fixed and not re.match(r"'\s*\d{4}\D", ast.unparse(node)):
            self.refuse(node, f"needs a date for {self.name(other)}, in quotes and year first, such as '2024-01-31'")
        if word is None or not isinstance(getattr(node, "value", None), str) or not column or column.feature.levels:
            return self.number(node)
        cells = Cells.of_word(word)
        readable = not cells.text_rows.any() or (column.feature.kind == "time" and cells.times is not None)
        if not readable or np.isnan(value := replace(column.feature, format="").encode(cells)).any():
            self.refuse(node, f"compares {self.name(other)}, which holds {column.feature.kind}s, with text")
        return _constant(value)

    def matched(self, node: ast.expr, literal: ast.expr, word: str) -> tuple[Any, Any]:
        """A column of labels and one of them. Any other word is refused, since a typo would forbid nothing."""
        name = self.name(node)
        if column := self.features.get(name):
            levels = column.feature.levels
            code = int(column.feature.encode(Cells.of_word(word))[0])
            if code < len(levels) and levels[code]:
                self.matches[name].append(levels[code])
                codes = [place if level else math.nan for place, level in enumerate((*levels, "(other)"))]
                return Term(_looked_up, (column, _constant(codes))), _constant(code)
        else:
            levels = tuple(Cells.of(name, self.actions[name]).text())
            if word and folded(word) in map(folded, levels):
                return self.label(node), self.labels([word])
        raise ConfigError(self.expression.unknown_label(literal, name, word, levels))

    def label(self, node: ast.expr) -> Any:
        name = self.name(node)
        if name in self.actions:
            return self.labels(Cells.of(name, self.actions[name]).text())
        if not self.levels(node):
            self.refuse(node, f"compares {name}, which holds numbers, with labels")
        return self.labelled(name)

    def labelled(self, name: str) -> Term:
        column = self.features[name]
        return Term(_looked_up, (column, self.labels([*column.feature.levels, f"(any other {name})"])))

    def labels(self, words: Iterable[str]) -> Tensor:
        return _constant([self.numbers.setdefault(folded(word), len(self.numbers)) for word in words])

    def name(self, node: ast.expr) -> str:
        return self.expression.columns[node.id] if isinstance(node, ast.Name) else ""

    def levels(self, node: ast.expr) -> tuple[Any, ...]:
        """Empty, unless it is a column of labels."""
        if column := self.features.get(name := self.name(node)):
            return column.feature.levels
        return tuple(self.actions[name]) if name and self.actions[name].dtype == object else ()

    def refuse(self, node: ast.expr, problem: str) -> NoReturn:
        raise ConfigError(f"The rule {self.expression.text!r} {problem}, at character {self.expression.place(node)}.")


def _columns(schema: Schema) -> Iterator[tuple[str, FeatureColumn]]:
    for index, leaf in enumerate(schema.leaves):
        for place, feature in enumerate(column_features(leaf)):
            ends = (leaf.encodings[place].low, leaf.encodings[place].high) if leaf.encodings else ()
            narrow = leaf.dtype in ("float32", "float16") and not any(abs(end) >= EXACT for end in ends)
            narrow |= bool(feature.levels)
            yield feature.name, FeatureColumn(feature, index, place if leaf.shape else None, narrow)


def _has_gaps(feature: Feature) -> bool:
    """In the log, where an empty level sorts first. One that ``with_empty_levels`` added is last."""
    return feature.missing or feature.levels[:1] == ("",)


def _literal(node: ast.AST) -> str | None:
    match node:
        case ast.Constant(value=value):
            return value.strip() if isinstance(value, str) else spell(value)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return spell(-value)
    return None


def _constant(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.float64, ndmin=1))


def _unequal(first: Tensor, second: Tensor) -> Tensor:
    """Unlike ``!=``, it is false beside a missing value."""
    return (first < second) | (first > second)


def _is_missing(values: Tensor) -> Tensor:
    return values.float().isnan()


def _looked_up(codes: Tensor, table: Tensor) -> Tensor:
    return table.index_select(0, codes[:, 0].long().clamp(0, len(table) - 1))[:, None]


def _rounded(values: Tensor, narrow: bool) -> Tensor:
    """To float32, so that a stored 1.1 is not above the 1.1 in a rule. Large numbers keep their digits."""
    rounded = values.float().double()
    return rounded if narrow else torch.where(values.abs() < EXACT, rounded, values)
