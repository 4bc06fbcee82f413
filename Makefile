PYTHON ?= python3
VENV ?= .venv
TOPOLOGY ?= h100:8
CUDA = $(VENV)-cuda
BIN = $(VENV)/bin
WORKERS = -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test quick lint site test-newest test-gpu plan plan-tpu plan-gpu notebooks

demo: $(VENV)/.main
	$(BIN)/jaxdomain demo

test: $(VENV)/.test
	$(BIN)/pytest $(WORKERS)

quick: $(VENV)/.test
	$(BIN)/pytest $(WORKERS) -m "not slow"

site: $(VENV)/.test
	$(BIN)/mkdocs build

lint: $(VENV)/.test site
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Python 3.13 gets a newer JAX than 3.11 does. The PyTorch tests are skipped there.
test-newest:
	$(MAKE) PYTHON=python3.13 VENV=.venv-3.13 .venv-3.13/.test-core
	.venv-3.13/bin/pytest $(WORKERS)

# Compiles a small run for GPUs, with no GPU.
test-gpu: $(CUDA)/.installed
	PYTHONPATH=$(CUDA) $(BIN)/python -c "import jax_cuda13_plugin"  # or the tests would be skipped
	PYTHONPATH=$(CUDA) $(BIN)/pytest tests/hardware/test_plan.py -k gpus

plan: $(if $(filter v%,$(TOPOLOGY)),plan-tpu,plan-gpu)

# With libtpu installed JAX looks for a TPU at every start, so it gets an environment of its own.
plan-tpu:
	$(MAKE) VENV=.venv-tpu .venv-tpu/.tpu
	.venv-tpu/bin/python benchmarks/memory.py $(TOPOLOGY)

plan-gpu: $(CUDA)/.installed
	PYTHONPATH=$(CUDA) $(BIN)/python benchmarks/memory.py $(TOPOLOGY)

# Only what compiling needs, in a folder that nothing else has on its path.
$(CUDA)/.installed: $(VENV)/.test
	version=$$($(BIN)/python -c "import jaxlib.version; print(jaxlib.version.__version__)") && \
	$(BIN)/pip install --upgrade --no-deps --target $(CUDA) jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version \
		'nvidia-cudnn-cu13<10' 'nvidia-cuda-nvcc<14' 'nvidia-nvvm<14'
	touch $@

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
