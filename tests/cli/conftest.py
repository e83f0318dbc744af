import numpy as np
import pytest

import offrl
from offrl.data.writing import write_dataset
from tests.logs import TINY


def write_bets(path, seed):
    """One step an episode. Action 1 pays 1 with chance 0.8, and action 0 always pays 0.4."""
    random = np.random.default_rng(seed)
    actions = random.integers(2, size=1000)
    data = offrl.Dataset.from_arrays(
        observations=random.integers(2, size=(1000, 2)).astype("f4"),
        actions=actions,
        rewards=np.where(actions, random.random(1000) < 0.8, 0.4),
        terminals=np.ones(1000, bool),
        action_probs=np.full(1000, 0.5),
    )
    write_dataset(data, path)


@pytest.fixture(scope="session")
def bets(tmp_path_factory):
    """A folder with ``log.h5``, ``fresh.h5``, and two runs on the first: ``bold`` bets and ``safe`` does not."""
    folder = tmp_path_factory.mktemp("bets")
    write_bets(folder / "log.h5", 0)
    write_bets(folder / "fresh.h5", 1)
    options = {**TINY, "batch_size": 64, "steps": 200, "lr": 0.02, "holdout": 0.3, "behavior_weight": 0}
    offrl.train(folder / "log.h5", folder / "bold", **options)
    offrl.train(folder / "log.h5", folder / "safe", risk="cvar:0.2", **options)
    return folder
