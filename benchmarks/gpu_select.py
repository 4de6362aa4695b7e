"""Times `select` on the GPU backend beside plain torch, with DeepSeek-V3.2's indexer: 64 heads of 128.

torch reads contiguous bfloat16 keys, and hal reads shuffled blocks of 16. Every call is timed in a replayed graph.
"""

import math
from typing import NamedTuple

import torch

import hal
from benchmarks import gpu

HEADS, DIM = 64, 128
LEAST_SHARED = 0.9  # torch rounds its scores to bfloat16, so the two choices differ near the last place


class Workload(NamedTuple):
    seqs: int
    length: int
    queries: int = 1
    dtype: str = "float8_e4m3fn"
    top_k: int = 2048

    def __str__(self) -> str:
        return f"select {self.seqs} x {self.queries} over {self.length}, {self.dtype}"


WORKLOADS = Workload(1, 65536), Workload(1, 65536, dtype="bfloat16"), Workload(64, 16384), Workload(1, 32768, 512)


def row(backend: hal.Backend, work: Workload) -> str:
    seqs, length, queries, dtype, top_k = work
    scales = None if dtype == "bfloat16" else "token"
    spec = hal.CacheSpec.mla(latent_dim=DIM, rope_dim=0, block_size=gpu.BLOCK, dtype=dtype, scales=scales)
    layer, tables = gpu.random_layer(backend, spec, seqs, length)
    keys = backend.read(layer, gpu.slots_of(tables), dtype="bfloat16")[0].view(seqs, length, DIM)
    q, weights = (torch.randn(seqs * queries, HEADS, *dim, device=backend.device).bfloat16() for dim in ([DIM], []))
    meta = hal.ForwardMeta(tables, [length] * seqs, [queries] * seqs)
    plan = backend.plan(spec, hal.AttentionSpec(num_heads=HEADS, top_k=top_k, scale=DIM**-0.5), meta)
    hidden = torch.ones(queries, length, dtype=torch.bool, device=backend.device).triu(length - queries + 1)

    def ours() -> torch.Tensor:
        return plan.select(q, layer, weights)

    def plain() -> torch.Tensor:
        dots = (q.view(seqs, -1, DIM) @ keys.mT).relu_().view(-1, HEADS, length)
        scores = (weights[:, None] @ dots).view(seqs, queries, length).masked_fill_(hidden, -math.inf)
        return scores.flatten(0, 1).topk(top_k, sorted=False).indices

    chosen = torch.zeros(len(q), length, device=backend.device).scatter_(1, plain(), 1.0)
    if (shared := float(chosen.gather(1, ours().long()).mean())) < LEAST_SHARED:
        raise SystemExit(f"{work}: hal chooses only {shared:.0%} of the keys that torch does.")
    own, theirs = gpu.seconds([ours]), gpu.seconds([plain])
    return f"{work!s:<48}hal {own * 1e6:.0f} us, torch {theirs * 1e6:.0f} us: {theirs / own:.2f} times as fast"


def main() -> None:
    workloads = {str(work): work for work in WORKLOADS}
    backend, names = gpu.command_line(__doc__, list(workloads))
    for work in map(workloads.__getitem__, names):
        print(row(backend, Workload(1, 64, 2, work.dtype, 32) if backend.emulated else work))


if __name__ == "__main__":
    main()
