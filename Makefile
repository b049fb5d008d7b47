PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin

.PHONY: demo test test-quick test-oldest test-hub test-databases lint bench

demo: .venv/demo.installed
	$(BIN)/oscilloscope demo

test: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist loadscope

test-quick: .venv/dev.installed
	$(BIN)/pytest -n 2 -m "not slow"

test-oldest: .venv/oldest/installed
	.venv/oldest/bin/pytest -n 2 --dist loadscope -m "oldest or not slow"

test-hub: .venv/hub/installed
	.venv/hub/bin/pytest tests/real_world/keras -k keras_hub

test-databases: .venv/dev.installed .venv/databases.installed .venv/servers/bin/mysqld
	for store in postgresql mysql; do \
		PATH="$(CURDIR)/.venv/servers/bin:$$PATH" $(BIN)/pytest -n 2 --dist loadscope --store $$store -m database tests/reporters/mlflow || exit 1; \
	done

lint: .venv/dev.installed
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/mypy
	$(BIN)/python .ci/check_imports.py

bench: .venv/dev.installed .venv/peers.installed
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

# Installs the extra of that name, at the versions that the tests last passed with. Without bytecode, each of the
# many processes that the tests start could spend seconds compiling the frameworks.
.venv/%.installed: setup.cfg constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt --editable '.[$*]'
	touch $@

.venv/oldest/installed: setup.cfg constraints-oldest.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python --constraint constraints-oldest.txt --editable '.[test]'
	touch $@

.venv/hub/installed: setup.cfg constraints-hub.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --constraint constraints-hub.txt --editable '.[hub]'
	touch $@

.venv/servers/bin/mysqld: | $(BIN)/uv
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/servers --override-channels --channel conda-forge postgresql mysql-server
