"""Times the GPU backend beside torch's SDPA and FlexAttention, on Llama-3-8B's heads. Exits 1 if a target is missed.

The peers read dense keys and values, and hal reads shuffled blocks of 16. Every call is timed in a replayed graph,
so the figures leave out Python.
"""

import argparse
import math
import statistics
import sys
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import hal

HEADS, KV_HEADS, BLOCK = 32, 8, 16
WORKING_SET = 512 << 20  # decode cycles through this much, so that L2 holds none of it
DECODE_TARGET, PREFILL_TARGET = 0.9, 1.0
TOLERANCE = 0.02

Call = Callable[[], torch.Tensor]


class Workload(NamedTuple):
    seqs: int
    length: int
    prefill: bool = False
    dtype: str = "bfloat16"
    head_dim: int = 128

    def __str__(self) -> str:
        kind = "prefill" if self.prefill else "decode"
        return f"{kind} {self.seqs} x {self.length}, {self.dtype}, head {self.head_dim}"


WORKLOADS = (
    Workload(64, 2048),
    Workload(16, 8192),
    Workload(1, 131072),
    Workload(64, 4096, head_dim=64),
    Workload(64, 4096, dtype="float8_e4m3fn"),
    Workload(64, 4096, dtype="int8"),
    Workload(8, 1024, prefill=True),
    Workload(1, 4096, prefill=True),
    Workload(1, 16384, prefill=True),
)


def seconds(calls: list[Call]) -> float:
    """The median time of one of the calls."""
    outputs = [call() for call in calls]
    if outputs[0].is_cpu:  # a rehearsal
        return timeit.timeit(calls[0], number=1)
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for call in calls * 4:
            call()
    for _ in range(15):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times) / (4 * len(calls))


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def slots_of(tables: torch.Tensor) -> torch.Tensor:
    return (tables[..., None] * BLOCK + torch.arange(BLOCK)).flatten()


def random_layer(
    backend: hal.Backend, spec: hal.CacheSpec, seqs: int, length: int
) -> tuple[hal.LayerCache, torch.Tensor]:
    """A full layer, and block tables [seqs, blocks] that shuffle it."""
    layer, tables = (
        backend.allocate(spec, seqs * length // BLOCK),
        torch.randperm(seqs * length // BLOCK).view(seqs, -1),
    )
    key, value = torch.randn(2, seqs * length, spec.num_kv_heads, spec.head_dim, device=backend.device).bfloat16()
    backend.write(layer, key, None if spec.latent_dim else value, slots_of(tables))
    return layer, tables


def contenders(backend: hal.Backend, work: Workload, flex: Callable[..., Any]) -> tuple[dict[str, Call], int]:
    """A call for each over one random layer, checked against each other, and the bytes of that layer."""
    seqs, length, device = work.seqs, work.length, backend.device
    spec = hal.CacheSpec(num_kv_heads=KV_HEADS, head_dim=work.head_dim, block_size=BLOCK, dtype=work.dtype)
    layer, tables = random_layer(backend, spec, seqs, length)
    key, value = (
        rows.view(seqs, length, KV_HEADS, -1).transpose(1, 2).contiguous()
        for rows in backend.read(layer, slots_of(tables), dtype="bfloat16")
    )
    queries = length if work.prefill else 1
    q = torch.randn(seqs * queries, HEADS, work.head_dim, device=device).bfloat16()
    dense_q = q.view(seqs, queries, HEADS, -1).transpose(1, 2).contiguous()
    meta = hal.ForwardMeta(tables, [length] * seqs, [queries] * seqs)
    plan = backend.plan(spec, hal.AttentionSpec(num_heads=HEADS), meta)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device) if work.prefill else None
    calls = {
        "hal": lambda: plan.run(q, layer),
        "sdpa": lambda: scaled_dot_product_attention(dense_q, key, value, is_causal=work.prefill, enable_gqa=True),
        "flex": lambda: flex(dense_q, key, value, block_mask=mask, enable_gqa=True),
    }
    for peer in ("sdpa", "flex"):
        error = relative_error(calls["hal"](), calls[peer]().transpose(1, 2).flatten(0, 1))
        if not error < TOLERANCE:
            raise SystemExit(f"{work}: hal differs from {peer} by {error:.1%}.")
    return calls, layer.nbytes


def report(backend: hal.Backend, work: Workload, flex: Callable[..., Any], bandwidth: float) -> bool:
    """Prints a row, and returns whether it meets its target."""
    calls, nbytes = contenders(backend, work, flex)
    copies = 0 if work.prefill or backend.emulated else math.ceil(WORKING_SET / nbytes) - 1
    layers = [calls, *(contenders(backend, work, flex)[0] for _ in range(copies))]
    own, sdpa, flexed = (seconds([layer[name] for layer in layers]) for name in ("hal", "sdpa", "flex"))
    if work.prefill:
        share, target, unit = sdpa / own, PREFILL_TARGET, "of SDPA's speed"
    else:
        share, target, unit = nbytes / own / bandwidth, DECODE_TARGET, "of copy bandwidth"
    verdict = "met" if share >= target else f"MISSED ({target})"
    print(f"{work!s:<44}{own * 1e6:>9.0f}{sdpa * 1e6:>9.0f}{flexed * 1e6:>9.0f}  {share:.2f} {unit}: {verdict}")
    return share >= target


def command_line(description: str, names: list[str]) -> tuple[hal.Backend, list[str]]:
    """The backend, and those of `names` that were asked for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default all")
    parser.add_argument("--list", action="store_true", help="print the names")
    parser.add_argument(
        "--emulate", action="store_true", help="rehearse on the CPU, on tiny shapes; times mean nothing"
    )
    args = parser.parse_args()
    if args.list:
        print("\n".join(names))
        parser.exit()
    if unknown := set(args.names) - set(names):
        parser.error(f"there is no {min(unknown)!r}; --list prints the names")
    try:
        backend = hal.get_backend("rocm" if torch.version.hip else "cuda", require_device=not args.emulate)
        return type(backend).emulator() if args.emulate else backend, args.names or names
    except hal.HalError as error:
        parser.exit(2, f"{error}\n")


def main() -> int:
    workloads = {str(work): work for work in WORKLOADS}
    backend, names = command_line(__doc__, list(workloads))
    source, target = torch.ones(2, 1024 if backend.emulated else WORKING_SET, dtype=torch.uint8, device=backend.device)
    bandwidth = 2 * source.nbytes / seconds([lambda: target.copy_(source)])
    print(f"{backend.describe()}\nA copy moves {bandwidth / 1e9:.0f} GB/s, counting what it reads and writes.")
    print(f"{'microseconds (peers read bfloat16)':<44}{'hal':>9}{'SDPA':>9}{'Flex':>9}")
    met = []
    for work in map(workloads.__getitem__, names):
        if reasons := backend.unsupported(
            hal.CacheSpec(num_kv_heads=KV_HEADS, head_dim=work.head_dim, dtype=work.dtype)
        ):
            print(f"{work!s:<44}{reasons[0]}")
        elif backend.emulated:
            report(backend, work._replace(seqs=1, length=32), flex_attention, bandwidth)
        else:
            torch.compiler.reset()  # or the limit on recompiling is reached, and FlexAttention runs unfused
            met.append(report(backend, work, torch.compile(flex_attention, dynamic=False), bandwidth))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
