"""Each contender prepares a problem, and returns a function that attends over the next copy of its cache."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F

from benchmarks.peers.workloads import Problem, Run, head_major_cache

NO_MLA = "it has no MLA"


def kv_hal(problem: Problem) -> Run:
    import hal

    work, backend = problem.work, hal.get_backend("cpu")
    spec = hal.CacheSpec(**work.spec_fields())
    table, slots, blocks = problem.paging(spec.block_size)

    def allocate() -> hal.LayerCache:
        if not work.packed:
            return backend.allocate(spec, blocks)
        wide = dataclasses.replace(spec, head_dim=2 * work.head_dim, value_head_dim=8)
        return backend.wrap(dataclasses.replace(spec, layout="HND"), *backend.allocate(wide, blocks).key.chunk(2, 3))

    layers = [allocate() for _ in range(problem.copies(problem.nbytes))]
    for layer in layers:
        backend.write(layer, problem.keys, None if work.latent_dim else problem.values, slots)
    meta = hal.ForwardMeta(table, work.kv_lens, [work.queries] * problem.seqs)
    plan = backend.plan(spec, hal.AttentionSpec(num_heads=work.heads, scale=problem.scale), meta)
    in_turn = cycle(layers)
    return lambda: plan.run(problem.q, next(in_turn))


def read(problem: Problem) -> Run:
    """No attention: it sums as many bytes as the cache holds in its own format, without any scales."""
    buffers = cycle(torch.ones(problem.copies(problem.nbytes), problem.nbytes // 4))

    def run() -> None:
        next(buffers).sum()

    return run


def products(problem: Problem, dtype: torch.dtype, width: int = 512, most_rows: int = 1024) -> Run:
    """No attention: matrix products that do as many multiply-adds as it needs under its causal mask.

    They are oneDNN's, which uses just the instructions that it is allowed. On AMD, torch.mm's MKL ignores such a limit,
    and has half of oneDNN's speed with AVX-512.
    """
    work = problem.work
    logits = work.heads * (work.queries * sum(work.kv_lens) - problem.seqs * math.comb(work.queries, 2))
    rows = logits * (work.head_dim + problem.values.shape[2]) / width**2
    calls = math.ceil(rows / most_rows)
    inputs, weights = (torch.rand(height, width, dtype=dtype).to_mkldnn() for height in (round(rows / calls), width))

    def run() -> None:
        for _ in range(calls):
            F.linear(inputs, weights)

    return run


def sdpa(problem: Problem, dtype: torch.dtype) -> Run:
    """torch's attention on a padded, contiguous cache, which is an easier job than a paged one."""
    work, lengths = problem.work, torch.tensor(problem.work.kv_lens)
    sides = [problem.keys] if work.latent_dim else [problem.keys, problem.values]
    copies = problem.layers(*(problem.padded(rows, dtype, max(work.kv_lens)) for rows in sides))
    layers = cycle((layer[0], layer[-1]) for layer in copies)
    q = problem.q.unflatten(0, (problem.seqs, -1)).transpose(1, 2).contiguous().to(dtype)
    if work.queries == lengths.max():
        return lambda: F.scaled_dot_product_attention(q, *next(layers), is_causal=True, enable_gqa=True).transpose(1, 2)
    # A group's heads as extra queries is far faster than enable_gqa.
    folded = q.view(problem.seqs, work.kv_heads, -1, work.head_dim)
    last = lengths[:, None] - work.queries + torch.arange(folded.shape[2]) % work.queries
    seen = (torch.arange(int(lengths.max())) <= last[..., None])[:, None]
    mask = None if seen.all() else torch.where(seen, 0, -torch.inf).to(dtype)

    def run() -> torch.Tensor:
        out = F.scaled_dot_product_attention(folded, *next(layers), mask)
        return out.reshape(q.shape).transpose(1, 2)[..., : work.latent_dim]

    return run


def ipex(problem: Problem, dtype: torch.dtype, block_size: int = 128) -> Run:
    from intel_extension_for_pytorch.llm.modules import PagedAttention

    work, scale, longest = problem.work, problem.scale, max(problem.work.kv_lens)
    if work.latent_dim:
        raise NotImplementedError(NO_MLA)
    table, slots, blocks = problem.paging(block_size)
    cache = [head_major_cache(rows.to(dtype), slots, blocks, block_size) for rows in (problem.keys, problem.values)]
    layers = cycle(problem.layers(*cache))
    q = problem.q.to(dtype)
    lengths, out = torch.tensor(work.kv_lens).int(), torch.empty_like(q)
    groups = torch.arange(work.heads).int() // (work.heads // work.kv_heads)
    starts = torch.arange(problem.seqs + 1).int() * work.queries, F.pad(lengths.cumsum(0), (1, 0)).int()

    def run() -> torch.Tensor:
        tensors = out, q, *next(layers)
        if work.queries > 1:
            PagedAttention.flash_attn_varlen_func(*tensors, *starts, work.queries, longest, scale, True, table, None)
        else:
            PagedAttention.single_query_cached_kv_attention(
                *tensors, groups, scale, table, lengths, block_size, longest, None
            )
        return out

    return run


def openvino(problem: Problem, dtype: torch.dtype) -> Run:
    from benchmarks.peers.openvino_attention import prepare

    return prepare(problem, dtype)


def llama_cpp(problem: Problem, dtype: torch.dtype, flash: bool) -> Run:
    from benchmarks.peers.llama_cpp_attention import prepare

    return prepare(problem, dtype, flash)


def in_either_dtype(peer: Callable[..., Run]) -> list[Callable[[Problem], Run]]:
    """Without bf16 instructions, a peer is much faster in float32, or refuses bfloat16."""
    return [partial(peer, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]


CONTENDERS = {
    "kv-hal": [kv_hal],
    "read": [read],
    "products": in_either_dtype(products),
    "SDPA": in_either_dtype(sdpa),
    # A float32 cache gains it nothing, and its flash kernel is slower in bfloat16.
    "llama.cpp": [
        partial(llama_cpp, dtype=dtype, flash=flash)
        for dtype, flash in ((torch.float16, True), (torch.float16, False), (torch.bfloat16, False))
    ],
    "IPEX": in_either_dtype(ipex),
    "OpenVINO": in_either_dtype(openvino),
}
"""Each contender's ways to run a problem. It races with the fastest."""
LIMITS = ("read", "products")
"""The slower of these is a workload's limit."""
CONTIGUOUS_PEERS, PAGED_PEERS = ("SDPA", "llama.cpp"), ("IPEX", "OpenVINO")
PEERS = CONTIGUOUS_PEERS + PAGED_PEERS
