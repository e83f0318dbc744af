"""Draw a log of simulated intensive care, and compute any policy's exact value on it.

    python datasets/sepsis.py sepsis.h5 --episodes 10000

The MDP and its clinicians' policy come from the ``icu-sepsis`` package (MIT licence; Choudhary, Gupta and
Thomas, "ICU-Sepsis: A Benchmark MDP Built from Real Medical Data", 2024), whose authors estimated them from
the MIMIC-III records. It is a benchmark, not a source of medical advice.
"""

import argparse
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

import offrl
from offrl.data.writing import write_dataset

LIVE, SURVIVAL = 713, 714  # The states below 713 are a patient's; the others end the episode.


class Mdp(NamedTuple):
    features: np.ndarray  # [S, 47], for the S live states.
    transitions: np.ndarray  # [S, A, S + 3]
    start: np.ndarray  # [S]
    clinicians: np.ndarray  # [S, A]


@cache
def load_mdp() -> Mdp:
    package = find_spec("icu_sepsis")  # Found and not imported, since only its arrays are needed.
    if package is None:
        raise offrl.OffrlError("The sepsis MDP is in the icu-sepsis package. Run: pip install icu-sepsis")
    with np.load(Path(package.origin).parent / "envs/assets/dynamics.npz", allow_pickle=False) as arrays:
        features, *rest = (arrays[name][:LIVE] for name in ("state_cluster_centers", "tx_mat", "d_0", "expert_policy"))
    return Mdp(features.astype(np.float32), *rest)


def draw_log(episodes: int, seed: int = 0) -> offrl.Dataset:
    """Whole episodes of the clinicians' policy. Survival pays 1, and nothing else pays."""
    mdp, random = load_mdp(), np.random.default_rng(seed)

    def draw(chances: np.ndarray) -> np.ndarray:
        below = chances.cumsum(1)
        return (below <= random.random((len(below), 1)) * below[:, -1:]).sum(1)

    episode, state, steps = np.arange(episodes), random.choice(LIVE, episodes, p=mdp.start), []
    while len(episode):  # All the episodes that still go on take one step.
        action = draw(mdp.clinicians[state])
        following = draw(mdp.transitions[state, action])
        steps.append(np.stack([episode, state, action, following]))
        episode, state = episode[following < LIVE], following[following < LIVE]
    rows = np.concatenate(steps, 1)
    _, state, action, following = rows[:, rows[0].argsort(kind="stable")]
    return offrl.Dataset.from_arrays(
        observations=mdp.features[state],
        actions=action,
        rewards=(following == SURVIVAL).astype(np.float32),
        terminals=following >= LIVE,
        action_probs=mdp.clinicians[state, action].astype(np.float32),
        num_actions=mdp.clinicians.shape[1],
    )


def exact_value(policy) -> float:
    """The chance of survival under an offrl policy, ``[S]`` actions, or ``[S, A]`` probabilities."""
    mdp = load_mdp()
    table = np.asarray(policy.predict(mdp.features) if hasattr(policy, "predict") else policy)
    if table.ndim == 1:
        moves = mdp.transitions[np.arange(LIVE), table]
    else:
        moves = np.einsum("sa,sat->st", table, mdp.transitions)
    return float(mdp.start @ np.linalg.solve(np.eye(LIVE) - moves[:, :LIVE], moves[:, SURVIVAL]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a log of the clinicians' policy in the ICU-Sepsis MDP.")
    parser.add_argument("out")
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.episodes < 1:
        parser.error("--episodes must be at least 1")
    try:
        data = draw_log(options.episodes, options.seed)
        write_dataset(data, options.out)
    except offrl.OffrlError as error:
        raise SystemExit(f"Error: {error}") from None
    print(f"Wrote {len(data):,} transitions in {data.num_episodes:,} episodes to {options.out}.")


if __name__ == "__main__":
    main()
