PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

# The demo's files go to demo/, which each run replaces.
demo: .venv/installed
	rm -rf demo && mkdir demo
	cd demo && ../$(BIN)/poisonkit generate --method global --budget 0.5 walker2d-medium
	cd demo && { ../$(BIN)/poisonkit audit walker2d-medium-global.hdf5 --html audit.html; test $$? -le 1; }

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --durations 10

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,cluster]"
	touch $@
