PYTHON ?= python3
PROMPT ?= Why does a sparse mixture-of-experts language model run faster than a dense one?
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-slow lint unpinned

run: .venv/base
	@$(BIN)/moekit generate "$(PROMPT)"

test: .venv/dev
	$(PYTEST) -m "not slow"

test-slow: .venv/dev
	$(PYTEST) -m slow

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# As a user installs it: no extras, and the newest releases that pyproject.toml allows.
unpinned:
	$(PYTHON) -m venv --clear build/unpinned
	build/unpinned/bin/pip install --quiet --no-compile "$$(grep ^torch== constraints.txt)" .
	build/unpinned/bin/moekit generate "$(PROMPT)" --max-tokens 8

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	@touch $@

.venv/dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	@touch .venv/base $@
