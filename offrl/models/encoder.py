"""A window of raw observations to one feature vector per ensemble member."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from offrl.data.schema import Leaf
from offrl.data.splits import some_rows
from offrl.data.store import Store
from offrl.models.features import SAMPLED_VALUES, FeatureEncoder
from offrl.models.layers import GRU, Dense, Scaler, scaler, stem
from offrl.models.past import PastEncoder

_CHUNK_VALUES = 2**21


class Encoder(nn.Module):
    """Scaling, a stem for each leaf or the user's own module, then hidden layers.

    The steps of a window are stacked. With ``recurrent`` each is encoded alone, and a GRU follows the
    first hidden layer.
    """

    def __init__(
        self,
        fields: Sequence[Leaf],
        *,
        hidden: Sequence[int],
        window: int = 1,
        members: int = 1,
        layer_norm: bool = False,
        recurrent: bool = False,
        shared_embedding: bool = False,
        custom: nn.Module | None = None,
        past: PastEncoder | None = None,
    ) -> None:
        super().__init__()
        self.fields, self.size = tuple(fields), hidden[-1]
        self.scalers = nn.ModuleList(scaler(field) for field in fields)
        self.custom, self.past = custom, past
        frames = 1 if recurrent else window
        stems = [] if custom is not None else [stem(field, frames, members, shared_embedding) for field in fields]
        self.stems: Any = nn.ModuleList(stems)
        self.sees_padding = window > 1 and not recurrent
        inputs = sum(module.size for module in stems) + window * self.sees_padding + (past.size if past else 0)
        if custom is not None:
            inputs += self._custom_size(custom, window)
        sizes = zip((inputs, *hidden), hidden, strict=False)
        self.layers = nn.ModuleList(Dense(members, a, b, layer_norm=layer_norm) for a, b in sizes)
        self.gru = GRU(members, hidden[0]) if recurrent else None

    def fit(self, store: Store) -> None:
        """Scale the inputs as those steps have them."""
        fit_scalers(self.scalers, self.fields, store)
        if self.past:
            self.past.fit(store)

    @property
    def first_weights(self) -> Tensor:
        """``[E, inputs, H]``."""
        return cast(Dense, self.layers[0]).weight

    def forward(self, observation: Sequence[Tensor], padding_mask: Tensor | None, past: Tensor | None = None) -> Tensor:
        """Leaves ``[B, W, ...]`` with a ``[B, W]`` mask, or ``[B, ...]`` with None, give ``[E, B, H]``."""
        return self.encode(self.prepare(observation, padding_mask, past), padding_mask)

    def prepare(
        self, observation: Sequence[Tensor], padding_mask: Tensor | None, past: Tensor | None = None
    ) -> list[Tensor]:
        """The leaves scaled and laid out, and then any past. No weight takes part, so two networks can share them."""
        return self._arranged(observation, padding_mask) + ([self.past(past, padding_mask)] if self.past else [])

    def _arranged(self, observation: Sequence[Tensor], padding_mask: Tensor | None) -> list[Tensor]:
        if padding_mask is None:
            observation = [leaf.unsqueeze(1) for leaf in observation]
        leaves = [scale(leaf, padding_mask) for scale, leaf in zip(self.scalers, observation, strict=True)]
        if self.gru is not None:
            leaves = [leaf.flatten(0, 1).unsqueeze(1) for leaf in leaves]
        if self.custom is not None:  # It gets no rows of learnt vectors.
            pairs = zip(self.scalers, leaves, strict=True)
            return [x[..., : scale.size] if isinstance(scale, FeatureEncoder) else x for scale, x in pairs]
        return [module.arrange(leaf) for module, leaf in zip(self.stems, leaves, strict=True)]

    def encode(self, leaves: list[Tensor], padding_mask: Tensor | None) -> Tensor:
        leaves, past = leaves[: len(self.fields)], [x.unsqueeze(0) for x in leaves[len(self.fields) :]]
        if self.custom is None:
            parts = [module(leaf) for module, leaf in zip(self.stems, leaves, strict=True)]
        else:
            parts = [self._run_custom(self.custom, leaves, padding_mask).unsqueeze(0)]
        if self.sees_padding and padding_mask is not None:
            parts.append(padding_mask.unsqueeze(0).to(parts[0].dtype))
        parts += past
        members = max(part.shape[0] for part in parts)
        x = parts[0] if len(parts) == 1 else torch.cat([part.expand(members, -1, -1) for part in parts], 2)
        for depth, layer in enumerate(self.layers):
            x = layer(x)
            if depth == 0 and self.gru is not None and padding_mask is not None:
                x = self.gru(x.unflatten(1, (-1, padding_mask.shape[1])), padding_mask)
        return x

    def _run_custom(self, custom: nn.Module, leaves: list[Tensor], padding_mask: Tensor | None) -> Tensor:
        tree: dict[str, Any] = {}
        for field, leaf in zip(self.fields, leaves, strict=True):
            *parents, name = "root", *field.key
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = leaf.squeeze(1) if padding_mask is None else leaf
        features: Tensor = custom(tree["root"]) if padding_mask is None else custom(tree["root"], padding_mask)
        return features

    @torch.no_grad()
    def _custom_size(self, custom: nn.Module, window: int) -> int:
        shapes = [
            (x.size,) if isinstance(x, FeatureEncoder) else f.shape
            for x, f in zip(self.scalers, self.fields, strict=True)
        ]
        kinds = [torch.long if field.states else None for field in self.fields]
        leaves = [torch.zeros(2, window, *shape, dtype=kind) for shape, kind in zip(shapes, kinds, strict=True)]
        mask = torch.zeros(2, window, dtype=torch.bool) if window > 1 else None
        features = self._run_custom(custom.eval(), leaves, mask)
        if features.ndim != 2 or len(features) != 2:
            raise ValueError(f"the encoder must return [B, features]; for B = 2 it gave {list(features.shape)}")
        return features.shape[1]


def fit_scalers(scalers: nn.ModuleList, fields: Sequence[Leaf], store: Store) -> None:
    """Set each scaler to the mean and spread of the observations that were acted on."""
    rows = store.rows
    for own, field, leaf in zip(scalers, fields, store.observations.values(), strict=True):
        if not isinstance(own, Scaler) or own.is_state:
            continue
        size = math.prod(field.shape)
        sample = rows[some_rows(len(rows), SAMPLED_VALUES // size + 1)]
        axes = (0,) if field.grid_axis is None else (0, field.grid_axis + 1, field.grid_axis + 2)
        # Sums are taken about the first row's level, where a large offset cannot swamp them.
        origin = leaf[sample[:1]].astype(np.float64).mean(axes, keepdims=True)
        first = second = np.zeros_like(origin)
        for chunk in np.array_split(sample, min(len(sample) * size // _CHUNK_VALUES + 1, len(sample))):
            values, share = leaf[chunk] - origin, len(chunk) / len(sample)
            first = first + share * values.mean(axes, keepdims=True)
            second = second + share * np.square(values).mean(axes, keepdims=True)
        mean, spread = (origin + first)[0], np.sqrt(np.maximum(second - first**2, 0))[0]
        own.mean.copy_(torch.as_tensor(mean))
        own.gain.copy_(torch.as_tensor(1 / np.where(spread > 1e-30, spread, np.maximum(np.abs(mean), 1))))
