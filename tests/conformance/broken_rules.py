"""More faults for `FAULTS`: in chunks, key ranges, masks and top-k, alone and beside another feature."""

import dataclasses
import math

import torch

from hal_conformance._clauses import Clause
from tests.conformance.broken import changed_attention, changed_step, fault


def changed_ranges(clause, cases):
    """Registers `function(plan, ranges)`, which gives the ranges that the kernel takes them for."""

    def register(function):
        def attend(self, attend, call):
            ranges = self.step.key_ranges
            changed_step(self, attend, call, key_ranges=None if ranges is None else function(self, ranges))

        attend.__name__ = function.__name__
        fault(clause, cases, "attend")(attend)

    return register


def changed_operand(name, clause, cases):
    """Registers `function(plan, operand)`, which gives the mask or the indices that the kernel takes them for."""

    def register(function):
        def attend(self, attend, call):
            if getattr(call, name) is not None:
                setattr(call, name, function(self, getattr(call, name)))
            attend(call)

        attend.__name__ = function.__name__
        fault(clause, cases, "attend")(attend)

    return register


@fault(Clause.CHUNK, "probe/chunk-*", "_bias")
def chunk_of_the_first_query_for_all(self, bias, call, tokens, heads, positions, distance):
    return bias(call, tokens, heads, positions, distance[:1].expand_as(distance))


@fault(Clause.CHUNK, "attend/chunk-*", "attend")
def chunk_rounded_up_to_whole_tiles(self, attend, call):
    chunk = self.attention.chunk
    changed_attention(self, attend, call, chunk=chunk - chunk % 8 if chunk and chunk > 8 else chunk)


@fault(Clause.CHUNK, "attend/window-chunk-*", "attend")
def chunk_replaces_the_window(self, attend, call):
    window = self.attention.window
    changed_attention(self, attend, call, window=window + 1 if window and self.attention.chunk else window)


@changed_ranges(Clause.KEY_RANGES, "probe/key_ranges*")
def range_includes_its_end(plan, ranges):
    return ranges + torch.tensor([0, 1])


@changed_ranges(Clause.KEY_RANGES, "probe/key_ranges*")
def empty_range_taken_as_none(plan, ranges):
    return ranges.where(ranges[:, :1] < ranges[:, 1:], torch.tensor([0, 2**30]))


@changed_ranges(Clause.KEY_RANGES, "attend/key_ranges-*-mixed")
def ranges_counted_within_each_sequence(plan, ranges):
    return torch.cat([ranges[:count] for count in plan.step.q_lens.tolist()])


@fault(Clause.KEY_RANGES, "probe/key_ranges*", "attend")
def ranges_replace_the_causal_mask(self, attend, call):
    alone = self.attention.key_ranges and not (self.attention.window or self.attention.chunk)
    changed_attention(self, attend, call, causal=self.attention.causal and not alone)


@changed_operand("mask", Clause.MASK, "probe/mask-*")
def mask_aligned_at_the_first_key(plan, mask):
    seen = True if mask.dtype is torch.bool else 0.0
    return torch.nn.functional.pad(mask, (0, max(0, plan.step.max_kv_len - mask.shape[2])), value=seen)


@changed_operand("mask", Clause.MASK, "attend/mask-*")
def first_heads_mask_for_the_whole_group(plan, mask):
    group = plan.attention.num_heads // plan.spec.num_kv_heads
    return mask if mask.shape[1] == 1 else mask[:, ::group].repeat_interleave(group, 1)


@changed_operand("mask", Clause.MASK, "probe/mask-*")
def mask_scaled_like_a_logit(plan, mask):
    return mask if mask.dtype is torch.bool else mask * plan.scale


@changed_operand("mask", Clause.MASK, "probe/mask-*")
def mask_capped(plan, mask):
    return mask if mask.dtype is torch.bool or not plan.attention.softcap else mask.clamp(max=plan.attention.softcap)


@changed_operand("mask", Clause.MASK, "probe/mask-*")
def hidden_by_a_finite_number(plan, mask):
    return mask if mask.dtype is torch.bool else mask.masked_fill(mask == -math.inf, -1e30)


@changed_operand("mask", Clause.RANGE, "probe/mask-*")
def mask_overflows_in_base_two(plan, mask):
    return mask if mask.dtype is torch.bool else mask * math.log2(math.e) * math.log(2)


@changed_operand("mask", Clause.MASK, "attend/mask-shared-*")
def stride_of_zero_taken_for_one_head(plan, mask):
    return mask if mask.stride(0) or len(mask) == 1 else torch.zeros_like(mask)


@changed_operand("indices", Clause.TOP_K, "probe/top_k")
def minus_one_taken_as_the_first_key(plan, indices):
    return indices.clamp(min=0)


@changed_operand("indices", Clause.TOP_K, "attend/top_k-*")
def indices_in_whole_tiles_only(plan, indices):
    return indices[:, : indices.shape[1] // 16 * 16 or None]


@changed_operand("indices", Clause.TOP_K, "attend/mla-top_k-*")
def mla_shares_the_first_querys_indices(plan, indices):
    return indices[:1].expand_as(indices) if plan.spec.latent_dim else indices


@fault(Clause.TOP_K, "attend/alibi-top_k-*", "_weights")
def alibi_lost_among_chosen_keys(self, weights, call, *rest):
    return weights(dataclasses.replace(call, alibi_slopes=None) if self.attention.top_k else call, *rest)


@fault(Clause.BAD_INDEX, "bad/top_k-*", "run")
def wild_indices_clamped(self, run, q, layer, indices=None, **options):
    return run(q, layer, indices=None if indices is None else indices.clamp(min=-1), **options)


@fault(Clause.BAD_TENSOR, "bad/mask-*", "run")
def mask_of_whole_numbers_cast(self, run, q, layer, mask=None, **options):
    return run(q, layer, mask=mask.bool() if mask is not None and mask.dtype is torch.int32 else mask, **options)


@fault(Clause.BAD_INDEX, "bad/key_ranges-*", "update")
def wild_ranges_clamped(self, update, meta):
    if meta.key_ranges is not None and (meta.key_ranges < 0).any():
        meta = dataclasses.replace(meta, key_ranges=meta.key_ranges.clamp(min=0))
    update(meta)


def undeclared_rule_dropped(rule, off):
    def plan(self, plan, spec, attention, meta, **options):
        meta = dataclasses.replace(meta, key_ranges=None) if rule == "key_ranges" else meta
        return plan(spec, dataclasses.replace(attention, **{rule: off}), meta, **options)

    plan.__name__ = f"undeclared_{rule}_dropped"
    fault(Clause.REFUSAL, f"probe/{rule}*", "plan", **{rule: False})(plan)


for rule, off in {"chunk": None, "key_ranges": False, "mask": False, "top_k": None}.items():
    undeclared_rule_dropped(rule, off)
