"""Raw rows like the log's, on which an export is checked: unusual spellings, gaps and the edges of the rules too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offrl.data.cells import Array
from offrl.data.lookup import column_features
from offrl.data.schema import Encoding, Leaf
from offrl.models.encoder import Encoder
from offrl.policy.policy import Policy
from offrl.serving.columns import Input, column_inputs

_UNKNOWN = "a label that no log holds"


def trial_rows(policy: Policy, answers: Array, rows: int, rng: np.random.Generator) -> dict[str, Any]:
    """By the name of each leaf, its array or a table's raw columns; then any masks, past and progress."""
    leading, readout = (rows, policy.window) if policy.window > 1 else (rows,), policy.readout
    given: dict[str, Any] = {}

    def numbers(name: str, encoding: Encoding, dtype: str, gaps: float) -> Array:
        values = _numbers(encoding, readout.constraints.edges.get(name, ()), dtype, leading, rng)
        return np.where(rng.random(leading) < gaps, np.nan, values).astype(dtype)

    for leaf, scaler in zip(readout.fields, readout.network.encoder.scalers, strict=True):
        if leaf.is_mixed:
            given[leaf.label] = raw = {}
            for column, encoding in zip(column_inputs(policy), leaf.encodings, strict=True):
                name, labelled = column.feature.name, column.feature.levels
                raw[name] = _labels(column, leading, rng) if labelled else numbers(name, encoding, column.dtype, 0.15)
        elif leaf.states is None and leaf.encodings and leaf.dtype.startswith("float"):
            names = [feature.name for feature in column_features(leaf)] or [""] * len(leaf.encodings)
            columns = [numbers(name, x, leaf.dtype, 0) for name, x in zip(names, leaf.encodings, strict=True)]
            given[leaf.label] = np.stack(columns, -1).reshape(*leading, *leaf.shape)
        else:
            given[leaf.label] = _array(leaf, scaler, (*leading, *leaf.shape), rng)
    if policy.window > 1:
        given["padding_mask"] = np.arange(policy.window) < rng.integers(policy.window, size=(rows, 1))
    if policy.uses_masks:
        draws = rng.random((rows, policy.num_actions))
        given["action_mask"] = draws >= np.median(draws, axis=1, keepdims=True)
    if isinstance(encoder := readout.network.encoder, Encoder) and encoder.past and policy.architecture.past:
        center, gain = encoder.past.center.numpy(), encoder.past.gain.numpy()
        spread = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
        drawn = (center + spread * rng.normal(size=(rows, policy.history, 2))).astype(np.float32)
        given |= {"past_action": rng.choice(answers, drawn.shape[:2]), "past_reward": drawn[..., 0].copy()}
        given |= {"past_gap": np.expm1(drawn[..., 1].clip(0, 20))} if policy.architecture.past.clock else {}
    shape = policy.architecture
    progress = {
        "step": rng.integers(8, size=rows),
        "earned": (shape.scale * rng.normal(size=rows)).astype(np.float32),
        "discount": rng.uniform(0.3, 1, rows).astype(np.float32),
    }
    return given | {name: progress[name] for name in policy.tracker.needed}


def _labels(column: Input, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    feature = column.feature
    if column.dtype != "string":
        return rng.choice([*(float(level or "nan") for level in feature.levels), -1234.5], shape).astype(column.dtype)
    words = [*feature.levels, *feature.spellings]
    respelt = [form for x in words if x.isascii() for form in (x.upper(), f" {x.title()}\t")]
    usual, others = (rng.choice(np.array(x, object), shape) for x in (words, [*respelt, "", _UNKNOWN]))
    return np.where(rng.random(shape) < 0.6, usual, others)


def _numbers(
    encoding: Encoding, edges: Sequence[float], dtype: str, shape: tuple[int, ...], rng: np.random.Generator
) -> Array:
    usual = encoding.knots or [encoding.center + encoding.spread * x / 8 for x in range(-16, 17)]
    values = rng.choice(usual, shape).clip(encoding.low, encoding.high).astype(dtype)
    if edges:
        at = np.array(edges, dtype)
        near = [at, np.nextafter(at, np.inf), np.nextafter(at, -np.inf), *(at + x for x in (-1, -0.01, 0.01, 1))]
        values = np.where(rng.random(shape) < 0.5, rng.choice(np.concatenate(near), shape), values)
    return np.asarray(values)


def _array(leaf: Leaf, scaler: Any, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """With the mean and spread of the log's."""
    if leaf.states is not None:
        return rng.integers(leaf.states, size=shape)
    if leaf.encodings:
        mean, spread = (np.reshape([getattr(x, y) for x in leaf.encodings], leaf.shape) for y in ("center", "spread"))
    else:
        mean, gain = scaler.mean.numpy(), scaler.gain.numpy()
        spread = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
    if leaf.dtype == "bool":
        return np.asarray(rng.random(shape) < mean.clip(0.1, 0.9))
    limits: Any = np.finfo(leaf.dtype) if leaf.dtype.startswith("float") else np.iinfo(leaf.dtype)
    return np.asarray((mean + spread * rng.normal(size=shape)).clip(limits.min, limits.max).astype(leaf.dtype))
