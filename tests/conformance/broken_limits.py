"""More faults for `FAULTS`: each keeps one size, offset, window or count in 8 bits, and again in 16."""

import dataclasses

import torch

from hal_conformance._clauses import Clause
from tests.conformance.broken import attend_with, changed_attention, changed_step, fault


def narrow(clause, method, in_8_bits, in_16_bits):
    """Registers `function(self, original, limit, ...)` for each width that names the cases that show it."""

    def register(function):
        for bits, cases in ((8, in_8_bits), (16, in_16_bits)):

            def with_limit(self, original, *args, limit=2**bits, **options):
                return function(self, original, limit, *args, **options)

            with_limit.__name__ = f"{function.__name__}_in_{bits}_bits"
            if cases is not None:
                fault(clause, cases, method)(with_limit)

    return register


def wrapped_offsets(layer, slots, limit):
    size = layer.spec.block_size
    return slots.where(slots < 0, slots // size * size + slots % size % limit)


def wrapped(tensor, axis, limit):
    """What a kernel finds if its index along the axis wraps round."""
    return tensor.index_select(axis, torch.arange(tensor.shape[axis]) % limit)


def restrided(tensor, limit):
    return tensor.as_strided(tensor.shape, [stride % limit for stride in tensor.stride()])


# Writing and reading.


@narrow(Clause.WRITE, "store", "limit/write-block_size-5*", "limit/write-block_size-65*")
def offset_written(self, store, limit, layer, key, value, slots):
    store(layer, key, value, wrapped_offsets(layer, slots, limit))


@narrow(Clause.READ, "load", "limit/read-block_size-5*", "limit/read-block_size-65*")
def offset_read(self, load, limit, layer, slots, key, value):
    load(layer, wrapped_offsets(layer, slots, limit), key, value)


@narrow(Clause.WRITE, "store", "write/300-tokens-*", "write/most-tokens")
def tokens_written(self, store, limit, layer, key, value, slots):
    store(layer, wrapped(key, 0, limit), value, slots)


@narrow(Clause.WRITE, "store", "limit/write-304-heads", None)
def head_written(self, store, limit, layer, key, value, slots):
    store(layer, wrapped(key, 1, limit), value, slots)


@narrow(Clause.WRITE, "store", "write/head_dim-320-*", "limit/write-head_dim-65584")
def column_written(self, store, limit, layer, key, value, slots):
    store(layer, wrapped(key, 2, limit), value, slots)


@narrow(Clause.FORMS, "store", None, "limit/write-*_form-strides")
def stride_of_rows(self, store, limit, layer, key, value, slots):
    store(layer, restrided(key, limit) if key.stride(1) >= limit > key.shape[2] else key, value, slots)


@narrow(Clause.OFFSETS, "load", None, "large/block-ids-token-scales")
def block_of_a_scale(self, load, limit, layer, slots, key, value):
    if layer.spec.scale_kind == "token" and layer.num_blocks > limit:
        layer = dataclasses.replace(layer, k_scale=wrapped(layer.k_scale, 0, limit))
    load(layer, slots, key, value)


@narrow(Clause.BAD_INDEX, "check_slots", None, "bad/slots-*")
def slot_checked(self, check, limit, layer, slots):
    small = layer.num_blocks * layer.spec.block_size < limit
    return check(layer, slots.where((slots // limit != 1) | (not small), slots % limit))


# Attention.


@narrow(Clause.ATTENTION, "attend", "limit/attend-block_size-5*", "limit/attend-block_size-65*")
def offset_attended(self, attend, limit, call):
    layer = call.layer
    if layer.spec.block_size > limit:
        axis = 2 if layer.spec.layout == "HND" and not layer.spec.per_head else 1
        name = "key" if layer.value is None else "value"
        call.layer = dataclasses.replace(layer, **{name: wrapped(getattr(layer, name), axis, limit)})
    attend(call)


@narrow(Clause.ATTENTION, "attend", "large/tiny-blocks", "limit/table-width-*")
def column_of_a_table(self, attend, limit, call):
    changed_step(self, attend, call, block_tables=wrapped(self.step.block_tables, 2, limit))


@narrow(Clause.ATTENTION, "attend", None, "limit/length-bfloat16-*")
def length_in_a_bfloat16_chunk(self, attend, limit, call):
    narrowed = call.q.dtype is torch.bfloat16 and self.step.q_lens.max() > 1
    changed_step(self, attend, call, kv_lens=self.step.kv_lens.clamp(max=limit - 1 if narrowed else 2**31 - 1))


@narrow(Clause.ATTENTION, "attend", None, "limit/sequences-decode")
def sequence(self, attend, limit, call):
    changed_step(self, attend, call, block_tables=wrapped(self.step.block_tables, 0, limit))


@narrow(Clause.ATTENTION, "attend", "large/prefill-*", "limit/queries")
def token(self, attend, limit, call):
    call.q = wrapped(call.q, 0, limit)
    attend(call)


@narrow(Clause.GROUPS, "attend", "limit/*304*", "limit/group-65584-*")
def query_head(self, attend, limit, call):
    call.q = wrapped(call.q, 1, limit)
    attend(call)


@narrow(Clause.SINKS, "attend", "limit/304-heads-sinks", "limit/65584-heads-sinks")
def head_of_a_sink(self, attend, limit, call):
    call.sinks = None if call.sinks is None else wrapped(call.sinks, 0, limit)
    attend(call)


@narrow(Clause.ATTENTION, "attend", "limit/value_head_dim-304-*", "limit/value_head_dim-65584-*")
def column_of_a_value(self, attend, limit, call):
    attend(call)
    if self.spec.value_head_dim:
        call.out.copy_(wrapped(call.out, 2, limit))


@narrow(Clause.FORMS, "attend", None, "limit/q-strides-*")
def stride_of_q(self, attend, limit, call):
    if call.q.stride(1) >= limit > call.q.shape[2]:
        call.q = restrided(call.q, limit)
    attend(call)


@narrow(Clause.WINDOW, "attend", "limit/window-304-*", "limit/window-65584-*")
def window(self, attend, limit, call):
    changed_attention(self, attend, call, window=self.attention.window and min(self.attention.window, limit - 1))


@narrow(Clause.ALIBI, "_weights", "large/*-alibi", "limit/length-alibi")
def distance(self, weights, limit, call, dots, distance, *rest):
    narrowed = call.alibi_slopes is not None and self.attention.window is None
    return weights(call, dots, distance.where(distance < 0, distance % limit) if narrowed else distance, *rest)


@narrow(Clause.SCORES, "attend", "large/*-scores", "limit/length-scores")
def key_of_a_score(self, attend, limit, call):
    beyond = None if call.scores is None else call.scores[..., limit:].clone()
    attend(call)
    if beyond is not None:
        call.scores[..., limit:] = beyond


@narrow(Clause.CHUNK, "attend", "limit/chunk-304-*", "limit/chunk-65584-*")
def chunk(self, attend, limit, call):
    changed_attention(self, attend, call, chunk=self.attention.chunk and min(self.attention.chunk, limit - 1))


@narrow(Clause.KEY_RANGES, "attend", "large/*-key_ranges", "limit/key_ranges-*")
def range_end(self, attend, limit, call):
    ranges = self.step.key_ranges
    changed_step(self, attend, call, key_ranges=None if ranges is None else ranges.clamp(max=limit - 1))


@narrow(Clause.MASK, "attend", "limit/mask-304-*", "limit/mask-65584-*")
def mask_width(self, attend, limit, call):
    call.mask = None if call.mask is None else call.mask[..., 1 - limit :]
    attend(call)


@narrow(Clause.TOP_K, "attend", "limit/top_k-304-*", "limit/top_k-65584-*")
def top_k(self, attend, limit, call):
    call.indices = None if call.indices is None else call.indices[:, : limit - 1]
    attend(call)


@narrow(Clause.TOP_K, "attend", None, "limit/top_k-positions")
def index(self, attend, limit, call):
    call.indices = None if call.indices is None else call.indices.where(call.indices < 0, call.indices % limit)
    attend(call)


# Counts of calls.


@narrow(Clause.PLAN_REUSE, "attend", "again/many-runs", None)
def count_of_runs(self, attend, limit, call):
    self.runs = getattr(self, "runs", 0) + 1
    attend_with(self, attend, call, scale=self.scale if self.runs % limit else 0)


@narrow(Clause.PLAN_UPDATE, "update", "steps/long-*", None)
def count_of_updates(self, update, limit, meta):
    self.updates = getattr(self, "updates", 0) + 1
    if self.updates % limit:
        update(meta)


@narrow(Clause.PLAN_UPDATE, "attend", "limit/capacity-*", "limit/capacity-*")
def capacity(self, attend, limit, call):
    longest = self.capacity.kv_len % limit if self.capacity and self.capacity.kv_len >= limit else 2**31 - 1
    changed_step(self, attend, call, kv_lens=self.step.kv_lens.clamp(max=longest))
