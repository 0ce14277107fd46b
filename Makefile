PYTHON ?= python3
BIN := .venv/bin
OMNI := .venv-vllm/bin
LOOPBACK := tests/support/bin/loopback-only
# Two files at a time, on a thread each. Where a test asks for more, idle ones must sleep and not spin.
WORKERS := 2
THREADS := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE
PYTEST := $(THREADS) $(LOOPBACK) $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --ignore tests/lora/test_quantised.py
OMNI_PYTEST := VLLM_TARGET_DEVICE=cpu $(THREADS) $(LOOPBACK) $(OMNI)/python -m pytest
NEWER := .venv-vllm/0.32
QUANTISERS := .venv/quantisers
DEEPSPEED := .venv/deepspeed
INSTALL := -m pip install --quiet

# pip's arguments for a build of torch, such as TORCH=torch==2.11.0 or TORCH="--index-url URL"; see docs/install.md.
TORCH :=
ifneq ($(TORCH),$(shell cat .venv/torch-arguments 2>/dev/null))
NEW_TORCH := $(TORCH)
endif
TORCH_FLOOR := $(shell sed -n 's/.*"torch>=\([0-9.]*\).*/\1/p' pyproject.toml)
TORCH_FITS := $(BIN)/python -W ignore -c 'import torch; raise SystemExit(torch.__version__ < "$(TORCH_FLOOR)")'

.PHONY: demo setup setup-vllm check-gpu test test-cluster test-slow test-quantised test-vllm test-vllm-0.32 soak lint docs bench
.PHONY: $(if $(NEW_TORCH),.venv/installed)

demo: check-gpu
	$(BIN)/lorasync demo $(ARGS)

setup: check-gpu .venv/dev .venv/model $(QUANTISERS)/installed $(DEEPSPEED)/installed

setup-vllm: .venv-vllm/installed $(NEWER)/installed

test: setup
	$(PYTEST) -m "not (cluster or slow or soak)" $(ARGS)

test-cluster: setup
	$(PYTEST) -m "cluster and not (slow or soak)" $(ARGS)

test-slow: setup
	$(PYTEST) -m "slow and not soak" $(ARGS)

test-quantised: setup
	PYTHONPATH=$(CURDIR)/$(QUANTISERS) $(THREADS) $(BIN)/python -m pytest tests/lora/test_quantised.py $(ARGS)

test-vllm: .venv-vllm/installed
	$(OMNI_PYTEST) tests/omni tests/integrations/test_verl.py -m "not soak" $(ARGS)

test-vllm-0.32: $(NEWER)/installed
	PYTHONPATH=$(CURDIR)/$(NEWER) $(OMNI_PYTEST) tests/omni -k "on_real_ranks[2] or users_own_engine_serves or after_a_failed_request" $(ARGS)

soak: setup setup-vllm
	$(PYTEST) -m soak $(ARGS)
	$(OMNI_PYTEST) tests/omni -m soak $(ARGS)
	PYTHONPATH=$(CURDIR)/$(NEWER) $(OMNI_PYTEST) tests/omni $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a site, in site/. A broken link or a docstring that does not fit its function fails it.
docs: .venv/dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/mkdocs build

# After `make setup-vllm` there is vLLM-Omni's LoRA manager to compare with too.
bench: setup
	VLLM_TARGET_DEVICE=cpu $(LOOPBACK) $(if $(wildcard .venv-vllm/installed),$(OMNI),$(BIN))/python -m benchmarks $(ARGS)

# It runs a kernel, as a build can find a card for which it has no code. An empty CUDA_VISIBLE_DEVICES asks for the CPU.
check-gpu: .venv/installed
	@if [ -n "$${CUDA_VISIBLE_DEVICES-all}" ] && nvidia-smi -L 2>/dev/null | grep -q '^GPU' && \
	    ! why=$$($(BIN)/python -c 'import torch; torch.ones(1, device="cuda").add(1).item()' 2>&1); then \
	  echo "This machine has an NVIDIA GPU, but the torch in .venv cannot use it:"; \
	  echo "$$why" | grep -E '^[A-Za-z.]*Error' || echo "$$why"; \
	  echo 'Choose a build for your driver with TORCH, as in: make demo TORCH="--index-url URL" (see docs/install.md).'; \
	  echo 'To run on the CPU all the same: make demo CUDA_VISIBLE_DEVICES='; \
	  exit 1; \
	fi >&2

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
ifdef NEW_TORCH
	rm -f $@ .venv/torch-arguments
	$(BIN)/python $(INSTALL) --force-reinstall torch $(patsubst %,'%',$(TORCH))
	@$(TORCH_FITS) || { echo "TORCH must give a torch that imports, $(TORCH_FLOOR) or later." >&2; exit 1; }
	echo '$(TORCH)' >.venv/torch-arguments
else
	$(TORCH_FITS) 2>/dev/null || $(BIN)/python $(INSTALL) -c constraints.txt torch
endif
	$(BIN)/python $(INSTALL) -e .
	touch $@

.venv/dev: .venv/installed
	$(BIN)/python $(INSTALL) -e '.[dev]'
	touch $@

$(QUANTISERS)/installed: .venv/installed tests/lora/requirements-quantisers.txt
	rm -rf $(QUANTISERS)
	$(BIN)/python $(INSTALL) --no-deps --target $(QUANTISERS) -r tests/lora/requirements-quantisers.txt
	touch $@

$(DEEPSPEED)/installed: .venv/dev tests/distributed/requirements-deepspeed.txt
	rm -rf $(DEEPSPEED)
	DS_ACCELERATOR=cpu $(BIN)/python $(INSTALL) --no-deps --no-build-isolation --target $(DEEPSPEED) \
	  -r tests/distributed/requirements-deepspeed.txt
	touch $@

# Tests have no network, so the real diffusion model and the tutorial's reward model are fetched first.
.venv/model: .venv/installed
	$(BIN)/python -c "from huggingface_hub import snapshot_download; snapshot_download('google/ddpm-cifar10-32')"
	$(BIN)/python -c "import transformers; transformers.AutoModelForImageClassification.from_pretrained('microsoft/resnet-50')"
	touch $@

# vLLM's own dependency lists pull in packages that need a GPU, and verl's an older transformers; hence --no-deps and
# lists of our own.
.venv-vllm/installed: pyproject.toml $(wildcard tests/omni/requirements*.txt tests/integrations/requirements*.txt tests/support/omnicpu/*.*)
	$(PYTHON) -m venv .venv-vllm
	$(OMNI)/python $(INSTALL) -r tests/omni/requirements.txt -r tests/integrations/requirements.txt
	$(OMNI)/python $(INSTALL) --no-deps -r tests/omni/requirements-no-deps.txt -r tests/integrations/requirements-no-deps.txt
	$(OMNI)/python $(INSTALL) --no-deps -e tests/support/omnicpu -e .
	touch $@

$(NEWER)/installed: .venv-vllm/installed
	rm -rf $(NEWER)
	$(OMNI)/python $(INSTALL) --no-deps --no-compile --target $(NEWER) -r tests/omni/requirements-0.32.txt
	touch $@
