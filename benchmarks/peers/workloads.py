"""The shapes that are raced, their random data, and the float64 answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

Run = Callable[[int], torch.Tensor | None]
"""Attends over one copy of a problem's cache."""


@dataclass(frozen=True)
class Workload:
    heads: int
    kv_heads: int
    head_dim: int
    kv_lens: tuple[int, ...]
    queries: int = 1
    latent_dim: int | None = None
    cache_dtype: str = "bfloat16"
    """kv-hal's. Peers get whichever float cache is fastest for them."""
    layout: str | None = None
    packed: bool = False
    """Whether each of kv-hal's values lies right behind its key, as in vLLM's cache."""


LLAMA, BATCH = (32, 8, 128), (2048,) * 16
WORKLOADS = {
    "Decode 16 x 2,048": Workload(*LLAMA, BATCH),
    "Decode 1 x 32,768": Workload(*LLAMA, (32768,)),
    "Decode, NHD": Workload(*LLAMA, BATCH, layout="NHD"),
    "Decode, packed": Workload(*LLAMA, BATCH, packed=True),
    "Decode, fp8": Workload(*LLAMA, BATCH, cache_dtype="float8_e4m3fn"),
    "Decode, int8": Workload(*LLAMA, BATCH, cache_dtype="int8"),
    "Multi-head decode": Workload(32, 32, 128, (1024,) * 8),
    "Small ragged decode": Workload(9, 3, 64, tuple(range(64, 1026, 31))),
    "MLA decode": Workload(16, 1, 576, (2048,) * 8, latent_dim=512),
    "MLA decode, 32 heads": Workload(32, 1, 576, (2048,) * 8, latent_dim=512),
    "Prefill 2,048": Workload(*LLAMA, (2048,), queries=2048),
    "Chunk 512 of 4,608": Workload(*LLAMA, (4608,), queries=512),
    "Groups of 7": Workload(28, 4, 128, (2500,) * 24),
    "Head size 256": Workload(8, 4, 256, BATCH),
    "Skewed lengths": Workload(*LLAMA, (8192, 4096, *(512,) * 6)),
    "4 queries a sequence": Workload(*LLAMA, BATCH, queries=4),
    "64 prompts of 48": Workload(*LLAMA, (48,) * 64, queries=48),
}


class Problem:
    """q is [seqs * queries, heads, dim]. keys and values are [all tokens, kv_heads, dim], in bfloat16."""

    def __init__(self, work: Workload) -> None:
        torch.manual_seed(0)
        self.work, self.seqs, self.scale = work, len(work.kv_lens), work.head_dim**-0.5
        self.q = torch.randn(self.seqs * work.queries, work.heads, work.head_dim).bfloat16()
        self.keys = torch.randn(sum(work.kv_lens), work.kv_heads, work.head_dim).bfloat16()
        self.values = self.keys[..., : work.latent_dim] if work.latent_dim else torch.randn_like(self.keys)
        self.nbytes = self.keys.nbytes * (1 if work.latent_dim else 2)
        # A model's layers push each other out of the processor's caches, and so do these copies.
        self.copies = math.ceil((384 << 20) / self.nbytes) if work.queries < 16 else 3

    def paging(self, block_size: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        """A shuffled block table [seqs, blocks], each token's slot, and the number of blocks."""
        lengths = torch.tensor(self.work.kv_lens)[:, None]
        used = torch.arange(0, int(lengths.max()), block_size) < lengths
        table = torch.zeros(used.shape, dtype=torch.int32).masked_scatter(used, torch.randperm(int(used.sum())).int())
        slots = (table[..., None] * block_size + torch.arange(block_size)).flatten(1)
        return table, slots[torch.arange(slots.shape[1]) < lengths], int(used.sum())

    def error(self, out: torch.Tensor) -> float:
        """The first query head's relative L2 error."""
        right = []
        lengths = list(self.work.kv_lens)
        parts = self.q.split(self.work.queries), self.keys.split(lengths), self.values.split(lengths)
        for q, keys, values in zip(*parts, strict=True):
            seen = torch.ones(len(q), len(keys), dtype=torch.bool).tril(len(keys) - len(q))
            logits = q[:, 0].double() @ keys[:, 0].double().T * self.scale
            right.append(logits.where(seen, -torch.inf).softmax(1) @ values[:, 0].double())
        answer = torch.cat(right)
        return float((out.reshape(len(self.q), self.work.heads, -1)[:, 0] - answer).norm() / answer.norm())


def head_major_caches(
    problem: Problem, rows: torch.Tensor, slots: torch.Tensor, blocks: int, size: int
) -> list[torch.Tensor]:
    cache = rows.new_zeros(blocks, rows.shape[1], size, rows.shape[2])
    cache[slots // size, :, slots % size] = rows
    return [cache.clone() for _ in range(problem.copies)]
