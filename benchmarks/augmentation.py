"""What does --augment gain on a small log of noughts and crosses, by each policy's exact value?

python -m benchmarks.augmentation
"""

import tempfile

import numpy as np

import offrl
from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for
from benchmarks.harness.records import record, table
from benchmarks.worlds.noughts import exact_value, random_games


def trained_value(games: int, seed: int, **options: object) -> float:
    with tempfile.TemporaryDirectory() as out:
        return exact_value(
            offrl.train(random_games(games, seed), out, gamma=1, seed=seed, threads=1, folds=0, **options)
        )


def main() -> None:
    parser_for(__doc__).parse_args()
    values = {
        name: [round(trained_value(200, seed, augment=augment, steps=3000), 3) for seed in range(3)]
        for name, augment in (("plain", False), ("augment", True))
    }
    rows = [[name, f"{np.mean(each):.2f}", each] for name, each in values.items()]
    record(RESULTS / "augmentation.json", {"values": values}, table(["200 random games", "Mean", "Seeds"], rows))


if __name__ == "__main__":
    main()
