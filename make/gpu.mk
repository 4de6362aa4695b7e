# Checks of the GPU backends that need a device or an environment of their own.
#
#   gpu-check         all that needs an NVIDIA GPU; tests/backends/gpu/check.py lists its pieces and GPU_FLAGS
#   gpu-tests, gpu-speed, gpu-conformance    some of those pieces
#   gpu-rehearsal     the start of every piece, without a GPU
#   triton-3.6-check  some of the compiles, and rocm's emulation, on the oldest supported Triton
#   ipex-check        the IPEX adapter against IPEX's real CPU wheel, in HND
#   vendors-check     the other two adapters through their packages' real Python, with torch in place of native kernels
#
# `python -m benchmarks.gpu_host` times the host's share of a step, and `python -m benchmarks.gpu_proof --emulate` the
# kernels' proofs. Neither needs a GPU.

.PHONY: gpu-check gpu-rehearsal gpu-tests gpu-speed gpu-conformance gpu-site triton-3.6-check ipex-check vendors-check

GPU_BUILD := $(CURDIR)/build/gpu
# A GPU machine's own Python serves where there is no virtual environment.
GPU_PYTHON ?= $(if $(wildcard $(PYTHON)),$(PYTHON),python3)
GPU_JOBS ?= 12
FROM_CHECKOUT := PYTHONPATH=$(GPU_BUILD)/site PYTHONUNBUFFERED=1
CHECK := $(FROM_CHECKOUT) $(GPU_PYTHON) tests/backends/gpu/check.py --results $(GPU_BUILD)/results $(GPU_FLAGS)

gpu-site:
	$(GPU_PYTHON) tests/backends/gpu/link_checkout.py $(GPU_BUILD)/site

gpu-check: gpu-site
	$(CHECK) --jobs $(GPU_JOBS)

gpu-rehearsal: gpu-site
	$(CHECK) --jobs 1 --rehearse

gpu-tests: gpu-site
	$(CHECK) --piece pool --piece device

gpu-speed: gpu-site
	$(CHECK) --piece speed

gpu-conformance: gpu-site
	$(CHECK) --jobs $(GPU_JOBS) --piece short --piece conformance --piece large --piece full

$(GPU_BUILD)/triton-3.6/installed:
	$(GPU_PYTHON) -m pip install --quiet --upgrade --no-deps --no-compile --target $(@D) 'triton==3.6.*'
	touch $@

triton-3.6-check: $(GPU_BUILD)/triton-3.6/installed
	PYTHONPATH=$(<D) $(GPU_PYTHON) -c "import triton; assert triton.__version__.startswith('3.6.')"
	PYTHONPATH=$(<D) OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest -q -n $(JOBS) --dist worksteal -m full \
		tests/backends/gpu/test_conformance.py tests/backends/gpu/test_compile.py \
		-k "common_heads or every_option or grouped_formats and sm_90 or test_emulated and rocm"

# IPEX's last CPU wheel needs torch 2.8, of which conda-forge has a small build.
IPEX_ENV ?= $(GPU_BUILD)/ipex

$(IPEX_ENV)/installed:
	micromamba create --quiet --yes --prefix $(@D) --override-channels --channel conda-forge \
		python=3.11 'pytorch=2.8.0=cpu_mkl*' numpy pip
	$(@D)/bin/python -m pip install --quiet --no-compile intel-extension-for-pytorch==2.8.0 'triton==3.6.*' \
		msgspec pluggy rich safetensors pytest pytest-timeout
	touch $@

ipex-check: $(IPEX_ENV)/installed gpu-site
	$(IPEX_ENV)/bin/python -W ignore -c "import intel_extension_for_pytorch"
	$(FROM_CHECKOUT) $(IPEX_ENV)/bin/python -m pytest -q --confcutdir=tests/backends/gpu -m full \
		tests/backends/gpu/test_ipex.py

# Only the Python of FlashInfer and vllm-xpu-kernels can run without a device, and it is a small part of their wheels.
VENDORS := $(GPU_BUILD)/vendors
FLASHINFERS := $(addprefix $(VENDORS)/flashinfer-python@,0.6.18.post1 0.7.0.post1 0.7.8.post1)
XPU_KERNELS := $(VENDORS)/vllm-xpu-kernels@0.1.16.2

$(VENDORS)/%/installed:
	$(GPU_PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest $(@D)/wheels $(subst @,==,$*)
	for wheel in $(@D)/wheels/*.whl; do $(GPU_PYTHON) -c 'import sys, zipfile; wheel = zipfile.ZipFile(sys.argv[1]); \
		wheel.extractall("$(@D)", [name for name in wheel.namelist() if name.endswith((".py", "METADATA"))])' $$wheel \
		|| exit 1; done
	rm -r $(@D)/wheels
	touch $@

vendors-check: $(addsuffix /installed,$(FLASHINFERS) $(XPU_KERNELS))
	PYTHONPATH=$(XPU_KERNELS) $(GPU_PYTHON) -c "import vllm_xpu_kernels"
	PYTHONPATH=$(XPU_KERNELS) $(GPU_PYTHON) -m pytest -q -m full tests/backends/gpu/test_vendors.py -k vllm_xpu
	for release in $(FLASHINFERS); do \
		PYTHONPATH=$$release $(GPU_PYTHON) -m pytest -q -m full tests/backends/gpu/test_vendors.py -k flashinfer || exit 1; done
