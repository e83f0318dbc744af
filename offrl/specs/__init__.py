"""What each field may hold: its shape, its dtype and its values."""

from offrl.specs.base import TensorSpec
from offrl.specs.composite import CompositeSpec
from offrl.specs.one_hot import MultOneHotDiscreteTensorSpec, OneHotDiscreteTensorSpec
from offrl.specs.ranges import (
    BinaryDiscreteTensorSpec,
    BoundedTensorSpec,
    DiscreteTensorSpec,
    UnboundedContinuousTensorSpec,
)

__all__ = [
    "BinaryDiscreteTensorSpec",
    "BoundedTensorSpec",
    "CompositeSpec",
    "DiscreteTensorSpec",
    "MultOneHotDiscreteTensorSpec",
    "OneHotDiscreteTensorSpec",
    "TensorSpec",
    "UnboundedContinuousTensorSpec",
]
