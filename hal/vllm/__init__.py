"""Makes vLLM use kv-hal for attention and cache writes when HAL_VLLM=1. vLLM calls `register` by itself."""

import os

import hal

__all__: list[str] = []

_FITTING_RELEASES = ("0.32", "0.33", "0.34", "0.35", "0.36")
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def register() -> None:
    """The entry point, which vLLM runs in each of its processes. Without HAL_VLLM it does nothing."""
    switch = os.environ.get("HAL_VLLM", "")
    if switch.strip().lower() in _OFF:
        return
    if switch.strip().lower() not in _ON:
        raise hal.HalError(f"HAL_VLLM is {switch!r}. Set it to 1 to use kv-hal in vLLM, or to 0 to leave vLLM alone.")

    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in _FITTING_RELEASES:
        fitting = " or ".join(f"{release}.x" for release in _FITTING_RELEASES)
        raise hal.UnsupportedError(
            f"kv-hal's adapter fits vLLM {fitting}, but this is vLLM {vllm.__version__}. "
            "Install a release that fits, or unset HAL_VLLM to use vLLM's own attention."
        )

    from hal.vllm._platform import take_over

    take_over()
