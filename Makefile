PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# Compiling only the modules that are imported, once, is much quicker than compiling all at installation.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick pytest lint gpu-check

demo: $(VENV)/.core
	$(BIN)/offrl train --dataset datasets/cartpole.h5
	$(BIN)/offrl eval

# Side by side, because a cold mypy would leave all cores but one idle.
test: $(VENV)/.dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: $(VENV)/.dev
	$(PYTEST)

quick: $(VENV)/.dev
	$(PYTEST) --exitfirst --failed-first -m "not long"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: $(VENV)/.dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA device.')"
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.loss_speed --device cuda
	$(BIN)/python -m benchmarks.step_speed --device cuda

$(VENV)/.core: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	touch $@

# While pip keeps one core busy, another compiles the kernels and imports that each test process would otherwise
# compile for itself. That only fills caches, so its failure is none of the installation's.
$(VENV)/.dev: $(VENV)/.core
	rm -rf $(VENV)/warm-up
	$(BIN)/python -c "import offrl; offrl.train('datasets/cartpole.h5', '$(VENV)/warm-up', steps=2, threads=1)" & \
	$(PIP) --editable ".[dev]" && wait
	touch $@
