"""What the user may say about a file that the file does not say itself."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from offrl.data.limits import MAX_ACTIONS, MAX_ROWS
from offrl.data.names import CONTEXT_ROLES, ROLES, join_names, plain, role_of, split_names
from offrl.errors import ConfigError

_RANGES = {"num_actions": (1, MAX_ACTIONS), "max_episode_steps": (1, MAX_ROWS), "action_base": (0, 1)}
_ONE_STEP = (None, 1, "terminated", "step", "same_step")  # The values that agree with it.


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The reading options, as JSON values. ``None`` leaves the matter to the file."""

    num_actions: int | None = None
    max_episode_steps: int | None = None
    action_base: int | None = None
    reward_alignment: str | None = None
    autoreset: str | None = None
    field: Mapping[str, str] | None = None  # From role to name. An empty name leaves the role unfilled.
    categorical: Sequence[str] | None = None
    actions: Sequence[str] | None = None
    episode_end: str | None = None
    one_step: bool | None = None
    stage: Sequence[str] | None = None  # For each, its new features and its action.
    duplicates: str | None = None
    sample: float | None = None
    sheet: str | None = None
    encoding: str | None = None
    date_format: str | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                if not isinstance(value, Integral) or not low <= int(value) <= high:
                    raise ConfigError(f"{name} must be a whole number from {low} to {high:,}, got {value!r}.")
                object.__setattr__(self, name, int(value))
        for name, choices in (
            ("reward_alignment", ("step", "arrival")),
            ("autoreset", ("same_step", "next_step")),
            ("episode_end", ("terminated", "truncated")),
            ("duplicates", ("drop", "keep")),
        ):
            if (value := getattr(self, name)) not in (None, *choices):
                raise ConfigError(f"{name} must be {' or '.join(choices)}, got {value!r}.")
        if self.reward_alignment == "arrival" and self.autoreset == "same_step":
            raise ConfigError(
                "Rewards aligned to arrival keep each final observation in a row of its own, and same_step "
                "says that there is no such row. Give only one of the two."
            )
        if self.one_step not in (None, True, False):
            raise ConfigError(f"one_step must be true or false, got {self.one_step!r}.")
        others = ("episode_end", "max_episode_steps", "autoreset", "reward_alignment")
        if self.one_step and (other := next((x for x in others if getattr(self, x) not in _ONE_STEP), None)):
            raise ConfigError(f"With one_step, every row is a whole episode, so {other} does not apply. Leave it out.")
        if self.sample is not None and not (isinstance(self.sample, int | float) and 0 < abs(self.sample) <= 1):
            raise ConfigError(f"sample must be a share above 0 and at most 1, or its negative, got {self.sample!r}.")
        self._check_texts()
        self._check_stages()
        for name in ("categorical", "actions"):
            object.__setattr__(self, name, _listed(name, getattr(self, name)))
        if self.field is not None:
            object.__setattr__(self, "field", _by_role(self.field))

    def _check_stages(self) -> None:
        stages = [self.stage] if isinstance(self.stage, str) else self.stage
        if stages is not None and not (isinstance(stages, list | tuple) and all(isinstance(x, str) for x in stages)):
            raise ConfigError(
                f'stage must be a list of texts, such as ["age:first", "response:second"], got {stages!r}.'
            )
        object.__setattr__(self, "stage", [" ".join(x.split()) for x in stages] if stages else None)
        others = (
            "one_step",
            "episode_end",
            "max_episode_steps",
            "autoreset",
            "reward_alignment",
            "actions",
            "duplicates",
        )
        if stages and (other := next((x for x in others if getattr(self, x) not in (None, "keep")), None)):
            raise ConfigError(f"With stages, every row is a whole episode, so {other} does not apply. Leave it out.")

    def _check_texts(self) -> None:
        for name in ("sheet", "encoding", "date_format"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ConfigError(f"{name} must be text, got {value!r}.")
        if self.date_format is not None and "%" not in self.date_format:
            raise ConfigError(f"date_format is written as for strptime, such as %d/%m/%Y. Got {self.date_format!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ConfigError(f"{self.encoding!r} is no encoding. Give one such as cp1252 or utf-16.") from None


def _by_role(field: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(field, Mapping):
        raise ConfigError(f"field must map roles to names, such as {{'reward': 'profit'}}, got {field!r}.")
    names: dict[str, list[str]] = {}
    for key, name in field.items():
        word = plain(str(key)).removesuffix("s")
        if (role := word if word in (*CONTEXT_ROLES, "first") else role_of(str(key))) is None:
            raise ConfigError(f"{key!r} is not the role of a field. The roles are {', '.join(ROLES)}.")
        text = name.strip() if isinstance(name, str) else join_names(_listed(role, name) or ())
        names.setdefault(role, []).append(text)
    return {role: ",".join(parts) for role, parts in names.items()}


def _listed(name: str, value: object) -> list[str] | None:
    """From a list, or from text with commas. An action in several columns may be a tuple of its labels."""
    if value is None or isinstance(value, str):
        return split_names(value) if value else None
    if not isinstance(value, Iterable):
        raise ConfigError(f"{name} must be a list, or names with commas between, got {value!r}.")
    return ["/".join(map(str, item)) if isinstance(item, list | tuple) else str(item) for item in value] or None
