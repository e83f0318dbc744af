"""Expressions over a table's columns, written as in ``DataFrame.query``.

Python's parser reads them, and the few kinds of node that are allowed are worked out here. None is run as code.
``Evaluator`` walks the tree, with NumPy here and with tensors in ``policy/constraints.py``.
"""

import ast
import math
import operator
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial, reduce
from keyword import iskeyword
from typing import Any, NoReturn

import numpy as np

from offrl.data.cells import Array, Cells, folded, parse_number
from offrl.data.dates import day_comes_first
from offrl.data.names import COMPUTED_ROLES, MissingFieldError, listing, match_names, plain
from offrl.data.schema import GAPS
from offrl.errors import ConfigError

MAX_LENGTH, MAX_DEPTH = 2_000, 100
LANGUAGE = "column names, numbers, quoted text, + - * /, comparisons, in (...), and, or, not, and missing(column)"

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ALLOWED = (*OPERATORS, ast.UAdd, ast.USub, ast.Not, ast.And, ast.Or)
_COMPUTES = re.compile(r"""[-+*/<>=!(`'"&|~%^]|\b(not|and|or|in)\s|^[\d.]+$""")
_NAMES = re.compile(r"[\w*]([^-+<>=!&|~^]|(?<=\w)-(?=\w))*")
_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`([^`]*)`""")


@dataclass(frozen=True, eq=False)
class Expression:
    text: str
    tree: ast.expr
    columns: Mapping[str, str]  # From each name in the tree to its column.
    summed: tuple[str, ...]  # The columns whose numbers go into the result, unless missing() asks about them.
    compared: tuple[str, ...]  # The others that it does not ask about.

    @classmethod
    def parse(cls, text: str, names: Iterable[str]) -> "Expression":
        """``names`` are the table's columns. The exact name wins, and otherwise any one spelling of it."""
        if len(text) > MAX_LENGTH:
            raise ConfigError(f"An expression has {len(text):,} characters, and the limit is {MAX_LENGTH:,}.")
        hid: dict[int, str] = {}

        def hidden(match: re.Match[str]) -> str:
            """A name in backticks becomes a plain one of as many bytes, so that places in the text hold."""
            if match[1] is None:
                return match[0]
            hid[len(text[: match.start()].encode())] = match[1]
            return "_" * len(match[0].encode())

        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(_QUOTED.sub(hidden, text).replace("\n", " "), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            _refuse(text, (getattr(error, "offset", None) or len(text) + 1) - 1, "cannot be read")
        _check(text, tree, 0)
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            call.func = ast.Constant("missing")
        known, columns = list(names), {}
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.Name)):
            node.id = hid.get(node.col_offset, node.id)
            columns[node.id] = _column(text, node, known)
        asked = {name for node in ast.walk(tree) if isinstance(node, ast.Call) for name in _summed(node.args[0])}
        summed = tuple(dict.fromkeys(columns[x] for x in _summed(tree) if x not in asked))
        compared = {column: None for x, column in columns.items() if x not in asked and column not in summed}
        return cls(text, tree, columns, summed, tuple(compared))

    def with_zeros(self, names: Collection[str]) -> str:
        """Its text, saying of those columns that an empty cell is 0."""
        text, nodes = self.text, [node for node in ast.walk(self.tree) if isinstance(node, ast.Name)]
        for node in sorted(nodes, key=lambda node: -node.col_offset):
            if self.columns[node.id] in names:
                start, end = (len(self.text.encode()[:x].decode()) for x in (node.col_offset, node.end_col_offset))
                filled = f"{text[start:end]} * (not missing({text[start:end]}))"
                text = text[:start] + (filled if node is self.tree else f"({filled})") + text[end:]
        return text

    def place(self, node: ast.expr) -> int:
        """The character at which a part of the tree starts, from 1."""
        return _place(self.text, node) + 1

    def unknown_label(self, literal: ast.expr, column: str, word: str, labels: Iterable[str]) -> str:
        """What to say where ``column`` is compared with a word that is none of its ``labels``."""
        known = [label for label in dict.fromkeys(labels) if label]
        nearest = _suggestion(word, (label for label in known if math.isnan(parse_number(label))))
        advice = f"For an empty cell, write missing({column}). " if word in GAPS else nearest
        return (
            f"In {self.text!r}, at character {self.place(literal)}, {column} is never {word!r}. "
            f"{advice}It is one of {listing(known, 40)}."
        )

    def evaluate(self, get: Callable[[str], Cells], unknown: list[str] | None = None) -> Array:
        """One number a row. An empty cell counts as 0 in a sum, and a comparison with one is false.

        A label that its column never holds matches no row, and adds its ``unknown_label`` to ``unknown``.
        """
        columns = {name: get(column) for name, column in self.columns.items()}
        evaluator = _CellEvaluator(self, columns, [] if unknown is None else unknown)
        with np.errstate(all="ignore"):  # The caller checks the result, and knows the rows.
            result = np.asarray(evaluator.number(self.tree))
        return np.broadcast_to(result, len(next(iter(columns.values())))) if columns else result


def expressions_in(field: Mapping[str, str], names: Collection[str]) -> dict[str, Expression]:
    """By role, the values of ``--field`` that are expressions. A column with that exact name wins."""
    found = {}
    for role in COMPUTED_ROLES:
        if (text := field.get(role)) and text not in names and _COMPUTES.search(text):
            try:
                found[role] = Expression.parse(text, names)
            except (ConfigError, MissingFieldError):
                if not (_NAMES.fullmatch(text) and match_names(names, text)):  # Such as "Net profit (USD)" or "p_*".
                    raise
    return found


class Evaluator(ABC):
    """The walk of an expression's tree. A back end says what its columns, constants and comparisons are."""

    library: Any  # NumPy or torch, whose logical functions have the same names.

    def number(self, node: ast.expr, compared: bool = False) -> Any:
        """The node as float64. It is ``compared`` if it is, or is a part of, one side of a comparison."""
        match node:
            case ast.Constant(value=int() | float() as value):
                return self.constant(value)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
                return self.constant(-float(value))
            case ast.Constant():
                self.refuse(node, "uses text as a number")
            case ast.Name():
                return self.column(node, compared)
            case ast.BinOp(left=left, op=op, right=right):
                return self.apply(OPERATORS[type(op)], self.number(left, compared), self.number(right, compared))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self.apply(operator.neg, self.number(operand, compared))
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self.number(operand, compared)
        return self.as_number(self.truth(node))

    def truth(self, node: ast.expr, negated: bool = False) -> Any:
        """The node as booleans. It is ``negated`` if it lies under an odd number of ``not``."""
        match node:
            case ast.BoolOp(op=op, values=parts):
                return self.joined(isinstance(op, ast.And), (self.truth(part, negated) for part in parts))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self.apply(self.library.logical_not, self.truth(operand, not negated))
            case ast.Call(args=[ast.Name() as name]):
                return self.missing(name)
            case ast.Compare(left=left, ops=ops, comparators=others):
                return self.test(node, self.joined(True, map(self._link, (left, *others), ops, others)), negated)
        return self.test(node, self.nonzero(self.number(node)), negated)

    def joined(self, every: bool, truths: Iterable[Any]) -> Any:
        """Whether ``every`` one holds, or else whether any does."""
        return reduce(partial(self.apply, self.library.logical_and if every else self.library.logical_or), truths)

    def _link(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Any:
        if not isinstance(op, ast.In | ast.NotIn):
            return self.compare(left, op, right)
        items = right.elts if isinstance(right, ast.Tuple | ast.List) else [right]
        every = isinstance(op, ast.NotIn)
        return self.joined(every, (self.compare(left, ast.NotEq() if every else ast.Eq(), item) for item in items))

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        return function(*operands)

    def test(self, node: ast.expr, truth: Any, negated: bool) -> Any:
        """The last word on a whole comparison, or on a number that is read as true or false."""
        return truth

    @abstractmethod
    def constant(self, value: float) -> Any: ...

    @abstractmethod
    def as_number(self, truth: Any) -> Any: ...

    @abstractmethod
    def nonzero(self, number: Any) -> Any: ...

    @abstractmethod
    def column(self, node: ast.Name, compared: bool) -> Any: ...

    @abstractmethod
    def missing(self, node: ast.Name) -> Any: ...

    @abstractmethod
    def compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Any: ...

    @abstractmethod
    def refuse(self, node: ast.expr, problem: str) -> NoReturn: ...


@dataclass(frozen=True)
class _CellEvaluator(Evaluator):
    expression: Expression
    columns: Mapping[str, Cells]
    unknown: list[str]
    library: Any = np

    def constant(self, value: float) -> Any:
        return np.float64(value)

    def as_number(self, truth: Any) -> Any:
        return np.asarray(truth, np.float64)

    def nonzero(self, number: Any) -> Any:
        return number != 0

    def column(self, node: ast.Name, compared: bool) -> Any:
        values = self.columns[node.id].numbers(f"To use it as text, compare it: {node.id} == 'a word'.")
        return np.asarray(values if compared else np.where(np.isnan(values), 0.0, values), np.float64)

    def missing(self, node: ast.Name) -> Any:
        return self.columns[node.id].empty_rows

    def compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Any:
        sides, compare = [self.cells(node) for node in (left, right)], OPERATORS[type(op)]
        if all(side.readings for side in sides):  # A quoted date is read as its column's are.
            forms = [form for side in sides if side.name and len(side.readings) == 1 for form in side.readings]
            sides = [replace(x, day_first=day_comes_first(forms[0])) if forms and not x.name else x for x in sides]
            sides = [Cells.of(side.name, side.times) for side in sides]
        # Quoted text is never missing, even if it reads NA.
        wordy = any(x.text_rows.any() or (not x.name and x.words and np.isnan(x.numbers()[0])) for x in sides)
        if not wordy:
            first, second = (side.numbers() for side in sides)
            return compare(first, second) & ~np.isnan(first) & ~np.isnan(second)
        if not isinstance(op, ast.Eq | ast.NotEq):
            self.refuse(left, "puts text in order, but text is only equal or not")
        for column, literal in zip(sides, (right, left), strict=True):
            word, known = getattr(literal, "value", None), column.words or ()
            named = isinstance(word, str) and column.name and column.text_rows.any()
            if named and folded(str(word)) not in map(folded, known):
                self.unknown.append(self.expression.unknown_label(literal, column.name, str(word), sorted(known)))
        labels = {"": 0}
        first, second = [
            np.array([labels.setdefault(folded(word), len(labels)) for word in side.words or ()])[side.values]
            for side in map(Cells.as_words, sides)
        ]
        return compare(first, second) & (first > 0) & (second > 0)

    def cells(self, node: ast.expr) -> Cells:
        if isinstance(node, ast.Name):
            return self.columns[node.id]
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return Cells.of_word(node.value.strip())
        return Cells("", np.atleast_1d(self.number(node, compared=True)))

    def refuse(self, node: ast.expr, problem: str) -> NoReturn:
        _refuse(self.expression.text, _place(self.expression.text, node), problem)


def _check(text: str, node: ast.expr, depth: int) -> None:
    parts: list[ast.expr] | None = None
    match node:
        case ast.Name() | ast.Call(func=ast.Name(id="missing"), args=[ast.Name()], keywords=[]):
            parts = []
        case ast.Constant(value=value) if isinstance(value, str) or (isinstance(value, int | float) and value < 1e300):
            parts = []
        case ast.BinOp(op=op) | ast.UnaryOp(op=op) | ast.BoolOp(op=op) if isinstance(op, _ALLOWED):
            parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        case ast.Compare(left=left, ops=ops, comparators=others) if not {ast.Is, ast.IsNot} & set(map(type, ops)):
            parts = [left]
            for comparison, other in zip(ops, others, strict=True):
                listed = isinstance(comparison, ast.In | ast.NotIn) and isinstance(other, ast.Tuple | ast.List)
                parts += getattr(other, "elts", None) or [other] if listed else [other]
    if parts is None:
        _refuse(text, _place(text, node), "holds something that is not allowed")
    if depth > MAX_DEPTH:
        raise ConfigError(f"An expression nests more than {MAX_DEPTH} operations, which is the limit.")
    for part in parts:
        _check(text, part, depth + 1)


def _summed(node: ast.AST) -> list[str]:
    if isinstance(node, ast.BinOp) or (isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.Not)):
        return [name for child in ast.iter_child_nodes(node) for name in _summed(child)]
    return [node.id] if isinstance(node, ast.Name) else []


def ticked(name: str) -> str:
    """A column's name, as an expression must hold it."""
    return name if name.isidentifier() and not iskeyword(name) else f"`{name}`"


def _suggestion(word: str, known: Iterable[str]) -> str:
    """A question that offers the nearest of ``known``, if any is near."""
    spellings = {folded(other): other for other in known}
    return "".join(f"Did you mean {spellings[close]!r}? " for close in get_close_matches(folded(word), spellings, 1))


def _column(text: str, node: ast.Name, known: list[str]) -> str:
    found = [node.id] if node.id in known else [other for other in known if plain(other) == plain(node.id)]
    if len(found) == 1:
        return found[0]
    advice = _suggestion(node.id, found or known) or "Put text in quotes, and a name with spaces in backticks. "
    raise MissingFieldError(
        f"In {text!r}, at character {_place(text, node) + 1}, {node.id!r} matches nothing. {advice}"
        f"The fields are {listing(known)}."
    )


def _place(text: str, node: ast.expr) -> int:
    """Where the node starts, in characters. Python counts bytes."""
    return len(text.encode()[: node.col_offset].decode(errors="replace"))


def _refuse(text: str, place: int, problem: str) -> NoReturn:
    raise ConfigError(
        f"The expression {text[:200]!r} {problem}, at character {place + 1}. An expression may hold {LANGUAGE}. "
        "A name with spaces goes in backticks."
    ) from None
