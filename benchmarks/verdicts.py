"""How often the interval holds the exact value, and the verdict is right, over many logs of small MDPs."""

from itertools import product
from pathlib import Path

import numpy as np
from mdps import KINDS, MDPS, Mdp

import offrl
from offrl.evaluation.offline import estimate

# The policy, the logger's value over the policy's, the logger's share of random actions, and the log's size.
CASES = {
    "gain of a fifth": ("trained", 1 / 1.2, 0.4, 1.0),
    "no gain": ("middling", 1.0, 0.4, 0.3),
    "loss": ("middling", 1.15, 0.4, 0.3),
    "thin, no gain": ("middling", 1.0, 0.03, 0.1),
    "thin, gain": ("trained", 1 / 1.2, 0.03, 0.1),
}
EPISODES = {"short": 2_000, "long": 300, "deadline": 1_000, "ledge": 2_000, "ridge": 500}


def policies(name: str, kind: str, folder: Path) -> dict[str, offrl.Policy]:
    """QR-DQN trained on a log of its own, and a clone of a table that is about as good as acting at random."""
    mdp, rng = MDPS[name], np.random.default_rng(0)
    states, actions = mdp.moves.shape[:2]
    uniform, best = np.full((states, actions), 1 / actions), mdp.extreme(1)
    tables = [_either(best, np.eye(actions)[rng.integers(actions, size=states)], rng) for _ in range(50)]
    middling = min(tables, key=lambda table: abs(mdp.value(table) - 0.6 * mdp.value(uniform) - 0.4 * mdp.value(best)))
    recipes = {
        "trained": (0.7 * uniform + 0.3 * best, {"steps": 1_500}),
        "middling": (0.4 * uniform + 0.6 * middling, {"steps": 500, "algo": "bc"}),
    }
    return {
        role: offrl.train(
            mdp.log(table, EPISODES[name], kind, rng), folder / f"{name}-{kind}-{role}", gamma=mdp.gamma, **options
        )
        for role, (table, options) in recipes.items()
    }


def logger(mdp: Mdp, value: float, randomness: float, rng: np.random.Generator) -> np.ndarray:
    """A random policy that is worth ``value``, or as near to it as its share of random actions allows."""
    states, actions = mdp.moves.shape[:2]
    noise, order = rng.dirichlet(np.full(actions, 8), states), rng.permutation(states)
    best, worst = mdp.extreme(1), mdp.extreme(-1)
    low, high = 0.0, 1.0
    for _ in range(25):
        skill = (low + high) / 2
        # With little randomness, it is right in some states and wrong in the others, so that coverage has holes.
        share = np.clip(skill * states - order, 0, 1)[:, None] if randomness < 0.1 else skill
        table = randomness * noise + (1 - randomness) * (share * best + (1 - share) * worst)
        low, high = (skill, high) if mdp.value(table) < value else (low, skill)
    return table


def trials(name: str, kind: str, judged: dict[str, offrl.Policy], repeats: int, seed: int = 0) -> list[dict]:
    """One row for each fresh log. Every other log lacks its action probabilities."""
    mdp, rows = MDPS[name], []
    truths = {role: mdp.value(mdp.table_of(policy, kind)) for role, policy in judged.items()}
    for (number, (case, (role, ratio, randomness, size))), repeat in product(enumerate(CASES.items()), range(repeats)):
        rng = np.random.default_rng([seed, list(MDPS).index(name), KINDS.index(kind), number, repeat])
        table = logger(mdp, truths[role] * ratio, randomness, rng)
        log = mdp.log(table, round(size * EPISODES[name]), kind, rng, probabilities=repeat % 2 == 0)
        found = estimate(judged[role], log, distribution=False)
        truth, gain = truths[role], truths[role] - mdp.value(table)
        rows.append(
            {
                "mdp": name,
                "observations": kind,
                "case": case,
                "probabilities": "logged" if repeat % 2 == 0 else "fitted",
                "holds": found.interval[0] <= truth <= found.interval[1],
                "holds_gain": found.gain_interval[0] <= gain <= found.gain_interval[1],
                "gain": gain / (truth - gain),
                "verdict": found.verdict,
                "error": (found.value - truth) / truth,
                "width": (found.interval[1] - found.interval[0]) / truth,
            }
        )
    return rows


def summary(rows: list[dict]) -> dict:
    """Shares of the logs. A wrong "better" is counted among the logs with no true gain."""

    def share(flags: list[bool]) -> float | None:
        return round(float(np.mean(flags)), 3) if flags else None

    level = [row["verdict"] == "better" for row in rows if row["gain"] < 1e-4]
    ahead = [row["verdict"] == "better" for row in rows if row["case"] == "gain of a fifth" and row["gain"] < 0.201]
    return {
        "logs": len(rows),
        "holds": share([row["holds"] for row in rows]),
        "holds_gain": share([row["holds_gain"] for row in rows]),
        "logs_without_gain": len(level),
        "wrongly_better": share(level),
        "logs_with_a_fifth": len(ahead),
        "gain_found": share(ahead),
        "inconclusive": share([row["verdict"] == "inconclusive" for row in rows]),
        "median_error": round(float(np.median([abs(row["error"]) for row in rows])), 3),
        "median_width": round(float(np.median([row["width"] for row in rows])), 3),
    }


def _either(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.random((len(first), 1)) < rng.random(), first, second)
