PYTHON ?= python3
BIN := .venv/bin
PARALLEL := -n auto --maxprocesses 8
WITHOUT_RAY := tests/pacfno tests/cluster/test_gpu_path.py tests/cluster/test_gpu_benchmark.py
RAY_UP := tests/cluster/test_ray_up.py
LONG := tests/cluster/test_soak.py tests/tune

.PHONY: install train test test-cluster test-heavy test-long test-faults lint bench
.NOTPARALLEL:  # the groups of test-cluster would share ports and memory

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[corruptions,detection,export,meshes,mlflow,sr,wandb,dev]'
	touch $@

train: install
	$(BIN)/pacfno train

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'not slow' $(PARALLEL) --dist loadfile

test-cluster: test-heavy test-long test-faults

# These need all the cores, or most of the memory.
test-heavy: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow $(PARALLEL) --dist worksteal $(WITHOUT_RAY)
	$(BIN)/pytest -m slow $(RAY_UP)

test-long: install
	$(BIN)/pytest -m slow $(LONG)

test-faults: install
	$(BIN)/pytest -m slow $(addprefix --ignore=,$(WITHOUT_RAY) $(RAY_UP) $(LONG))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ONLY)
