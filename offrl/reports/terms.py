"""What the log's own columns call its reward, its episodes and its steps."""

import re
from dataclasses import dataclass

from offrl.data.schema import Schema

_OWNERS = "customer|client|user|member|subscriber|account|patient|student|player|case|order|machine|store|stay|session"
LONGEST_NAME = 24
_PERIODS = "hour|day|week|month|quarter|year|visit|round"


@dataclass(frozen=True)
class Terms:
    reward: str
    episode: str  # These two take an s in the plural.
    step: str
    formula: str = ""  # The reward's, if it is too long to serve as its name.

    @classmethod
    def of(cls, schema: Schema) -> "Terms":
        pins = dict(schema.pins)
        owner = re.fullmatch(rf"({_OWNERS})[\W_]*(id|no|number|key)?", pins.get("episode", "").casefold())
        period = re.fullmatch(_PERIODS, pins.get("time", pins.get("step", "")).casefold())
        reward = pins.get("reward", "reward")
        reward, formula = ("reward", reward) if len(reward) > LONGEST_NAME else (reward, "")
        return cls(reward, owner[1] if owner else "episode", period[0] if period else "step", formula)

    def total(self, gamma: float, per: str) -> str:
        """What a figure for one episode adds up."""
        period = {"step": self.step, "unit": "unit of time"}.get(per, per)
        later = f", with each {period} counting {100 * (1 - gamma):.3g}% less than the one before" * (gamma < 1)
        later = ", discounted as the log says" if per == "column" else later
        return f"a total over all of one {self.episode}'s {self.step}s{later}"
