PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check

PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo lab test test-slow test-all lint site tutorials benchmark gpu

demo: $(VENV)/.mwi
	$(BIN)/mwi report classic --out report.html

lab: $(VENV)/.mwi
	$(PIP) -q -e '.[lab,sae]'
	$(BIN)/jupyter lab tutorials

test: $(VENV)/.warm
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.warm
	$(PYTEST) -m slow

test-all: $(VENV)/.warm
	$(PYTEST)

# GPU_PYTHON=python3 uses an environment that has mwi's dependencies and pytest, and installs nothing.
gpu: $(if $(GPU_PYTHON),,$(VENV)/.dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -m scripts.gpu $(GPU_FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

site: $(VENV)/.dev
	$(BIN)/python -m scripts.build_site

tutorials: $(VENV)/.dev
	$(BIN)/python scripts/run_tutorials.py

benchmark: $(VENV)/.dev
	$(PIP) nnsight stable-baselines3
	$(BIN)/python -m benchmarks.patching
	$(BIN)/python -m benchmarks.edges
	$(BIN)/python -m benchmarks.explanations
	$(BIN)/python -m benchmarks.probing
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.sweep_memory
	$(BIN)/python -m benchmarks.sampling
	$(BIN)/python -m benchmarks.poker
	$(BIN)/python -m benchmarks.training_step
	$(BIN)/python -m benchmarks.time_to_alpha
	$(BIN)/python -m benchmarks.ppo
	$(BIN)/python -m benchmarks.click

# On Linux, PyPI's torch brings gigabytes of CUDA. With no NVIDIA GPU, take the CPU build: from
# pip's configured sources if they have the tested one, and otherwise from PyTorch's own index.
$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mwi needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(PIP) 'torch==2.13.0+cpu' 2>/dev/null || \
		$(PIP) torch --index-url https://download.pytorch.org/whl/cpu; \
	fi
	touch $@

$(VENV)/.mwi: $(VENV)/.torch pyproject.toml
	$(PIP) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	$(PIP) -e '.[dev]'
	touch $@ $(VENV)/.mwi

# numba compiles each kernel on its first use. Done here, the tests' workers do not each do it.
$(VENV)/.warm: $(VENV)/.dev
	$(BIN)/python -m tests.warm
	touch $@
