# Each target makes the environment that it needs. To use another Python:
#   make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_TESTS := tests/results/test_storage.py tests/results/test_format_1.py \
	tests/large/test_checkpoints.py tests/race/test_race.py tests/problems/test_frameworks.py

.PHONY: race test test-oldest lint bench clean

race: $(VENV)/.installed
	@$(BIN)/jaxrace $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

# On the oldest versions that pyproject.toml allows, which need Python 3.11. They call their own
# dependencies in ways that have since been deprecated.
test-oldest:
	$(MAKE) test VENV=.venv-oldest FLOORS=1 \
		ARGS='-W ignore::DeprecationWarning $(OLDEST_TESTS) $(ARGS)'

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-datasets
	$(BIN)/python benchmarks/race.py $(ARGS)
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/optimizer_updates.py --seconds 1.5

clean:
	rm -rf $(VENV) .venv-oldest

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxrace needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(if $(FLOORS),$$($(BIN)/python .ci/oldest.py))
	@touch $@
