"""What a search tried and chose, as a run's record keeps it, with the reason in words."""

from collections.abc import Sequence
from typing import Any

from offrl.ope.estimator import Estimator
from offrl.training.search.candidates import Settings
from offrl.training.search.choice import Choice
from offrl.training.search.screen import Screened


def summary(
    estimator: Estimator, screened: Sequence[Screened], choice: Choice | None, chosen: Settings
) -> dict[str, Any]:
    return {
        "chosen": chosen,
        "reason": _reason(choice, len(screened)),
        "candidates": _candidates(estimator, choice) if choice else [],
        "screened": [{"name": _name(x.settings, False), **x._asdict()} for x in screened],
        "selection_bias": choice.selection_bias if choice else 0.0,
    }


def _candidates(estimator: Estimator, choice: Choice) -> list[dict[str, Any]]:
    baseline = estimator.baseline(estimator.rewards).mean
    return [
        {"name": _name(x.settings, x.clones), "settings": x.settings, "score": x.score}
        | {"gain": x.value.mean - baseline, "chosen": x is choice.chosen}
        for x in choice.judged
    ]


def _name(settings: Settings, clones: bool) -> str:
    if clones:
        return f"cloning with behavior weight {settings['behavior_weight']:g}"
    facts = [
        f"{name.replace('_', ' ')} {settings[name]:g}" for name in ("lasso", "behavior_weight") if name in settings
    ]
    sizes = "x".join(map(str, settings.get("hidden", ())))
    kind = "lookup table" if settings.get("algo") == "table" else f"{sizes} network".strip()
    return f"a {kind}" + f" with {' and '.join(facts)}" * bool(facts)


def _reason(choice: Choice | None, tried: int) -> str:
    fitted = (
        f"Of {tried} ways to learn, none was clearly better at foreseeing what the actions do in held-out episodes."
    )
    if choice is None:
        return f"The log cannot value the candidates, so the choice is by their fit. {fitted}"
    chosen, clones = choice.chosen, [x for x in choice.judged if x.clones]
    named = f"Chose {_name(chosen.settings, chosen.clones)}"
    if not clones:
        judged = f"On held-out episodes, it scored the higher of {len(choice.judged)} finalists."
        return f"{named}. {fitted if len(choice.judged) == 1 else judged}"
    if chosen.clones:
        return (
            f"{named}, which keeps to the log's likeliest action unless a common one is clearly better: on held-out "
            "episodes, no bolder candidate scored as high."
        )
    gain = chosen.value.mean - clones[0].value.mean
    return (
        f"{named}, from {tried} ways to learn and {len(choice.judged)} judged policies. On held-out episodes it "
        f"gained {gain:.3g} over cloning the log, and scored {chosen.score:.3g} once noise and bias were counted."
    )
