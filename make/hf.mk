# `make transformers-5.17-check` runs a part of tests/hf on the oldest transformers that hal.hf supports.
#
# For a new release of transformers, run `pytest -m full tests/hf/inspect/test_every_family.py`. It compares the engine
# with a tiny random model of every causal family. List each new family in tests/hf/inspect/families.txt if it runs, and
# under "Refused families" in docs/engine.md if it does not.

.PHONY: transformers-5.17-check

OLD_TRANSFORMERS := $(CURDIR)/build/hf/transformers-5.17

$(OLD_TRANSFORMERS)/installed: | setup
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --target $(@D) 'transformers==5.17.0'
	$(PYTHON) -m pip install --quiet --upgrade --target $(@D) 'huggingface-hub>=1.5,<2'
	touch $@

# The pytest plugin of the newer huggingface-hub cannot load beside the older one.
transformers-5.17-check: $(OLD_TRANSFORMERS)/installed
	PYTHONPATH=$(<D) $(PYTHON) -c "import transformers; assert transformers.__version__.startswith('5.17.')"
	PYTHONPATH=$(<D) OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTHON) -m pytest -q -p pytest_timeout \
		tests/hf \
		-k "gemma3_text and not narrow or deepseek_v3 and usual or qwen3_next or honoured or encoders or checkpoint or arguments_of"
