PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# The fake clouds' machines are Linux namespaces, which need root.
ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)
PYTEST := $(ROOT) $(BIN)/pytest
# More than the cores of a small machine, since the tests often wait.
WORKERS ?= -n 5
DEMO := SKY_EXT_HOME=$(CURDIR)/.cache/demo $(BIN)/sky-ext

.PHONY: demo test clouds lint dev sweep rough images engines installs upgrade plugins bridge
.PHONY: controller services model bench vm live skypilot matrix

demo: .venv/.core
	$(DEMO) launch --yes examples/cluster.yaml
	$(DEMO) status --refresh mycluster
	$(DEMO) down --yes mycluster

test: lint dev
	$(PYTEST) $(WORKERS) -m 'not (clouds or slow or live)'

clouds: dev
	$(PYTEST) $(WORKERS) -m 'clouds and not (slow or live)'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

dev: .venv/.dev
	$(BIN)/python -m tests.fakes.prepare
	$(BIN)/python -m tests.fakes.releases

sweep: dev
	$(BIN)/python -m tests.fakes.prepare pebble
	$(PYTEST) -m slow $(WORKERS) tests/promises/crashes/test_clusters.py tests/promises/crashes/test_services.py \
		tests/promises/crashes/test_managed_jobs.py tests/managed/test_simulation.py

matrix: dev
	$(BIN)/python -m tests.fakes.prepare pebble
	$(PYTEST) -m slow -n 4 tests/promises/matrix

rough: dev
	$(PYTEST) -m slow -n 8 tests/clusters/limits

images: dev .cache/conda/.done
	$(PYTEST) -m slow -n 3 tests/nodes/images

engines: dev .cache/engines/.done
	$(BIN)/python -m tests.fakes.prepare mpi
	$(PYTEST) -m slow tests/nodes/engines

services: dev
	$(BIN)/python -m tests.fakes.prepare pebble
	$(PYTEST) -m slow $(WORKERS) tests/services

controller: dev
	$(BIN)/python -m tests.fakes.prepare dependencies
	$(PYTEST) -m slow -n 3 tests/controller

model: dev .cache/model/.done
	$(PYTEST) -m live tests/services/test_model.py

installs: dev .cache/pythons/.done
	$(PYTEST) -m slow -n 2 tests/project/test_install.py

upgrade: dev
	$(BIN)/python -m tests.fakes.prepare dependencies
	$(BIN)/python -m tests.fakes.prepare pebble
	$(PYTEST) -m slow -n 3 tests/project/upgrade

plugins: dev
	$(PYTEST) -m slow tests/clouds/plugins --ignore tests/clouds/plugins/test_bridge.py

bridge: dev
	$(PYTEST) -m slow tests/clouds/plugins/test_bridge.py

skypilot: dev
	$(ROOT) $(BIN)/python -m tests.clouds.skypilot.prepare
	$(PYTEST) -m slow -s tests/clouds/skypilot

bench: dev
	$(BIN)/python -m compileall -q sky_ext
	$(ROOT) $(BIN)/python -m benchmarks.commands
	$(ROOT) $(BIN)/python -m benchmarks.clouds
	$(ROOT) $(BIN)/python -m benchmarks.growth
	$(ROOT) $(BIN)/python -m benchmarks.transfer
	$(ROOT) $(BIN)/python -m benchmarks.race
	$(ROOT) $(BIN)/python -m benchmarks.serve
	$(ROOT) $(BIN)/python -m benchmarks.managed
	$(BIN)/python -m benchmarks.planning

vm: dev
	$(BIN)/python -m tests.nodes.vm.prepare
	$(PYTEST) -m slow tests/nodes/vm

live: .venv/.dev
	$(BIN)/python -m tests.live $(CLOUD) $(if $(YES),--yes)

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.core
	$(PIP) --editable '.[dev]'
	touch $@

.cache/conda/.done: tests/nodes/images/conda.py | dev
	$(BIN)/python -m tests.nodes.images.conda
	touch $@

.cache/engines/.done: tests/nodes/engines/requirements.txt
	$(PYTHON) -m venv .cache/engines
	.cache/engines/bin/pip install --quiet --requirement $<
	touch $@

.cache/model/.done: tests/services/requirements.txt
	$(PYTHON) -m venv .cache/model
	.cache/model/bin/pip install --quiet --requirement $<
	.cache/model/bin/python tests/services/fetch_model.py .cache/model/SmolLM2
	touch $@

CONDA := micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/.cache/pythons
.cache/pythons/.done:
	$(CONDA)/agent python=3.8
	$(CONDA)/oldest python=3.10
	$(CONDA)/newest python
	touch $@
