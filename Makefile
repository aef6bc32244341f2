PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST_PYTHON ?= python3.10
OLDEST_INSTALL = .venv-oldest/bin/uv pip install --python .venv-oldest

.PHONY: demo lint check test test-gpu test-oldest docs bench accuracy

demo: $(VENV)/.has-plot $(VENV)/.has-localize
	$(BIN)/python examples/demo.py

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test: lint
	$(BIN)/mkdocs build --strict
	$(BIN)/pytest -q -n 2 --dist loadfile

# For a machine that has torch already: nothing is installed or downloaded, and mlcls runs from here.
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 timeout 470 $(PYTHON) -m pytest -q -n auto -k cuda

# The lowest version of every direct dependency, and today's tools for testing.
test-oldest:
	test -d .venv-oldest || $(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install uv
	$(OLDEST_INSTALL) --resolution lowest-direct -e ".[localize,onnx,plot,tables,transformers]"
	$(OLDEST_INSTALL) -e ".[dev]"
	.venv-oldest/bin/pytest -q -n 2 --dist loadfile

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs serve

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.operators
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.heads
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python benchmarks/readers.py
	$(BIN)/python -m benchmarks.labels
	$(BIN)/python -m benchmarks.predicting

accuracy: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.accuracy --data "$(DATA)"

# Installs the extra of that name, and again whenever the dependencies change.
$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e ".[$*]"
	touch $@
