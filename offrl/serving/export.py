"""The served policy as one graph, for ONNX Runtime or ``torch.export``, checked before it is kept."""

import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from offrl.errors import ConfigError, OffrlError, require
from offrl.files import atomic_path, check_output
from offrl.models.table import TableScaler
from offrl.policy.policy import Policy
from offrl.replay.transitions import PolicyInput
from offrl.schema import Array, Leaf
from offrl.serving.columns import raw_columns, with_column_inputs

CHECKED_BATCHES = (1, 7, 120)
TOLERANCE = 1e-3  # Of the spread of the logged returns.
REFUSAL = "offrl: an observation is NaN, infinite or an unknown state, or a mask allows no action, or the rules none"

Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Served(nn.Module):
    """The observation's leaves, then any ``padding_mask``, then any ``action_mask``, to the outputs."""

    answers: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.readout, self.fields = policy.readout, policy.architecture.fields
        # A graph of plain numbers answers in the log's own whole numbers. Any other gives a place among the labels.
        answers = policy.schema.actions.answers
        self.indexes = self.fields[0].is_mixed or answers.dtype.kind == "f" or bool(policy.action_names)
        self.register_buffer("answers", torch.arange(len(answers)) if self.indexes else torch.tensor(answers))
        self.refusal = min(int(self.answers.min()), 0) - 1
        self.masks = ["padding_mask"] * (policy.window > 1) + ["action_mask"] * policy.uses_masks
        self.inputs = [*(field.label for field in self.fields), *self.masks]
        self.outputs = ["action", "quantiles"] if policy.architecture.head else ["action"]

    def policy_input(self, inputs: Sequence[Tensor]) -> PolicyInput:
        masks = dict(zip(self.masks, inputs[len(self.fields) :], strict=True))
        return PolicyInput(tuple(inputs[: len(self.fields)]), masks.get("padding_mask"), masks.get("action_mask"))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = self.policy_input(inputs)
        faults = torch.zeros(inputs[0].shape[0], dtype=torch.bool)
        if (mask := self.readout.bans.within(given)) is not None:
            faults = ~mask.any(1)
        for field, leaf in zip(self.fields, given.observation, strict=True):
            if field.states is not None:
                faults = faults | ((leaf < 0) | (leaf >= field.states)).unsqueeze(1).flatten(1).any(1)
            elif leaf.is_floating_point():
                bad = leaf.float().isinf() if field.is_mixed else leaf.float().isnan() | leaf.float().isinf()
                faults = faults | bad.unsqueeze(1).flatten(1).any(1)
        torch._assert_async(~faults.any(), REFUSAL)
        # ONNX has no assertion, but an index out of range is an error. A runtime that lets that pass
        # still answers with a number that is no action.
        zeros = torch.zeros(1, dtype=torch.int64).index_select(0, faults.long())
        action, _, quantiles = self.readout(given)
        action = torch.where(faults, self.refusal, self.answers[action + zeros])
        return (action,) if quantiles is None else (action, quantiles)


def export(policy: Policy, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Write ``policy`` as ``.onnx`` or ``.pt2``, with its scaling, risk, mask and action numbers inside.

    The file is kept only if it gives the policy's own answers. Returns its ``inputs`` and ``outputs``,
    and the ``largest_error`` of its quantiles in that check.
    """
    path = check_output(path)
    build = {".onnx": _onnx, ".pt2": _pt2}.get(path.suffix.lower())
    if build is None:
        raise ConfigError(f"The name {path.name} does not say which format to write. End it in .onnx or .pt2.")
    for module in ("onnx", "onnxscript", "onnxruntime") if build is _onnx else ():
        require(module, extra="onnx", purpose="Exporting to ONNX")
    served, generator = Served(policy).eval(), torch.Generator().manual_seed(0)
    example = _open_rows(policy, served, 3, generator)
    facts: dict[str, Any] = {"gamma": policy.gamma, "cvar_level": policy.readout.rule.level, "window": policy.window}
    names = {"action_names": policy.action_names, "feature_names": policy.feature_names}
    actions, leaf = policy.schema.actions, policy.schema.leaves[0]
    labels = (
        [row[0] if len(row) == 1 else row for row in actions.labels] if actions.labels else actions.answers.tolist()
    )
    facts |= {"action_base": policy.action_base, "action_is_index": served.indexes}
    tables = {"action_columns": actions.columns, "action_labels": labels}
    categories = {feature.name: feature.levels for feature in leaf.features if feature.levels}
    metadata = json.dumps(facts | names | tables | {"categories": categories, "forbid": policy.architecture.forbid})
    try:
        with _quietly():
            shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in example),)
            program = torch.export.export(served, example, dynamic_shapes=shapes)
            content, run = build(program, served, metadata)
            samples = (_open_rows(policy, served, rows, generator) for rows in CHECKED_BATCHES)
            error = max(_check(policy, served, run, sample) for sample in samples)
    except OffrlError:
        raise
    except Exception as failure:  # A custom encoder may hold anything, and each exporter has errors of its own.
        cause = str(failure.__cause__ or failure).strip().partition("\n")[0]
        raise OffrlError(
            f"The policy cannot be exported as {path.suffix} ({cause}). Try the other format."
        ) from failure
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)
    return {
        "out": str(path),
        "inputs": _signature(_feed(served, example, columns=build is _onnx)),
        "outputs": _signature(dict(zip(served.outputs, map(Tensor.numpy, served(*example)), strict=True))),
        "rows_checked": sum(CHECKED_BATCHES),
        "largest_error": error,
    }


def _onnx(program: torch.export.ExportedProgram, served: Served, metadata: str) -> tuple[bytes, Runner]:
    import onnxruntime

    exported = torch.onnx.export(program, input_names=served.inputs, output_names=served.outputs, verbose=False)
    assert exported is not None
    model = exported.model_proto
    graph = model.graph
    batch = {value.type.tensor_type.shape.dim[0].dim_param for value in (*graph.input, *graph.output)} - {""}
    for value in (*graph.input, *graph.output, *graph.value_info):
        for size in value.type.tensor_type.shape.dim:
            if size.dim_param in batch:
                size.dim_param = "batch"
    constants = {tensor.name for tensor in graph.initializer if tensor.dims == [1] and tensor.data_type == tensor.INT64}
    for node in graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
        if node.op_type == "Gather" and node.input[0] in constants:
            node.name = REFUSAL  # The runtime's error quotes the node's name.
    if served.fields[0].is_mixed:
        model = with_column_inputs(model, served.fields[0])
    model.metadata_props.add(key="offrl", value=metadata)
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        return [torch.from_numpy(output) for output in session.run(None, _feed(served, inputs, columns=True))]

    return content, run


def _feed(served: Served, inputs: Sequence[Tensor], *, columns: bool) -> dict[str, Array]:
    """The inputs by name. With ``columns``, a table with categories or gaps is given as its raw columns."""
    feed, leaf = {name: tensor.numpy() for name, tensor in zip(served.inputs, inputs, strict=True)}, served.fields[0]
    return raw_columns(leaf.features, feed.pop(leaf.label)) | feed if columns and leaf.is_mixed else feed


def _pt2(program: torch.export.ExportedProgram, served: Served, metadata: str) -> tuple[bytes, Runner]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"offrl.json": metadata})
    module = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda inputs: module(*inputs)


def _open_rows(policy: Policy, served: Served, rows: int, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Random inputs in which the rules allow an action."""
    if not policy.readout.bans:
        return _sample(policy, rows, generator)
    inputs = _sample(policy, 10 * max(CHECKED_BATCHES), generator)
    mask = policy.readout.bans.within(served.policy_input(inputs))
    assert mask is not None
    if not len(found := mask.any(1).nonzero()[:, 0]):
        raise OffrlError("The rules allow no action in any of the random rows that check an export. Loosen them.")
    return tuple(tensor[found[torch.arange(rows) % len(found)]] for tensor in inputs)


def _sample(policy: Policy, rows: int, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Inputs with the mean and spread of the log's."""
    leading, inputs = (rows, policy.window) if policy.window > 1 else (rows,), []
    scalers: Any = policy.readout.network.encoder.scalers
    for field, scaler in zip(policy.architecture.fields, scalers, strict=True):
        shape, dtype = (*leading, *field.shape), getattr(torch, field.dtype)
        if field.states is not None:
            inputs.append(torch.randint(field.states, shape, generator=generator))
        elif isinstance(scaler, TableScaler):
            inputs.append(_sample_table(field, leading, generator).to(dtype))
        elif dtype == torch.bool:
            inputs.append(torch.rand(shape, generator=generator) < scaler.mean.clamp(0.1, 0.9))
        else:
            spread = torch.where(scaler.gain > 0, 1 / scaler.gain, 0)
            values = (scaler.mean + spread * torch.randn(shape, generator=generator)).double()
            limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
            inputs.append(values.clamp(float(limits.min), float(limits.max)).to(dtype))
    if policy.window > 1:
        inputs.append(torch.arange(policy.window) < torch.randint(policy.window, (rows, 1), generator=generator))
    if policy.uses_masks:
        draws = torch.rand(rows, policy.num_actions, generator=generator)
        inputs.append(draws >= draws.median(1, keepdim=True).values)
    return tuple(inputs)


def _sample_table(field: Leaf, leading: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Every kind of value: unknown categories and missing numbers too. Numbers are those that float32 holds."""
    columns = []
    for place, encoding in enumerate(field.encodings):
        draws = torch.rand(leading, generator=generator)
        if field.features and (levels := len(field.features[place].levels)):
            columns.append((draws * (levels + 1)).floor())
        else:
            usual = torch.tensor(encoding.knots or [encoding.center + encoding.spread * x / 8 for x in range(-16, 17)])
            column = usual[(draws * len(usual)).long()].clamp(encoding.low, encoding.high)
            columns.append(
                column.masked_fill(torch.rand(leading, generator=generator) < 0.2 * field.is_mixed, torch.nan)
            )
    return torch.stack(columns, -1).reshape(*leading, *field.shape)


def _check(policy: Policy, served: Served, run: Runner, inputs: Sequence[Tensor]) -> float:
    """The largest error of the quantiles. Rounding may choose the other of two actions that tie."""
    readout, plan, given = policy.readout, policy.architecture, served.policy_input(inputs)
    expected, (action, *quantiles) = readout(given), run(inputs)
    mask = readout.allowed(given)
    scores = readout.rule.scores(readout.network, readout.features(given), mask)
    matches = action[:, None] == served.answers
    chosen = matches.long().argmax(1, keepdim=True)
    # Rounding can also move a C51 quantile to the next atom.
    atom = (plan.support[1] - plan.support[0]) / (plan.outputs - 1) if plan.head == "c51" else 0.0
    slack = TOLERANCE + atom / max(readout.rule.level * plan.outputs, 1) * (readout.rule.level < 1)
    right = (scores.gather(1, chosen) - scores.gather(1, expected.action[:, None])).abs() <= slack
    right &= matches.any(1, keepdim=True)
    if mask is not None:
        right &= mask.gather(1, chosen)
    errors, close = torch.zeros(1), True
    if quantiles:
        errors = (quantiles[0] - expected.quantiles).abs()
        excess = errors - TOLERANCE * plan.scale - 1e-5 * expected.quantiles.abs()
        close = bool((excess <= atom * plan.scale).all() and (excess > 0).sum() <= 1 + excess.numel() // 100)
    if not (right.all() and close):
        raise OffrlError(
            f"The exported graph differs from the checkpoint: in {int((~right).sum())} of {len(action)} actions, and "
            f"by up to {errors.max():.3g} in its quantiles. Nothing was written. Try the other format."
        )
    return float(errors.max())


def _signature(arrays: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
    return {
        name: {"dtype": "string" if array.dtype == object else array.dtype.name, "shape": ["batch", *array.shape[1:]]}
        for name, array in arrays.items()
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of packages and features that are not used here."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
