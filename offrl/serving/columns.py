"""An ONNX graph's one matrix of features, replaced by an input for each raw column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offrl.cells import Array, Cells, folded, spell
from offrl.errors import OffrlError
from offrl.schema import GAPS, Feature, Leaf

_ML = "ai.onnx.ml"


def takes_text(feature: Feature) -> bool:
    """Codes are float32 too, unless it cannot tell them apart."""
    codes = [level for level in feature.levels if level] if feature.kind == "code" else []
    return feature.kind == "text" or any(folded(spell(np.float32(code))) != folded(code) for code in codes)


def with_column_inputs(model: Any, leaf: Leaf) -> Any:
    from onnx import TensorProto, compose, helper

    # A column may be called anything, so the graph's own names move aside.
    public = {f"offrl.{value.name}": value.name for value in (*model.graph.input[1:], *model.graph.output)}
    compose.add_prefix_graph(model.graph, "offrl.", rename_nodes=False, inplace=True)
    graph, nodes, inputs = model.graph, [], []
    matrix, *masks = graph.input
    for value in (*masks, *graph.output):
        value.name = public[value.name]
    if clash := {x.name for x in leaf.features} & {value.name for value in (*masks, *graph.output)}:
        raise OffrlError(
            f"The graph has a value called {min(clash)}, so no feature may be. Rename it, and train again."
        )
    shape = [size.dim_param or size.dim_value for size in matrix.type.tensor_type.shape.dim[:-1]]
    renamed = public | {matrix.name: "offrl.features"}
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [renamed.get(name, name) for name in names]
    for place, feature in enumerate(leaf.features):
        text, source = takes_text(feature), feature.name
        inputs.append(helper.make_tensor_value_info(source, TensorProto.STRING if text else TensorProto.FLOAT, shape))
        if feature.levels:
            keys: Any = _spellings(feature) if text else np.array([*map(float, filter(None, feature.levels)), np.nan])
            codes = feature.encode(Cells.of("", np.array(keys, object) if text else keys)).tolist()
            table = {"keys_strings" if text else "keys_floats": list(keys), "values_floats": codes}
            source, other = f"offrl.code{place}", float(len(feature.levels))
            nodes.append(
                helper.make_node("LabelEncoder", [feature.name], [source], domain=_ML, default_float=other, **table)
            )
        nodes.append(helper.make_node("Unsqueeze", [source, "offrl.last_axis"], [f"offrl.column{place}"]))
    columns = [f"offrl.column{place}" for place in range(len(inputs))]
    nodes.append(helper.make_node("Concat", columns, ["offrl.columns"], axis=-1))
    nodes.append(helper.make_node("Cast", ["offrl.columns"], ["offrl.features"], to=matrix.type.tensor_type.elem_type))
    initializers = [*graph.initializer, helper.make_tensor("offrl.last_axis", TensorProto.INT64, [1], [-1])]
    parts = [*nodes, *graph.node], graph.name, [*inputs, *masks], list(graph.output), initializers
    graph.CopyFrom(helper.make_graph(*parts, value_info=list(graph.value_info)))
    model.opset_import.append(helper.make_opsetid(_ML, 4))  # The first in which NaN finds its key.
    return model


def raw_columns(features: Sequence[Feature], rows: Array) -> dict[str, Array]:
    """The graph's inputs for aligned ``[..., F]`` rows."""
    columns = {}
    for place, feature in enumerate(features):
        cells = feature.decode(rows[..., place])
        if takes_text(feature):
            columns[feature.name] = cells.text()
        elif feature.levels:
            codes = np.array(
                [*(float(level or "nan") for level in feature.levels), np.finfo(np.float32).max], np.float32
            )
            columns[feature.name] = codes[cells.values]
        else:
            columns[feature.name] = cells.values.astype(np.float32)
    return columns


def _spellings(feature: Feature) -> list[str]:
    """ONNX matches text exactly, so each level is listed in the letter cases that people use."""
    forms = [form for x in feature.levels for form in (x, x.lower(), x.upper(), x.title(), x.capitalize())]
    return list(dict.fromkeys([*forms, *GAPS]))
