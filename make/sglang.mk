# The check of the SGLang adapter, on the official wheel in an environment of its own.
# SGLANG_PYTEST="-m full" runs the test of NGRAM, which is otherwise left out because SGLang first compiles C++ for it.
#
# To move to another release, change the pins in tests/sglang/official/requirements.txt and the release in
# hal/sglang/__init__.py. Look for new options and arguments that reach an attention backend, and run the check.

.PHONY: sglang-check

SGLANG_ENV ?= $(CURDIR)/build/sglang
SGLANG_TESTS := tests/sglang/official
# SGLang stays on the CPU and on loopback, and reports to nobody. The tests fork, which needs a single thread.
SGLANG_VARIABLES := SGLANG_USE_CPU_ENGINE=1 SGLANG_HOST_IP=127.0.0.1 HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo \
	DO_NOT_TRACK=1 SGLANG_CACHE_DIR=$(SGLANG_ENV)/cache TORCH_COMPILE_DISABLE=1 OMP_NUM_THREADS=1

# The wheel's own requirements would bring CUDA.
$(SGLANG_ENV)/installed: $(SGLANG_TESTS)/requirements.txt | $(VENV)/dev-tools
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(PIP) --target $(@D)/installer uv==0.13.15
	$(@D)/installer/bin/uv pip install --quiet --system-certs --no-cache --no-deps --python $(@D) --requirement $<
	ln -s $(addprefix $(abspath $(VENV))/lib/*/site-packages/,*torch* triton*) $(@D)/lib/python*/site-packages/
	touch $@

sglang-check: $(SGLANG_ENV)/installed
	$(PYTHON) tests/backends/gpu/link_checkout.py $(SGLANG_ENV)/site
	$(SGLANG_VARIABLES) PATH=$(SGLANG_ENV)/bin:$$PATH PYTHONDONTWRITEBYTECODE= \
		PYTHONPATH=$(SGLANG_ENV)/site:$(CURDIR)/$(SGLANG_TESTS)/stand_ins \
		python -m pytest -q --confcutdir=$(SGLANG_TESTS) $(SGLANG_TESTS) $(SGLANG_PYTEST)

.PHONY: sglang-speed
sglang-speed: $(SGLANG_ENV)/installed gpu-site
	$(filter-out OMP_NUM_THREADS=%,$(SGLANG_VARIABLES)) PYTHONPATH=$(GPU_BUILD)/site:$(CURDIR)/$(SGLANG_TESTS)/stand_ins \
		$(SGLANG_ENV)/bin/python -m benchmarks.sglang_attention $(FLAGS)
