PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
# The tests start many processes, and each would compile the packages anew.
unexport PYTHONDONTWRITEBYTECODE

# Whole programs in processes of their own. The longest comes first, so that no core idles at the end.
LONG := tests/adapters/keras/test_processes.py tests/real_world tests/project/test_docs.py tests/cli/test_mlflow.py \
	tests/project/test_faults.py tests/measurements/test_programs.py tests/adapters/keras/test_keras2.py \
	$(patsubst %,tests/reporters/mlflow/test_%.py,independence ending outage shared_store resume media choices crowded)

.PHONY: demo test test-quick test-long test-oldest test-hub test-s3 test-databases lint docs bench

demo: .venv/demo.installed
	$(BIN)/oscilloscope demo

test: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist loadscope $(addprefix --ignore=,$(LONG))

test-long: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist loadscope --no-loadscope-reorder $(LONG)

test-quick: .venv/dev.installed
	$(BIN)/pytest -n 2 -m "not slow" -k "not jax"

test-oldest: .venv/oldest/installed
	.venv/oldest/bin/pytest -n 2 --dist loadscope -m "oldest or not slow"

test-hub: .venv/hub/installed
	.venv/hub/bin/pytest tests/real_world/keras -k keras_hub

test-s3: .venv/s3/installed
	.venv/s3/bin/pytest tests/reporters/bucket -k s3

test-databases: .venv/dev.installed .venv/databases.installed .venv/servers/bin/mysqld
	for store in postgresql mysql; do \
		PATH="$(CURDIR)/.venv/servers/bin:$$PATH" $(BIN)/pytest -n 2 --dist loadscope --store $$store -m database tests/reporters/mlflow || exit 1; \
	done

lint: .venv/dev.installed
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/mypy
	$(BIN)/python .ci/check_imports.py

docs: .venv/docs/installed
	.venv/docs/bin/mkdocs build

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

.venv/docs/installed: setup.cfg constraints-docs.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --constraint constraints-docs.txt --editable '.[docs]'
	touch $@

# Apart, since with boto3 installed MLflow's tests of a missing artifact store would look for a real one.
.venv/s3/installed: setup.cfg constraints-s3.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python --constraint constraints-s3.txt --editable '.[s3-test]'
	touch $@

.venv/servers/bin/mysqld: | $(BIN)/uv
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/servers --override-channels --channel conda-forge postgresql mysql-server
