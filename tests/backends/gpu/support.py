"""Runs one problem on a backend and on `reference`, and compares them."""

import functools
from dataclasses import dataclass

import torch

import hal
from hal_backends._arithmetic import cdiv

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def fresh_emulator(name, arch=None, proves=False):
    """As in the conformance suite, a wrong kernel is by default not passed over."""
    backend = type(hal.get_backend(name, require_device=False)).emulator(arch)
    backend.proves_kernels = proves
    return backend


emulator = functools.cache(fresh_emulator)


def triton_alone(name, arch=None):
    """An emulator of a machine that has no CuPy."""
    backend = fresh_emulator(name, arch)
    if name == "cuda":
        backend._launcher.why_missing = "The test asks for Triton alone."
    return backend


def random_ranges(lengths):
    """[tokens, 2]. Most are wide, so that a tile has keys which all its rows see. Every seventh is empty."""
    begin, end = (
        (torch.rand(len(lengths)) * lengths * 0.2).long(),
        lengths - (torch.rand(len(lengths)) * lengths * 0.2).long(),
    )
    end[6::7] = begin[6::7]
    return torch.stack([begin, end], 1)


def random_mask(shape, additive):
    seen = torch.rand(shape) < 0.7
    return torch.randn(shape).masked_fill(~seen, -torch.inf) if additive else seen


def random_indices(lengths, top_k):
    """[tokens, top_k], shuffled, with -1 anywhere."""
    picks = torch.stack([torch.randperm(max(length, top_k) + 5)[:top_k] for length in lengths.tolist()])
    return picks.masked_fill(picks >= lengths[:, None], -1).int()


@dataclass
class Problem:
    """A cache full of NaN but for the sequences' keys, in shuffled blocks. lengths: (kv_len, q_len) pairs."""

    backend: hal.Backend
    spec: hal.CacheSpec
    attention: hal.AttentionSpec
    lengths: list
    dtype: torch.dtype | None = None
    mask_shape: tuple = (1, 8)
    """Its heads and width, if the attention has one."""
    additive: bool = False

    def __post_init__(self):
        spec, backend = self.spec, self.backend
        self.dtype = self.dtype or (spec.storage_dtype if spec.verbatim else torch.bfloat16)
        lists, size = spec.num_kv_heads if spec.per_head else 1, spec.block_size
        self.q_lens = [q_len for _, q_len in self.lengths]
        kv_lens = torch.tensor([[max(kv - 7 * head, min(q, kv)) for head in range(lists)] for kv, q in self.lengths])
        width = cdiv(int(kv_lens.max()), size) + 1
        self.tables = torch.randperm(kv_lens.numel() * width).view(*kv_lens.shape, width)
        self.scales = {}
        if spec.scale_kind in ("layer", "head"):
            spread = torch.arange(1.0, spec.num_kv_heads + 1, device=backend.device) if spec.scale_kind == "head" else 1
            scales = {"key": 0.03 * spread, "value": 0.05 / spread}
            self.scales = {f"{side[0]}_scale": scales[side] for side, each in spec.formats.items() if each.scales}
        self.layer = backend.allocate(spec, self.tables.numel(), **self.scales)
        for tensor in self.layer.block_tensors().values():
            tensor.copy_(torch.full(tensor.shape, torch.nan if tensor.is_floating_point() else -1).to(tensor.dtype))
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
        longest = torch.tensor([kv for kv, _ in self.lengths]).repeat_interleave(torch.tensor(self.q_lens))
        self.key_ranges = random_ranges(longest) if self.attention.key_ranges else None
        self.meta = hal.ForwardMeta(self.tables, kv_lens, self.q_lens, key_ranges=self.key_ranges)
        heads = self.attention.num_heads
        self.q = self.random(sum(self.q_lens), heads, spec.head_dim)
        self.options = {}
        if self.attention.sinks:
            self.options["sinks"] = self.random(heads).float()
        if self.attention.alibi:
            self.options["alibi_slopes"] = self.random(heads).float().abs() / 20
        if self.attention.mask:
            self.options["mask"] = random_mask((len(self.q), *self.mask_shape), self.additive).to(backend.device)
        if self.attention.top_k:
            self.options["indices"] = random_indices(longest, self.attention.top_k).to(backend.device)

    def followed_tables(self):
        """The tables with -1 wherever attention does not read."""
        attention, size = self.attention, self.spec.block_size
        q_lens = torch.tensor(self.q_lens).view(-1, *[1] * (self.kv_lens.ndim - 1))
        position = (self.kv_lens - q_lens).clamp(min=0)
        first = position - torch.minimum(
            position % (attention.chunk or 2**31), torch.tensor((attention.window or 2**31) - 1)
        )
        end, column = torch.where(q_lens > 0, self.kv_lens, 0), torch.arange(self.tables.shape[-1])
        return self.tables.where((column >= first[..., None] // size) & (column * size < end[..., None]), -1)

    def ragged_meta(self):
        tables = self.followed_tables().flatten(0, -2)
        offsets = [0, *(tables >= 0).sum(1).cumsum(0).tolist()]
        return hal.ForwardMeta.ragged(
            tables[tables >= 0], offsets, self.kv_lens, self.q_lens, key_ranges=self.key_ranges
        )

    def random(self, *shape):
        return torch.randn(shape).to(self.dtype).to(self.backend.device)

    def expected(self, meta=None, q=None, **options):
        reference = hal.get_backend("reference", device=self.backend.device)
        plan = reference.plan(self.spec, self.attention, meta or self.meta)
        return plan.run(self.q if q is None else q, self.layer, return_lse=True, **self.options, **options)

    def assert_close(self, actual, expected):
        torch.testing.assert_close(actual, expected, atol=TOLERANCE[self.dtype], rtol=TOLERANCE[self.dtype])

    def check(self, meta=None, longest=None):
        """Compares what was written, and attention's output, LSE and key scores."""
        reference = hal.get_backend("reference", device=self.backend.device)
        twin = reference.allocate(self.layer.spec, self.layer.num_blocks, **self.scales)
        reference.write(twin, self.key, self.value, self.slots)
        read = self.backend.read(self.layer, self.slots)
        if self.spec.rotate:  # near a tie, two backends may store neighbouring numbers
            torch.testing.assert_close(read, reference.read(self.layer, self.slots))
            for actual, wanted in zip(read, reference.read(twin, self.slots), strict=True):
                assert wanted is None or (actual - wanted).float().norm() <= 2e-3 * wanted.float().norm()
        else:
            torch.testing.assert_close(read, reference.read(twin, self.slots), atol=0, rtol=0)

        shape = len(self.q_lens), self.spec.num_kv_heads, longest or int(self.kv_lens.max()) + 3
        scores, expected_scores = torch.ones((2, *shape), device=self.backend.device)
        chosen = (torch.rand(len(self.q)) < 0.7).to(self.backend.device)
        plan = self.backend.plan(self.spec, self.attention, meta or self.meta)
        out, lse = plan.run(self.q, self.layer, return_lse=True, scores=scores, score_queries=chosen, **self.options)
        self.backend.check_errors()
        expected, expected_lse = self.expected(scores=expected_scores, score_queries=chosen)
        self.assert_close(out, expected)
        torch.testing.assert_close((lse, scores), (expected_lse, expected_scores), atol=1e-4, rtol=1e-4)
