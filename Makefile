PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: run lint quick test pytest format

run: .venv/run.stamp
	$(BIN)/qexport run configs/llama.yaml

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

quick: lint
	$(PYTEST) -m "not compiler"

# mypy takes a minute on one core, so it runs beside the tests.
test: .venv/test.stamp
	$(MAKE) --jobs 2 --no-print-directory lint pytest

pytest: .venv/test.stamp
	$(PYTEST)

format: .venv/test.stamp
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/run.stamp: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	$(BIN)/python -m compileall -q qexport
	touch $@

.venv/test.stamp: .venv/run.stamp requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps -r requirements-dev.txt
	touch $@
