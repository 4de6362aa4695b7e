"""Times decode with its data in L2, which leaves the cost of its instructions, and with its data in memory.

python -m benchmarks.decode_in_l2 [TEXT ...]    runs the workloads whose name holds one of these

Tune the first, and only then the gap to the second. A change must win or tie under each HAL_CPU_ISA.
"""

import argparse
import statistics
from collections.abc import Callable
from itertools import cycle

import torch

import hal
from benchmarks.peers.workloads import WORKLOADS, Problem, Workload
from benchmarks.timing import ratio, row, take_turns

L2_BYTES = 256 << 10


def calls(work: Workload) -> dict[str, Callable[[], object]]:
    backend, problem, spec = hal.get_backend("cpu"), Problem(work), hal.CacheSpec(**work.spec_fields())
    table, slots, blocks = problem.paging(spec.block_size)
    layers = [backend.allocate(spec, blocks) for _ in range(problem.copies(problem.nbytes))]
    for layer in layers:
        backend.write(layer, problem.keys, None if work.latent_dim else problem.values, slots)
    few = torch.arange(table.shape[1]).remainder(max(L2_BYTES * blocks // problem.nbytes, 1)).repeat(problem.seqs, 1)
    few[:, 0] = table[:, 0]  # else the sequences would share a prefix

    def plan(blocks: torch.Tensor) -> hal.BasePlan:
        meta = hal.ForwardMeta(blocks, work.kv_lens, [work.queries] * problem.seqs)
        return backend.plan(spec, hal.AttentionSpec(num_heads=work.heads, scale=problem.scale), meta)

    near, far, in_turn = plan(few), plan(table), cycle(layers)
    return {"L2": lambda: near.run(problem.q, layers[0]), "memory": lambda: far.run(problem.q, next(in_turn))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", default=[""])
    only = parser.parse_args().only
    row("Workload", "In L2, ms", "GFLOP/s", "From memory, ms", "L2 over memory")
    for name, work in WORKLOADS.items():
        if work.queries < 16 and not work.packed and any(text in name for text in only):
            turns = take_turns(calls(work), turns=15, repeats=3)
            near, far = map(statistics.median, turns.values())
            flops = (
                2 * sum(work.kv_lens) * work.queries * work.heads * (work.head_dim + (work.latent_dim or work.head_dim))
            )
            cells = f"{near * 1e3:.3g}", f"{flops / near / 1e9:.0f}", f"{far * 1e3:.3g}", f"{ratio(turns, *turns):.2f}"
            row(name, *cells)


if __name__ == "__main__":
    main()
