"""robomimic's ``data/demo_<n>`` groups."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from offrl.data.columns import Column
from offrl.data.hdf5.groups import Group
from offrl.data.layouts.flat import gather
from offrl.data.layouts.grouped import episodic_log
from offrl.data.log import Log, Places, flags
from offrl.data.names import natural


def read_robomimic(data: Group, field: Mapping[str, str]) -> Log:
    episodes, simulated = [], "env_args" in data.attribute_names
    for name in sorted((name for name in data.names if name.startswith("demo_")), key=natural):
        demo = data.group(name)
        # In robomimic's own files, `states` is the simulator's and not the agent's.
        names = [part for part in demo.names if part != "states" or not simulated or part in field.values()]
        episodes.append(gather(names, demo.__getitem__, field, demo))
    log = episodic_log("robomimic", episodes, settled=True)
    if (dones := log.fields.get(("done",))) is not None:
        done, last = flags(dones, Places()), log.run_ends()
        log = replace(log, fields=log.fields | {("done",): Column.of(dones.name, done & last)})
        if (done & ~last).any():
            log = log.warned(
                f"dones is set on {(done & ~last).sum():,} steps before their demo's last. "
                "Each demo is one episode, so only its last step can terminate."
            )
        if done[last].all() and ("terminated",) not in log.fields and ("truncated",) not in log.fields:
            log = log.warned(
                "dones is set at the end of every demo, and is read as a termination. If it marks time limits "
                "too, give --max-episode-steps."
            )
    with suppress(ValueError, KeyError, TypeError):  # The environment's name is only a convenience.
        env = json.loads(data.text("env_args") or "")
        setup = json.dumps({"kwargs": env["env_kwargs"]}, sort_keys=True) if "env_kwargs" in env else None
        log = replace(log, env_id=str(env["env_name"]), env_setup=setup)
    return log
