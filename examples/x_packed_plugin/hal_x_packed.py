"""A whole backend around a vendor's library that has a cache format of its own, and reads whole blocks.

The format is the x-packed one of ROCm's attention libraries, where x elements make 16 bytes:

    key    [blocks, kv_heads, head_dim / x, block_size, x]
    value  [blocks, kv_heads, head_dim, block_size]

The first three functions stand for the library. They are plain torch, so the example runs anywhere.
"""

import math

import torch

import hal

_PACK_BYTES = 16
_QUERIES_AT_ONCE = 256


def reshape_and_cache(
    key: torch.Tensor, value: torch.Tensor, key_cache: torch.Tensor, value_cache: torch.Tensor, slots: torch.Tensor
) -> None:
    """Stores key and value [tokens, kv_heads, head_dim] in the slots."""
    *_, block_size, x = key_cache.shape
    blocks, offsets = slots // block_size, slots % block_size
    key_cache[blocks, :, :, offsets] = key.unflatten(2, (-1, x))
    value_cache[blocks, :, :, offsets] = value


def gather_cache(
    key_cache: torch.Tensor, value_cache: torch.Tensor, slots: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and values in the slots, each [tokens, kv_heads, head_dim]."""
    block_size = value_cache.shape[3]
    blocks, offsets = slots // block_size, slots % block_size
    return key_cache[blocks, :, :, offsets].flatten(2), value_cache[blocks, :, :, offsets]


def paged_attention(
    q: torch.Tensor, key_cache: torch.Tensor, value_cache: torch.Tensor, table: torch.Tensor, end: int, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal attention of one sequence's queries [queries, heads, head_dim], the last at position `end - 1`.

    Returns the output and the LSE. It multiplies whole blocks, so a NaN in an unused slot would reach the output.
    """
    keys = key_cache[table].permute(1, 2, 4, 0, 3).flatten(1, 2).flatten(2).float()  # [kv_heads, head_dim, slots]
    values = value_cache[table].permute(1, 0, 3, 2).flatten(1, 2).float()  # [kv_heads, slots, head_dim]
    grouped = q.float().unflatten(1, (len(keys), -1))
    logits = torch.einsum("qhgd,hds->qhgs", grouped, keys) * scale
    positions = torch.arange(end - len(q), end, device=q.device).view(-1, 1, 1, 1)
    logits.masked_fill_(torch.arange(keys.shape[2], device=q.device) > positions, -math.inf)
    weights = logits.softmax(-1).masked_fill_(positions < 0, 0)  # such a query sees no key
    return torch.einsum("qhgs,hsd->qhgd", weights, values).flatten(1, 2), logits.logsumexp(-1).flatten(1)


Sequences = list[tuple[torch.Tensor, int, slice]]
"""For each run of queries: its block ids, the position after its last query, and its tokens."""


class PagedAttention(hal.Kernel[hal.BasePlan, Sequences]):
    name = "paged_attention"

    def plan(self, plan: hal.BasePlan, step: hal.Step) -> Sequences:
        block_ids, size = step.block_ids.to(plan.backend.device), plan.spec.block_size
        lists = zip(step.table_starts[:, 0].tolist(), step.kv_lens[:, 0].tolist(), step.q_lens.tolist(), strict=True)
        sequences, token = [], 0
        for start, kv_len, q_len in lists:
            for done in range(0, q_len, _QUERIES_AT_ONCE):
                count = min(_QUERIES_AT_ONCE, q_len - done)
                end = kv_len - q_len + done + count
                table = block_ids[start : start + math.ceil(max(end, 0) / size)]
                sequences.append((table, end, slice(token, token + count)))
                token += count
        return sequences

    @torch.inference_mode()
    def run(self, plan: hal.BasePlan, state: Sequences, call: hal.AttentionCall) -> None:
        assert call.layer.value is not None  # only MLA has none, and it is not declared
        for table, end, tokens in state:
            out, lse = paged_attention(call.q[tokens], call.layer.key, call.layer.value, table, end, plan.scale)
            call.out[tokens] = out
            if call.lse is not None:
                call.lse[tokens] = lse


class XPackedBackend(hal.Backend):
    name = "x_packed"
    priority = 1
    device_type = "cpu"  # your torch device type
    kernels = (PagedAttention(),)
    capabilities = hal.Capabilities(
        dtypes=("float32", "float16", "bfloat16"),
        layouts=("HND",),
        block_sizes=(8, 16, 32),
        head_dim_multiple=8,
        max_head_dim=256,
        lse=True,
        own_layout=True,
        reads_whole_blocks=True,
    )

    def get_kv_cache_shape(self, spec: hal.CacheSpec, num_blocks: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        super().get_kv_cache_shape(spec, num_blocks)  # refuses what is not declared
        x, leading = _PACK_BYTES // spec.storage_dtype.itemsize, (num_blocks, spec.num_kv_heads)
        return (*leading, spec.head_dim // x, spec.block_size, x), (*leading, spec.head_dim, spec.block_size)

    @torch.inference_mode()
    def store(self, layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor) -> None:
        assert value is not None and layer.value is not None
        real = slots >= 0
        reshape_and_cache(key[real], value[real], layer.key, layer.value, slots[real])

    @torch.inference_mode()
    def load(self, layer: hal.LayerCache, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None) -> None:
        assert value is not None and layer.value is not None
        real = slots >= 0
        key.zero_()[real], value.zero_()[real] = gather_cache(layer.key, layer.value, slots[real])


@hal.hookimpl
def hal_backends() -> list[type[hal.Backend]]:
    return [XPackedBackend]
