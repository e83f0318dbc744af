"""Whether a policy beats the log, judged from the log alone. The method is in ``docs/estimates.md``."""

from offrl.evaluation.offline.candidates import Candidate
from offrl.evaluation.offline.estimating import assess, difference, estimate, quick_judge, quick_value
from offrl.evaluation.offline.judge import Judge
from offrl.evaluation.offline.result import Estimate

__all__ = ["Candidate", "Estimate", "Judge", "assess", "difference", "estimate", "quick_judge", "quick_value"]
