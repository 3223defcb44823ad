PYTHON ?= python3
# For .venv-megatron, since the current Megatron-Core needs Python 3.12 or newer.
MEGATRON_PYTHON ?= python3.12
MEGATRON_VERSION := 0.21.0
ENVIRONMENT_LIBRARIES := verifiers==0.4.0 openenv==0.10.0
BIN := .venv/bin
INSTALLED := .venv/.installed
ENVIRONMENTS := .venv-verifiers/.installed .venv-openenv/.installed
EXTRAS := agent-examples,bench,dev,hub,langgraph,lora,mcp,megatron,mlflow,notebook,qlora,reasoning-gym,serve,tensorboard,wandb
# Extra arguments: overrides for quickstart, options for the others.
ARGS ?=
TWO_AT_ONCE := -n 2 --dist loadfile
# The tests start many processes, each of which would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
# The path of uv, if it should fill each environment before pip does, which then finds nothing missing. uv links the
# packages from its cache and compiles nothing, in an eighth of the time. The first import of each module is then slow.
UV ?=
prefill = $(if $(UV),-$(UV) pip install --quiet --python $(@D)/bin/python $1)

.PHONY: install install-verifiers install-openenv quickstart test test-simulated test-triton test-cluster test-engines test-slow test-megatron test-all families chaos test-gpu check-installs lint docs bench bench-turns bench-sync convergence

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(call prefill,--constraint constraints.txt --editable '.[$(EXTRAS)]')
	$(BIN)/python -m pip install --quiet --compile --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/python -m main_ppo --config-name quickstart $(ARGS)

test: $(INSTALLED)
	.ci/isolated $(BIN)/python -m pytest $(TWO_AT_ONCE) -m 'not cluster and not engines' $(ARGS)

test-simulated: $(INSTALLED)
	.ci/isolated $(BIN)/python -m pytest -m simulated --device simulated $(ARGS)

# Apart from .venv, where Transformers, Megatron and TRL would take it for the sign of a GPU.
.venv-triton/.installed: constraints.txt | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv-triton $$(grep '^triton==' constraints.txt)
	touch $@

test-triton: $(INSTALLED) .venv-triton/.installed
	PYTHONPATH=.venv-triton .ci/isolated $(BIN)/python -m pytest -m triton --device interpreter $(ARGS)

test-cluster: $(INSTALLED)
	.ci/isolated $(BIN)/python -m pytest $(TWO_AT_ONCE) -m 'cluster and not engines' $(ARGS)

.venv-%/.installed: pyproject.toml scripts/install_engine.sh $(wildcard scripts/cpu_engines/*.*)
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(call prefill,--constraint scripts/cpu_engines/$*-constraints.txt torch uv)
	$(if $(UV),UV_COMPILE_BYTECODE=0) scripts/install_engine.sh $* --cpu
	touch $@

# Their dependencies clash with ours and with each other's. The import compiles the few modules that are used.
$(ENVIRONMENTS): .venv-%/.installed: Makefile
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(call prefill,$(filter $*==%,$(ENVIRONMENT_LIBRARIES)))
	$(@D)/bin/python -m pip install --quiet --no-compile $(filter $*==%,$(ENVIRONMENT_LIBRARIES))
	$(@D)/bin/python -c 'import verl_like.agents.environments.libraries.$*_adapter'
	touch $@

install-verifiers install-openenv: install-%: .venv-%/.installed

test-engines: $(INSTALLED) .venv-vllm/.installed .venv-sglang/.installed $(ENVIRONMENTS)
	.ci/isolated $(BIN)/python -m pytest $(TWO_AT_ONCE) -m engines $(ARGS)

# Those two in one run, so that no core waits for the other's last file.
test-slow: $(INSTALLED) .venv-vllm/.installed .venv-sglang/.installed $(ENVIRONMENTS)
	.ci/isolated $(BIN)/python -m pytest $(TWO_AT_ONCE) -m 'cluster or engines' $(ARGS)

# That Megatron-Core imports Triton, which a CPU build of torch does not bring.
.venv-megatron/.installed: pyproject.toml constraints.txt
	test -x $(@D)/bin/python || $(MEGATRON_PYTHON) -m venv $(@D) || \
		{ echo 'Name a Python 3.12: make MEGATRON_PYTHON=PATH' >&2; exit 2; }
	grep -v '^megatron-core==' constraints.txt >$(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --compile --constraint $(@D)/constraints.txt \
		megatron-core==$(MEGATRON_VERSION) triton --editable '.[$(EXTRAS)]'
	touch $@

# The Megatron backend's tests, on the current Megatron-Core. .venv has the last one for Python 3.11.
test-megatron: .venv-megatron/.installed
	.ci/isolated .venv-megatron/bin/python -m pytest $(TWO_AT_ONCE) --exhaustive -m 'not engines' \
		-k 'megatron or test_parallelism or test_optimizer_shards or test_weight_mapping' $(ARGS)

test-all: $(INSTALLED) .venv-vllm/.installed .venv-sglang/.installed $(ENVIRONMENTS)
	.ci/isolated $(BIN)/python -m pytest $(TWO_AT_ONCE) --exhaustive $(ARGS)
	.ci/isolated $(BIN)/python -m pytest -n 2 -m '(simulated or contract) and not engines and not cluster' --device simulated $(ARGS)
	$(MAKE) test-megatron

# The sweep of model families, which rewrites the table in docs/models.md.
families: $(INSTALLED) .venv-vllm/.installed .venv-sglang/.installed
	.ci/isolated $(BIN)/python -m pytest $(TWO_AT_ONCE) tests/families --exhaustive --write-docs $(ARGS)

check-installs:
	PYTHON=$(PYTHON) scripts/install_engine.sh vllm --dry-run
	PYTHON=$(PYTHON) scripts/install_engine.sh sglang --dry-run

chaos: $(INSTALLED)
	.ci/isolated $(BIN)/python -m pytest -n 2 tests/integration/test_chaos.py --exhaustive $(ARGS)

test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -m 'contract and not engines and not cluster' --device cuda $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint docker/*.Dockerfile

docs: $(INSTALLED)
	$(BIN)/python -m mkdocs build --strict

.venv-vllm/.trl: .venv-vllm/.installed
	.venv-vllm/bin/python -m uv pip install --quiet $$(grep -E '^(accelerate|datasets|trl)==' constraints.txt)
	touch $@

bench: $(INSTALLED) .venv-vllm/.trl
	$(if $(GSM8K),,$(error Give the path of GSM8K's train.jsonl: make bench GSM8K=PATH))
	$(BIN)/python benchmarks/step_time.py '$(GSM8K)' $(ARGS)

bench-turns: $(INSTALLED)
	$(BIN)/python benchmarks/multi_turn.py $(ARGS)

bench-sync: $(INSTALLED) .venv-vllm/.installed .venv-sglang/.installed
	$(BIN)/python benchmarks/weight_sync.py $(ARGS)

convergence: $(INSTALLED)
	$(BIN)/python benchmarks/convergence.py $(ARGS)
