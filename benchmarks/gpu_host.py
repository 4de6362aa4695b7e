"""Times the host's share of `write`, `run` and `update` on `cuda`. It needs no GPU.

The driver is a stand-in that does nothing, so the figures cover the checks, the packing of arguments and Triton's own
binding of them, and leave out the launch itself. A step decodes 8 sequences of 2,048 keys with Llama-3-8B's heads.
"""

import contextlib
import timeit
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import hal
from hal_backends._gpu import proof
from hal_backends._gpu.runtime import Runtime
from hal_backends.cuda import CudaBackend, _host, _nvrtc

SEQS, LENGTH = 8, 2048
CAPACITY = hal.Capacity(seqs=256, tokens=256, kv_len=8192)


def nothing(*args: object, **options: object) -> None:
    pass


STREAM = SimpleNamespace(cuda_stream=0, record_event=nothing)
TORCH_DRIVER = SimpleNamespace(
    device=contextlib.nullcontext,
    current_device=nothing,
    current_stream=lambda device: STREAM,
    is_current_stream_capturing=lambda: False,
    get_device_properties=lambda device: SimpleNamespace(multi_processor_count=132),
)
TRITON_DRIVER = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    launcher_cls=lambda source, metadata: nothing,
    utils=SimpleNamespace(
        load_binary=lambda *args: (0, 0, 0, 0, 1024),
        unload_module=nothing,
        get_device_properties=lambda device: {"max_shared_mem": 227 << 10},
    ),
)


@contextlib.contextmanager
def backend_without_a_driver() -> Iterator[Any]:
    """The real runtime and CuPy launcher, on CPU tensors."""
    runtime: Any = Runtime(torch.device("cpu"))
    runtime._driver, runtime.staging = TORCH_DRIVER, lambda size, dtype: torch.empty(size, dtype=dtype)
    with (
        mock.patch.object(triton.runtime.driver, "_active", TRITON_DRIVER),
        mock.patch.object(proof, "attempt", nothing),  # kernels that do nothing would fail their proof
        mock.patch.object(_nvrtc, "_loaded", lambda *args: nothing),
        mock.patch.object(_host, "HostLauncher", lambda: _nvrtc.CupyLauncher(runtime, "sm_90")),
    ):
        backend = CudaBackend.emulator()
        backend.runtime = runtime
        yield backend


def calls(backend: hal.Backend) -> dict[str, Callable[[], object]]:
    spec, attention = hal.CacheSpec(num_kv_heads=8, head_dim=128, dtype="bfloat16"), hal.AttentionSpec(num_heads=32)
    layer, slots = backend.allocate(spec, 16), torch.arange(SEQS)
    meta = hal.ForwardMeta(torch.zeros(SEQS, LENGTH // 16, dtype=torch.int32), [LENGTH] * SEQS, [1] * SEQS)
    q, key, value = (torch.zeros(SEQS, heads, 128, dtype=torch.bfloat16) for heads in (32, 8, 8))
    plan, roomy = backend.plan(spec, attention, meta), backend.plan(spec, attention, meta, capacity=CAPACITY)
    return {
        "write": lambda: backend.write(layer, key, value, slots),
        "run": lambda: plan.run(q, layer),
        "run with a capacity": lambda: roomy.run(q, layer),
        "update with a capacity": lambda: roomy.update(meta),
    }


def main() -> None:
    with backend_without_a_driver() as backend:
        timed = calls(backend)
        # The calls take turns, so that a busy moment of the machine does not fall on one of them alone.
        rounds = [[timeit.timeit(call, number=10) / 10 for call in timed.values()] for _ in range(500)]
    for name, seconds in zip(timed, zip(*rounds, strict=True), strict=True):
        print(f"{name:<24}{min(seconds) * 1e6:7.1f} µs")


if __name__ == "__main__":
    main()
