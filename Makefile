PYTHON ?= python3
BIN := .venv/bin
OMNI := .venv-vllm/bin
LOOPBACK := tests/support/bin/loopback-only
# Two files at a time. Idle threads must sleep, not spin, or each process slows the other many times over.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(LOOPBACK) $(BIN)/python -m pytest -n 2 --dist loadfile
INSTALL := -m pip install --quiet

.PHONY: demo setup setup-vllm test test-slow test-vllm lint bench

demo: .venv/installed
	$(BIN)/lorasync demo $(ARGS)

setup: .venv/dev .venv/model

setup-vllm: .venv-vllm/installed

test: setup
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

test-vllm: setup-vllm
	VLLM_TARGET_DEVICE=cpu $(LOOPBACK) $(OMNI)/python -m pytest tests/omni $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# After `make setup-vllm` there is vLLM-Omni's LoRA manager to compare with too.
bench: setup
	VLLM_TARGET_DEVICE=cpu $(LOOPBACK) $(if $(wildcard .venv-vllm/installed),$(OMNI),$(BIN))/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) -r constraints.txt
	$(BIN)/python $(INSTALL) -c constraints.txt -e .
	touch $@

.venv/dev: .venv/installed
	$(BIN)/python $(INSTALL) -c constraints.txt -e '.[dev]'
	touch $@

# Tests have no network, so the one real model is fetched first.
.venv/model: .venv/installed
	$(BIN)/python -c "from huggingface_hub import snapshot_download; snapshot_download('google/ddpm-cifar10-32')"
	touch $@

# vLLM's own dependency lists pull in packages that need a GPU, hence --no-deps and a list of our own.
.venv-vllm/installed: pyproject.toml $(wildcard tests/omni/requirements*.txt tests/support/omnicpu/*.*)
	$(PYTHON) -m venv .venv-vllm
	$(OMNI)/python $(INSTALL) -r tests/omni/requirements.txt
	$(OMNI)/python $(INSTALL) --no-deps -r tests/omni/requirements-no-deps.txt
	$(OMNI)/python $(INSTALL) --no-deps -e tests/support/omnicpu -e .
	touch $@
