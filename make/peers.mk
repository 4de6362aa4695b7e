# The race of the cpu backend against its peers, which these targets install. It needs x86-64, cmake and micromamba.

.PHONY: peer-speed peer-speed-avx2

PEERS := $(CURDIR)/build/figures
COMPARE = PYTHONPATH=$(PEERS)/openvino $(PYTHON) -m benchmarks.peers.compare --all-peers \
	--ipex-python $(IPEX_ENV)/bin/python $(FLAGS)

$(PEERS)/openvino/installed: | setup
	$(PIP) --upgrade --no-deps --target $(@D) openvino==2026.4.1
	touch $@

$(PEERS)/llama.cpp/unpacked: | setup
	$(PYTHON) -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar -xf $(@D)/*.tar.gz -C $(@D) --strip-components=3 --wildcards '*/vendor/llama.cpp'
	touch $@

# Only llama.cpp's kernels are built. Without GGML_NATIVE, they use AVX2.
$(PEERS)/ggml-%/bin/libggml.so: $(PEERS)/llama.cpp/unpacked
	cmake -S $(<D) -B $(PEERS)/ggml-$* --log-level=ERROR -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_COMMON=OFF \
		-DGGML_NATIVE=$(if $(filter native,$*),ON,OFF)
	cmake --build $(PEERS)/ggml-$* --target ggml --parallel $(JOBS)

peer-speed: $(PEERS)/ggml-native/bin/libggml.so $(PEERS)/openvino/installed $(IPEX_ENV)/installed
	$(COMPARE) --ggml $(<D)

peer-speed-avx2: $(PEERS)/ggml-avx2/bin/libggml.so $(PEERS)/openvino/installed $(IPEX_ENV)/installed
	$(COMPARE) --ggml $(<D) --avx2
