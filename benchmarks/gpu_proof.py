"""Times the comparison with plain torch that precedes the first use of a pair of specs. Exits 1 if it takes a second.

It covers every kernel that the specs could use, with its write. Compiling is left out, by timing a second round.
"""

import dataclasses
import sys
import time
import warnings
from typing import Any

import hal
from benchmarks import gpu
from hal_backends._gpu.proof import Proofs

TARGET = 1.0
_GROUPED = hal.CacheSpec(num_kv_heads=8, head_dim=128, dtype="bfloat16")
PAIRS = {
    "grouped": (_GROUPED, hal.AttentionSpec(num_heads=32)),
    "64 KV heads": (dataclasses.replace(_GROUPED, num_kv_heads=64), hal.AttentionSpec(num_heads=64)),
    "int8 per head, with options": (
        dataclasses.replace(_GROUPED, dtype="int8", per_head=True),
        hal.AttentionSpec(num_heads=32, window=4096, softcap=50.0, sinks=True, alibi=True, mask=True),
    ),
    "sparse MLA": (
        hal.CacheSpec.mla(latent_dim=512, rope_dim=64, block_size=64, dtype="bfloat16"),
        hal.AttentionSpec(num_heads=128, scale=0.07, top_k=2048),
    ),
}


def seconds(backend: Any, spec: hal.CacheSpec, attention: hal.AttentionSpec) -> float:
    lengths = [[1] * spec.num_kv_heads] if spec.per_head else [1]
    meta = hal.ForwardMeta([[[0]] * spec.num_kv_heads] if spec.per_head else [[0]], lengths, [1])
    backend.proofs, start = Proofs(), time.perf_counter()
    backend.allocate(spec, 1)
    backend.plan(spec, attention, meta)
    return time.perf_counter() - start


def main() -> int:
    backend, names = gpu.command_line(__doc__, list(PAIRS))
    warnings.filterwarnings("error", "The .* kernel of .* is passed over")
    slowest = 0.0
    for name in names:
        first, second = (seconds(backend, *PAIRS[name]) for _ in range(2))
        print(f"{name:<32}{second:6.2f} s, and {first:.2f} s with compiling")
        slowest = max(slowest, second)
    return int(slowest >= TARGET and not backend.emulated)


if __name__ == "__main__":
    sys.exit(main())
