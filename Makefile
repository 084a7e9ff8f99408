PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint mutations

demo: .venv/installed
	$(BIN)/hotplate generate --model google/ddpm-cifar10-32 --steps 100 --seed 0 --output demo.png

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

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
