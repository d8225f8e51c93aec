# scripts/install.sh reads PYTHON and TORCH_SOURCE, from the environment or from make's arguments.
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: run lint quick test pytest format

run: .venv/run.stamp
	$(BIN)/qexport run configs/llama.yaml

lint: .venv/test.stamp
	$(BIN)/pip check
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
	scripts/install.sh .venv --editable .
	$(BIN)/python -m compileall -q qexport
	touch $@

# One test reads the schema of metadata.json from qai-hub-models. That package's pins conflict with
# ours, so its files are unpacked outside the environment.
.venv/test.stamp: .venv/run.stamp requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/qualcomm-schema \
		qai-hub-models==0.65.0 qai-hub-models-cli==0.65.0
	touch $@
