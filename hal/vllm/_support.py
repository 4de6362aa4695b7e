"""The kv-hal backend of this process, and refusals of what it cannot serve."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

import hal

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

logger = init_logger("vllm.kv_hal")  # vLLM shows only the loggers under its own name

WORKERS: "weakref.WeakValueDictionary[str, Worker]" = weakref.WeakValueDictionary()
"""The workers of this process, by their engine's `instance_id`. vLLM does not show them to a connector."""
AFTER_STEP: "weakref.WeakKeyDictionary[Worker, Callable[[], None]]" = weakref.WeakKeyDictionary()
"""What a worker's connector does once a step has succeeded."""

ANOTHER_BACKEND = "HAL_BACKEND can name another of the backends that `hal backends` lists."


def refusal(what: str, *reasons: str) -> hal.UnsupportedError:
    """`reasons` are sentences."""
    sentences = f"kv-hal cannot serve {what}.", *reasons, "Unset HAL_VLLM to use vLLM's own attention."
    return hal.UnsupportedError(" ".join(sentences))


def chosen_backend() -> hal.Backend:
    """The one that HAL_BACKEND names, or else the best on this worker's device. All layers share it."""
    device = torch.device(current_platform.device_type)
    if device.type != "cpu":
        device = torch.device(device.type, torch.accelerator.current_device_index())
    return _backend_on(device, os.environ.get("HAL_BACKEND", "").strip() or None)


@functools.cache
def _backend_on(device: torch.device, name: str | None) -> hal.Backend:
    backend = hal.get_backend(name, device=device)
    logger.info("Attention runs on kv-hal's %s backend, on %s.", backend.name, backend.device)
    return backend


def require(what: str, spec: hal.CacheSpec, attention: hal.AttentionSpec) -> None:
    if reasons := chosen_backend().unsupported(spec, attention):
        raise refusal(what, *reasons, ANOTHER_BACKEND)


def refuse_options(**options: object) -> None:
    """Refuses a layer's further arguments if any is in use, since it would be dropped."""
    if used := [name for name, value in options.items() if value is not None]:
        raise refusal(f"an attention layer with {', '.join(used)}")


def unpaged_spec(kv_heads: int, head_dim: int, value_dim: int, dtype: str | torch.dtype) -> hal.CacheSpec:
    """Describes keys and values that lie in no cache, with a block size that is never the cause of a refusal."""
    block_size, *_ = chosen_backend().capabilities.block_sizes or (16,)
    return hal.CacheSpec(
        num_kv_heads=kv_heads, head_dim=head_dim, value_head_dim=value_dim, block_size=block_size, dtype=dtype
    )
