"""The environment in which d3rlpy and sb3-contrib run. It is made on first use."""

import subprocess
import sys
from pathlib import Path

from benchmarks import ROOT

RIVALS = ("d3rlpy==2.8.1", "sb3-contrib==2.9.2")


def rival_python() -> Path:
    """The interpreter of an environment with d3rlpy, which pins versions that offrl's should not."""
    folder = ROOT / ".venv-d3rlpy"
    python, ready = folder / "bin" / "python", folder / ".ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in (("torch",), RIVALS):
            subprocess.run([python, "-m", "pip", "install", "-qc", ROOT / "constraints.txt", *packages], check=True)
        ready.touch()
    return python


def start_rival(module: str, *arguments: object, **options: object) -> subprocess.Popen:
    """Run a module of this folder in that environment. It must not import offrl."""
    command = [rival_python(), "-m", f"{__package__}.{module}", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, **options)
