"""These tests need SGLang, and so an environment of their own. `make sglang-check` builds it and runs them.

Greedy tokens must be transformers', with log-probabilities within a tolerance, and calls to our kernels are counted.
The wheel is built for CUDA, so stand_ins/ lets it be imported, Triton interprets its kernels for drafts, and the tests
stand in for LFM2's convolution.
"""

import importlib.util

if importlib.util.find_spec("sglang") is None:
    collect_ignore_glob = ["*.py"]
