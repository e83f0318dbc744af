"""What a run of format 1 did not store, worked out again from its log if that can still be read."""

from contextlib import suppress

from offrl.data.schema import Encoding
from offrl.errors import OffrlError
from offrl.models.features import fit_encodings
from offrl.runs.fingerprints import Fingerprints
from offrl.runs.folder import FINGERPRINTS
from offrl.runs.run import DataRecord, Run


def fingerprints_of(run: Run) -> Fingerprints | None:
    if (run.path / FINGERPRINTS).exists():
        return Fingerprints.read(run.path)
    try:
        return Fingerprints.of(run.dataset())
    except OffrlError:
        return None


def summary_of(run: Run) -> tuple[DataRecord, list[tuple[Encoding, ...]]]:
    """Of its log's actions and rewards, and of each leaf's columns."""
    leaves = run.architecture.fields
    if not run.data.reward:
        with suppress(OffrlError):
            log = run.dataset()
            return DataRecord.of(log), [fit_encodings(x, log.store) if x.states is None else () for x in leaves]
    return run.data, [leaf.encodings for leaf in leaves]
