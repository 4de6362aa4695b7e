"""What chunks, key ranges, masks and top-k cost on the cpu backend, in bfloat16.

python benchmarks/masks.py
"""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import show, take_turns

import hal

BACKEND = hal.get_backend("cpu")
LLAMA, HEADS = hal.CacheSpec(num_kv_heads=8, head_dim=128, dtype="bfloat16"), 32
MLA = hal.CacheSpec.mla(latent_dim=512, rope_dim=64, dtype="bfloat16")


class Context:
    """Sequences of one length in shuffled blocks. Calls go round several layers, as a model's do."""

    def __init__(self, spec: hal.CacheSpec, seqs: int, length: int, layers: int) -> None:
        self.spec, self.seqs, self.length = spec, seqs, length
        blocks = seqs * length // spec.block_size
        self.tables = torch.randperm(blocks).view(seqs, -1)
        self.layers = [BACKEND.allocate(spec, blocks) for _ in range(layers)]
        for layer in self.layers:
            for tensor in layer.block_tensors().values():
                tensor.view(-1, 64, *tensor.shape[1:]).copy_(torch.randn(64, *tensor.shape[1:]).bfloat16())

    def attention(
        self,
        attention: hal.AttentionSpec,
        q_len: int = 1,
        length: int | None = None,
        key_ranges: list[list[int]] | None = None,
        **options: torch.Tensor,
    ) -> Callable[[], object]:
        kv_lens, q_lens = [length or self.length] * self.seqs, [q_len] * self.seqs
        plan = BACKEND.plan(self.spec, attention, hal.ForwardMeta(self.tables, kv_lens, q_lens, key_ranges=key_ranges))
        q = torch.randn(sum(q_lens), attention.num_heads, self.spec.head_dim).bfloat16()
        layers = itertools.cycle(self.layers)
        return lambda: plan.run(q, next(layers), **options)


def draft_tree(drafts: int = 32) -> None:
    context, ancestors = Context(LLAMA, 1, 2048, layers=8), torch.eye(drafts, dtype=torch.bool)
    for node in range(1, drafts):
        ancestors[node] |= ancestors[(node - 1) // 2]
    calls = {
        "tree": context.attention(hal.AttentionSpec(num_heads=HEADS, mask=True), drafts, mask=ancestors[:, None]),
        "no mask": context.attention(hal.AttentionSpec(num_heads=HEADS), drafts),
    }
    show(take_turns(calls, repeats=8), f"{drafts} drafts over 2,048 keys (at most 1.15)", "tree", "no mask")


def top_k(length: int = 65536, chosen: int = 2048) -> None:
    context = Context(MLA, 1, length, layers=4)
    indices = torch.randperm(length)[None, :chosen].int()
    for heads in (16, 128):
        calls = {
            "dense": context.attention(hal.AttentionSpec(num_heads=heads, scale=0.07)),
            "top_k": context.attention(hal.AttentionSpec(num_heads=heads, scale=0.07, top_k=chosen), indices=indices),
        }
        title = f"MLA decode with {heads} heads, {chosen:,} of {length:,} keys (at least 10)"
        show(take_turns(calls, turns=5, repeats=4), title, "dense", "top_k")


def spans(length: int = 32768, span: int = 1024) -> None:
    for seqs in (1, 4):
        context = Context(LLAMA, seqs, length, layers=2)
        ranges = [[10_007, 10_007 + span]] * seqs  # it starts inside a block
        calls = {
            "chunk": context.attention(hal.AttentionSpec(num_heads=HEADS, chunk=span)),
            "range": context.attention(hal.AttentionSpec(num_heads=HEADS, key_ranges=True), key_ranges=ranges),
            "short context": context.attention(hal.AttentionSpec(num_heads=HEADS), length=span),
        }
        turns = take_turns(calls, turns=15, repeats=20)
        for rule in ("chunk", "range"):
            show(turns, f"Decode of {seqs} x {span:,} keys in {length:,} (at most 1.15)", rule, "short context")


def full_mask(length: int = 2048) -> None:
    context, attention = (
        Context(LLAMA, 1, length, layers=1),
        hal.AttentionSpec(num_heads=HEADS, causal=False, mask=True),
    )
    q, keys, values = (torch.randn(1, heads, length, LLAMA.head_dim).bfloat16() for heads in (HEADS, 8, 8))
    masks = {
        "random bool": torch.rand(length, length) < 0.5,
        "random additive": torch.randn(length, length).bfloat16(),
        "causal bool": torch.ones(length, length, dtype=torch.bool).tril(),
    }
    for name, mask in masks.items():
        calls = {
            "SDPA": lambda mask=mask: F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True),
            "kv-hal": context.attention(attention, length, mask=mask[:, None]),
        }
        show(take_turns(calls, turns=3), f"Prefill of {length:,}, {name} mask (at least 2)", "SDPA", "kv-hal")


if __name__ == "__main__":
    torch.manual_seed(0)
    for benchmark in (draft_tree, top_k, spans, full_mask):
        benchmark()
