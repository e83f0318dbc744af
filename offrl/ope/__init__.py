"""Whether a policy beats the log, judged from the log alone. The method is in ``docs/estimates.md``."""

from offrl.ope.assessment import assess, difference, estimate, quick_estimator, quick_value
from offrl.ope.candidates import Candidate
from offrl.ope.estimator import Estimator
from offrl.ope.result import Estimate

__all__ = ["Candidate", "Estimate", "Estimator", "assess", "difference", "estimate", "quick_estimator", "quick_value"]
