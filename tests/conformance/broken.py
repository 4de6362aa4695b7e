"""Backends with one subtle fault each. `FAULTS` gives the clause that the default run must cite first."""

import dataclasses
import functools
import math

import torch

import hal
from hal_backends.reference import ReferenceBackend
from hal_conformance._clauses import Clause

FAULTS = {}
# All but the two format options, which the faults that are about them switch on.
EVERYTHING = dataclasses.replace(hal.get_backend("reference").capabilities, value_dtype=False, rotate=False)
ReferencePlan = ReferenceBackend.plan_class


def fault(clause, cases, method, **capabilities):
    """Replaces a method of the backend or its plan; the original comes second. The fault shows among `cases`."""

    def register(function):
        base = ReferencePlan if hasattr(ReferencePlan, method) else ReferenceBackend

        def override(self, *args, **options):
            return function(self, functools.partial(getattr(base, method), self), *args, **options)

        members = {method: override}
        if base is ReferencePlan:
            members = {"plan_class": type("Plan", (base,), members)}
        members |= {"name": function.__name__, "capabilities": dataclasses.replace(EVERYTHING, **capabilities)}
        members |= {"__module__": function.__module__, "faulty_method": method}
        FAULTS[function.__name__] = type(function.__name__, (ReferenceBackend,), members), clause, cases
        return function

    return register


def attend_with(plan, attend, call, **attributes):
    before = {name: getattr(plan, name) for name in attributes}
    vars(plan).update(attributes)
    try:
        attend(call)
    finally:
        vars(plan).update(before)


def changed_attention(plan, attend, call, **fields):
    attend_with(plan, attend, call, attention=dataclasses.replace(plan.attention, **fields))


def changed_step(plan, attend, call, **fields):
    attend_with(plan, attend, call, step=dataclasses.replace(plan.step, **fields))


# Shapes, layers and layouts.


@fault(Clause.SHAPE, "shape/*", "get_kv_cache_shape")
def value_shape_for_mla(self, shape, spec, blocks):
    key, value = shape(spec, blocks)
    return key, value or key


@fault(Clause.ALLOCATE, "allocate/*", "allocate")
def layers_share_memory(self, allocate, spec, blocks, **scales):
    layer = allocate(spec, blocks, **scales)
    return vars(self).setdefault("layers", {}).setdefault((layer.spec, blocks), layer)


@fault(Clause.WRAP, "wrap/*", "wrap")
def wrap_copies_views(self, wrap, spec, key, value=None, **scales):
    return wrap(spec, key.contiguous(), value, **scales)


@fault(Clause.OFFSETS, "large/block-ids-*", "attend")
def sixteen_bit_block_ids(self, attend, call):
    changed_step(self, attend, call, block_tables=self.step.block_tables & 0xFFFF)


@fault(Clause.PRECEDENCE, "layout/*", "get_kv_cache_shape")
def preference_beats_the_spec(self, shape, spec, blocks):
    return shape(dataclasses.replace(spec, layout=hal.get_kv_cache_layout() or spec.layout), blocks)


@fault(Clause.SETTLED, "layout/*", "attend")
def run_follows_the_preference(self, attend, call):
    attend(call)
    if hal.get_kv_cache_layout() not in (None, call.layer.spec.layout):
        call.out.copy_(call.out.roll(1, 1))


@fault(Clause.WRAP_LAYOUT, "layout/*", "wrap")
def layout_guessed(self, wrap, spec, *tensors, **scales):
    if spec.layout is None and spec.num_kv_heads == spec.block_size:
        spec = dataclasses.replace(spec, layout="NHD")
    return wrap(spec, *tensors, **scales)


# Writing and reading.


@fault(Clause.WRITE, "write/*", "store")
def run_judged_by_its_ends(self, store, layer, key, value, slots):
    if slots.ndim == 1 and slots.min() >= 0 and slots[-1] - slots[0] == len(slots) - 1:
        slots = slots.sort().values
    store(layer, key, value, slots)


@fault(Clause.WRITE, "write/*-extremes", "store")
def large_bfloat16_overflows(self, store, layer, key, value, slots):
    store(layer, key.where(key.abs() < 1e5, math.inf) if key.dtype is torch.bfloat16 else key, value, slots)


@fault(Clause.WRITE_PADDING, "write/*-padding", "store")
def padding_wraps_round(self, store, layer, key, value, slots):
    store(layer, key, value, slots % (layer.num_blocks * layer.spec.block_size))


@fault(Clause.WRITE_ONLY, "write/*", "store")
def new_block_is_cleared(self, store, layer, key, value, slots):
    size = layer.spec.block_size
    layer.key.view(torch.uint8)[slots[slots % size == 0] // size] = 0
    store(layer, key, value, slots)


@fault(Clause.WRITE_TWICE, "write/twice-*", "store")
def duplicates_add_up(self, store, layer, key, value, slots):
    if slots.ndim == 1 and (slots >= 0).all():
        key = (
            ((slots[:, None] == slots).double() @ key.flatten(1).double())
            .view_as(key)
            .to(key.dtype)
            .where(((slots[:, None] == slots).sum(1) > 1)[:, None, None], key)
        )
    store(layer, key, value, slots)


@fault(Clause.READ, "read/*", "load")
def read_sorts_its_slots(self, load, layer, slots, key, value):
    load(layer, slots.sort(0).values, key, value)


@fault(Clause.READ_PADDING, "read/*-padding", "load")
def padding_masked_by_a_product(self, load, layer, slots, key, value):
    load(layer, slots.clamp(min=0), key, value)
    for rows in (key,) if value is None else (key, value):
        rows *= (slots >= 0).reshape(len(slots), -1, 1)


@fault(Clause.READ_RESULT, "read/*-as-*", "read")
def read_drops_its_dtype(self, read, layer, slots, dtype=None):
    return read(layer, slots, dtype=None if dtype in (torch.float16, torch.bfloat16) else dtype)


@fault(Clause.ROUND, "write/int8-*", "store")
def rounding_truncates(self, store, layer, key, value, slots):
    if layer.spec.dtype == "int8" and layer.spec.scale_kind == "layer":
        key = (key / layer.k_scale.item()).float().trunc() * layer.k_scale
    store(layer, key, value, slots)


@fault(Clause.SATURATE, "write/float8_e4m3fnuz-*", "store")
def no_clamp_before_the_cast(self, store, layer, key, value, slots):
    if layer.spec.dtype == "float8_e4m3fnuz" and layer.spec.scale_kind == "layer":
        key = key.where(key.abs() < 260 * layer.k_scale, math.nan)
    store(layer, key, value, slots)


@fault(Clause.TOKEN_SCALES, "write/*-token", "store")
def scales_kept_in_half(self, store, layer, key, value, slots):
    earlier = layer.k_scale.clone() if layer.spec.scale_kind == "token" else None
    store(layer, key, value, slots)
    if earlier is not None:
        layer.k_scale.copy_(layer.k_scale.half().float().where(layer.k_scale != earlier, earlier))


@fault(Clause.DEQUANTISE, "probe/*", "attend")
def key_scale_lost_in_decode(self, attend, call):
    lost = call.layer.spec.scale_kind == "layer" and self.step.q_lens.max() == 1
    attend_with(self, attend, call, scale=self.scale / call.layer.k_scale.item() if lost else self.scale)


# Attention.


@fault(Clause.ATTENTION, "attend/bfloat16-*", "attend")
def two_percent_in_bfloat16(self, attend, call):
    attend(call)
    if call.q.dtype is torch.bfloat16 and self.step.max_kv_len > 20:
        call.out *= 1.02


@fault(Clause.ATTENTION, "attend/bfloat16-*", "attend")
def scale_three_percent_off_in_bfloat16(self, attend, call):
    off = call.q.dtype is torch.bfloat16 and self.step.max_kv_len > 20
    attend_with(self, attend, call, scale=self.scale * (1.03 if off else 1))


@fault(Clause.ATTENTION, "attend/float32-*", "attend")
def float32_queries_as_tf32(self, attend, call):
    if call.q.dtype is torch.float32:
        call.q = (call.q.view(torch.int32) & -(1 << 13)).view(torch.float32)
    attend(call)


@fault(Clause.ATTENTION, "large/*-bfloat16", "attend")
def last_key_lost_in_long_bfloat16(self, attend, call):
    lost = (self.step.kv_lens > 30_000) & (call.q.dtype is torch.bfloat16)
    changed_step(self, attend, call, kv_lens=self.step.kv_lens - lost.int())


@fault(Clause.ATTENTION, "large/many-mixed", "attend")
def sequences_past_256_skipped(self, attend, call):
    attend(call)
    call.out[int(self.step.q_lens[:256].sum()) :] = 0


@fault(Clause.ATTENTION, "attend/block_size-*", "attend")
def block_size_taken_as_a_power_of_two(self, attend, call):
    size = self.spec.block_size
    changed_step(
        self, attend, call, block_tables=self.step.block_tables.flip(2) if size & (size - 1) else self.step.block_tables
    )


@fault(Clause.GROUPS, "probe/*", "attend")
def groups_capped_at_64(self, attend, call):
    attend(call)
    call.out.unflatten(1, (self.spec.num_kv_heads, -1))[:, :, 64:] = 0


@fault(Clause.SCALE, "probe/*", "attend")
def zero_scale_taken_as_none(self, attend, call):
    attend_with(self, attend, call, scale=self.scale or self.spec.head_dim**-0.5)


@fault(Clause.CAUSAL, "probe/*", "attend")
def mask_aligned_top_left(self, attend, call):
    step = self.step
    changed_step(self, attend, call, kv_lens=step.kv_lens.where(step.q_lens[:, None] < 2, step.q_lens[:, None]))


@fault(Clause.WINDOW, "probe/*", "attend")
def window_off_by_one(self, attend, call):
    changed_attention(self, attend, call, window=self.attention.window and self.attention.window + 1)


@fault(Clause.SOFTCAP, "probe/*", "attend")
def softcap_dropped_in_prefill(self, attend, call):
    changed_attention(self, attend, call, softcap=self.attention.softcap if self.step.q_lens.max() == 1 else None)


@fault(Clause.ALIBI, "attend/*alibi*", "attend")
def slopes_taken_as_sorted(self, attend, call):
    if call.alibi_slopes is not None:
        call.alibi_slopes = call.alibi_slopes.sort(descending=True).values
    attend(call)


@fault(Clause.SINKS, "large/split*", "attend")
def sink_counted_in_every_split(self, attend, call):
    if call.sinks is not None:
        call.sinks = call.sinks + math.log(1 + self.step.max_kv_len // 512)
    attend(call)


@fault(Clause.LSE, "probe/*", "attend")
def lse_in_base_two(self, attend, call):
    attend(call)
    if call.lse is not None:
        call.lse /= math.log(2)


@fault(Clause.EMPTY, "probe/*", "attend")
def empty_row_left_unwritten(self, attend, call):
    attend(call)
    call.out[(self.step.kv_lens[:, 0] == 0).repeat_interleave(self.step.q_lens)] = 1e-30


@fault(Clause.UNUSED, "probe/*", "attend")
def stale_slot_times_zero(self, attend, call):
    attend(call)
    if call.layer.spec.scale_kind is None:
        call.out += 0 * call.layer.key[self.step.block_tables[0, 0, -1]].sum().clamp(-1, 1)


@fault(Clause.RANGE, "probe/*", "attend")
def finite_stand_in_for_minus_infinity(self, attend, call):
    if call.sinks is None and self.step.kv_lens.min() > 0:
        call.sinks = torch.full(call.q.shape[1:2], -5e4)
    attend(call)


@fault(Clause.MLA, "attend/mla-*", "attend")
def rope_columns_ignored(self, attend, call):
    call.q = call.q.clone()
    call.q[..., self.spec.latent_dim or self.spec.head_dim :] = 0
    attend(call)


@fault(Clause.PER_HEAD, "attend/per_head-*", "attend")
def shortest_head_sets_the_length(self, attend, call):
    changed_step(self, attend, call, kv_lens=self.step.kv_lens.amin(1, keepdim=True).expand_as(self.step.kv_lens))


@fault(Clause.SCORES, "attend/scores-*", "attend")
def scores_overwritten(self, attend, call):
    if call.scores is not None:
        call.scores.zero_()
    attend(call)


@fault(Clause.INVARIANCE, "invariance/*", "attend", batch_invariant=True)
def rounding_follows_the_batch(self, attend, call):
    attend_with(self, attend, call, scale=self.scale * (1 + 2e-7 * (len(self.step.q_lens) > 2)))


@fault(Clause.OUTPUT, "probe/*", "run")
def out_left_unfilled(self, run, q, layer, out=None, **options):
    return run(q, layer, **options)


@fault(Clause.OUTPUT, "probe/*", "attend")
def writes_past_out(self, attend, call):
    attend(call)
    if offset := call.out.storage_offset():
        call.out.as_strided((1,), (1,), offset - 1).zero_()
