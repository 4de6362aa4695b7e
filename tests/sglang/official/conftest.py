"""These tests need SGLang, and so an environment of their own. `make sglang-check` builds it and runs them."""

import importlib.util

if importlib.util.find_spec("sglang") is None:
    collect_ignore_glob = ["*.py"]
