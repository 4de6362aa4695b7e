"""`plan.select` on the cpu backend, against the same in torch on contiguous keys, and against its matrix product alone.

The target is twice the speed of the first, or 0.8 of the second's. For fp8 keys, both get bfloat16.
HAL_CPU_ISA forces an instruction set, and ATEN_CPU_CAPABILITY and ONEDNN_MAX_CPU_ISA do that for torch.
"""

import torch

import hal
from benchmarks.timing import show_speed, take_turns

BACKEND = hal.get_backend("cpu")
TOP_K, BLOCK, PRODUCT_KEYS = 2048, 64, 4096


def compare(dtype: str, length: int, heads: int, dim: int = 128, queries: int = 1) -> None:
    fp8 = dtype.startswith("float8")
    spec = hal.CacheSpec.mla(latent_dim=dim, rope_dim=0, block_size=BLOCK, dtype=dtype, scales="token" if fp8 else None)
    floats = torch.bfloat16 if fp8 else getattr(torch, dtype)
    keys, q = torch.randn(length, dim).to(floats), torch.randn(queries, heads, dim).to(floats)
    weights, table = torch.randn(queries, heads), torch.randperm(length // BLOCK)
    layer = BACKEND.allocate(spec, len(table))
    BACKEND.write(layer, keys[:, None], None, (table[:, None] * BLOCK + torch.arange(BLOCK)).flatten())
    attention = hal.AttentionSpec(num_heads=heads, scale=dim**-0.5, top_k=TOP_K, causal=False)
    plan = BACKEND.plan(spec, attention, hal.ForwardMeta(table[None], [length], [queries]))
    rows, products = q.flatten(0, 1), q.new_empty(PRODUCT_KEYS, queries * heads)

    def in_torch() -> torch.Tensor:
        scores = weights.to(floats)[:, None] @ (q @ keys.T).relu_()
        return scores.topk(TOP_K, sorted=False).indices

    title = f"`select` among {length:,} {dtype} keys, {queries} × {heads} heads" + (f" of {dim}" if dim != 128 else "")
    calls = {
        title: lambda: plan.select(q, layer, weights),
        "torch": in_torch,
        "its product alone": lambda: [torch.mm(part, rows.T, out=products) for part in keys.split(PRODUCT_KEYS)],
    }
    show_speed(take_turns(calls))


if __name__ == "__main__":
    torch.manual_seed(0)
    for dtype in ("bfloat16", "float8_e4m3fn", "float16", "float32"):
        compare(dtype, 65536, 64)
    compare("bfloat16", 65536, 4)
    compare("bfloat16", 16384, 32, dim=64)
    compare("bfloat16", 32768, 64, queries=16)
