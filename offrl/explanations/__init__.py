"""What a policy does, and to whom: the features that drive it, and a few short rules that come near it."""

from offrl.explanations.explanation import explain, explanation
from offrl.explanations.result import Explanation

__all__ = ["Explanation", "explain", "explanation"]
