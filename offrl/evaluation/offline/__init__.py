"""Whether a policy beats the log, judged from the log alone. The method is in ``docs/estimates.md``."""

from offrl.evaluation.offline.judging import difference, estimate, quick_value
from offrl.evaluation.offline.result import Estimate

__all__ = ["Estimate", "difference", "estimate", "quick_value"]
