"""Runs one problem on a backend and on `reference`, and compares them."""

import functools
from dataclasses import dataclass

import torch

import hal

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def fresh_emulator(name, arch=None):
    return type(hal.get_backend(name, require_device=False)).emulator(arch)


emulator = functools.cache(fresh_emulator)


@dataclass
class Problem:
    """A cache full of NaN but for the sequences' keys, in shuffled blocks. lengths: (kv_len, q_len) pairs."""

    backend: hal.Backend
    spec: hal.CacheSpec
    attention: hal.AttentionSpec
    lengths: list
    dtype: torch.dtype | None = None

    def __post_init__(self):
        spec, backend = self.spec, self.backend
        self.dtype = self.dtype or (torch.bfloat16 if spec.scale_kind else spec.storage_dtype)
        lists, size = spec.num_kv_heads if spec.per_head else 1, spec.block_size
        self.q_lens = [q_len for _, q_len in self.lengths]
        kv_lens = torch.tensor([[max(kv - 7 * head, min(q, kv)) for head in range(lists)] for kv, q in self.lengths])
        width = -(-int(kv_lens.max()) // size) + 1
        self.tables = torch.randperm(kv_lens.numel() * width).view(*kv_lens.shape, width)
        scales = (
            {"k_scale": 0.03} | ({} if spec.latent_dim else {"v_scale": 0.05}) if spec.scale_kind == "layer" else {}
        )
        self.layer = backend.allocate(spec, self.tables.numel(), **scales)
        for tensor in self.layer.block_tensors().values():
            tensor.copy_(torch.full(tensor.shape, torch.nan if tensor.is_floating_point() else 77.0))
        positions = torch.arange(width * size)
        slots = self.tables[..., positions // size] * size + positions % size
        slots = slots.masked_fill(positions >= kv_lens[..., None], -1).transpose(1, 2).flatten(0, 1)
        self.slots = slots[(slots >= 0).any(1)] if spec.per_head else slots[slots >= 0]
        self.key = self.random(len(self.slots), spec.num_kv_heads, spec.head_dim)
        self.value = None if spec.latent_dim else self.random(len(self.slots), spec.num_kv_heads, spec.value_dim)
        backend.write(self.layer, self.key, self.value, self.slots.to(backend.device))
        if not spec.per_head:
            self.tables, kv_lens = self.tables[:, 0], kv_lens[:, 0]
        self.kv_lens = kv_lens
        self.meta = hal.ForwardMeta(self.tables, kv_lens, self.q_lens)
        heads = self.attention.num_heads
        self.q = self.random(sum(self.q_lens), heads, spec.head_dim)
        self.options = {}
        if self.attention.sinks:
            self.options["sinks"] = self.random(heads).float()
        if self.attention.alibi:
            self.options["alibi_slopes"] = self.random(heads).float().abs() / 20

    def random(self, *shape):
        return torch.randn(shape).to(self.dtype).to(self.backend.device)

    def expected(self, meta=None, q=None, **options):
        reference = hal.get_backend("reference", device=self.backend.device)
        plan = reference.plan(self.spec, self.attention, meta or self.meta)
        return plan.run(self.q if q is None else q, self.layer, return_lse=True, **self.options, **options)

    def assert_close(self, actual, expected):
        torch.testing.assert_close(actual, expected, atol=TOLERANCE[self.dtype], rtol=TOLERANCE[self.dtype])

    def check(self):
        """Compares what was written, and attention's output, LSE and key scores."""
        reference = hal.get_backend("reference", device=self.backend.device)
        scales = (
            {"k_scale": self.layer.k_scale, "v_scale": self.layer.v_scale} if self.spec.scale_kind == "layer" else {}
        )
        twin = reference.allocate(self.layer.spec, self.layer.num_blocks, **scales)
        reference.write(twin, self.key, self.value, self.slots)
        read = self.backend.read(self.layer, self.slots)
        torch.testing.assert_close(read, reference.read(twin, self.slots), atol=0, rtol=0)

        shape = len(self.q_lens), self.spec.num_kv_heads, int(self.kv_lens.max()) + 3
        scores, expected_scores = torch.ones((2, *shape), device=self.backend.device)
        chosen = (torch.rand(len(self.q)) < 0.7).to(self.backend.device)
        plan = self.backend.plan(self.spec, self.attention, self.meta)
        out, lse = plan.run(self.q, self.layer, return_lse=True, scores=scores, score_queries=chosen, **self.options)
        self.backend.check_errors()
        expected, expected_lse = self.expected(scores=expected_scores, score_queries=chosen)
        self.assert_close(out, expected)
        torch.testing.assert_close((lse, scores), (expected_lse, expected_scores), atol=1e-4, rtol=1e-4)
