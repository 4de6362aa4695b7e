"""What chunks, key ranges, masks and top-k cost on the cpu backend, in bfloat16.

python -m benchmarks.masks [MEASURE]
"""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F

import hal
from benchmarks.timing import run_named, show_speed, show_time, take_turns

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
    """The target is at most 1.15 times the time."""
    context, ancestors = Context(LLAMA, 1, 2048, layers=8), torch.eye(drafts, dtype=torch.bool)
    for node in range(1, drafts):
        ancestors[node] |= ancestors[(node - 1) // 2]
    masked = hal.AttentionSpec(num_heads=HEADS, mask=True)
    calls = {
        f"A tree of {drafts} drafts over 2,048 keys": context.attention(masked, drafts, mask=ancestors[:, None]),
        "no mask": context.attention(hal.AttentionSpec(num_heads=HEADS), drafts),
    }
    show_time(take_turns(calls, repeats=8))


def top_k(length: int = 65536, chosen: int = 2048) -> None:
    """The target is at least 10 times the speed."""
    context = Context(MLA, 1, length, layers=4)
    choices = torch.randperm(length).int().view(-1, 1, chosen)
    for heads in (16, 128):
        sparse, dense = (hal.AttentionSpec(num_heads=heads, scale=0.07, top_k=each) for each in (chosen, None))
        # Each call chooses other keys, or they would stay in the processor's caches.
        runs = itertools.cycle([context.attention(sparse, indices=each) for each in choices])
        calls = {
            f"MLA decode of {chosen:,} keys in {length:,}, {heads} heads": lambda runs=runs: next(runs)(),
            "dense attention": context.attention(dense),
        }
        show_speed(take_turns(calls, turns=5, repeats=4))


def spans(length: int = 32768, span: int = 1024, seqs: int = 4) -> None:
    """The target is at most 1.15 times the time."""
    context, short = Context(LLAMA, seqs, length, layers=2), f"a context of {span:,}"
    ranges = [[10_007, 10_007 + span]] * seqs  # it starts inside a block
    rules = {
        "chunk": context.attention(hal.AttentionSpec(num_heads=HEADS, chunk=span)),
        "range": context.attention(hal.AttentionSpec(num_heads=HEADS, key_ranges=True), key_ranges=ranges),
    }
    for rule, call in rules.items():
        calls = {
            f"Decode in a {rule} of {span:,} keys in {length:,}": call,
            short: context.attention(hal.AttentionSpec(num_heads=HEADS), length=span),
        }
        show_time(take_turns(calls, turns=15, repeats=20))


def full_mask(length: int = 2048) -> None:
    """The target is at least twice the speed."""
    context, attention = (
        Context(LLAMA, 1, length, layers=1),
        hal.AttentionSpec(num_heads=HEADS, causal=False, mask=True),
    )
    q, keys, values = (torch.randn(1, heads, length, LLAMA.head_dim).bfloat16() for heads in (HEADS, 8, 8))
    masks = {
        "random": torch.rand(length, length) < 0.5,
        "random additive": torch.randn(length, length).bfloat16(),
        "causal": torch.ones(length, length, dtype=torch.bool).tril(),
    }
    for name, mask in masks.items():
        calls = {
            f"Prefill of {length:,} under a {name} mask": context.attention(attention, length, mask=mask[:, None]),
            "SDPA": lambda mask=mask: F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True),
        }
        show_speed(take_turns(calls, turns=3))


if __name__ == "__main__":
    torch.manual_seed(0)
    run_named(draft_tree, top_k, spans, full_mask)
