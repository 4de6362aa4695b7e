"""Random batches, with NaN in every unused slot and garbage in every unused table entry."""

import random
from dataclasses import dataclass

import torch

import hal

FLOATS = ["float32", "float16", "bfloat16"]
QUANTISED = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int8", "int4"]
GROUPED = ["nvfp4", "mxfp4", "fp8_ds_mla"]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
REFERENCE = hal.get_backend("reference")
# These sets have kernels of their own only to attend with bfloat16 queries. For all else they point to another's.
BORROWERS = "amx", "avx512_bf16", "neon_bf16", "neon_dot"


def distinct(each_cpu, dtype):
    """One backend for each kernel that serves such queries. Cheap tests run on all, and so check the borrowing."""
    return {isa: cpu for isa, cpu in each_cpu.items() if dtype == torch.bfloat16 or isa not in BORROWERS}


@dataclass
class Batch:
    spec: hal.CacheSpec
    attention: hal.AttentionSpec
    layer: hal.LayerCache
    meta: hal.ForwardMeta
    q: torch.Tensor
    options: dict

    def run(self, backend, **more):
        plan = backend.plan(self.spec, self.attention, self.meta)
        return plan.run(self.q, self.layer, return_lse=True, **self.options, **more)

    def slots(self, seq, kv_head):
        """Those of one list's keys, in order."""
        index, size = (seq, kv_head) if self.spec.per_head else seq, self.spec.block_size
        keys = torch.arange(self.meta.kv_lens[index])
        return self.meta.block_tables[index][keys // size] * size + keys % size


def fitting(cache, head_dim=64, scales=None, **options):
    """A spec in that format. It has the next head size that fits, and those scales if it takes any."""
    formats = [hal.Format.named(name) for name in (cache, options.get("value_dtype", cache))]
    options |= {"dtype": cache, "scales": scales if any(each.scales for each in formats) else None}
    if cache == "fp8_ds_mla":
        return hal.CacheSpec(
            **options | {"num_kv_heads": 1, "head_dim": 576, "latent_dim": 512, "value_head_dim": None}
        )

    def next_size(size):
        return size and next(n for n in range(size, 577, 8) if not any(each.misfit(n) for each in formats))

    return hal.CacheSpec(
        **options | {"head_dim": next_size(head_dim), "value_head_dim": next_size(options.get("value_head_dim"))}
    )


def spoil(layer, slots, number=torch.nan):
    """Puts the number in every key and value of the slots, or in their scales if they have their own."""
    size = layer.spec.block_size
    for tensor in layer.block_tensors().values():
        if tensor.is_floating_point():
            layer.as_nhd(tensor)[slots // size, slots % size] = number


def make_batch(spec, attention, kv_lens, q_lens, dtype):
    """kv_lens is [seqs], or [seqs, heads] for a per-head spec."""
    lengths = torch.tensor(kv_lens)
    size, heads = spec.block_size, spec.num_kv_heads
    counts = ((lengths + size - 1) // size).flatten().tolist()
    scales = {"k_scale": 0.05, "v_scale": 0.03} if spec.scale_kind == "layer" else {}
    layer = REFERENCE.allocate(spec, sum(counts) + 1, **({"k_scale": 0.05} if scales and spec.latent_dim else scales))
    for tensor in layer.block_tensors().values():
        tensor.view(torch.uint8).fill_(0x80 if tensor.dtype == torch.float8_e4m3fnuz else 0xFF)
    tables = torch.full((len(counts), max(counts) + 1), 2**31 - 5)
    owned = torch.randperm(sum(counts) + 1)[1:].split(counts)
    for index, (blocks, length) in enumerate(zip(owned, lengths.flatten().tolist(), strict=True)):
        tables[index, : len(blocks)] = blocks
        slots = (blocks[:, None] * size + torch.arange(size)).flatten()[:length]
        if spec.per_head:
            slots = torch.where(torch.arange(heads) == index % heads, slots[:, None], -1)
        value = None if spec.latent_dim else torch.randn(length, heads, spec.value_dim).to(dtype)
        REFERENCE.write(layer, torch.randn(length, heads, spec.head_dim).to(dtype), value, slots)
    options = {"sinks": torch.randn(attention.num_heads)} if attention.sinks else {}
    if attention.alibi:
        options["alibi_slopes"] = torch.rand(attention.num_heads) / 8
    q = torch.randn(sum(q_lens), attention.num_heads, spec.head_dim).to(dtype)
    return Batch(spec, attention, layer, hal.ForwardMeta(tables.view(*lengths.shape, -1), lengths, q_lens), q, options)


def random_batch(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    cache = ([*FLOATS, "bfloat16", *QUANTISED, *GROUPED])[seed % 12]
    dtype = getattr(torch, cache if cache in FLOATS else pick([*FLOATS, "bfloat16"]))
    shared = {
        "block_size": pick([1, 3, 16, 16, 48, 128]),
        "layout": pick(["NHD", "HND"]),
        "per_head": pick([False, False, True]),
        "scales": pick(["layer", "token"]),
    }
    if pick(range(6)):
        widths = {"head_dim": pick([8, 24, 64, 80, 128, 256]), "value_head_dim": pick([None, None, 8, 72])}
        spec = fitting(cache, num_kv_heads=pick([1, 2, 5]), **widths, **shared)
    else:
        latent = pick([40, 56, 512])
        spec = fitting(cache, latent + pick([0, 8, 64]), num_kv_heads=1, latent_dim=latent, **shared)
    causal = pick([True, True, False])
    attention = hal.AttentionSpec(
        num_heads=spec.num_kv_heads * pick([1, 2, 3, 4, 7, 16, 19]),
        scale=pick([1, 1, -1, 2]) * spec.head_dim**-0.5,
        causal=causal,
        window=pick([None, None, 1, 17, 200]) if causal else None,
        softcap=pick([None, None, 2.0, 50.0]),
        sinks=pick([False, True]),
        alibi=pick([False, False, True]),
    )
    lengths = [0, 1, 7, 16, 63, 64, 65, 129, 300, 700]
    seqs = range(pick([1, 2, 4]))
    kv_lens = [[pick(lengths) for _ in range(spec.num_kv_heads)] if spec.per_head else pick(lengths) for _ in seqs]
    return make_batch(spec, attention, kv_lens, [pick([0, 1, 1, 1, 2, 5, 33, 70]) for _ in seqs], dtype)
