"""Timed workloads, each checked by value and set against the limit that the device shows in the same run.

Decode counts the cache's bytes, against the fastest of torch's sum, dot product and copy. Prefill and MLA's decode
count the FLOPs of unmasked products, against torch's matrix product. A write counts bytes read and written, against
torch's copy. Most workloads have Llama-3-8B's heads, and an accelerator gets four times the sequences.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hal_conformance._batch import Batch
from hal_conformance._clauses import Clause
from hal_conformance._formats import bits
from hal_conformance._own_cache import new_cache
from hal_conformance._rows import check_stored
from hal_conformance._scene import PLAIN, Scene
from hal_conformance._trial import Recipe, Trial

_WORKING_SET = 512 << 20  # bytes that a timing cycles through, so that no processor cache holds them
_LLAMA = {"kv_heads": 8, "group": 4, "head_dim": 128, "block_size": 16, "scale": None, "scales": None}


def _seconds(device: torch.device, call: Callable[[], object]) -> float:
    """The median time of one call. Calls are queued back to back, to hide a device's launch latency."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - start) / calls

    timed(1)
    once = timed(1)
    return statistics.median(timed(max(1, int(0.05 / once))) for _ in range(5 if once < 0.5 else 1))


def _bandwidth(device: torch.device, copy_only: bool) -> float:
    """Bytes a second. A copy counts what it reads and what it writes."""
    data = torch.ones(2, _WORKING_SET // 8, device=device)
    calls: list[Callable[[], object]] = [lambda: data[0].copy_(data[1])]
    if not copy_only:
        calls += [data.sum, lambda: torch.dot(data[0], data[1])]
    return data.nbytes / min(_seconds(device, call) for call in calls)


def _flops(device: torch.device, dtype: torch.dtype) -> float:
    """Of a large matrix product. A CPU without instructions for the dtype does better in float32."""
    size, rates = 1536 if device.type == "cpu" else 8192, []
    for kind in {dtype, torch.float32} if device.type == "cpu" else {dtype}:
        a = torch.randn(size, size, device=device).to(kind)
        rates.append(2 * size**3 / _seconds(device, lambda: a @ a.T))  # noqa: B023
    return max(rates)


def _record(trial: Trial, seconds: float, work: float, limit: float, unit: str) -> None:
    rate = work / seconds
    trial.measured = {
        "ms": seconds * 1e3,
        "rate": rate / 1e9,
        "limit": limit / 1e9,
        "unit": unit,
        "share": rate / limit,
    }


def _preferred(trial: Trial) -> dict[str, Any]:
    half = "bfloat16" if "bfloat16" in trial.offer.dtypes else ["float16", "float32"]
    return {"layout": trial.offer.layouts[0], "dtype": half, "q_dtype": ["bfloat16"]}


def attend(trial: Trial) -> None:
    setup, device, lengths = trial.pick(**_preferred(trial)), trial.device, list(trial.want["lengths"])
    if device.type != "cpu":  # an accelerator needs more work to fill it
        lengths *= 4
    scene = Scene(trial, setup, Batch(trial, setup, lengths, tidy=True))
    plan, (q, _), spec = scene.plan(), scene.arguments(), setup.spec
    scene.check(plan)
    layers, nbytes = [scene.cache.layer], scene.cache.layer.nbytes
    decode = all(queries == 1 for _, queries in lengths)
    while decode and len(layers) * nbytes < _WORKING_SET:
        copy = new_cache(trial, spec, scene.batch.blocks)
        for name, tensor in copy.tensors.items():
            bits(tensor).copy_(bits(scene.cache.tensors[name]))
        layers.append(copy.layer)
    seconds = _seconds(device, lambda: [plan.run(q, layer) for layer in layers]) / len(layers)
    if decode and not spec.latent_dim:
        read = nbytes * sum(n for n, _ in lengths) / (scene.batch.blocks * spec.block_size)
        _record(trial, seconds, read, _bandwidth(device, copy_only=False), "GB/s")
    else:
        pairs = sum(count * (2 * n - count + 1) // 2 for n, count in lengths)
        work = 2 * pairs * setup.attention.num_heads * (spec.head_dim + spec.value_dim)
        _record(trial, seconds, work, _flops(device, setup.q_dtype), "GFLOP/s")


def write(trial: Trial) -> None:
    setup, device, tokens = trial.pick(**_preferred(trial)), trial.device, 32768
    size = setup.spec.block_size
    cache = new_cache(trial, setup.spec, tokens // size)
    slots = (trial.shuffled(cache.blocks)[:, None] * size + torch.arange(size)).flatten()
    rows = cache.draw_rows(tokens, setup.q_dtype)
    key, value, mapping = rows["key"].to(device), rows["value"].to(device), slots.to(device)
    seconds = _seconds(device, lambda: trial.backend.write(cache.layer, key, value, mapping))
    for name, x in rows.items():
        check_stored(cache, name, slots, x, trial.clause)
    _record(trial, seconds, key.nbytes + value.nbytes + cache.layer.nbytes, _bandwidth(device, copy_only=True), "GB/s")


def recipes() -> Iterator[Recipe]:
    batch = ((2048, 1),) * 16
    workloads: dict[str, dict[str, Any]] = {
        "decode-16x2048": {"lengths": batch},
        "decode-1x32768": {"lengths": ((32768, 1),)},
        "decode-fp8": {"lengths": batch, "dtype": ["float8_e4m3fn"]},
        "decode-int8": {"lengths": batch, "dtype": "int8"},
        "decode-multi-head": {"lengths": ((1024, 1),) * 8, "kv_heads": 32, "group": 1},
        "decode-mla": {"lengths": batch[:8], "mla": (512, 64), "kv_heads": 1, "group": 16},
        "prefill-1024": {"lengths": ((1024, 1024),)},
        "prefill-chunk-256-of-4096": {"lengths": ((4096, 256),)},
    }
    plain = PLAIN | {"index_form": "int32"}
    for name, want in workloads.items():
        yield Recipe(f"speed/{name}", "speed", Clause.ATTENTION, attend, "speed", _LLAMA | plain | want)
    yield Recipe("speed/write-32768", "speed", Clause.WRITE, write, "speed", _LLAMA | plain)
