"""Each contender prepares a problem, and returns a function that attends over copy i of its cache."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from workloads import Problem, Run, head_major_caches


def kv_hal(problem: Problem) -> Run:
    import hal

    work, backend = problem.work, hal.get_backend("cpu")
    spec = hal.CacheSpec(
        num_kv_heads=work.kv_heads,
        head_dim=work.head_dim,
        latent_dim=work.latent_dim,
        dtype=work.cache_dtype,
        layout=work.layout,
    )
    table, slots, blocks = problem.paging(spec.block_size)

    def allocate() -> hal.LayerCache:
        if not work.packed:
            return backend.allocate(spec, blocks)
        wide = dataclasses.replace(spec, head_dim=2 * work.head_dim, value_head_dim=8)
        return backend.wrap(dataclasses.replace(spec, layout="HND"), *backend.allocate(wide, blocks).key.chunk(2, 3))

    layers = [allocate() for _ in range(problem.copies)]
    for layer in layers:
        backend.write(layer, problem.keys, None if work.latent_dim else problem.values, slots)
    meta = hal.ForwardMeta(table, work.kv_lens, [work.queries] * problem.seqs)
    plan = backend.plan(spec, hal.AttentionSpec(num_heads=work.heads, scale=problem.scale), meta)
    return lambda i: plan.run(problem.q, layers[i])


def read(problem: Problem) -> Run:
    """No attention: it sums as many bytes as the bfloat16 cache holds."""
    buffers = torch.rand(problem.copies, problem.nbytes // 4)

    def run(i: int) -> None:
        buffers[i].sum()

    return run


def sdpa(problem: Problem, dtype: torch.dtype) -> Run:
    """torch's attention on a padded, contiguous cache, which is an easier job than a paged one."""
    work, lengths = problem.work, torch.tensor(problem.work.kv_lens)

    def padded(rows: torch.Tensor) -> list[torch.Tensor]:
        batch = torch.nn.utils.rnn.pad_sequence(rows.split(list(work.kv_lens)), batch_first=True).transpose(1, 2)
        return [batch.to(dtype, copy=True, memory_format=torch.contiguous_format) for _ in range(problem.copies)]

    keys = padded(problem.keys)
    values = keys if work.latent_dim else padded(problem.values)
    q = problem.q.unflatten(0, (problem.seqs, -1)).transpose(1, 2).contiguous().to(dtype)
    if work.queries == lengths.max():
        return lambda i: F.scaled_dot_product_attention(
            q, keys[i], values[i], is_causal=True, enable_gqa=True
        ).transpose(1, 2)
    # A group's heads as extra queries is far faster than enable_gqa.
    folded = q.view(problem.seqs, work.kv_heads, -1, work.head_dim)
    last = lengths[:, None] - work.queries + torch.arange(folded.shape[2]) % work.queries
    seen = (torch.arange(int(lengths.max())) <= last[..., None])[:, None]
    mask = None if seen.all() else torch.where(seen, 0, -torch.inf).to(dtype)

    def run(i: int) -> torch.Tensor:
        out = F.scaled_dot_product_attention(folded, keys[i], values[i], mask)
        return out.reshape(q.shape).transpose(1, 2)[..., : work.latent_dim]

    return run


def ipex(problem: Problem, dtype: torch.dtype, block_size: int = 128) -> Run:
    from intel_extension_for_pytorch.llm.modules import PagedAttention

    work, scale, longest = problem.work, problem.scale, max(problem.work.kv_lens)
    if work.latent_dim:
        raise NotImplementedError("it has no MLA")
    table, slots, blocks = problem.paging(block_size)
    keys, values = (
        head_major_caches(problem, rows.to(dtype), slots, blocks, block_size) for rows in (problem.keys, problem.values)
    )
    q = problem.q.to(dtype)
    lengths, out = torch.tensor(work.kv_lens).int(), torch.empty_like(q)
    groups = torch.arange(work.heads).int() // (work.heads // work.kv_heads)
    starts = torch.arange(problem.seqs + 1).int() * work.queries, F.pad(lengths.cumsum(0), (1, 0)).int()

    def run(i: int) -> torch.Tensor:
        tensors = out, q, keys[i], values[i]
        if work.queries > 1:
            PagedAttention.flash_attn_varlen_func(*tensors, *starts, work.queries, longest, scale, True, table, None)
        else:
            PagedAttention.single_query_cached_kv_attention(
                *tensors, groups, scale, table, lengths, block_size, longest, None
            )
        return out

    return run


def openvino(problem: Problem, dtype: torch.dtype) -> Run:
    from openvino_attention import prepare

    return prepare(problem, dtype)


def in_either_dtype(peer: Callable[..., Run]) -> list[Callable[[Problem], Run]]:
    """Without bf16 instructions, a peer is much faster in float32, or refuses bfloat16."""
    return [partial(peer, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]


CONTENDERS = {
    "kv-hal": [kv_hal],
    "read": [read],
    "SDPA": in_either_dtype(sdpa),
    "IPEX": in_either_dtype(ipex),
    "OpenVINO": in_either_dtype(openvino),
}
"""Each contender's ways to run a problem. It races with the fastest."""
PAGED_PEERS = ("IPEX", "OpenVINO")
