PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
WORKERS = -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test quick lint test-newest plan notebooks

demo: $(VENV)/.main
	$(BIN)/jaxdomain demo

test: $(VENV)/.test
	$(BIN)/pytest $(WORKERS)

quick: $(VENV)/.test
	$(BIN)/pytest $(WORKERS) -m "not slow"

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Python 3.13 gets a newer JAX than 3.11 does. The PyTorch tests are skipped there.
test-newest:
	$(MAKE) PYTHON=python3.13 VENV=.venv-3.13 .venv-3.13/.test-core
	.venv-3.13/bin/pytest $(WORKERS)

# With libtpu installed JAX looks for a TPU at every start, so it gets an environment of its own.
plan:
	$(MAKE) VENV=.venv-tpu .venv-tpu/.tpu
	.venv-tpu/bin/python benchmarks/memory.py

notebooks: $(VENV)/.test $(VENV)/.notebooks
	mkdir -p runs/notebooks
	cp notebooks/*.ipynb runs/notebooks
	cd runs/notebooks && PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace *.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.main: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

# An extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[$*]'
	touch $@
