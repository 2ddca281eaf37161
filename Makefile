PYTHON ?= python3
VENV ?= .venv
GPU_VENV ?= .venv-gpu
BIN = $(VENV)/bin

.PHONY: example test lint bench gpu-check

example: $(VENV)/.core
	$(BIN)/python examples/pump_failures.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# In an environment of its own, since CUDA's compiler and libraries take gigabytes. It needs no card.
gpu-check:
	$(MAKE) VENV=$(GPU_VENV) $(GPU_VENV)/.gpu-check
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m pytest -n 2 -o python_files="check_*.py" tests/gpu $(ARGS)

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.%: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
