"""The first screen: the recommendation, the gain, how sure it is, what changes and what could go wrong."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from offrl.data.actions import Actions
from offrl.data.cells import Cells
from offrl.explanations.result import RowGroup
from offrl.printing import relative, span
from offrl.reports.findings import Findings
from offrl.reports.markup import Child, bullets, name, names, tag, whisker

THIN = 0.02  # The share of unsupported steps that is worth a manager's notice.
NOTICED = 0.03  # A change in an action's share of the decisions.


def first_screen(found: Findings) -> Element:
    kind, headline, advice = recommendation(found)
    shown, terms = found.shown, found.terms

    def tile(title: str, value: str, note: str = "") -> Element:
        return tag("div", title, tag("b", value), tag("small", found.measure, f" per {terms.episode}{note}"))

    tiles = (
        tile("Today's practice", shown(found.baseline)),
        tile("The new policy", shown(found.value)),
        tile("Expected gain", shown(found.gain, "+"), relative(found.gain, found.baseline)),
    )
    answers = (
        tag("div", tag("h3", "How sure is it?"), _certainty(found)),
        tag("div", tag("h3", "What changes?"), bullets(_changes(found))),
        tag("div", tag("h3", "What could go wrong?"), bullets(_risks(found))),
    )
    return tag(
        "section",
        tag("small", "Recommendation"),
        tag("h1", headline),
        tag("p", advice, kind="lead"),
        tag("div", tiles, kind="figures"),
        tag("div", answers, kind="answers"),
        terms.formula and tag("p", f"The {terms.reward} is ", name(terms.formula), ".", kind="note small"),
        tag("p", f"Each figure is {terms.total(found.gamma, found.per)}." * found.sequential, kind="note small"),
        kind=f"verdict {kind}",
    )


def recommendation(found: Findings) -> tuple[str, Child, Child]:
    """The colour, the headline, and the sentence below it."""
    reward, episodes, parts = found.measure, f"{found.terms.episode}s", found.breakdown
    if found.recommendation == "keep":
        return "worse", "Keep today's practice", ["The new policy would lower ", reward, "."]
    if found.recommendation == "collect":
        unproven = "The evidence does not show that the new policy raises ", reward, "."
        return "inconclusive", "Do not launch yet", unproven
    if found.over_limit:
        advice = "It raises ", reward, ", but does not keep the limit ", name(found.run.plan.limit), "."
        return "inconclusive", "Do not launch at this budget", advice
    testing, size = found.recommendation == "test", found.estimate and found.estimate.trial_episodes
    headline, raises = ("Test it first", "It seems to raise ") if testing else ("Launch the new policy", "It raises ")
    trial = (
        f" The log was not randomised, so only a trial can prove it. That needs about {size or 0:,} {episodes}."
        * testing
    )
    if parts.by and parts.harmed:
        where = headline, ", but not where ", name(parts.by), " is ", names(parts.harmed, 3, "or")
        return "inconclusive", where, [raises, reward, f" on the whole, but lowers it for those {episodes}.{trial}"]
    return "inconclusive" if testing else "better", headline, [raises, reward, f".{trial}"]


def _certainty(found: Findings) -> Iterator[Child]:
    if found.gain_interval:
        yield whisker(found.gain, found.gain_interval, found.gain_interval, f"{found.verdict} labelled")
        if found.obstacle:
            interval = span(found.gain_interval, found.shown, "+")
            yield tag("p", f"The 95% interval is {interval}, but it cannot be relied on. {found.obstacle}")
        else:
            ends = tag("b", " and ".join(found.shown(end, "+") for end in found.gain_interval))
            unsure = " That includes no gain at all." * (found.verdict == "inconclusive")
            yield tag("p", "The gain very likely lies between ", ends, f" (95% interval).{unsure}")
    else:
        yield tag("p", found.reason)
    parts = found.breakdown
    if parts.by and {effect.verdict for effect in parts.segments.values()} == {"better"}:
        yield tag("p", "It gains in every group by ", name(parts.by), ".")
    yield tag("p", found.advice) if found.advice else None
    estimate = found.estimate
    if estimate and estimate.baseline_since is not None:
        yield tag("p", "Today's practice is what the log did from ", name(str(estimate.baseline_since)), " on.")
    kind = {"randomised": ", whose actions were randomised", "observational": ", not from a trial"}
    yield tag("p", f"{found.evidence}{kind[estimate.evidence] if estimate else ''}.", kind="note")


def _changes(found: Findings) -> Iterator[Child]:
    if not (found.departures and found.explanation):
        yield "This needs the log, which cannot be read now."
        return
    yield f"It would change {found.departures.changed / found.departures.steps:.0%} of the logged decisions."
    for column, label, before, after in _shifts(found.run.architecture.schema.actions, found.explanation.everyone):
        way = "up" if after > before else "down"
        yield name(column), " is ", name(label), f" in {after:.0%} of them, {way} from {before:.0%}."
    if leading := list(found.explanation.groups):
        yield "It goes mostly by ", names(leading), "."
    for outcome, effect in found.breakdown.outcomes.items():
        if effect.verdict != "inconclusive":
            today, then, *_ = effect.figures()
            way = "rises" if effect.verdict == "higher" else "falls"
            yield name(outcome), f" {way} from {today} to {then} per {found.terms.episode}."


def _shifts(actions: Actions, mix: RowGroup) -> list[tuple[str, str, float, float]]:
    """The label that grows most and the one that shrinks most, in any action column, with their shares."""
    shifts = []
    for column, labels in ({"action": np.array(actions.columns)} if actions.one_hot else actions.by_column()).items():
        words = Cells.of(column, labels).text()
        for word in dict.fromkeys(words):
            before, after = (float(np.dot(shares, words == word)) for shares in (mix.logged, mix.policy))
            shifts.append((column, word or "empty", before, after))
    shifts.sort(key=lambda shift: shift[2] - shift[3])
    # With two actions, one's rise says all.
    return [shift for shift in [shifts[0], *shifts[2:][-1:]] if abs(shift[3] - shift[2]) >= NOTICED]


def _risks(found: Findings) -> Iterator[Child]:
    parts, episodes, shown = found.breakdown, f"{found.terms.episode}s", found.amount
    reward = name(found.terms.reward)
    if found.risk.kind != "mean":
        change = f"{'gives up' if found.mean_gain < 0 else 'also gains'} {shown(abs(found.mean_gain))} of "
        yield f"On average it {change}", name(found.terms.reward), f" per {found.terms.episode}."
    unproven = [label for label, effect in parts.segments.items() if effect.verdict == "inconclusive"]
    if parts.by and parts.harmed:
        yield tag("strong", f"It harms {episodes} whose ", name(parts.by), " is ", names(parts.harmed, 4, "or"), ".")
    if parts.by and unproven:
        where = name(parts.by), " is ", names(unproven, 4, "or")
        yield "There is too little evidence to rule out a loss where ", where, "."
    elif not parts.by and not found.played:
        yield f"Groups of {episodes} were not checked one by one, and some may lose."
    if (spent := parts.spending) and spent.verdict != "kept":
        limit = "The limit ", name(spent.text), f" is {spent.verdict}: it comes to {spent.amount()}."
        yield limit if spent.verdict == "probably kept" else tag("strong", limit)
    elif found.run.plan.limit and not spent:
        yield "This evidence cannot check the limit ", name(found.run.plan.limit), f".{found.budgeted}"
    for outcome, effect in parts.outcomes.items():
        if effect.verdict == "inconclusive":
            yield name(outcome), f" may rise or fall: the change is {effect.figures()[3]}."
    if found.distribution:
        level, worst, log = (found.distribution["cvar"][key][1] for key in ("levels", "policy", "log"))
        today = "as it does" if shown(log) == shown(worst) else f"against {shown(log)}"
        yield f"In the worst {level:.0%} of {episodes}, ", reward, f" averages {shown(worst)}, {today} today."
    if found.unsupported > THIN:
        yield f"{found.unsupported:.0%} of its decisions have little precedent in the log."
    if not isinstance(own := found.forecast, str) and own.is_off:
        yield f"Its own forecasts are too {'high' if own.forecast > own.value else 'low'}. Plan with the figures here."
    if not found.estimate:
        yield "The real task may differ from the environment that it was tried in."
        return
    if hidden := found.estimate.hidden_influence:
        yield f"Past decisions may have rested on something that the log does not record. {hidden}"
    yield f"The figures may be wrong if future {episodes} are unlike those in the log."
