PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e

.PHONY: run test lint snapshots docs

run: .venv/installed
	$(BIN)/trainmark validate --quick --exit-zero

test: .venv/installed-test
	$(BIN)/python -m pytest -m "not alone and not idle" -n 3 --dist loadfile
	$(BIN)/python -m pytest -m idle -n 4 --maxschedchunk 1
	$(BIN)/python -m pytest -m alone

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

snapshots: .venv/installed-test
	TRAINMARK_RENEW_SNAPSHOTS=1 $(BIN)/python -m pytest tests/test_snapshots.py

docs: .venv/installed
	$(BIN)/python docs/generate.py

.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "trainmark needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@touch $@

.venv/installed: pyproject.toml constraints.txt .venv/created
	$(INSTALL) .
	@touch $@

.venv/installed-%: pyproject.toml constraints.txt .venv/created
	$(INSTALL) '.[$*]'
	@touch $@
