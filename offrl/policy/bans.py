"""The rules of ``--forbid``, as a mask that is worked out from the raw observation.

Each is compiled once into nested tensor operations, which serve training, Python and the exported graphs alike.
Every value in them is a float64, with NaN for a missing one, and a label is a number that stands for it.
"""

import ast
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from offrl.cells import Cells, folded, parse_number, spell
from offrl.data.lookup import column_features
from offrl.errors import ConfigError, DatasetError
from offrl.expressions import OPERATORS, Expression, suggestion
from offrl.names import MissingFieldError, listing
from offrl.replay.transitions import PolicyInput
from offrl.schema import GAPS, Feature, Schema

WHOLE = 2**24  # Up to here, float32 holds every whole number.


@dataclass(frozen=True)
class Column:
    """A feature, and where an observation has it."""

    feature: Feature
    leaf: int
    place: int | None  # None if the leaf is one number.
    narrow: bool  # Whether it is kept in float32, or less.

    def __call__(self, leaves: Sequence[Tensor]) -> Tensor:
        leaf = leaves[self.leaf]
        return (leaf if self.place is None else leaf[:, self.place]).double()[:, None]


@dataclass(frozen=True, eq=False)
class Term:
    """A function of other terms, of columns and of constants. Its value broadcasts to ``[B, A]``."""

    function: Callable[..., Tensor]
    parts: tuple[Any, ...]

    def __call__(self, leaves: Sequence[Tensor]) -> Tensor:
        return self.function(*(part(leaves) if isinstance(part, Term | Column) else part for part in self.parts))


class Bans:
    """It is false if there are no rules.

    Args:
        others: The log's other columns, so that a rule which names one can be told why it may not.
    """

    def __init__(self, schema: Schema, rules: Sequence[str], others: Iterable[str] = ()) -> None:
        self.rules, self._actions = tuple(rules), schema.actions.count
        compilers = [_Compiler(schema, rule, others) for rule in rules]
        self._terms = [compiler.truth(compiler.expression.tree) for compiler in compilers]
        self.columns = {name: column for compiler in compilers for name, column in compiler.features.items()}

    def __bool__(self) -> bool:
        return bool(self.rules)

    def broken(self, leaves: Sequence[Tensor]) -> Iterator[Tensor]:
        """For each rule, ``[B, A]``: true where it forbids. The leaves are ``[B, ...]``."""
        return (term(leaves).expand(leaves[0].shape[0], self._actions) for term in self._terms)

    def within(self, given: PolicyInput) -> Tensor | None:
        """``[B, A]``: what both the rules and the given mask allow at the present step. A row may allow nothing."""
        if not self.rules:
            return given.action_mask
        allowed = ~reduce(torch.logical_or, self.broken(_present(given)))
        return allowed if given.action_mask is None else allowed & given.action_mask

    def checked(self, given: PolicyInput, name: Callable[[int], str] = lambda _: "a row") -> Tensor | None:
        """``within``, or an error with the ``name`` of the first row that allows nothing."""
        mask = self.within(given)
        if not self.rules or mask is None or (some := mask.any(1)).all():
            return mask
        row = int((~some).nonzero()[0])
        leaves = [leaf[row : row + 1] for leaf in _present(given)]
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
    named = [x.feature for x in Bans(schema, rules).columns.values()]
    lacking = [feature for feature in named if feature.levels and set(GAPS).isdisjoint(feature.levels)]
    leaves = [
        replace(leaf, features=tuple(replace(x, levels=(*x.levels, "")) if x in lacking else x for x in leaf.features))
        for leaf in schema.leaves
    ]
    return replace(schema, leaves=tuple(leaves))


class _Compiler:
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
        self.features = {name: columns[name] for name in named}
        self.narrow = all(column.narrow for column in self.features.values())
        self.numbers: dict[str, float] = {"": math.nan}  # What stands for each label, in any spelling.

    def truth(self, node: ast.expr) -> Term:
        match node:
            case ast.BoolOp(op=op, values=parts):
                return _joined(isinstance(op, ast.And), map(self.truth, parts))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return Term(torch.logical_not, (self.truth(operand),))
            case ast.Call(args=[name]):
                return Term(_is_missing, (self.label(name) if self.levels(name) else self.number(name),))
            case ast.Compare(left=left, ops=ops, comparators=others):
                return _joined(True, map(self.compare, (left, *others), ops, others))
        return Term(_unequal, (self.number(node), _constant(0)))

    def number(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=str()):
                self.refuse(node, "uses text as a number")
            case ast.Constant(value=int() | float() as value):
                return _constant(value)
            case ast.Name() if self.levels(node):
                self.refuse(node, f"uses {self.name(node)} as a number, but its labels are only equal or not")
            case ast.Name():
                return self.features.get(self.name(node)) or _constant(self.actions[self.name(node)])
            case ast.BinOp(left=left, op=op, right=right):
                return Term(OPERATORS[type(op)], (self.number(left), self.number(right)))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return Term(torch.neg, (self.number(operand),))
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self.number(operand)
        return Term(_as_number, (self.truth(node),))

    def compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Term:
        if isinstance(op, ast.In | ast.NotIn):
            items = right.elts if isinstance(right, ast.Tuple | ast.List) else [right]
            every = isinstance(op, ast.NotIn)
            return _joined(every, (self.compare(left, ast.NotEq() if every else ast.Eq(), item) for item in items))
        function = _unequal if isinstance(op, ast.NotEq) else OPERATORS[type(op)]
        if isinstance(op, ast.Eq | ast.NotEq):
            for column, other in ((left, right), (right, left)):
                if (word := _literal(other)) is not None and (self.levels(column) or self.name(column) in self.actions):
                    return Term(function, self.matched(column, other, word))
            if all(isinstance(x, ast.Name) for x in (left, right)) and (self.levels(left) or self.levels(right)):
                return Term(function, (self.label(left), self.label(right)))
        sides = self.quantity(left, right), self.quantity(right, left)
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
        cells = _cell(word)
        readable = not cells.text_rows.any() or (column.feature.kind == "time" and cells.times is not None)
        if not readable or np.isnan(value := column.feature.encode(cells)).any():
            self.refuse(node, f"compares {self.name(other)}, which holds {column.feature.kind}s, with text")
        return _constant(value)

    def matched(self, node: ast.expr, literal: ast.expr, word: str) -> tuple[Any, Any]:
        """A column of labels and one of them. Any other word is refused, since a typo would forbid nothing."""
        name = self.name(node)
        if column := self.features.get(name):
            levels = column.feature.levels
            code = int(column.feature.encode(_cell(word))[0])
            if code < len(levels) and levels[code]:
                codes = [place if level else math.nan for place, level in enumerate((*levels, "(other)"))]
                return Term(_looked_up, (column, _constant(codes))), _constant(code)
        else:
            levels = tuple(Cells.of(name, self.actions[name]).text())
            if word and folded(word) in map(folded, levels):
                return self.label(node), self.labels([word])
        known = [level for level in dict.fromkeys(levels) if level]
        nearest = suggestion(word, filter(lambda level: math.isnan(parse_number(level)), known))
        advice = f"For an empty cell, write missing({name}). " if word in GAPS else nearest
        raise ConfigError(
            f"In {self.expression.text!r}, at character {self.expression.place(literal)}, {name} is never {word!r}. "
            f"{advice}It is one of {listing(known, 40)}."
        )

    def label(self, node: ast.expr) -> Any:
        name = self.name(node)
        if name in self.actions:
            return self.labels(Cells.of(name, self.actions[name]).text())
        if not (levels := self.levels(node)):
            self.refuse(node, f"compares {name}, which holds numbers, with labels")
        return Term(_looked_up, (self.features[name], self.labels([*levels, f"(any other {name})"])))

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


def _columns(schema: Schema) -> Iterator[tuple[str, Column]]:
    for index, leaf in enumerate(schema.leaves):
        for place, feature in enumerate(column_features(leaf)):
            narrow = leaf.dtype in ("float32", "float16")
            yield feature.name, Column(feature, index, place if leaf.shape else None, narrow)


def _present(given: PolicyInput) -> Sequence[Tensor]:
    return given.observation if given.padding_mask is None else [leaf[:, -1] for leaf in given.observation]


def _literal(node: ast.expr) -> str | None:
    match node:
        case ast.Constant(value=value):
            return value.strip() if isinstance(value, str) else spell(value)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return spell(-value)
    return None


def _cell(word: str) -> Cells:
    return Cells("", np.zeros(1, np.int32), (word,))


def _constant(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.float64, ndmin=1))


def _joined(every: bool, terms: Iterable[Term]) -> Term:
    return Term(_reduced, (torch.logical_and if every else torch.logical_or, *terms))


def _reduced(function: Callable[[Tensor, Tensor], Tensor], *values: Tensor) -> Tensor:
    return reduce(function, values)


def _unequal(first: Tensor, second: Tensor) -> Tensor:
    """Unlike ``!=``, it is false beside a missing value."""
    return (first < second) | (first > second)


def _is_missing(values: Tensor) -> Tensor:
    return values.float().isnan()


def _as_number(truth: Tensor) -> Tensor:
    return truth.double()


def _looked_up(codes: Tensor, table: Tensor) -> Tensor:
    return table.index_select(0, codes[:, 0].long().clamp(0, len(table) - 1))[:, None]


def _rounded(values: Tensor, narrow: bool) -> Tensor:
    """To float32, so that a stored 1.1 is not above the 1.1 in a rule. Large numbers, such as times, stay whole."""
    rounded = values.float().double()
    return rounded if narrow else torch.where(values.abs() < WHOLE, rounded, values)
