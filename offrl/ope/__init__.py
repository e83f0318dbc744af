"""Off-policy evaluation: whether a policy beats the log, by the log alone. See ``docs/estimates.md``."""

from offrl.ope.assessment import assess, difference, quick_estimator, quick_value
from offrl.ope.candidates import Candidate
from offrl.ope.estimator import Estimator
from offrl.ope.result import Estimate

__all__ = ["Candidate", "Estimate", "Estimator", "assess", "difference", "quick_estimator", "quick_value"]
