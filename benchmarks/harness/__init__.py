"""What the scripts share: fair timing, the scoring of policies and verdicts, and the record of a result."""
