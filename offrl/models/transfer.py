"""One network's weights as the start of another, which may have more categories, states, gaps or actions."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from offrl.data.actions import Actions
from offrl.data.schema import Leaf
from offrl.models.encoder import Encoder
from offrl.models.features import FeatureEncoder
from offrl.models.layers import EMBEDDING, Embedding, TableStem
from offrl.models.model import Model, Network, build_model

FIRST_LAYER = "encoder.layers.0.weight"


@torch.no_grad()
def carry(old: Network, new: Network) -> None:
    """Features keep their places, and levels and actions their numbers. ``new`` keeps its own scaling.

    A new input starts with no effect, and a new action as the average of the old ones.
    """
    theirs = old.state_dict()
    for name, tensor in new.state_dict().items():
        if (source := theirs.get(name)) is None or name.startswith(
            ("encoder.scalers.", "encoder.past.", "advantage.", "cost_advantage.")
        ):
            continue
        if name == FIRST_LAYER and new.encoder.custom is None:
            _copy_named(source, list(_inputs(old)), tensor, list(_inputs(new)))
        elif name.startswith("encoder.stems.") and name.endswith(".table"):
            before, now = (_vectors(x.encoder, int(name.split(".")[2])) for x in (old, new))
            _copy_named(source.unflatten(0, (-1, len(before))), before, tensor.unflatten(0, (-1, len(now))), now)
        elif not name.startswith("encoder.") and _head_inputs(old) != _head_inputs(new):
            continue  # The heads take other features.
        elif source.shape == tensor.shape or not name.startswith("encoder."):
            _copy_actions(source, tensor)


def _head_inputs(network: Network) -> Hashable:
    shape = network.architecture
    return shape.joined, shape.utility and (shape.carried and shape.carried.deadline, "stock")


def with_actions(old: Model, actions: Actions) -> Model:
    """The same model, with more actions after its own."""
    architecture = replace(old.architecture, schema=replace(old.architecture.schema, actions=actions))
    with torch.random.fork_rng([]):
        new = build_model(architecture, getattr(old.encoder, "custom", None))
    new.encoder = old.encoder
    own = {name: x for name, x in old.state_dict().items() if not name.startswith("encoder.")}
    for name, source in own.items():
        _copy_actions(source, new.state_dict()[name])
    return new


def _copy_actions(source: Tensor, tensor: Tensor) -> None:
    """Along the axis of actions, if there is one, the new ones are the average of the old."""
    for axis in (axis for axis, size in enumerate(source.shape) if size != tensor.shape[axis]):
        tensor = tensor.copy_(source.mean(axis, keepdim=True)).narrow(axis, 0, source.shape[axis])
    tensor.copy_(source)


def _copy_named(source: Tensor, before: Sequence[Hashable], tensor: Tensor, now: Sequence[Hashable]) -> None:
    """The rows of ``[E, len(before), H]`` go to those of ``[E, len(now), H]`` with the same names. Others are 0."""
    places = {name: place for place, name in enumerate(before)}
    padded = torch.nn.functional.pad(source, (0, 0, 0, 1))
    tensor.copy_(padded[:, [places.get(name, -1) for name in now]])


def _inputs(network: Network) -> Iterator[Hashable]:
    """A name for each input of the first layer, which stays the same when others join them."""
    encoder = network.encoder
    for index, (leaf, scaler, stem) in enumerate(zip(encoder.fields, encoder.scalers, encoder.stems, strict=True)):
        groups: list[Sequence[Hashable]]
        if isinstance(stem, Embedding):
            groups = [_states(leaf) if stem.count <= EMBEDDING else [("learnt", axis) for axis in range(EMBEDDING)]]
        elif isinstance(scaler, FeatureEncoder):
            large = dict.fromkeys(place for place, _ in scaler.input_names(leaf)[scaler.size :])
            learnt = [(place, "learnt", axis) for place in large for axis in range(EMBEDDING)]
            groups = [scaler.input_names(leaf)[: scaler.size], learnt]
        else:
            groups = [[(place, "number") for place in range(len(leaf.encodings) or stem.size)]]
        frames = stem.size // sum(map(len, groups))
        yield from ((index, frame, name) for group in groups for frame in range(frames) for name in group)
    yield from range(network.architecture.window * encoder.sees_padding)
    yield from encoder.past.input_names() if encoder.past else ()


def _vectors(encoder: Encoder, index: int) -> Sequence[Hashable]:
    """A name for each learnt vector of that leaf."""
    leaf, scaler = encoder.fields[index], encoder.scalers[index]
    if isinstance(encoder.stems[index], TableStem) and isinstance(scaler, FeatureEncoder):
        return scaler.input_names(leaf)[scaler.size :]
    return _states(leaf)


def _states(leaf: Leaf) -> Sequence[Any]:
    return [*leaf.seen_states, "other"] if leaf.seen_states else range(leaf.states or 0)
