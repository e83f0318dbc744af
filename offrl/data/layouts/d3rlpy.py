"""The dumps of d3rlpy's three generations, and Minari 0.2, which began as a copy of the second."""

from collections.abc import Mapping

import numpy as np

from offrl.data.hdf5.groups import Group
from offrl.data.layouts.flat import find_fields, require_fields
from offrl.data.layouts.grouped import episodic_log, numbered_episodes, padded_episodes
from offrl.data.log import CONTINUOUS, Fields, Log
from offrl.errors import DatasetError


def read_buffer(root: Group, field: Mapping[str, str]) -> Log:
    """``ReplayBuffer.dump``, from 2.0.4."""
    episodes = numbered_episodes(root, field)
    if len(episodes) != (declared := int(root.column("num_episodes").read().item())):
        raise DatasetError(f"num_episodes is {declared:,}, but {len(episodes):,} are stored. Dump it again.")
    for fields in episodes:
        require_fields(fields)
        if ("terminated",) not in fields:
            raise DatasetError(f"The episode of {fields['action',].name} has no terminated flag. Dump it again.")
    return episodic_log("d3rlpy2", episodes)


def read_stacked(root: Group) -> Log:
    """2.0.2 and 2.0.3, which stacked episodes of equal length."""
    names = {"action": "actions", "reward": "rewards", "terminated": "terminated"}
    fields: Fields = {(role,): root.column(name) for role, name in names.items()}
    for name in sorted(root.names, key=lambda name: (len(name), name)):
        if name.startswith("observations"):
            fields["observation", *name.split("_")[1:]] = root.column(name)
    count, length = fields["action",].shape[:2]
    return episodic_log("d3rlpy2", padded_episodes(fields, np.full(count, length)))


def read_mdp_dataset(root: Group, field: Mapping[str, str]) -> Log:
    """``MDPDataset.dump``. Before 1.1, which added ``version``, rewards lay one row after their action."""
    if not root.column("discrete_action").read().all():
        raise DatasetError(f"discrete_action is false, so the actions are continuous. {CONTINUOUS}")
    fields = find_fields(root, field)
    require_fields(fields, root.names)
    if "terminations" in root:
        named = "environment_name" in root
        env_id = str(root.column("environment_name").read().item()) if named else None
        return Log(layout="minari", fields=fields, env_id=env_id)
    old = "version" not in root
    return Log(layout="d3rlpy0" if old else "d3rlpy1", fields=fields, arrival=old)
