"""A window of raw observations to one feature vector per ensemble member."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from offrl.data.schema import Leaf
from offrl.models.features import FeatureEncoder
from offrl.models.layers import GRU, Dense, scaler, stem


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
    ) -> None:
        super().__init__()
        self.fields, self.size = tuple(fields), hidden[-1]
        self.scalers = nn.ModuleList(scaler(field) for field in fields)
        self.custom = custom
        frames = 1 if recurrent else window
        stems = [] if custom is not None else [stem(field, frames, members, shared_embedding) for field in fields]
        self.stems: Any = nn.ModuleList(stems)
        self.sees_padding = window > 1 and not recurrent
        inputs = sum(module.size for module in stems) + window * self.sees_padding
        if custom is not None:
            inputs += self._custom_size(custom, window)
        sizes = zip((inputs, *hidden), hidden, strict=False)
        self.layers = nn.ModuleList(Dense(members, a, b, layer_norm=layer_norm) for a, b in sizes)
        self.gru = GRU(members, hidden[0]) if recurrent else None

    @property
    def first_weights(self) -> Tensor:
        """``[E, inputs, H]``."""
        return cast(Dense, self.layers[0]).weight

    def forward(self, observation: Sequence[Tensor], padding_mask: Tensor | None) -> Tensor:
        """Leaves ``[B, W, ...]`` with a ``[B, W]`` mask, or ``[B, ...]`` with None, give ``[E, B, H]``."""
        return self.encode(self.prepare(observation, padding_mask), padding_mask)

    def prepare(self, observation: Sequence[Tensor], padding_mask: Tensor | None) -> list[Tensor]:
        """Scale the leaves and lay them out. No weight takes part, so two networks can share the result."""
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
        if self.custom is None:
            parts = [module(leaf) for module, leaf in zip(self.stems, leaves, strict=True)]
        else:
            parts = [self._run_custom(self.custom, leaves, padding_mask).unsqueeze(0)]
        if self.sees_padding and padding_mask is not None:
            parts.append(padding_mask.unsqueeze(0).to(parts[0].dtype))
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
