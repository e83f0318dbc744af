"""What an estimate from logs means for other outcomes, and for each segment of the episodes."""

from offrl.ope.breakdown.questions import Questions, break_down
from offrl.ope.breakdown.result import Breakdown, Effect

__all__ = ["Breakdown", "Effect", "Questions", "break_down"]
