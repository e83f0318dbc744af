"""An ONNX graph's one matrix of features, replaced by an input for each raw column."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from offrl.data.cells import FORMULA, Cells, folded, level_key, spell
from offrl.data.schema import GAPS, Feature, blurs
from offrl.errors import OffrlError
from offrl.policy.policy import Policy

OPSET = 20  # The first with RegexFullMatch.
_ML = "ai.onnx.ml"
_SPACE = r"[\s\v\x1c-\x1f\x85\p{Z}]"  # All that Python strips.
_LEVELS_AT_ONCE = 127  # In one group of patterns, which must fit the runtime's memory for each.


class Input(NamedTuple):
    feature: Feature
    dtype: str  # "string", "float32" or "float64".
    places: tuple[int, ...]  # Of the levels that the file may name.


def column_inputs(policy: Policy) -> list[Input]:
    """A level that was too rare to be learnt acts as an unknown one does, so the file need not hold it."""
    leaf, constraints = policy.schema.leaves[0], policy.readout.constraints
    inputs = []
    for feature, encoding in zip(leaf.features, leaf.encodings, strict=False):
        every = tuple(range(len(feature.levels)))
        places = every if feature.name in constraints.columns else tuple(x for x in every if x in encoding.common)
        codes = [feature.levels[place] for place in places if feature.levels[place]]
        if feature.kind == "text" or any(abs(float(x)) >= 2**24 or spell(np.float32(x)) != folded(x) for x in codes):
            dtype = "string"
        elif feature.levels:
            dtype = "float32"
        else:
            blurred = leaf.dtype == "float64" and (feature.kind == "time" or blurs(encoding.low, encoding.high))
            dtype = "float64" if blurred or feature.name in constraints.wide else "float32"
        inputs.append(Input(feature, dtype, places))
    return inputs


def with_column_inputs(model: Any, columns: Sequence[Input]) -> Any:
    from onnx import TensorProto, compose, helper

    # A column may be called anything, so the graph's own names move aside.
    public = {f"offrl.{value.name}": value.name for value in (*model.graph.input[1:], *model.graph.output)}
    compose.add_prefix_graph(model.graph, "offrl.", rename_nodes=False, inplace=True)
    graph, names = model.graph, {column.feature.name for column in columns}
    matrix, *masks = graph.input
    if "value" in names and "offrl.value" in public:  # As `decide` has it.
        public["offrl.value"] = "expected_value"
    for value in (*masks, *graph.output):
        value.name = public[value.name]
    if clash := names & set(public.values()):
        name = min(clash)
        raise OffrlError(f"The graph has a value called {name}, so no feature may be. Rename it, and train again.")
    shape = [size.dim_param or size.dim_value for size in matrix.type.tensor_type.shape.dim[:-1]]
    renamed = public | {matrix.name: "offrl.features"}
    for edges in (edges for node in graph.node for edges in (node.input, node.output)):
        edges[:] = [renamed.get(name, name) for name in edges]
    types = {"string": TensorProto.STRING, "float32": TensorProto.FLOAT, "float64": TensorProto.DOUBLE}
    inputs = [helper.make_tensor_value_info(x.feature.name, types[x.dtype], shape) for x in columns]
    nodes, kind = _Nodes(), matrix.type.tensor_type.elem_type
    last_axis = nodes.add("Constant", value_ints=[-1])
    parts = [nodes.add("Unsqueeze", nodes.add("Cast", nodes.encoded(x), to=kind), last_axis) for x in columns]
    nodes.made.append(helper.make_node("Concat", parts, ["offrl.features"], axis=-1))
    whole = [*nodes.made, *graph.node], graph.name, [*inputs, *masks], list(graph.output), list(graph.initializer)
    graph.CopyFrom(helper.make_graph(*whole, value_info=list(graph.value_info)))
    model.opset_import.append(helper.make_opsetid(_ML, 4))  # The first in which NaN finds its key.
    return model


class _Nodes:
    def __init__(self) -> None:
        self.made: list[Any] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        from onnx import helper

        self.made.append(helper.make_node(operator, inputs, [name := f"offrl.read{len(self.made)}"], **attributes))
        return name

    def encoded(self, column: Input) -> str:
        """As ``Feature.encode`` has it."""
        feature, other = column.feature, float(len(column.feature.levels))
        if not feature.levels:
            return feature.name
        if column.dtype == "string":
            return self._matched(column)
        keys = np.array([*(float(feature.levels[x]) for x in column.places if feature.levels[x]), np.nan])
        table = {"keys_floats": keys.tolist(), "values_floats": feature.encode(Cells.of("", keys)).tolist()}
        return self.add("LabelEncoder", feature.name, domain=_ML, default_float=other, **table)

    def _matched(self, column: Input) -> str:
        """ONNX cannot trim or fold text, but it can match a pattern. One pattern gives each bit of a level's number."""
        patterns, other = list(_patterns(column).items()), float(len(column.feature.levels))
        code = self.add("Constant", value_float=other)
        for start in range(0, len(patterns), _LEVELS_AT_ONCE):
            group = dict(enumerate(patterns[start : start + _LEVELS_AT_ONCE], 1))
            bits = []
            for bit in (2**power for power in range(len(group).bit_length())):
                either = "|".join(pattern for number, (_, pattern) in group.items() if number & bit)
                found = self.add("RegexFullMatch", column.feature.name, pattern=f"{_SPACE}*(?:{either}){_SPACE}*")
                bits.append(self.add("Where", found, *(self.add("Constant", value_float=1.0 * x) for x in (bit, 0))))
            table = {"keys_floats": list(map(float, group)), "values_floats": [1.0 * x for x, _ in group.values()]}
            own = self.add("LabelEncoder", self.add("Sum", *bits), domain=_ML, default_float=other, **table)
            code = self.add("Min", code, own)
        return code


def _patterns(column: Input) -> dict[int, str]:
    """For each level, one that matches its spellings in the log, in any letter case and with any spaces."""
    feature, places = column.feature, {level_key(x): place for place, x in enumerate(column.feature.levels)}
    found: dict[int, set[str]] = defaultdict(set)
    for word in (*feature.levels, *feature.spellings):
        if (place := places.get(level_key(word))) in column.places:
            found[place].update(_forms(word))
    unplaced = [x for x in GAPS if level_key(x) not in places]
    for word, code in zip(unplaced, feature.encode(Cells.of("", np.array(unplaced, object))), strict=True):
        if code in column.places:
            found[int(code)].add(_literal(word))
    # Some column must be read for the graph to know the size of a batch.
    return {place: "|".join(sorted(forms)) for place, forms in found.items()} or {len(feature.levels): ""}


def _forms(word: str) -> Iterator[str]:
    key = level_key(word)
    for form in {word, key, *(unicodedata.normalize(x, y) for x in ("NFC", "NFD") for y in (word, key))}:
        stem = form[:-1] if form[-1:] == "." and form[-2:-1].isalpha() else form
        pattern = f"{_SPACE}+".join(map(_literal, stem.split()))
        endings = [ending for ending in (".", ".0") if level_key(stem + ending) == key and stem]
        pattern += "".join(f"(?:{_literal(ending)})?" for ending in endings[:1])
        if level_key(form) == key:
            yield "(?i:" + "'?" * form.startswith(FORMULA) + f"{pattern})"


def _literal(text: str) -> str:
    return "".join(x if x.isalnum() else f"\\x{{{ord(x):x}}}" for x in text)
