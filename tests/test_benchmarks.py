import pkgutil
from importlib import import_module

import pytest

import benchmarks
from benchmarks.estimator_ablation import VARIANTS, changed

SCRIPTS = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if not module.ispkg]


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_script_imports_and_gives_its_help(name, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, "--help"])
    with pytest.raises(SystemExit):
        import_module(f"benchmarks.{name}").main()
    assert f"python -m benchmarks.{name}" in capsys.readouterr().out


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_name_that_the_ablation_patches_exists(variant):
    with changed(VARIANTS[variant]):  # Patching a missing name raises.
        pass


def test_every_result_is_named_for_its_script():
    assert [path.name for path in benchmarks.RESULTS.iterdir() if not path.name.startswith(tuple(SCRIPTS))] == []
