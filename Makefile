# Each target sets up what it needs in .venv. Only Python 3.11 or later has to be installed.

PYTHON ?= $(firstword $(foreach python,python3 python3.14 python3.13 python3.12 python3.11, \
	$(shell $(python) -c 'import sys; sys.version_info >= (3, 11) and print("$(python)")' 2>/dev/null)))
BIN := .venv/bin
GRANITE := ibm-granite/granite-3.1-1b-a400m-instruct

.PHONY: chat test test-all test-slow test-real test-peer test-assembly test-arm test-web test-cluster test-cuda test-gpu lint bench bench-gpu reference

chat: .venv/has-base
	@$(BIN)/colibrid pull $(GRANITE) --name granite >/dev/null
	@$(BIN)/colibri-client chat granite

test: .venv/has-dev
	$(BIN)/pytest -m "not slow" --numprocesses logical --maxprocesses 8 --dist worksteal

test-all: test test-slow test-real test-web test-cluster test-cuda test-arm

# One at a time: several of these time a throttled drive.
test-slow: .venv/has-dev
	$(BIN)/pytest -m slow

test-real: .venv/has-dev .venv/has-reference .venv/has-agents
	$(BIN)/pytest tests/real/test_*.py

test-peer: .venv/has-dev .venv/has-bench .venv/has-reference
	$(BIN)/pytest tests/peer/test_*.py

test-assembly: .venv/has-dev
	$(BIN)/pytest tests/assembly/test_*.py

test-arm: .venv/has-dev
	$(BIN)/pytest tests/arm/test_*.py

test-web: .venv/has-dev .venv/has-browser
	$(BIN)/pytest tests/web/test_*.py

test-cluster: .venv/has-dev .venv/has-cluster
	$(BIN)/pytest tests/cluster/test_*.py

test-cuda: .venv/has-dev .venv/has-cuda
	$(BIN)/pytest tests/gpu/test_*.py --numprocesses logical --maxprocesses 8 --dist worksteal

test-gpu: .venv/has-dev .venv/has-cuda
	$(BIN)/pytest tests/gpu/test_*.py --hardware

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/has-bench .venv/has-cluster .venv/has-reference
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: .venv/has-dev .venv/has-cuda
	$(BIN)/python -m benchmarks.gpu $(ARGS)

reference: .venv/has-dev .venv/has-reference
	$(BIN)/python -m tests.real.record_reference

$(BIN)/pip:
	$(if $(PYTHON),,$(error Python 3.11 or later is needed: install it, or run make PYTHON=/path/to/python))
	$(PYTHON) -m venv .venv

# llama.cpp is built from source, for this CPU: a generic build would be a slow peer.
.venv/has-%: pyproject.toml | $(BIN)/pip
	@echo "Installing the $* packages into .venv" >&2
	@$(BIN)/pip install --quiet --no-binary llama-cpp-python --editable '.$(if $(filter base,$*),,[$*])'
	@touch $@
