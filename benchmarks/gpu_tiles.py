"""Times the Triton kernels under many tile sizes, and prints the best as a line of the chip's entry in the tile table.

The tables are in backends/cuda/_backend.py and backends/rocm/_backend.py. A candidate must first agree with the
output of the setting that is in use.
"""

import dataclasses
import itertools
import sys
from typing import Any, NamedTuple

import torch

import hal
from benchmarks import gpu
from hal_backends._gpu.tiled import TritonKernel
from hal_backends._gpu.tiles import Setting


class Sweep(NamedTuple):
    spec: hal.CacheSpec
    heads: int
    seqs: int
    length: int
    queries: int
    rows: tuple[int, ...]
    keys: tuple[int, ...]
    warps: tuple[int, ...] = (4, 8)


def grouped(head_dim: int, dtype: str = "bfloat16") -> hal.CacheSpec:
    return hal.CacheSpec(num_kv_heads=8, head_dim=head_dim, dtype=dtype)


# By the field of `Chip` that each tunes.
SWEEPS = {
    "wide": Sweep(grouped(128), 32, 1, 8192, 8192, rows=(64, 128), keys=(32, 64, 128)),
    "narrow": Sweep(grouped(128), 32, 64, 4096, 1, rows=(16,), keys=(32, 64, 128)),
    "latent": Sweep(
        hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype="bfloat16"), 128, 64, 4096, 1, (16, 32, 64), (16, 32)
    ),
    "quantised": Sweep(grouped(128, "int8"), 32, 1, 8192, 8192, rows=(64, 128), keys=(16, 32, 64)),
    "large": Sweep(grouped(256), 16, 1, 4096, 4096, rows=(32, 64), keys=(16, 32, 64)),
}


def sweep(backend: Any, field: str) -> dict[Setting, float]:
    """Seconds for each setting that gives the right output."""
    spec, heads, seqs, length, queries, *sides = SWEEPS[field]
    candidates = list(itertools.starmap(Setting, itertools.product(*sides, (1, 2) if torch.version.hip else (3, 5, 7))))
    if backend.emulated:
        seqs, length, queries, candidates = 1, 32, min(queries, 32), candidates[:1]
    backend.proves_kernels = False  # a wrong setting is reported below
    layer, tables = gpu.random_layer(backend, spec, seqs, length)
    attention = hal.AttentionSpec(num_heads=heads, scale=spec.head_dim**-0.5)
    meta = hal.ForwardMeta(tables, [length] * seqs, [queries] * seqs)
    q = torch.randn(seqs * queries, heads, spec.head_dim, device=backend.device).bfloat16()
    chip, backend.kernels, times = backend.chip, (TritonKernel(),), {}
    expected = backend.plan(spec, attention, meta).run(q, layer)
    for setting in dict.fromkeys([getattr(chip, field), *candidates]):
        backend.chip = dataclasses.replace(chip, **{field: setting})
        plan = backend.plan(spec, attention, meta)
        if gpu.relative_error(plan.run(q, layer), expected) < gpu.TOLERANCE:
            times[setting] = gpu.seconds([lambda plan=plan: plan.run(q, layer)])
            print(f"# {tuple(setting)}: {times[setting] * 1e6:.0f} µs", flush=True)
        else:
            print(f"# {tuple(setting)}: WRONG OUTPUT", flush=True)
    backend.chip = chip
    return times


def table_line(field: str, times: dict[Setting, float], present: Setting) -> str:
    best = min(times, key=times.__getitem__)
    return f"    {field}=Setting{tuple(best)},  # {times[present] / times[best]:.2f} times as fast as {tuple(present)}"


def main() -> int:
    backend, fields = gpu.command_line(__doc__, list(SWEEPS))
    for field in fields:
        print(f"# {backend.arch}, {field}: (rows, keys, warps, stages)")
        print(table_line(field, sweep(backend, field), getattr(backend.chip, field)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
