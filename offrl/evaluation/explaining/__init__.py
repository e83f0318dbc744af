"""What a policy does, and to whom: the features that drive it, and a few short rules that come near it."""

from offrl.evaluation.explaining.explaining import explain, explanation
from offrl.evaluation.explaining.result import Explanation

__all__ = ["Explanation", "explain", "explanation"]
