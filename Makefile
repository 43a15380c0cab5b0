# Each target sets up what it needs, in $(VENV). It takes Python 3.11 or newer and nothing else.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?=
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
	$(if $(CONSTRAINTS),--constraints $(CONSTRAINTS))
EVERYTHING := --editable ".[openvino,opentelemetry,plot,ray,webgpu]"

.PHONY: demo test test-slow lint docs soak bench

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.test
	$(BIN)/python -m pytest

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -m slow

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs site

soak: $(VENV)/.test
	$(BIN)/python -m tests.soak --seconds 600

bench: $(VENV)/.bench
	$(BIN)/python -m tests.benchmarks.peers --chart docs/throughput.png
	$(BIN)/python -m tests.benchmarks.interfaces
	$(BIN)/python -m tests.benchmarks.promises
	$(BIN)/python -m tests.benchmarks.remote

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.demo: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable . --group demo
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) $(EVERYTHING) --group $*
	touch $@
