"""Names as people spell them: which role each suggests, and how to match, sort and list them."""

import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import lru_cache

from offrl.errors import DatasetError

_OBSERVATIONS = "observation obs observ ob | state | pixel image img frame screen | feature | s o"


class MissingFieldError(DatasetError):
    """No field plays a role that is needed, or has a name that was given."""


def _next_names(tiers: str) -> str:
    forms = ("next{}", "new{}", "{}next", "{}prime", "{}tp1", "{}snext", "{}sprime", "{}stp1")
    return re.sub(r"\w+", lambda name: " ".join(form.format(name[0]) for form in forms), tiers)


# In lower case, without separators or a plural s. Where a file has several, one before a | wins over one after.
_NAMES = {
    "observation": f"{_OBSERVATIONS} | currentobs currentobservation currentstate",
    "next_observation": f"{_next_names(_OBSERVATIONS)} | sp",
    "action": "action act ac | actionid actionindex actionidx actionname actiontaken | decision | a",
    "reward": "reward rew rwd | r",
    "terminated": "terminated termination isterminated | terminal isterminal | term",
    "truncated": "truncated truncation istruncated | timeout istimeout timedout timelimit timelimittruncated | trunc",
    "done": "done isdone doneflag donesfloat | islast episodeterminal episodeend endofepisode episodedone"
    " | ended finished gameover",
    "not_done": "notdone notterminal nonterminal notterminated continue | discount | mask",
    "first": "isfirst episodestart",
    "action_prob": "actionprob actionprobability actionprobabilitie | propensity propensitie propensityscore pscore"
    " behaviorprob behaviourprob loggingprob",
    "action_log_prob": "actionlogprob actionlogp samplelogprob",
    "action_mask": "actionmask | legalaction validaction availaction availableaction legalactionmask legalactionsmask"
    " validactionmask legalmask legalmove",
    "next_action_mask": "nextactionmask",
    "episode": "episode episodeid episodeindex episodeidx episodenumber episodenum episodeno ep epid epidx epsid"
    " | trajectory trajectoryid traj trajid trajidx | session sessionid",
    "length": "episodelength eplength eplen trajlength trajlen seqlen | length",
    "env": "env envid envindex envidx",
    "step": "step timestep stepid stepindex stepidx stepnumber stepcount episodestep | t",
    "time": "timestamp time datetime | date",
}
_RANKS = {
    name + plural: (role, rank)
    for role, tiers in _NAMES.items()
    for rank, tier in enumerate(tiers.split("|"))
    for name in tier.split()
    for plural in ("", "s")
    if len(name) > 1 or not plural
}
CONTEXT_ROLES = (
    "confounder",
    "cluster",
    "weight",
    "arm",
    "gamma",
)  # No name suggests these: a weight may be a patient's.
ROLES = (*_NAMES, *CONTEXT_ROLES)
ESSENTIAL_ROLES = ("observation", "action", "reward")
FLAG_ROLES = ("terminated", "truncated", "done")
LABEL_ROLES = ("episode", "env", "step", "time")
COMPUTED_ROLES = ("reward", "terminated", "truncated", "done", "action_prob")  # These take an expression.
TERMINATION_ROLES = ("terminated", "done", "not_done")
OBSERVED = ("observation", "next_observation", "action_mask", "next_action_mask")


def plain(name: str) -> str:
    """The name without case, separators, a unit in brackets, or a suffix such as ``_t`` or ``_buf``."""
    name = re.sub("['\u2032]$", "prime", unicodedata.normalize("NFC", name))
    letters = re.sub(r"\s\(.*\)\s*$|(?<=.)_t$|[\W_]", "", name.casefold())
    return re.sub(r"(?<=.)(buf|buffer|array|list)$", "", letters)


def role_of(name: str) -> str | None:
    """The role that a name suggests."""
    return _RANKS.get(plain(name), (None, 0))[0]


def natural(name: str) -> list[str | int]:
    """A sorting key that puts ``obs_2`` before ``obs_10``."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]{1,18})", name))]


@lru_cache(maxsize=64)  # The groups of a file's episodes all hold the same names.
def find_roles(names: tuple[str, ...]) -> Mapping[str, list[list[str]]]:
    """Each role's best candidates. A candidate is one name, or a family such as ``obs_0, obs_1``."""
    found: dict[str, dict[tuple[int, bool, str], list[str]]] = {}
    for name in names:
        root = name if role_of(name) else _family(name)
        if root is not None:
            role, rank = _RANKS[plain(root)]
            label = name if root == name else plain(root)
            found.setdefault(role, {}).setdefault((rank, root != name, label), []).append(name)
    return {
        role: [_in_order(members) for key, members in options.items() if key[:2] == min(options)[:2]]
        for role, options in found.items()
    }


def _in_order(names: list[str]) -> list[str]:
    """Columns that differ only by a number go by that number. Others keep the file's order."""
    numbered = len({re.sub(r"\d+", "", plain(name)) for name in names}) == 1
    return sorted(names, key=lambda name: natural(name.casefold())) if numbered else names


def _family(name: str) -> str | None:
    """The stem of a name that is one column of a vector: ``obs`` of ``obs_3`` or of ``obs.speed``."""
    stems = [re.sub(r"[\W_]*\d+[\])]?\s*$", "", name)]
    if role_of(stems[0]) in (*OBSERVED, "action", "action_prob"):
        return stems[0]
    words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip()))
    if len(words) < 2 or words[-1].casefold() in ("dim", "shape", "space", "size", "mean", "std", "names"):
        return None
    if words[-1].casefold() == "next" and role_of(words[0]) == "observation":
        return f"next_{words[0]}"
    stems = ["_".join(words[:2]), words[0]]
    return next((root for root in stems if len(root) > 1 and role_of(root) in OBSERVED[:2]), None)


def split_names(text: str) -> list[str]:
    """A list with commas. A name that holds one goes in backticks."""
    return [ticked or bare.strip() for ticked, bare in re.findall(r"(?:^|,)\s*(?:`([^`]*)`\s*|([^,]*))", text)]


def join_names(names: Iterable[object]) -> str:
    return ",".join(f"`{name}`" if "," in name else name for name in map(str, names))


def typed(text: str) -> str:
    """As one word of a shell. Double quotes leave an expression's own readable, where they are safe."""
    return shlex.quote(text) if shlex.quote(text) == text or re.search(r'[`$"\\]|!(?!=)', text) else f'"{text}"'


def field_option(role: str, value: str) -> str:
    return f"--field {typed(f'{role}={value}')}"


def match_names(names: Iterable[str], wanted: str) -> list[str]:
    """The names that ``--field`` asks for, as a list with commas or wildcards. Empty if one is missing."""
    names = dict.fromkeys(names)
    if wanted in names:
        return [wanted]
    matches = []
    for pattern in split_names(wanted):
        found = (
            [pattern] * (pattern in names)
            or [name for name in names if plain(name) == plain(pattern) and "*" not in pattern]
            or [name for name in names if fnmatchcase(name.casefold(), pattern.casefold())]
        )
        if not found:
            return []
        matches += _in_order(found)
    return list(dict.fromkeys(matches))


def assign_roles(names: Iterable[str], field: Mapping[str, str]) -> dict[str, list[str]]:
    """The names that play each role: those that the user gave, and otherwise the usual ones."""
    names = tuple(names)
    given = {role: match_names(names, wanted) for role, wanted in field.items()}
    for role, matches in given.items():
        if not matches and field[role]:
            absent = next((part for part in split_names(field[role]) if not match_names(names, part)), "")
            advice = "".join(f" Did you mean {name!r}?" for name in get_close_matches(absent, names, 1))
            raise MissingFieldError(
                f"--field {role}={field[role]} matches nothing: there is no {absent!r}.{advice} "
                f"The fields are {listing(names, 40)}."
            )
    roles = {role: matches for role, matches in given.items() if matches}
    # A feature can also order the rows.
    shared = {name for name in roles.get("observation", ()) if role_of(name) in ("episode", "step")}
    taken = {name for matches in roles.values() for name in matches} - shared
    for role, candidates in find_roles(tuple(name for name in names if name not in taken)).items():
        if role in field:
            continue
        if len(candidates) > 1 and role != "time":
            raise DatasetError(
                f"Both {candidates[0][0]!r} and {candidates[1][0]!r} could be the field {role}. "
                f"Choose with --field {role}=NAME."
            )
        roles[role] = candidates[0]
    if "observation" in roles and "next_observation" in roles:
        following = {stem(name): name for name in roles["next_observation"]}
        stems = [stem(name) for name in roles["observation"]]
        if sorted(stems) == sorted(following):
            roles["next_observation"] = [following[each] for each in stems]
        elif "observation" in field and "next_observation" not in field:
            del roles["next_observation"]  # They go with the usual observations, not with those that the user chose.
    return roles


def stem(name: str) -> str:
    """What the names of an observation and of its next observation have in common."""
    return re.sub("next|new|prime|tp1|^sp$", "", plain(name)).rstrip("s")


def listing(items: Iterable[object], limit: int = 20) -> str:
    """The first few items, with commas."""
    words = [str(item) for item in items]
    more = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return (", ".join(words[:limit]) or "none") + more
