# Each target sets up what it needs. `make test PYTHON=python3.13` picks the interpreter, and
# `ARGS=...` goes to pytest, the benchmarks or the simulator.

ifndef PYTHON
PYTHON := $(shell sh scripts/find-python)
endif
VERSION := $(shell "$(PYTHON)" -c 'import sys; v = sys.version_info; v >= (3, 11) and print("%d.%d" % v[:2])' 2>/dev/null)
ifeq ($(VERSION),)
$(error Python 3.11 or newer is needed; name one with PYTHON=/path/to/python)
endif

VENV := .venv-$(VERSION)
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: test test-slow test-bundle test-mqtt test-temporal api-docs lint pytest demo bench bench-bounds bench-peers simulate
.NOTPARALLEL:

test: lint pytest

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(VENV)/dev-installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(ARGS)

test-slow: $(VENV)/dev-installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m slow $(ARGS)

test-bundle: $(VENV)/bundle-installed
	$(BIN)/python -m pytest -m bundle tests/test_bundle.py $(ARGS)

$(VENV)/bundle-installed: $(VENV)/dev-installed
	$(INSTALL) '.[bundle]'
	@touch $@

# This needs the program mosquitto, of which Debian and conda-forge have a package.
test-mqtt: $(VENV)/dev-installed
	$(BIN)/python -m pytest -m mqtt tests/examples $(ARGS)

# The tox environment installs Temporal's server for itself.
test-temporal: $(VENV)/dev-installed
	$(BIN)/python -m tox -e temporal -- $(ARGS)

api-docs: $(VENV)/dev-installed
	$(BIN)/python scripts/api_reference.py > docs/api.md.new
	mv docs/api.md.new docs/api.md

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

# Once the peers are installed, every subject runs on their interpreter.
BENCH := $(if $(wildcard .peers/venv/installed)$(filter bench-peers,$(MAKECMDGOALS)),.peers/venv,$(VENV))

bench: $(BENCH)/installed
	$(BENCH)/bin/python -m benchmarks $(ARGS)

bench-bounds: $(VENV)/dev-installed
	$(VENV)/bin/python -m benchmarks.bounds $(ARGS)

bench-peers: .peers/venv/installed
	sh benchmarks/peers/install-servers .peers

.peers/venv/installed: setup.cfg pyproject.toml
	"$(PYTHON)" -m venv .peers/venv
	.peers/venv/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[bench]'
	@touch $@

simulate: $(VENV)/dev-installed
	$(BIN)/python -m tests.simulation --minutes 30 $(ARGS)

$(VENV)/installed: setup.cfg pyproject.toml
	"$(PYTHON)" -m venv $(VENV)
	$(INSTALL) .
	@touch $@

$(VENV)/dev-installed: setup.cfg pyproject.toml
	"$(PYTHON)" -m venv $(VENV)
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/installed
