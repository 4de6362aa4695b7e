VENV ?= .venv
PYTHON := $(VENV)/bin/python
PIP := $(PYTHON) -m pip install --quiet --constraint constraints.txt
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
SPARE_MODEL := distilbert/distilgpt2
PROMPT ?= The capital of France is
JOBS ?= 2
PYTEST := OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n $(JOBS) --dist worksteal
NATIVE_SOURCES := $(shell find backends/cpu/csrc -type f)

.PHONY: run test test-full lint format setup

run: $(VENV)/built
	$(VENV)/bin/hal backends
	$(VENV)/bin/hal generate $(MODEL) "$(PROMPT)" --max-new-tokens 24 \
		|| $(VENV)/bin/hal generate $(SPARE_MODEL) "$(PROMPT)" --max-new-tokens 24
	$(VENV)/bin/hal-conformance

test: setup
	$(PYTEST)

# Emulation, cross-compiles, sanitisers, packaging, real models, and other releases of what kv-hal builds on.
test-full: setup
	$(PYTEST) -m full
	$(MAKE) -j $(JOBS) --output-sync vllm-check sglang-check triton-3.6-check transformers-5.17-check vendors-check

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	git ls-files -z '*.cpp' '*.h' '*.cu' '*.cuh' | xargs -0 $(VENV)/bin/clang-format --dry-run --Werror

format: setup
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .
	git ls-files -z '*.cpp' '*.h' '*.cu' '*.cuh' | xargs -0 $(VENV)/bin/clang-format -i

setup: $(VENV)/built $(VENV)/dev-tools

$(PYTHON):
	python3 -m venv $(VENV)

$(VENV)/built: pyproject.toml setup.py constraints.txt $(NATIVE_SOURCES) | $(PYTHON)
	$(PIP) --editable '.[hf]'
	touch $@

$(VENV)/dev-tools: pyproject.toml constraints.txt | $(VENV)/built
	$(PYTHON) -c 'import tomllib; extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
		print(*extras["cuda"], *extras["emulate"], *extras["dev"][1:], sep="\n")' > $@.txt
	$(PIP) --requirement $@.txt
	$(PIP) --no-deps nixl nixl-cu13  # with its requirements, NIXL would bring its build for every CUDA release
	touch $@

include $(wildcard make/*.mk)
