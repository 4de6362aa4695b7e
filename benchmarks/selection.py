"""`plan.select` on the cpu backend, against the same in torch on contiguous keys, and against its matrix product alone.

python benchmarks/selection.py

HAL_CPU_ISA forces an instruction set, and ATEN_CPU_CAPABILITY and ONEDNN_MAX_CPU_ISA do that for torch.
"""

import torch
from timing import show, take_turns

import hal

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

    calls = {
        "torch": in_torch,
        "products": lambda: [torch.mm(part, rows.T, out=products) for part in keys.split(PRODUCT_KEYS)],
        "kv-hal": lambda: plan.select(q, layer, weights),
    }
    turns, title = take_turns(calls), f"{queries} x {heads} heads of {dim} over {length:,} {dtype} keys"
    show(turns, f"{title} (at least 2)", "torch", "kv-hal")
    show(turns, f"{title} (or at least 0.8)", "products", "kv-hal")


if __name__ == "__main__":
    torch.manual_seed(0)
    for dtype in ("bfloat16", "float8_e4m3fn", "float16", "float32"):
        compare(dtype, 65536, 64)
    compare("bfloat16", 65536, 4)
    compare("bfloat16", 16384, 32, dim=64)
    compare("bfloat16", 32768, 64, queries=16)
