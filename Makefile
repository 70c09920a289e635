# Ray and onnxruntime, which the tests need, have no build for a Python newer than this file names.
# Failing that, python3 is looked up from outside, where a version manager does not read the file.
WANTED := python$(shell cat .python-version)
WHERE := -c 'import sys; print(sys.executable)'
PYTHON ?= $(shell $(WANTED) $(WHERE) 2>/dev/null || (cd / && python3 $(WHERE)))
BIN := .venv/bin

.PHONY: api demo test

demo: .venv/installed
	$(BIN)/feint demo

# With no bytecode, each process that a test starts would compile the package anew.
test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist worksteal

api: .venv/installed
	$(BIN)/python docs/api.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	@test -e $(BIN)/$(WANTED) || { echo "The tests need $(WANTED). Install it, and remove .venv." >&2; exit 2; }
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
