"""The heads: each is one way to represent a return, with its own loss."""

from offrl.models.heads.base import Head, HeadSize, Target
from offrl.models.heads.categorical import CategoricalHead
from offrl.models.heads.implicit import ImplicitHead
from offrl.models.heads.linear import MeanHead, MixtureHead, QuantileHead

HEADS: dict[str, type[Head]] = {
    "qr-dqn": QuantileHead,
    "dqn": MeanHead,
    "iqn": ImplicitHead,
    "c51": CategoricalHead,
    "rem": MixtureHead,
}

__all__ = ["HEADS", "Head", "HeadSize", "MeanHead", "Target"]
