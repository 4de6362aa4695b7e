"""Makes vLLM use kv-hal for attention and cache writes when HAL_VLLM=1. vLLM calls `register` by itself.

The adapter uses only kv-hal's public API, so its source also shows how to put kv-hal into an engine.
"""

import os
from pathlib import Path

import hal

__all__: list[str] = []

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def register() -> None:
    """The entry point, which vLLM runs in each of its processes. Without HAL_VLLM it does nothing."""
    switch = os.environ.get("HAL_VLLM", "")
    if switch.strip().lower() in _OFF:
        return
    if switch.strip().lower() not in _ON:
        raise hal.HalError(f"HAL_VLLM is {switch!r}. Set it to 1 to use kv-hal in vLLM, or to 0 to leave vLLM alone.")

    import vllm

    from hal.vllm._fit import admit

    admit(vllm.__version__, Path(vllm.__file__).parent)

    from hal.vllm._platform import take_over

    take_over()
