"""What a search tried and chose, as JSON and in a sentence."""

from collections.abc import Sequence
from typing import Any

from offrl.printing import rounding
from offrl.runs.run import keeps_close
from offrl.training.search.candidates import Settings
from offrl.training.search.choice import Choice
from offrl.training.search.gains import is_vouched_for
from offrl.training.search.screen import Screened
from offrl.training.search.trials import Trials

KINDS = {
    "sparse": "a sparse model of what each action adds",
    "average": "the one action that is best on average",
    "table": "a lookup table",
    "network": "a neural network",
    "cloning": "to keep to the log's usual action unless another is plainly better",
}


def summary(trials: Trials, screened: Sequence[Screened], choice: Choice | None, chosen: Settings) -> dict[str, Any]:
    return {
        "chosen": chosen,
        "reason": f"Chose {KINDS[_kind(chosen)]}, {_expectation(trials, choice)}.",
        "candidates": [
            {"name": _name(x.settings), "settings": x.settings, "score": x.score}
            | {"gain": x.gain.mean, "chosen": x is choice.chosen}
            for x in choice.judged
        ]
        if choice
        else [],
        "screened": [{"name": _name(x.settings), **x._asdict()} for x in screened],
        "selection_bias": choice.selection_bias if choice else 0.0,
    }


def _expectation(trials: Trials, choice: Choice | None) -> str:
    if choice is None:
        return "but the log cannot say what it would gain"
    gain, usual = choice.chosen.gain, trials.baseline.mean
    if not is_vouched_for(gain, trials.spread):
        return "but the log cannot say what it would gain, since it shows too little of where that leads"
    expected, (low, high) = gain.mean - choice.selection_bias, gain.interval()
    shown, margin = rounding(high - low, usual), max(gain.mean - low, high - gain.mean)
    if trials.risk.kind != "mean":
        aim = f"raise {trials.risk.words} from the log's {shown(usual)}"
        by = f"by {shown(expected)} (give or take {shown(margin)})"
        return f"which is expected to {aim}, {by}" if expected > 0 else f"which is not expected to {aim}"
    if expected <= 0:
        return f"which is not expected to earn more than the log's {shown(usual)} an episode"
    more = f"{shown(expected)} (give or take {shown(margin)}) more"
    return f"which is expected to earn {more} than the log's {shown(usual)} an episode"


def _kind(settings: Settings) -> str:
    if keeps_close(settings):
        return "cloning"
    return next((x for x in (settings.get("advantage"), settings.get("algo")) if x in KINDS), "network")


def _name(settings: Settings) -> str:
    kind, sizes = _kind(settings), "x".join(map(str, settings.get("hidden", ())))
    names = {"cloning": "cloning", "network": f"a {sizes} network" if sizes else "a network"}
    shown = [name for name in ("lasso",) * (kind == "network") + ("behavior_weight",) if name in settings]
    facts = " and ".join(f"{name.replace('_', ' ')} {settings[name]:g}" for name in shown)
    return (KINDS | names)[kind] + f" with {facts}" * bool(facts)
