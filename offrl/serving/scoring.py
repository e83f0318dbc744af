"""``predict``: a policy's answers for a whole table or log, in a file."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from offrl.config.keywords import Location, Names, Serving, with_keywords
from offrl.data.dataset import Dataset
from offrl.data.finding import Source, files_of
from offrl.data.names import join_names
from offrl.data.tables.large import large_size
from offrl.errors import ConfigError
from offrl.evaluation.logs import run_of
from offrl.files import check_output
from offrl.policy.policy import Policy
from offrl.results.base import Result
from offrl.runs.opening import policy_of
from offrl.serving.predict import Asked, check_format, write_predictions
from offrl.serving.rows import Rows, read_rows, sliced_rows, with_episodes


@with_keywords
def predict(
    policy: Policy | Location,
    data: Source,
    out: Location,
    *,
    keep: Names = None,
    history_from: Source | None = None,
    earned: str | None = None,
    steps_taken: str | None = None,
    discount: str | None = None,
    interval: float | None = None,
    capacity: Mapping[str, float] | None = None,
    quantiles: bool = True,
    explore: float | None = None,
    trial: float | None = None,
    seed: int | None = None,
    **options: Unpack[Serving],
) -> Result:
    """Write the answers for every row to a ``.csv`` or ``.h5`` file. For a frame of decisions, use ``policy.decide``.

    Args:
        keep: Columns to copy beside the decisions.
        history_from: A table of these episodes' earlier rows, or ``"none"`` if all are new.
        earned, steps_taken, discount: For a risk, in place of a history: the columns that say how far each has come.
        quantiles: Whether to write those too.
        trial: The share of the episodes that go to the policy's arm of a trial.
        interval, capacity, explore, seed: As for ``policy.decide``.
    """
    if trial is not None and not 0 < trial < 1:
        raise ConfigError(f"--trial must be a share above 0 and below 1, got {trial!r}.")
    if seed is not None and explore is None and trial is None:
        raise ConfigError("--seed changes nothing without --explore or --trial. Give one, or leave it out.")
    reading: dict[str, Any] = dict(options)
    run = run_of(policy := policy_of(policy, reading))
    earlier = [] if isinstance(history_from, str) and history_from == "none" else files_of(history_from)
    check_format(target := check_output(out, [*run.files, *files_of(data), *earlier]))
    kept: Sequence[str] = [keep] if isinstance(keep, str) else [join_names(keep)] if keep else []
    so_far = {"earned": earned, "step": steps_taken, "discount": discount}
    parts: Iterable[Rows]
    tracker = policy.tracker
    tracks = (tracker.needed or (tracker.is_used and not tracker.carried.counter)) and not any(so_far.values())
    together = capacity or policy.window > 1 or policy.readout.stages or history_from is not None or tracks
    if large := not (together or isinstance(data, Dataset) or reading.get("sample")) and large_size(files_of(data)):
        parts = sliced_rows(policy, files_of(data), large, reading, kept)
    else:
        parts = [read_rows(policy, data, reading, kept, followed=history_from is not None)]
    facts = write_predictions(
        policy,
        (with_episodes(policy, rows, history_from, reading, so_far) for rows in parts),
        target,
        Asked(quantiles, explore, trial, seed, capacity, interval),
        large.rows if large else None,
    )
    facts = {"run": run.name, "out": str(target), **facts}
    return Result(facts, _text(facts))


def _text(facts: dict[str, Any]) -> str:
    rows = facts["rows"]
    lines = [f"Wrote the answers of {facts['run']} for {rows:,} rows to {facts['out']}."]
    if counts := facts["why_not"]:
        total, reasons = sum(counts.values()), ", ".join(f"{reason} ({count:,})" for reason, count in counts.items())
        lines.append(f"In {total:,} of them, the action with the highest value was not chosen: {reasons}.")
    if arms := facts.get("trial"):
        lines.append(
            f"{arms['policy']:,} rows are in the policy arm, and {arms['control']:,} in the control arm, with no "
            "recommendation. Keep the column arm in the next log, and give it to `offrl eval --arm arm`."
        )
    if explored := facts.get("explore"):
        gave = f"Exploring gave {explored['rows']:,} rows another allowed action (--seed {explored['seed']})."
        lines.append(f"{gave} Keep action_prob in the next log.")
        if (cost := explored["cost"]) is not None:
            lines.append(
                f"By the policy's own values, that is expected to cost {cost / rows:,.3g} a decision, in a value of "
                f"{explored['value'] / rows:,.4g}, or {cost:,.{0 if abs(cost) > 100 else 2}f} over these rows."
            )
    return "\n".join(lines)
