PYTHON ?= python3
BIN := .venv/bin

.PHONY: install train test test-cluster lint bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[corruptions,detection,export,meshes,mlflow,sr,wandb,dev]'
	touch $@

train: install
	$(BIN)/pacfno train

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'not slow' -n auto --maxprocesses 8 --dist loadfile

test-cluster: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ONLY)
