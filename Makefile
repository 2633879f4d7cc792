PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e
PYTEST := $(BIN)/python -m pytest -p no:cacheprovider

.PHONY: run check test test-busy test-quiet test-root test-root-busy test-root-quiet test-gpu lint snapshots docs
.NOTPARALLEL:

run: .venv/installed
	$(BIN)/trainmark validate --quick --exit-zero

# tests/tiers.py says which tests are in a tier.
check: lint
	$(PYTEST) --tier quick -n 2 --dist loadfile

# A tier runs even if an earlier one failed.
test:
	@$(MAKE) --no-print-directory --keep-going test-busy test-quiet

test-root:
	@$(MAKE) --no-print-directory --keep-going test-root-busy test-root-quiet

# The "busy" tests pass on a busy host, so .ci/run runs them beside other work. The "quiet" ones need the host.
# Each worker keeps fork servers, and three came close to 8 GB. tests/conftest.py orders the files.
test-busy: .venv/installed-dev
	$(PYTEST) --tier quick --tier parallel -n 2 --dist loadfile --no-loadscope-reorder $(BUSY_ARGS)

test-quiet: .venv/installed-dev
	status=0; \
	$(PYTEST) --tier idle -n 4 --maxschedchunk 1 || status=1; \
	$(PYTEST) --tier alone || status=1; \
	exit $$status

test-root-busy: .venv/installed-dev
	tests/contained.sh $(PYTEST) --tier root -m 'not alone'

test-root-quiet: .venv/installed-dev
	tests/contained.sh $(PYTEST) --tier root -m alone

# This installs nothing, since a GPU host may have no network. It prefers .venv, unless PYTHON is given.
test-gpu:
	$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) tests/run_gpu_tests.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

snapshots: .venv/installed-dev
	TRAINMARK_RENEW_SNAPSHOTS=1 $(PYTEST) tests/test_snapshots.py

docs: .venv/installed
	$(BIN)/python docs/generate.py

.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "trainmark needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@touch $@

.venv/installed: pyproject.toml constraints.txt .venv/created
	$(INSTALL) .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt .venv/created
	$(INSTALL) '.[test,lint]'
	@touch $@
