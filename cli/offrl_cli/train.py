"""``offrl train``."""

from collections.abc import Callable
from dataclasses import MISSING
from functools import wraps
from typing import Any

import click

from offrl.config.config import flag, shown
from offrl.config.options import OPTIONS, SEARCHED, TUNED, Text
from offrl.config.presets import PRESETS
from offrl_cli.output import emit, json_option
from offrl_cli.reading import reading_options


def training_options(function: Callable[..., None]) -> Callable[..., None]:
    """A flag for each option. One that is not given stays None, for a file or a run to fill."""
    for entry in reversed(OPTIONS.values()):
        kind, name, text = entry.metadata["kind"], flag(entry.name), entry.metadata["help"]
        settings: dict[str, Any] = {"type": kind}
        if kind is bool:
            name = f"{name}/--no-{name[2:]}"
        elif kind in (list, Text):  # A second Text is refused, where click would keep only the last.
            settings = {"metavar": "EXPRESSION", "multiple": True, "callback": lambda ctx, param, texts: texts or None}
            text += " Repeatable." * (kind is list)
        elif kind is tuple:
            settings = {"metavar": "SIZES"}
        elif isinstance(kind, tuple):
            settings = {"metavar": "|".join(choice for choice in kind if choice != "custom")}
        default = "" if entry.default is MISSING else shown(entry.default)
        if entry.name in SEARCHED:
            start = f", from {shown(TUNED[entry.name])}" if entry.name in TUNED else ""
            default = f"tuned{start}" + f"; {default} without tuning" * bool(default)
        text += f"  [default: {default}]" * bool(default)
        function = click.option(name, entry.name, default=None, help=text, **settings)(function)
    return function


def job_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add what `train` and `sweep` share, and pass it as ``given``, ``config`` and ``environment``."""

    @click.option("--dataset", multiple=True, metavar="PATH", help="The log. Repeat it for several files.")
    @click.option("--config", metavar="FILE.toml", help="Options from a file. Flags override it.")
    @click.option("--from", "from_run", metavar="RUN", help="Start with this run's options, features and weights.")
    @click.option("--unfinished", is_flag=True, default=None, help="Take a --from run whose training has not ended.")
    @training_options
    @click.option("--eval-env", metavar="ID", help="Where --eval-every plays. By default, the log's own environment.")
    @click.option("--eval-env-factory", metavar="MODULE:FUNCTION", help="A function that makes that environment.")
    @reading_options
    @wraps(function)
    def command(dataset: tuple[str, ...], resume: bool, config: str | None, **others: Any) -> None:
        environment = others.pop("eval_env"), others.pop("eval_env_factory")
        given = {name: others.pop(name) for name in ("out", "from_run", "unfinished", *OPTIONS)} | others.pop("reading")
        if not (dataset or resume or config or given["from_run"]):
            raise click.UsageError("Missing option '--dataset'.")
        if all(environment):
            raise click.UsageError("Give either --eval-env or --eval-env-factory, not both.")
        if any(environment) and not (given["eval_every"] or resume or config):
            raise click.UsageError("An environment to evaluate in needs --eval-every N.")
        function({"dataset": dataset or None, "resume": resume or None, **given}, config, environment, **others)

    return command


@click.command("train", epilog="A default that is not shown is chosen from the log's shape and size.")
@click.option("--out", metavar="DIR", help="The run's folder. By default, a new one under runs/.")
@click.option("--resume", is_flag=True, help="Continue the run in --out, or start it if there is none.")
@job_options
@json_option
def command(
    given: dict[str, Any], config: str | None, environment: tuple[str | None, str | None], as_json: bool
) -> None:
    """Validate a log, train a policy on it, and write a run folder."""
    from offrl.training.scorers import scorer
    from offrl.training.train import fit

    outcome = fit(given, config, scorer(*environment))
    if not outcome.leads:
        return
    run = outcome.run
    result: dict[str, Any] = {"run": str(run.path), "steps": run.plan.steps}
    for name in ("seconds", "updates_per_second", "device", "kernel", "compiled", "captured"):
        result[name] = getattr(outcome, name)
    if run.plan.forbid:
        result["forbid"] = run.data.breaches
    result["tuning"] = run.tuning or None
    if run.budget:
        result["limit"] = {"limit": run.plan.limit, **run.budget}
    if run.origin:
        result |= {"from": run.origin, "drift": run.drift}
    pace = "with the search" if run.tuning else f"{outcome.updates_per_second:,.0f} a second"
    summary = (
        f"Trained {run.plan.algo} for {outcome.updates:,} updates in {outcome.seconds:.1f} s "
        f"({pace}, {outcome.device}, {outcome.kernel} kernels)."
        if outcome.updates
        else f"All {run.plan.steps:,} updates were already made."
    )
    if PRESETS[run.plan.algo].solved and outcome.updates:
        summary = f"Solved a lookup table in {outcome.seconds:.1f} s."
    if run.plan.folds and outcome.updates:
        summary += f"\nBeside it, {run.plan.folds} models each left out a fold, so `offrl eval` can use every episode."
    if scored := [row for row in run.metrics() if "score" in row]:
        best = max(reversed(scored), key=lambda row: row["score"])
        result["best"] = {"step": best["step"], "score": best["score"]}
        summary += f"\nBest score: {best['score']:.4g} at update {best['step']:,}, kept as best.safetensors."
    if run.tuning:
        summary += f"\n{run.tuning['reason']}"
        summary += f"\n{advice['words']}" if (advice := run.tuning.get("history")) else ""
        summary += f"\nTo skip the search next time, add: {_typed(run.tuning['chosen'])}"
    if "cost" in run.budget:
        summary += f"\n{_trade_off(run.plan.limit, run.budget)}"
    emit(result, f"{summary}\nRun: {run.path}", as_json=as_json)


def _typed(settings: dict[str, Any]) -> str:
    flags = (
        flag(name if value else f"no-{name}") if isinstance(value, bool) else f"{flag(name)} {shown(value)}"
        for name, value in settings.items()
    )
    return " ".join(["--no-tune", *flags])


def _trade_off(limit: str, budget: dict[str, Any]) -> str:
    lines = [f"{'price':>10} {'total':>10} {'return':>10}  (estimated)"] * bool(budget["curve"])
    lines += [f"{x['price']:>10.4g} {x['cost']:>10.4g} {x['value']:>10.4g}" for x in budget["curve"]]
    (low, high), outcome = budget["cost_interval"], "keeps" if budget["met"] else "does not keep"
    lines.append(
        f"At a price of {budget['price']:.4g}, the policy {outcome} the limit {limit}: "
        f"it comes to about {budget['cost']:.4g} ({low:.3g} to {high:.3g}), and the log to {budget['logged']:.4g}."
    )
    return "\n".join(lines)
