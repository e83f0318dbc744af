"""The served policy as one graph, for ONNX Runtime or ``torch.export``, checked before it is kept."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offrl.config.keywords import Location
from offrl.data.cells import Array
from offrl.errors import ConfigError, OffrlError, require
from offrl.files import atomic_path, check_output
from offrl.policy.observations import checked
from offrl.policy.policy import Policy
from offrl.policy.progress import AS_NEW, NAMES
from offrl.replay.transitions import PolicyInput
from offrl.results.base import Result
from offrl.runs.opening import load_policy
from offrl.runs.run import RunPolicy
from offrl.serving.columns import OPSET, column_inputs, with_column_inputs
from offrl.serving.trial_rows import trial_rows

logger = logging.getLogger(__name__)

CHECKED_BATCHES = (1, 7, 504)
TOLERANCE = 1e-3  # Of the spread of the logged returns.
REFUSAL = (
    "offrl: an observation is NaN, infinite or an unknown state, or a mask allows no action, or the rules none, "
    "or a past step is faulty, or what was earned"
)

Rows = dict[str, Any]  # As ``trial_rows`` gives them.
Runner = Callable[[Rows], Sequence[Tensor]]


class Served(nn.Module):
    """The observation's leaves, then any ``padding_mask``, ``action_mask``, past and progress, to the outputs."""

    answers: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.readout, self.fields = policy.readout, policy.readout.fields
        # A graph of plain numbers answers in the log's own whole numbers. Any other gives a place among the labels.
        answers = policy.schema.actions.answers
        self.indexes = self.fields[0].is_mixed or answers.dtype.kind == "f" or bool(policy.action_names)
        self.register_buffer("answers", torch.arange(len(answers)) if self.indexes else torch.tensor(answers))
        self.refusal = min(int(self.answers.min()), 0) - 1
        self.others = ["padding_mask"] * (policy.window > 1) + ["action_mask"] * policy.uses_masks
        past = policy.architecture.past
        self.others += ["past_action", "past_reward", *["past_gap"] * bool(past.clock)] if past else []
        self.others += policy.tracker.needed
        self._assembled = policy.tracker.assembled
        self.inputs = [*(field.label for field in self.fields), *self.others]
        self.outputs = ["action", "quantiles", "value"] if policy.architecture.head else ["action"]
        self.columns = column_inputs(policy)
        self.leading: tuple[str | int, ...] = ("B", policy.window) if policy.window > 1 else ("B",)

    def read(self, rows: Rows) -> tuple[Tensor, ...]:
        """The inputs for raw rows, by the code that reads them for ``decide``."""
        leaves = (checked(rows[field.label], field, self.leading) for field in self.fields)
        return (*leaves, *(torch.from_numpy(rows[name]) for name in self.others))

    def policy_input(self, inputs: Sequence[Tensor]) -> PolicyInput:
        others = dict(zip(self.others, inputs[len(self.fields) :], strict=True))
        past = None
        if "past_action" in others:
            taken = (others["past_action"][..., None] == self.answers).long().argmax(2).float()
            past = torch.stack([taken, others["past_reward"], others.get("past_gap", 0 * taken)], 2)
        leaves, parts = tuple(inputs[: len(self.fields)]), {name: others[name] for name in NAMES if name in others}
        progress = self._assembled(inputs[0].shape[0], parts) if parts else None
        return PolicyInput(leaves, others.get("padding_mask"), others.get("action_mask"), past, progress)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = self.policy_input(inputs)
        faults = torch.zeros(inputs[0].shape[0], dtype=torch.bool)
        if (mask := self.readout.constraints.within(given)) is not None:
            faults = ~mask.any(1)
        for field, leaf in zip(self.fields, given.observation, strict=True):
            if field.states is not None:
                faults = faults | ((leaf < 0) | (leaf >= field.states)).unsqueeze(1).flatten(1).any(1)
            elif leaf.is_floating_point():
                bad = leaf.float().isinf() if field.is_mixed else leaf.float().isnan() | leaf.float().isinf()
                faults = faults | bad.unsqueeze(1).flatten(1).any(1)
        if given.past is not None and given.padding_mask is not None:
            known = (inputs[self.inputs.index("past_action")][..., None] == self.answers).any(2)
            bad = ~known | (given.past.isnan() | given.past.isinf()).any(2) | (given.past[..., 2] < 0)
            faults = faults | (bad & ~given.padding_mask[:, :-1]).any(1)
        if given.progress is not None:
            step, _, discount = given.progress.unbind(1)
            faults = (
                faults
                | (given.progress.isnan() | given.progress.isinf()).any(1)
                | (step < 0)
                | (discount < 0)
                | (discount > 1)
            )
        torch._assert_async(~faults.any(), REFUSAL)
        # ONNX has no assertion, but an index out of range is an error. A runtime that lets that pass
        # still answers with a number that is no action.
        zeros = torch.zeros(1, dtype=torch.int64).index_select(0, faults.long())
        chosen, q_values, quantiles = self.readout(given)
        action = torch.where(faults, self.refusal, self.answers[chosen + zeros])
        if q_values is None or quantiles is None:
            return (action,)
        value = q_values.gather(1, chosen[:, None])[:, 0]
        return action, quantiles, value if self.readout.forecasts else value * torch.nan


def export(policy: Policy | Location, path: Location) -> Result:
    """Write ``policy`` as ``.onnx`` or ``.pt2``, with its scaling, risk, mask and action numbers inside.

    The file is kept only if it gives the policy's own answers. Returns its ``inputs`` and ``outputs``,
    and the ``largest_error`` of its quantiles in that check.
    """
    policy = policy if isinstance(policy, Policy) else load_policy(policy)
    run = policy.run if isinstance(policy, RunPolicy) else None
    path = check_output(path, run.files if run else ())
    build = {".onnx": _onnx, ".pt2": _pt2}.get(path.suffix.lower())
    if build is None:
        raise ConfigError(f"The name {path.name} does not say which format to write. End it in .onnx or .pt2.")
    for module in ("onnx", "onnxscript", "onnxruntime") if build is _onnx else ():
        require(module, extra="onnx", purpose="Exporting to ONNX")
    if policy.readout.is_clocked:
        logger.warning(AS_NEW)
    served, rng = Served(policy).eval(), np.random.default_rng(0)
    example = _open_rows(policy, served, 3, rng)
    try:
        with _quietly():
            inputs = served.read(example)
            shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
            program = torch.export.export(served, inputs, dynamic_shapes=shapes)
            content, runner = build(program, served, _metadata(policy, served))
            largest = max(_check(policy, served, runner, _open_rows(policy, served, x, rng)) for x in CHECKED_BATCHES)
    except OffrlError:
        raise
    except Exception as error:  # A custom encoder may hold anything, and each exporter has errors of its own.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OffrlError(f"The policy cannot be exported as {path.suffix} ({cause}). Try the other format.") from error
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)
    facts: dict[str, Any] = {
        "run": run and run.name,
        "out": str(path),
        "inputs": _signature(_feed(example) if build is _onnx else dict(zip(served.inputs, inputs, strict=True))),
        "outputs": _signature(dict(zip(served.outputs, served(*inputs), strict=True))),
        "rows_checked": sum(CHECKED_BATCHES),
        "largest_error": largest,
    }
    lines = [f"Exported {facts['run'] or 'the policy'} to {path}."]
    for side in ("inputs", "outputs"):
        lines += [
            f"  {side[:-1]:<7}{name}: {x['dtype']} [{', '.join(map(str, x['shape']))}]"
            for name, x in facts[side].items()
        ]
    lines.append(
        f"It gave the policy's own answers on {sum(CHECKED_BATCHES)} rows like the log's, in batches of three sizes."
    )
    return Result(facts, "\n".join(lines))


def _metadata(policy: Policy, served: Served) -> str:
    actions = policy.schema.actions
    labels = [row[0] if len(row) == 1 else row for row in actions.labels or ()] or actions.answers.tolist()
    categories = {
        x.feature.name: [level if place in x.places else None for place, level in enumerate(x.feature.levels)]
        for x in served.columns
        if x.feature.levels
    }
    facts: dict[str, Any] = {"gamma": policy.gamma, "cvar_level": policy.readout.rule.level, "window": policy.window}
    facts |= {
        "risk": str(policy.risk),
        "risk_weight": policy.risk.weight,
        "per": policy.per,
        "history": policy.history,
        "action_base": policy.action_base,
        "action_is_index": served.indexes,
    }
    facts |= {"action_names": policy.action_names, "feature_names": policy.feature_names}
    facts |= {"action_columns": actions.columns, "action_labels": labels, "categories": categories}
    facts["date_formats"] = {x.feature.name: x.feature.format for x in served.columns if x.feature.kind == "time"}
    return json.dumps(facts | {"forbid": policy.architecture.forbid})


def _onnx(program: torch.export.ExportedProgram, served: Served, metadata: str) -> tuple[bytes, Runner]:
    import onnxruntime

    exported = torch.onnx.export(
        program, input_names=served.inputs, output_names=served.outputs, opset_version=OPSET, verbose=False
    )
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
        model = with_column_inputs(model, served.columns)
    model.metadata_props.add(key="offrl", value=metadata)
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda rows: [torch.from_numpy(output) for output in session.run(None, _feed(rows))]


def _feed(rows: Rows) -> dict[str, Array]:
    """ONNX's inputs, in which each of a table's raw columns is one."""
    parts = (value if isinstance(value, dict) else {key: value} for key, value in rows.items())
    return {name: x for part in parts for name, x in part.items()}


def _pt2(program: torch.export.ExportedProgram, served: Served, metadata: str) -> tuple[bytes, Runner]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"offrl.json": metadata})
    module = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda rows: module(*served.read(rows))


def _open_rows(policy: Policy, served: Served, count: int, rng: np.random.Generator) -> Rows:
    """Random rows in which the rules allow an action."""
    if not policy.readout.constraints:
        return trial_rows(policy, served.answers.numpy(), count, rng)
    rows = trial_rows(policy, served.answers.numpy(), 4 * max(CHECKED_BATCHES), rng)
    mask = policy.readout.constraints.within(served.policy_input(served.read(rows)))
    assert mask is not None
    if not len(found := np.flatnonzero(mask.any(1))):
        raise OffrlError("The rules allow no action in any of the random rows that check an export. Loosen them.")
    kept = np.resize(found, count)
    return {k: {name: x[kept] for name, x in v.items()} if isinstance(v, dict) else v[kept] for k, v in rows.items()}


def _check(policy: Policy, served: Served, run: Runner, rows: Rows) -> float:
    """The largest error of the quantiles. Rounding may choose the other of two actions that tie."""
    readout, plan, given = policy.readout, policy.architecture, served.policy_input(served.read(rows))
    expected, (action, *quantiles) = readout(given), run(rows)
    mask = readout.allowed(given)
    scores = readout.rule.scores(readout.network, readout.features(given), mask)
    matches = action[:, None] == served.answers
    chosen = matches.long().argmax(1, keepdim=True)
    # Rounding can also move a C51 quantile to the next atom.
    atom = (plan.support[1] - plan.support[0]) / (plan.outputs - 1) if plan.head == "c51" else 0.0
    slack = TOLERANCE + atom / max(readout.rule.level * plan.outputs, 1) * (readout.rule.level < 1)
    slack += atom / plan.outputs * bool(plan.utility)
    right = (scores.gather(1, chosen) - scores.gather(1, expected.action[:, None])).abs() <= slack
    right &= matches.any(1, keepdim=True)
    if mask is not None:
        right &= mask.gather(1, chosen)
    errors, close = torch.zeros(1), True
    if quantiles and expected.q_values is not None:
        value = expected.q_values.gather(1, chosen)[:, 0]
        near = (quantiles[1] - value).abs() <= TOLERANCE * plan.scale + 1e-5 * value.abs()
        right &= (near if readout.forecasts else quantiles[1].isnan())[:, None]
        errors = (quantiles[0] - expected.quantiles).abs()
        excess = errors - TOLERANCE * plan.scale - 1e-5 * expected.quantiles.abs()
        close = bool((excess <= atom * plan.scale).all() and (excess > 0).sum() <= 1 + excess.numel() // 100)
    if not (right.all() and close):
        raise OffrlError(
            f"The exported graph differs from the policy: in {int((~right).sum())} of {len(action)} actions, and "
            f"by up to {errors.max():.3g} in its quantiles. Nothing was written. Try the other format."
        )
    return float(errors.max())


def _signature(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    arrays = {name: np.asarray(value) for name, value in values.items()}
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
