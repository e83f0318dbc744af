import configparser
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_package_in_the_tree_is_listed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = [
        ".".join(path.parent.relative_to(top.parent).parts)
        for top in (ROOT / "offrl", ROOT / "cli/offrl_cli")
        for path in top.rglob("__init__.py")
    ]
    assert sorted(setup["options"]["packages"].split()) == sorted(found)


def test_help_imports_nothing_heavy():
    script = """
import sys
from offrl_cli.main import COMMANDS, main
for command in [], *([name] for name in COMMANDS):
    main([*command, "--help"], standalone_mode=False)
print(sorted({"torch", "numpy", "h5py", "numba", "gymnasium"} & sys.modules.keys()))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("[]\n")


def test_training_does_not_wait_for_torchs_compiler_to_be_imported(tmp_path):
    script = f"""
import sys, offrl
from tests.logs import random_log
offrl.train(random_log(), {str(tmp_path)!r}, steps=2, device="cpu")
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
