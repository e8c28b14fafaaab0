# Each target makes the environment that it needs. To use another Python:
#   make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
# The last Python of JAX 0.10, which is the oldest that we support.
OLDEST_PYTHON ?= python3.11
EXTRA ?= test
BIN := $(VENV)/bin
OLDEST_TESTS := tests/results/test_storage.py tests/results/test_format_1.py \
	tests/large/test_checkpoints.py tests/race/test_race.py tests/problems/test_frameworks.py

.PHONY: race test test-oldest gpu-compile lint check bench clean

race: $(VENV)/.installed
	@$(BIN)/jaxrace $(ARGS)

test: $(VENV)/.installed-$(EXTRA)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

# On the oldest versions that pyproject.toml allows. They call their own dependencies in ways that
# have since been deprecated.
test-oldest:
	$(MAKE) test PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest FLOORS=1 \
		ARGS='-W ignore::DeprecationWarning $(OLDEST_TESTS) $(ARGS)'

# Compiles races for an H100 and an A100, with no card. It needs Linux, Python 3.12 or newer, and
# 7 GB for NVIDIA's libraries.
gpu-compile:
	JAXRACE_GPU_COMPILE=1 JAX_PLATFORMS=cpu $(MAKE) test VENV=.venv-gpu EXTRA=gpu-compile \
		ARGS='tests/gpu_compile $(ARGS)'

# With the stubs of NumPy 2.6, which newer Pythons get, mypy 2.5 takes over ten minutes.
lint:
	$(MAKE) check PYTHON=$(OLDEST_PYTHON) VENV=.venv-3.11

check: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-datasets
	$(BIN)/python benchmarks/race.py $(ARGS)
	$(BIN)/python benchmarks/through.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/optimizer_updates.py --seconds 1.5

clean:
	rm -rf $(VENV) .venv-3.11 .venv-oldest .venv-gpu

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxrace needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(if $(FLOORS),$$($(BIN)/python .ci/oldest.py))
	@touch $@
