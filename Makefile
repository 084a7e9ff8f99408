PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses logical --dist worksteal

.PHONY: demo test test-all quick-tests lint mutations

demo: .venv/installed
	$(BIN)/hotplate generate --model google/ddpm-cifar10-32 --steps 100 --seed 0 --output demo.png

# Side by side, since mypy would leave all cores but one idle.
test: .venv/installed
	$(MAKE) --jobs 2 --no-print-directory lint quick-tests

quick-tests: .venv/installed
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

mutations: .venv/installed
	$(BIN)/python tests/together/mutations.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@
