"""Small problems on which a kernel is compared with plain torch, on the kernel's device."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import hal
from hal_backends._arithmetic import cdiv

_ROUNDING = {torch.float32: 1e-5, torch.float16: 2**-11, torch.bfloat16: 2**-8}  # as the contract has it
_LOGIT_SPREAD = 2.0  # a few keys then decide each output, so that one wrong key shows
_HUGE_SPREAD = 200.0
SHORT_REACH = 11


class Variant(NamedTuple):
    """What selects other compiled code for a run, beyond the specs."""

    dtype: torch.dtype
    layout: str | None
    device_lengths: bool
    mask: torch.dtype | None = None
    lse: bool = False
    scores: bool = False
    head_indices: bool = False


@functools.lru_cache(maxsize=256)
def sample_cache(spec: hal.CacheSpec) -> hal.CacheSpec:
    """The spec with a small block size of the same kind. A contiguous cache has a new size at every step."""
    size = spec.block_size
    size = min(size, 256) if size.bit_count() == 1 else 192 if size % 64 == 0 else 48 if size % 16 == 0 else 7
    return dataclasses.replace(spec, block_size=size)


def sample_attention(attention: hal.AttentionSpec, reach: int) -> hal.AttentionSpec:
    """The same options, with numbers that bite within about `reach` keys. Kernels take those numbers at run time."""
    scale = attention.scale
    return dataclasses.replace(
        attention,
        scale=math.copysign(0.1, scale) if scale and not 1e-3 < abs(scale) < 10 else scale,  # queries stay in float16
        softcap=attention.softcap and min(attention.softcap, 2 * _LOGIT_SPREAD),
        window=attention.window and min(attention.window, reach),
        chunk=attention.chunk and min(attention.chunk, reach * 3 // 2),
        top_k=attention.top_k and min(attention.top_k, reach),
    )


class _Sample:
    """A layer full of random rows in [-1, 1]. It draws from generators of its own."""

    def __init__(self, device: torch.device, spec: hal.CacheSpec, dtype: torch.dtype, blocks: int) -> None:
        self.device, self.spec, self.dtype = device, spec, dtype
        self._rng, self._generator = np.random.default_rng(0), torch.Generator(device).manual_seed(0)
        self.reference = hal.get_backend("reference", device=device)
        scales = {}
        for side, ends in (("key", (1.1, 1.7)), ("value", (1.5, 0.9))):
            if spec.scale_kind in ("layer", "head") and side in spec.formats and spec.formats[side].scales:
                unit = max(1 / spec.formats[side].largest, 1 / 128)
                count = spec.num_kv_heads if spec.scale_kind == "head" else 1
                scales[f"{side[0]}_scale"] = (np.linspace(*ends, count) * unit).tolist()
        self.layer = self.reference.allocate(spec, blocks, **scales)
        self.lists = spec.num_kv_heads if spec.per_head else 1
        self.every_slot = self.slots(np.arange(blocks * spec.block_size).reshape(-1, self.lists))
        self.reference.write(self.layer, *self.rows(len(self.every_slot)), self.every_slot)

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32, device=self.device) * 2 - 1

    def rows(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Keys and values [tokens, kv_heads, dim]."""
        return self._rows(tokens, "key"), None if self.spec.latent_dim else self._rows(tokens, "value")

    def _rows(self, tokens: int, side: str) -> torch.Tensor:
        """They differ in size, and so do their groups, so that each needs its own scale."""
        entries, width = (tokens, self.spec.num_kv_heads), self.spec.width(side)
        rows = self.uniform(*entries, width) * (0.8 + 0.2 * self.uniform(*entries, 1))
        if group := max((part.group for part in self.spec.formats[side].parts), default=0):
            sizes = (1.5 * self.uniform(*entries, cdiv(width, group)) - 0.5).exp2()
            rows *= sizes.repeat_interleave(group, -1)[..., :width]
        return rows.to(self.dtype)

    def slots(self, slots: np.ndarray) -> torch.Tensor:
        """A slot mapping from [tokens, lists]."""
        return torch.from_numpy(np.ascontiguousarray(slots if self.spec.per_head else slots[:, 0])).to(self.device)


class Rows(_Sample):
    """Rows to write into shuffled slots, among them a padded token, a repeated slot, zeros, and numbers to saturate."""

    def __init__(
        self, device: torch.device, spec: hal.CacheSpec, dtype: torch.dtype, index: torch.dtype, copied_rows: int
    ) -> None:
        """copied_rows: how many rows one program takes. The sample needs more than one."""
        lists, tokens = spec.num_kv_heads if spec.per_head else 1, max(16, copied_rows // spec.num_kv_heads) + 5
        super().__init__(device, spec, dtype, lists * (cdiv(tokens, spec.block_size) + 2))
        # The first and the last slot stay free, since padding that is not skipped lands in one of them.
        slots = 1 + self._rng.permutation(self.every_slot.numel() - 2)[: tokens * lists].reshape(-1, lists)
        slots[3], slots[5] = -1, slots[-2]
        self.given, self.mapping = self.rows(tokens), self.slots(slots).to(index)
        for rows in self.given[: 1 if spec.latent_dim else 2]:
            assert rows is not None
            rows[0] = 0
            rows[1] *= 1000

    def write_fault(self, backend: hal.Backend) -> str | None:
        """Each number must be stored as near to the given one as torch stores it, and no other slot may change."""
        exact = self._stored()
        before = {name: tensor.clone() for name, tensor in self.layer.block_tensors().items()}
        self.reference.write(self.layer, *self.given, self.mapping)
        expected = self._stored()
        for name, tensor in self.layer.block_tensors().items():
            tensor.copy_(before[name])
        backend.write(self.layer, *self.given, self.mapping)
        given = _joined(rows if rows is None else self.spec.rotated(rows) for rows in self.given)
        kept = [token for token in range(len(self.mapping)) if token not in (3, 5)]
        exact[self.mapping[kept].long()] = given[kept]
        actual, room = self._stored(), (expected - exact).abs() + (0 if self.spec.verbatim else self._slack(exact))
        if self.spec.rotate:
            # A rotation's last bit can tip a scale over a tie, which moves other numbers. That is rare, and harmless.
            error = (actual - exact).abs()
            tipped = (error > room).any(-1) & (error.norm(dim=-1) < 2 * room.norm(dim=-1))
            if tipped.sum() <= given[..., 0].numel() // 16:
                actual[tipped] = expected[tipped]
        return _difference("write", actual, exact, room)

    def read_fault(self, backend: hal.Backend) -> str | None:
        actual, expected = (
            _joined(each.read(self.layer, self.mapping, dtype=torch.float32)) for each in (backend, self.reference)
        )
        return _difference("read", actual, expected, self._slack(expected))

    def _slack(self, rows: torch.Tensor) -> torch.Tensor:
        """Room for float32 arithmetic, and so for a tie."""
        return 1e-5 * (rows.abs() + (rows.norm(dim=-1, keepdim=True) if self.spec.rotate else 0))

    def _stored(self) -> torch.Tensor:
        """Still rotated, by slot: [slots, kv_heads, key and value], with no axis of heads if paging is per head."""
        layer, spec = self.layer, dataclasses.replace(self.layer.spec, rotate=False)
        plain = self.reference.wrap(spec, layer.key, layer.value, k_scale=layer.k_scale, v_scale=layer.v_scale)
        rows = _joined(self.reference.read(plain, self.every_slot))
        return rows.flatten(0, 1) if self.spec.per_head else rows


class Batch(_Sample):
    """One step in shuffled blocks, with the results that torch gives for it. lengths: (keys, queries) pairs."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        spec: hal.CacheSpec,
        attention: hal.AttentionSpec,
        variant: Variant,
        lengths: list[tuple[int, int]],
        *,
        stale_nan: bool = False,
        huge: bool = False,
    ) -> None:
        longest, q_lens = np.array(lengths).T
        shorter = np.arange(spec.num_kv_heads if spec.per_head else 1) % 3
        kv_lens = np.maximum(longest[:, None] - shorter, q_lens[:, None])
        counts = cdiv(kv_lens, spec.block_size)
        super().__init__(device, spec, variant.dtype, int(counts.sum()) + len(shorter) - counts.sum() % len(shorter))
        self.name, self.attention, self._variant = name, attention, variant
        self._compared = ("output",) if huge else ()
        tables = np.zeros((*counts.shape, counts.max()), np.int32)
        tables[np.arange(counts.max()) < counts[..., None]] = self._rng.permutation(counts.sum())
        if stale_nan:
            self._spoil_unused_slots(tables, kv_lens)
        keys = np.repeat(longest, q_lens)
        ranges = None
        if attention.key_ranges:
            ranges = self._ranges(keys, keys - np.concatenate([np.arange(count, 0, -1) for count in q_lens]))
        lists = tables, kv_lens, q_lens
        if not spec.per_head:
            tables, kv_lens = tables[:, 0], kv_lens[:, 0]
        self.meta = hal.ForwardMeta(tables, kv_lens, q_lens, key_ranges=ranges)
        if variant.device_lengths:
            on_device = torch.from_numpy(kv_lens).to(device)
            self.meta = hal.ForwardMeta(tables, on_device, q_lens, key_ranges=ranges, max_kv_len=longest + 5)
        # A product of two of our numbers has a spread of about a quarter.
        size = 4 * _LOGIT_SPREAD / (math.sqrt(spec.head_dim) * abs(attention.scale or spec.head_dim**-0.5))
        self._q = (self.uniform(len(keys), attention.num_heads, spec.head_dim) * size).to(self.dtype)
        self._options = self._draw_options(keys)
        if huge:
            self._make_logits_huge()
        self._scores = self.uniform(len(lengths), spec.num_kv_heads, int(longest.max()) + 5) / 100
        self._scored = torch.arange(len(keys), device=device) % 3 != 1
        with torch.autocast(device.type, enabled=False):
            self._expected = self._by_torch(*lists)
            self._rounding = max(_ROUNDING[self.dtype], self._matmul_rounding())

    def fault(self, plan: hal.Plan) -> str | None:
        inputs = {"q": self._q, **self._options, **self.layer.block_tensors()}
        before = {name: _bytes(tensor).clone() for name, tensor in inputs.items()}
        if fault := self._mismatch(plan):
            return fault
        changed = [name for name, tensor in inputs.items() if not torch.equal(_bytes(tensor), before[name])]
        return f"It changed its input {changed[0]} in {self.name}." if changed else None

    def _mismatch(self, plan: hal.Plan) -> str | None:
        """The room is for a kernel that rounds queries, keys, logits and probabilities to the queries' dtype."""
        results = self._results(plan)
        for part in self._compared or results:
            actual = results[part]
            what, expected = f"{part} in {self.name}", self._expected[part]
            size = expected.nan_to_num(neginf=0.0).abs()
            if fault := _difference(what, actual, expected, self._rounding * (8 + (1 if part == "LSE" else 8) * size)):
                return fault
            # Rounding errors do not all lean one way, so a small bias shows in the whole.
            if part != "LSE" and (error := (actual - expected).norm()) > 4 * self._rounding * size.norm():
                return f"Its {what} differs from plain torch by {error / size.norm():.2%} overall."
        return None

    def _results(self, plan: hal.Plan) -> dict[str, torch.Tensor]:
        options, results = dict(self._options), {}
        if self._variant.scores:
            results["score of keys"] = options["scores"] = self._scores.clone()
            options["score_queries"] = self._scored
        # A row that the kernel leaves out must not find a right answer in recycled memory.
        out = options["out"] = self._q.new_full((*self._q.shape[:2], self.spec.value_dim), 9.0)
        if self._variant.lse:
            results["LSE"] = plan.run(self._q, self.layer, return_lse=True, **options)[1]
        else:
            plan.run(self._q, self.layer, **options)
        return {"output": out.float()} | results

    def _sequences(
        self, tables: np.ndarray, kv_lens: np.ndarray, q_lens: np.ndarray
    ) -> Iterator[tuple[int, slice, torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each one's number, tokens, dots [queries, kv_heads, group, keys], values, and lengths [heads, 1]."""
        spec, size = self.spec, self.spec.block_size
        for seq, end in enumerate(np.cumsum(q_lens).tolist()):
            tokens, places = slice(end - int(q_lens[seq]), end), np.arange(kv_lens[seq].max())
            slots = np.where(places < kv_lens[seq, :, None], tables[seq][:, places // size] * size + places % size, -1)
            rows = _joined(self.reference.read(self.layer, self.slots(slots.T), dtype=torch.float32))
            key, value = rows[..., : spec.head_dim], rows[..., 0 if spec.latent_dim else spec.head_dim :]
            dots = torch.einsum("qhgd,khd->qhgk", self._q[tokens].float().unflatten(1, (spec.num_kv_heads, -1)), key)
            lengths = torch.from_numpy(kv_lens[seq].repeat(self.attention.num_heads // self.lists)).to(self.device)
            yield seq, tokens, dots, value[..., : spec.value_dim], lengths[:, None]

    def _by_torch(self, tables: np.ndarray, kv_lens: np.ndarray, q_lens: np.ndarray) -> dict[str, torch.Tensor]:
        """tables: [seqs, lists, blocks]. It takes all heads at once, where `reference` would launch work for each."""
        outs, lses, scores = [], [], self._scores.clone()
        for seq, tokens, dots, value, lengths in self._sequences(tables, kv_lens, q_lens):
            logits = self._logits(dots.flatten(1, 2), tokens, lengths)
            if self.attention.sinks:
                logits = torch.cat([logits, self._options["sinks"].expand(logits.shape[:2])[..., None]], -1)
            lses.append(logits.logsumexp(-1))
            weights = logits.softmax(-1)[..., : len(value)].nan_to_num().reshape(dots.shape)
            outs.append(torch.einsum("qhgk,khd->qhgd", weights, value).flatten(1, 2))
            scores[seq, :, : len(value)] += weights[self._scored[tokens]].square().sum((0, 2))
        return {"output": torch.cat(outs), "LSE": torch.cat(lses), "score of keys": scores}

    def _logits(self, dots: torch.Tensor, tokens: slice, lengths: torch.Tensor) -> torch.Tensor:
        """dots: [queries, heads, keys]. lengths: [heads, 1]. A hidden key's logit is -inf."""
        attention, options, place = self.attention, self._options, torch.arange(dots.shape[2], device=self.device)
        position = lengths + torch.arange(-len(dots), 0, device=self.device)[:, None, None]
        logits = dots * (self.spec.head_dim**-0.5 if attention.scale is None else attention.scale)
        seen = place < (position + 1 if attention.causal else lengths.expand_as(position))
        if attention.softcap:
            logits = attention.softcap * torch.tanh(logits / attention.softcap)
        if attention.alibi:
            logits -= options["alibi_slopes"][:, None] * (position - place).abs()
        if attention.window:
            seen &= position - place < attention.window
        if attention.chunk:
            seen &= position // attention.chunk == place // attention.chunk
        if self.meta.key_ranges is not None:
            begin, end = self.meta.key_ranges[tokens, :, None, None].to(self.device).unbind(1)
            seen &= (begin <= place) & (place < end)
        if "indices" in options:
            lists = options["indices"][tokens].view(len(dots), -1, attention.top_k, 1)
            seen &= (lists == place).any(2).repeat_interleave(dots.shape[1] // lists.shape[1], 1)
        if attention.mask:
            mask = options["mask"][tokens]
            column = (place - lengths + mask.shape[2]).expand_as(dots)
            bias = mask.gather(2, column.clamp(0, mask.shape[2] - 1))
            logits += (bias if bias.is_floating_point() else bias.float().log()).where(column >= 0, 0.0)
        return logits.where(seen, -math.inf)

    def _ranges(self, keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[tokens, 2]. Every other one cuts into both ends of what the other rules leave. The rest are whole."""
        reach = np.minimum(positions + 1, self.attention.window or 2**31)
        reach = np.minimum(reach, positions % (self.attention.chunk or 2**31) + 1)
        first, last = positions + 1 - reach, positions + 1 if self.attention.causal else keys
        cut = (last - first + 1) // 4
        ranges = np.stack([first + cut, last - cut], 1)
        ranges[::2, 0], ranges[::2, 1] = 0, keys[::2]
        return ranges

    def _draw_options(self, keys: np.ndarray) -> dict[str, Any]:
        attention, heads, longest = self.attention, self.attention.num_heads, int(keys.max())
        options, reach = {}, min(attention.window or longest, longest)
        if attention.sinks:
            options["sinks"] = self.uniform(heads) + math.log(reach) + 1  # about as heavy as all the keys
        if attention.alibi:
            options["alibi_slopes"] = (self.uniform(heads) + 2) / reach
        if attention.mask:  # narrower than the longest sequence, and wider than the shortest
            numbers = self.uniform(len(keys), heads, longest * 4 // 5)
            seen = numbers > -0.4
            seen[-1, 0] = False  # a short sequence then has no key
            options["mask"] = seen if self._variant.mask is torch.bool else numbers.where(seen, -math.inf) * 2
        if top_k := attention.top_k:
            # Most are among the last keys, which a window or a chunk leaves visible.
            recent = top_k * 5 // 4 + 1
            lists = (self.spec.num_kv_heads,) if self._variant.head_indices else ()
            keys = keys.repeat(math.prod(lists))
            picks = keys[:, None] - 1 - np.stack([self._rng.permutation(recent)[:top_k] for _ in keys])
            picks[(keys > recent) & (np.arange(len(keys)) % 4 == 0), 0] = 0
            picks = picks.reshape(-1, *lists, top_k)
            options["indices"] = torch.from_numpy(picks.clip(-1).astype(np.int32)).to(self.device)
        return options

    def _spoil_unused_slots(self, tables: np.ndarray, kv_lens: np.ndarray) -> None:
        size = self.spec.block_size
        unused = np.zeros((self.layer.num_blocks, size), bool)
        last = np.take_along_axis(tables, (kv_lens[..., None] - 1) // size, -1)[..., 0]
        unused[last] = np.arange(size) > (kv_lens[..., None] - 1) % size
        where = torch.from_numpy(unused).to(self.device)
        for tensor in self.layer.block_tensors().values():
            if tensor.dtype in _ROUNDING or tensor.dtype == torch.uint8:  # as a group's scale, 255 is a NaN
                nan = math.nan if tensor.is_floating_point() else 255
                (tensor if self.spec.per_head else self.layer.as_nhd(tensor))[where] = nan

    def _make_logits_huge(self) -> None:
        """Of either sign, and past the range of `exp`. All rows are alike, so their rounding changes no output."""
        shape = len(self.every_slot), self.spec.num_kv_heads, -1
        key, value = self.rows(1)
        value = None if value is None else value[:, :1].expand(shape)
        self.reference.write(self.layer, key[:, :1].expand(shape), value, self.every_slot)
        self._q = self.uniform(*self._q.shape).to(self.dtype)
        self.attention = dataclasses.replace(self.attention, scale=4 * _HUGE_SPREAD / math.sqrt(self.spec.head_dim))
        if self.attention.sinks:
            self._options["sinks"] -= 100 * _HUGE_SPREAD

    def _matmul_rounding(self) -> float:
        """A program may have let torch multiply float32 in TF32 or bfloat16, which makes its results less exact."""
        numbers = self.uniform(128, 128)
        product = numbers @ torch.eye(128, dtype=torch.float32, device=self.device)
        return 2 * float((product - numbers).abs().max())


def batches(
    device: torch.device, spec: hal.CacheSpec, attention: hal.AttentionSpec, variant: Variant, split_keys: int
) -> Iterator[Batch]:
    """Short steps, in which the edge of each rule shows, and one whose keys are split among programs and merged.

    split_keys: how many keys a decode program takes at least. A prefill program takes four times as many.
    """
    group, spec = attention.num_heads // spec.num_kv_heads, dataclasses.replace(spec, layout=variant.layout)
    short, long = sample_attention(attention, SHORT_REACH), sample_attention(attention, 4 * split_keys + 9)
    few = 16 // group + 2  # more rows than a decode tile has
    many = 128 // group + 2  # and than a prefill tile has
    drafts = min(max(16 // group, 2), 5)  # as a decode tile takes
    if attention.top_k:  # each query has a program of its own
        few, many, drafts = 2, 6, 2
    copies = cdiv(8, attention.num_heads)  # in few rows, one wrong key may happen to have no weight
    yield Batch("decode", device, spec, short, variant, [(29, 1), (30, 1), (19, 1)] * copies + [(3, 1)])
    yield Batch("prefill", device, spec, short, variant, [(many + 14, many)] + [(30, drafts), (21, drafts)] * copies)
    yield Batch("a long context", device, spec, long, variant, [(4 * split_keys + 50, few), (3 * split_keys, 1)])
    mixed = [(few + 3, few), (5, 1)]
    yield Batch("a step with NaN in unused slots", device, spec, short, variant, mixed, stale_nan=True)
    yield Batch("a step with huge logits", device, spec, short, variant, mixed + [(3, 1)] * copies, huge=True)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """As numbers, NaN would differ from itself."""
    return tensor.flatten().view(torch.uint8)


def _joined(rows: Iterable[torch.Tensor | None]) -> torch.Tensor:
    return torch.cat([part.float() for part in rows if part is not None], -1)


def _difference(what: str, actual: torch.Tensor, expected: torch.Tensor, room: torch.Tensor) -> str | None:
    wrong = ~((actual == expected) | ((actual - expected).abs() <= room))
    if not wrong.any():
        return None
    return (
        f"Its {what} differs from plain torch in {int(wrong.sum())} of {wrong.numel()} numbers, "
        f"such as {actual[wrong][0]:.5g} for {expected[wrong][0]:.5g}."
    )
