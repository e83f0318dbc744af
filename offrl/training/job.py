"""What a call to train asks for, gathered from its arguments, a config file and any run that it continues."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch import nn

from offrl.config.config import Config, check_names
from offrl.config.file import read_config_file
from offrl.config.options import OPTIONS
from offrl.data.columns import is_frame
from offrl.data.dataset import Dataset
from offrl.data.loading import read_dataset
from offrl.data.options import ReadOptions
from offrl.errors import ConfigError, require
from offrl.runs.folder import check_out
from offrl.runs.lineage import asked, inherited, origin_of
from offrl.runs.resuming import resumed
from offrl.runs.run import RECORD, Run

Location = str | os.PathLike[str]

READING = tuple(entry.name for entry in fields(ReadOptions))
KNOWN = (*OPTIONS, *READING, "dataset", "out", "resume", "from_run", "unfinished")


def gathered(given: dict[str, Any], config_file: Location | None) -> dict[str, Any]:
    """The file's options, under those that are ``given``. An option that is None is not given."""
    check_names(given, KNOWN)
    options = read_config_file(Path(config_file).expanduser(), KNOWN) if config_file else {}
    return options | {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Config
    asked: Config  # For the record: without what was only decided for its origin.
    source: Any  # A dataset, its path or paths, or a frame.
    reading: dict[str, Any]
    out: Path | None
    encoder: nn.Module | None  # A custom one.
    previous: Run | None  # The run that is continued, with any new settings.
    origin: Run | None = None  # The run that a new one starts from.

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Job":
        """Check all that can be checked without the data."""
        options = dict(options)
        source, out, resume = (options.pop(name, None) for name in ("dataset", "out", "resume"))
        start, unfinished = options.pop("from_run", None), bool(options.pop("unfinished", False))
        reading = {name: options.pop(name) for name in READING if name in options}
        encoder = options["encoder"] if isinstance(options.get("encoder"), nn.Module) else None
        if encoder is not None:
            options["encoder"] = "custom"
        path = None if out is None else Path(out).expanduser()
        if path is not None:
            check_out(path, resume=bool(resume))
        elif resume:
            raise ConfigError("--resume needs --out, the folder of the run to continue.")
        previous = resumed(Run.open(path), options) if path is not None and (path / RECORD).exists() else None
        origin = origin_of(start, path, previous, unfinished)
        config = previous.config if previous else Config.of(inherited(origin, options) if origin else options)
        if config["encoder"] == "custom" and encoder is None:
            raise ConfigError("A custom encoder is Python code: pass it as offrl.train(..., encoder=YourEncoder()).")
        if config["tensorboard"]:
            require("tensorboard", extra="tensorboard", purpose="--tensorboard")
        return cls(
            config=config,
            asked=asked(origin, config, options) if origin else config,
            source=source,
            reading=reading,
            out=path,
            encoder=encoder,
            previous=previous,
            origin=origin,
        )

    def read(self) -> Dataset:
        source, reading = self.source, self.reading
        if isinstance(source, Dataset):
            if reading:
                raise ConfigError(f"{', '.join(reading)} applies when a file is read. Pass it to load_dataset.")
            return source
        earlier = self.previous or self.origin
        like = earlier.architecture.schema if earlier else None
        if earlier:
            source = earlier.data.sources if source is None else source
            reading = earlier.data.reading_with(reading)
        if not is_frame(source) and not source:
            raise ConfigError("There is nothing to train on. Give --dataset PATH.")
        return read_dataset(source, ReadOptions(**reading), like=like, same=bool(self.previous))
