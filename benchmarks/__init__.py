"""One script for each question. Run them from the checkout, as ``python -m benchmarks.NAME``.

``worlds/`` has the simulated problems, ``rivals/`` the other libraries, ``harness/`` what the scripts share, and
``results/`` the recorded figures, named for their scripts.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
# Runs and measurements are kept here, so that a stopped script goes on. Delete it after changing what they measure.
CACHE = ROOT / "build" / "benchmarks"
