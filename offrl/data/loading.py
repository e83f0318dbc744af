"""Reading files of any known layout as one dataset."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from offrl.data.cache import Cache
from offrl.data.dataset import Dataset, assemble
from offrl.data.episodes import cut_episodes
from offrl.data.hdf5 import open_root
from offrl.data.layouts.bare import read_observations
from offrl.data.layouts.recognition import read_log
from offrl.data.layouts.table import read_table
from offrl.data.opening import HDF5_ERRORS, Files
from offrl.data.options import ReadOptions
from offrl.data.sources import Paths, find_files, is_table
from offrl.errors import DatasetError, OffrlError


def load_dataset(
    path: Paths,
    *,
    num_actions: int | None = None,
    max_episode_steps: int | None = None,
    action_base: int | None = None,
    reward_alignment: str | None = None,
    autoreset: str | None = None,
    field: Mapping[str, str] | None = None,
) -> Dataset:
    """Read and validate a log of decisions.

    Args:
        path: A file, a folder of shards, a Minari folder or local id, or a list of those.
        num_actions: The number of actions, if some were never logged.
        max_episode_steps: The time limit, if the file leaves it unmarked or records it as a termination.
        action_base: The number of the first action, 0 or 1.
        reward_alignment: ``"arrival"`` if rewards and flags lie one row after their action, else ``"step"``.
        autoreset: Whether the row after an episode's end starts the next (``"same_step"``) or holds the
            final observation (``"next_step"``).
        field: The name of the field for each role, such as ``{"reward": "profit"}``.

    Raises:
        DatasetError: The data cannot be read, or is faulty. Doubts are in the result's ``warnings``.
    """
    options = ReadOptions(
        num_actions=num_actions,
        max_episode_steps=max_episode_steps,
        action_base=action_base,
        reward_alignment=reward_alignment,
        autoreset=autoreset,
        field=field,
    )
    return _load(path, options, bare=False)


def load_observations(path: Paths, options: ReadOptions) -> Dataset:
    """Rows to be scored, which need no actions, rewards or flags. Those of the result are stand-ins."""
    return _load(path, ReadOptions(field=options.field, max_episode_steps=options.max_episode_steps), bare=True)


def _load(path: Paths, options: ReadOptions, *, bare: bool) -> Dataset:
    sources, field, parts = find_files(path), options.field or {}, []
    with Files() as files:
        for source in sources:
            with _blaming([source]):
                if is_table(source):
                    log = read_table(files.note(source), field, bare=bare)
                else:
                    log = (read_observations if bare else read_log)(open_root(files, source, source.parent), field)
                part = cut_episodes(log, options, Cache(files.touched, (options, source)))
            if bare:  # So that no row needs a next observation.
                part.terminated[np.cumsum(part.lengths) - 1] = True
            if len(sources) > 1:  # Observations are read later, all together.
                for key, leaf in part.observations.items():
                    part.observations[key] = replace(leaf, pick=_blaming([source])(leaf.pick))
            parts.append(part)
        with _blaming(sources):
            return assemble(parts, sources, options, Cache(files.touched, options))


@contextmanager
def _blaming(sources: list[Path]) -> Iterator[None]:
    """Name the file in every error. Damage can surface from HDF5 at any call, as nearly any exception."""
    prefix = f"{sources[0]}: " if len(sources) == 1 else ""
    try:
        yield
    except DatasetError as error:
        raise type(error)(f"{prefix}{error}") from error.__cause__
    except OffrlError:
        raise
    except MemoryError as error:
        raise DatasetError(f"{prefix}There is not enough memory to read it. Split it into parts.") from error
    except (*HDF5_ERRORS, IndexError) as error:
        raise DatasetError(
            f"{prefix}The file is damaged, or not laid out as it claims: {error}. Copy or write it again."
        ) from error
