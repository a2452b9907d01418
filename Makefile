PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# The fake clouds' machines are Linux namespaces, which need root.
ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)
PYTEST := $(ROOT) $(BIN)/pytest
# More than the cores of a small machine, since the tests often wait.
WORKERS ?= -n 5
# Long tests are handed out one by one, so that no worker is left with a queue at the end.
SPREAD := --dist loadgroup
DEMO := SKY_EXT_HOME=$(CURDIR)/.cache/demo $(BIN)/sky-ext

.PHONY: demo test ci full lint dev bench live

demo: .venv/.core
	$(DEMO) launch --yes examples/cluster.yaml
	$(DEMO) status --refresh mycluster
	$(DEMO) down --yes mycluster

test: lint dev
	$(PYTEST) $(WORKERS) -m 'not (slow or full or live)'

ci: dev
	$(PYTEST) $(WORKERS) $(SPREAD) -m 'slow and not (full or live)'

full: export SKY_EXT_TEST_SEED := $(or $(SKY_EXT_TEST_SEED),$(shell od -An -N4 -tx4 /dev/urandom | tr -d ' '))
full: lint dev
	@echo "To repeat this run: SKY_EXT_TEST_SEED=$$SKY_EXT_TEST_SEED make full"
	$(PYTEST) $(WORKERS) $(SPREAD) -m 'not live'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

dev: .venv/.dev
	$(BIN)/python -m tests.fakes.prepare
	$(BIN)/python -m tests.fakes.releases

bench: dev
	$(BIN)/python -m compileall -q sky_ext
	$(ROOT) $(BIN)/python -m benchmarks.commands
	$(ROOT) $(BIN)/python -m benchmarks.clouds
	$(ROOT) $(BIN)/python -m benchmarks.own_machines
	$(ROOT) $(BIN)/python -m benchmarks.kubernetes
	$(ROOT) $(BIN)/python -m benchmarks.growth
	$(ROOT) $(BIN)/python -m benchmarks.transfer
	$(ROOT) $(BIN)/python -m benchmarks.race
	$(ROOT) $(BIN)/python -m benchmarks.serve
	$(ROOT) $(BIN)/python -m benchmarks.managed
	$(ROOT) $(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.planning

live: .venv/.dev
	$(BIN)/python -m tests.live $(CLOUD) $(if $(YES),--yes)

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.core
	$(PIP) --editable '.[dev]'
	touch $@
