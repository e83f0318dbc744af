"""The environments in which the rivals run. Each is made on first use."""

import subprocess
import sys
from pathlib import Path

from benchmarks import ROOT

# Each group is installed in turn. They pin versions that offrl's own environment should not.
PACKAGES = {
    "d3rlpy": (("torch",), ("d3rlpy==2.8.1", "sb3-contrib==2.9.2")),
    "jax": (("jax==0.10.2", "optax==0.2.9", "rlax==0.1.9"),),
}


def rival_python(environment: str = "d3rlpy") -> Path:
    folder = ROOT / f".venv-{environment}"
    python, ready = folder / "bin" / "python", folder / ".ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in PACKAGES[environment]:
            subprocess.run([python, "-m", "pip", "install", "-qc", ROOT / "constraints.txt", *packages], check=True)
        ready.touch()
    return python


def start_rival(module: str, *arguments: object, environment: str = "d3rlpy", **options: object) -> subprocess.Popen:
    """Run a module of this folder in that environment. It must not import offrl."""
    command = [rival_python(environment), "-m", f"{__package__}.{module}", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, **options)
