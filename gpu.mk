# Checks of the GPU backends that need a device or an environment of their own. docs/gpu.md describes them.

.PHONY: gpu-check gpu-tests gpu-speed gpu-conformance gpu-site triton-3.6-check ipex-check

GPU_BUILD := $(CURDIR)/build/gpu
# A GPU machine's own Python serves where there is no virtual environment.
GPU_PYTHON ?= $(if $(wildcard $(PYTHON)),$(PYTHON),python3)
GPU_JOBS ?= 12
FROM_CHECKOUT := PYTHONPATH=$(GPU_BUILD)/site PYTHONUNBUFFERED=1

gpu-check: gpu-tests gpu-speed gpu-conformance

gpu-site:
	$(GPU_PYTHON) tests/gpu/link_checkout.py $(GPU_BUILD)/site

gpu-tests: gpu-site
	$(FROM_CHECKOUT) $(GPU_PYTHON) -c "import hal; print(hal.get_backend('cuda').describe())"
	$(FROM_CHECKOUT) $(GPU_PYTHON) -m pytest --confcutdir=tests/gpu -m full tests/gpu/test_device.py

gpu-speed: gpu-site
	$(FROM_CHECKOUT) $(GPU_PYTHON) benchmarks/gpu.py

gpu-conformance: gpu-site
	$(FROM_CHECKOUT) $(GPU_PYTHON) -m hal_conformance --backend cuda --full --jobs $(GPU_JOBS) \
		--report $(GPU_BUILD)/conformance.json

$(GPU_BUILD)/triton-3.6/installed:
	$(GPU_PYTHON) -m pip install --quiet --upgrade --no-deps --target $(@D) 'triton==3.6.*'
	touch $@

triton-3.6-check: $(GPU_BUILD)/triton-3.6/installed
	PYTHONPATH=$(<D) $(GPU_PYTHON) -c "import triton; assert triton.__version__.startswith('3.6.')"
	PYTHONPATH=$(<D) $(GPU_PYTHON) -m pytest -q -m full tests/gpu/test_compile.py tests/gpu/test_conformance.py \
		-k "common_heads or every_option or test_emulated and rocm"

# IPEX's last CPU wheel needs torch 2.8, of which conda-forge has a small build.
IPEX_ENV ?= $(GPU_BUILD)/ipex

$(IPEX_ENV)/installed:
	micromamba create --quiet --yes --prefix $(@D) --override-channels --channel conda-forge \
		python=3.11 'pytorch=2.8.0=cpu_mkl*' numpy pip
	$(@D)/bin/python -m pip install --quiet intel-extension-for-pytorch==2.8.0 'triton==3.6.*' \
		msgspec pluggy rich safetensors pytest pytest-timeout
	touch $@

ipex-check: $(IPEX_ENV)/installed gpu-site
	$(IPEX_ENV)/bin/python -W ignore -c "import intel_extension_for_pytorch"
	$(FROM_CHECKOUT) $(IPEX_ENV)/bin/python -m pytest -q --confcutdir=tests/gpu -m full tests/gpu/test_ipex.py
