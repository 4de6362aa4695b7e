"""The shapes that are raced, their random data, and the float64 answer."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

Run = Callable[[], torch.Tensor | None]
"""Attends over the next copy of a problem's cache."""
BITS = {"bfloat16": 16, "float8_e4m3fn": 8, "int8": 8, "int4": 4}
LARGEST_ERROR = {"bfloat16": 5e-3, "float8_e4m3fn": 6e-2, "int8": 2e-2, "int4": 0.25}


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

    def spec_fields(self) -> dict[str, Any]:
        """Those of its `hal.CacheSpec`. A peer's interpreter may lack kv-hal."""
        shape = {"num_kv_heads": self.kv_heads, "head_dim": self.head_dim, "latent_dim": self.latent_dim}
        return {**shape, "dtype": self.cache_dtype, "layout": self.layout}

    def for_peers(self) -> "Workload":
        """Without the choices that only kv-hal is given."""
        return replace(self, cache_dtype="bfloat16", layout=None, packed=False)


LLAMA, BATCH = (32, 8, 128), (2048,) * 16
WORKLOADS = {
    "Decode 16 × 2,048": Workload(*LLAMA, BATCH),
    "Decode, NHD": Workload(*LLAMA, BATCH, layout="NHD"),
    "Decode, packed": Workload(*LLAMA, BATCH, packed=True),
    "Decode, fp8": Workload(*LLAMA, BATCH, cache_dtype="float8_e4m3fn"),
    "Decode, int8": Workload(*LLAMA, BATCH, cache_dtype="int8"),
    "Decode, int4": Workload(*LLAMA, BATCH, cache_dtype="int4"),
    "Decode 1 × 32,768": Workload(*LLAMA, (32768,)),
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


def normal(*shape: int) -> torch.Tensor:
    """Drawing every number would take longer than the race. They repeat with a prime period, so rows still differ."""
    period, count = 1_000_003, math.prod(shape)
    return torch.randn(period).bfloat16().repeat(count // period + 1)[:count].view(shape)


class Problem:
    """q is [seqs * queries, heads, dim]. keys and values are [all tokens, kv_heads, dim], in bfloat16."""

    def __init__(self, work: Workload) -> None:
        torch.manual_seed(0)
        self.work, self.seqs, self.scale = work, len(work.kv_lens), work.head_dim**-0.5
        self.q = normal(self.seqs * work.queries, work.heads, work.head_dim)
        self.keys = normal(sum(work.kv_lens), work.kv_heads, work.head_dim)
        self.values = self.keys[..., : work.latent_dim] if work.latent_dim else normal(*self.keys.shape)
        self.nbytes = self.keys.numel() * (1 if work.latent_dim else 2) * BITS[work.cache_dtype] // 8

    def copies(self, nbytes: int) -> int:
        """A model's layers push each other out of the processor's caches, and so do this many copies of a cache."""
        return math.ceil((384 << 20) / nbytes) if self.work.queries < 16 else 3

    def layers(self, *cache: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
        more = self.copies(sum(tensor.nbytes for tensor in cache)) - 1
        return [cache, *(tuple(tensor.clone() for tensor in cache) for _ in range(more))]

    def padded(self, rows: torch.Tensor, dtype: torch.dtype, length: int) -> torch.Tensor:
        """Keys or values as a contiguous cache, [seqs, kv_heads, length, dim]."""
        cache = torch.zeros(self.seqs, rows.shape[1], length, rows.shape[2], dtype=dtype)
        for room, sequence in zip(cache, rows.split(list(self.work.kv_lens)), strict=True):
            room[:, : len(sequence)] = sequence.transpose(0, 1)
        return cache

    def paging(self, block_size: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        """A shuffled block table [seqs, blocks], each token's slot, and the number of blocks."""
        lengths = torch.tensor(self.work.kv_lens)[:, None]
        used = torch.arange(0, int(lengths.max()), block_size) < lengths
        table = torch.zeros(used.shape, dtype=torch.int32).masked_scatter(used, torch.randperm(int(used.sum())).int())
        slots = (table[..., None] * block_size + torch.arange(block_size)).flatten(1)
        return table, slots[torch.arange(slots.shape[1]) < lengths], int(used.sum())

    @functools.cached_property
    def answer(self) -> torch.Tensor:
        """The first query head's output in float64, [seqs * queries, dim]."""
        right = []
        lengths = list(self.work.kv_lens)
        parts = self.q.split(self.work.queries), self.keys.split(lengths), self.values.split(lengths)
        for q, keys, values in zip(*parts, strict=True):
            seen = torch.ones(len(q), len(keys), dtype=torch.bool).tril(len(keys) - len(q))
            logits = q[:, 0].double() @ keys[:, 0].double().T * self.scale
            right.append(logits.where(seen, -torch.inf).softmax(1) @ values[:, 0].double())
        return torch.cat(right)

    def check(self, out: torch.Tensor) -> None:
        difference = out.reshape(len(self.q), self.work.heads, -1)[:, 0] - self.answer
        if not (error := float(difference.norm() / self.answer.norm())) <= LARGEST_ERROR[self.work.cache_dtype]:
            raise RuntimeError(f"its relative L2 error against float64 is {error:.2g}")


def head_major_cache(rows: torch.Tensor, slots: torch.Tensor, blocks: int, size: int) -> torch.Tensor:
    cache = rows.new_zeros(blocks, rows.shape[1], size, rows.shape[2])
    cache[slots // size, :, slots % size] = rows
    return cache
