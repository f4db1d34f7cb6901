PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
MARKERS = not slow
STAMP := .venv/installed-$(notdir $(PYTHON))

.PHONY: demo test test-all gpu-check

demo: $(STAMP)
	$(BIN)/sista-edge demo

test: $(STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@# With no bytecode cache, each subprocess of a test would compile PyTorch for 6 seconds.
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist worksteal -m "$(MARKERS)"

test-all: MARKERS =
test-all: test

# Installs nothing, so that it runs offline with the interpreter that has the machine's CUDA build of torch.
gpu-check: PYTHON = $(firstword $(wildcard $(BIN)/python) python3)
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

$(STAMP): pyproject.toml .python-version
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { \
	    echo "error: $(PYTHON) with its venv module was not found. Install it with one of:"; \
	    echo "  uv python install $(PYTHON_VERSION)"; \
	    echo "  pyenv install $(PYTHON_VERSION)"; \
	    echo "  sudo apt install python$(PYTHON_VERSION)-venv"; \
	    echo "Or name an interpreter from 3.12 to $(PYTHON_VERSION): make $(MAKECMDGOALS) PYTHON=python3.12"; \
	    exit 1; \
	} >&2
	@# venv keeps the interpreter links of an existing environment, so one of another version is cleared.
	[ "$$($(BIN)/python --version 2>&1)" = "$$($(PYTHON) --version)" ] || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[cpu,dev]"
	rm -f .venv/installed-*
	touch $@
