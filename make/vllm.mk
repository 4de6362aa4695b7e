# The check of the vLLM adapter, on the official wheel in an environment of its own. docs/vllm.md describes it.

.PHONY: vllm-check

VLLM_ENV ?= $(CURDIR)/build/vllm
VLLM_TESTS := tests/vllm/official
# vLLM stays on the CPU and on loopback, and reports to nobody.
VLLM_VARIABLES := VLLM_TARGET_DEVICE=cpu VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 \
	DO_NOT_TRACK=1 VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_ENABLE_V1_MULTIPROCESSING=0 VLLM_CACHE_ROOT=$(VLLM_ENV)/cache

# The wheel's own requirements would bring CUDA. uv installs the pinned ones in a fraction of pip's time.
$(VLLM_ENV)/installed: $(VLLM_TESTS)/requirements.txt | $(VENV)/built
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(PIP) --target $(@D)/installer uv==0.13.15
	$(@D)/installer/bin/uv pip install --quiet --system-certs --no-cache --no-deps --python $(@D) --requirement $<
	ln -s $(abspath $(VENV))/lib/*/site-packages/*torch* $(@D)/lib/python*/site-packages/
	touch $@

# Three processes import vLLM, so the first one saves its bytecode for the others.
vllm-check: $(VLLM_ENV)/installed
	$(PYTHON) tests/backends/gpu/link_checkout.py $(VLLM_ENV)/site
	HAL_VLLM=1 $(VLLM_VARIABLES) PYTHONPATH=$(VLLM_ENV)/site:$(CURDIR)/$(VLLM_TESTS)/plugin PYTHONDONTWRITEBYTECODE= \
		$(VLLM_ENV)/bin/python -m pytest -q --confcutdir=$(VLLM_TESTS) $(VLLM_TESTS) $(VLLM_PYTEST)
