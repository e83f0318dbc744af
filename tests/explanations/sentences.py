"""A reader who has only the sentences and the table."""

import re

import numpy as np
import pandas as pd

COMPARE = {"at least": "ge", "on or after": "ge", "below": "lt", "before": "lt"}


def holds(condition, frame):
    name, said = condition.split(" is ", 1)
    column, gaps = frame[name], said.endswith("missing)")
    said = re.sub(r" \(or (is )?missing\)$", "", said)
    if bounds := re.findall(f"({'|'.join(COMPARE)}) (.+?)(?: but |$)", said):
        read = pd.Timestamp if column.dtype.kind == "M" else float
        inside = np.all([getattr(column, COMPARE[word])(read(bound)) for word, bound in bounds], 0)
    else:
        words = re.split(", | n?or ", re.sub("^(not|neither) ", "", said))
        inside = column.isin([x[1:-1] if x[0] == "'" else float(x) for x in words if x != "missing"])
        inside |= column.isna() & ("missing" in words)
        inside = ~inside & column.notna() if said.startswith(("not ", "neither ")) else inside
    return np.asarray(inside | (column.isna() & gaps))


def obey(sentences, frame, allowed=lambda action: True):
    """Each row's action, in the sentences' words. ``allowed`` is asked only where a sentence says so."""
    chosen = np.full(len(frame), "", object)
    for sentence in sentences:
        asked, offers = re.fullmatch(r"(?:Otherwise, |Always )?(?:[Ii]f (.+), )?choose (.+)\.", sentence).groups()
        applies = np.all([holds(condition, frame) for condition in asked.split(" and ")] if asked else [], 0)
        for offer in offers.split(", or else "):
            action = offer.removesuffix(" if that is allowed")
            chosen[(chosen == "") & applies & (action == offer or allowed(action))] = action
    return chosen
