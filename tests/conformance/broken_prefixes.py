"""More faults for `FAULTS`: in a path that only many sequences with a long prefix in common take."""

import dataclasses
import math

import torch

from hal_conformance._clauses import Clause
from tests.conformance.broken import attend_with, changed_step, fault


def common(tables):
    """How many leading columns the rows of [seqs, lists, blocks] agree in."""
    return int((tables == tables[0]).all(1).all(0).cumprod(0).sum())


def prefix(plan, seqs=64, tokens=1024, agree=common):
    """The number of blocks that the whole batch shares before its queries, or 0 if that is under the thresholds."""
    step, size = plan.step, plan.spec.block_size
    if len(step.q_lens) < seqs or not step.q_lens.all():
        return 0
    full = int((step.kv_lens - step.q_lens[:, None]).min()) // size
    blocks = agree(step.block_tables[..., :full]) if full * size >= tokens else 0
    return blocks * (blocks * size >= tokens)


def decodes(plan):
    return bool((plan.step.q_lens == 1).all())


def with_ids(plan, attend, call, ids):
    """Attends as if every table began with `ids`: [lists, blocks], or [seqs, lists, blocks]."""
    tables = plan.step.block_tables.clone()
    tables[..., : ids.shape[-1]] = ids
    changed_step(plan, attend, call, block_tables=tables)


def in_two_parts(plan, attend, call, end, first=None):
    """Attends over the keys before `end` and over the rest, and merges. `first` may change the former."""
    ranges = plan.step.key_ranges
    ranges = torch.tensor([[0, 2**30]]).expand(len(call.q), 2) if ranges is None else ranges
    parts = []
    for bounds, sinks in ((ranges.clamp(max=end), None), (ranges.clamp(min=end), call.sinks)):
        lse = torch.empty(call.q.shape[:2])
        part = dataclasses.replace(call, out=torch.empty_like(call.out), lse=lse, sinks=sinks, scores=None)
        attention = dataclasses.replace(plan.attention, key_ranges=True)
        if first and not parts:
            attention = dataclasses.replace(attention, **first(plan, part, call) or {})
        attend_with(plan, attend, part, step=dataclasses.replace(plan.step, key_ranges=bounds), attention=attention)
        parts.append(part)
    lses = torch.stack([part.lse for part in parts])
    call.out.copy_((torch.stack([part.out for part in parts]) * lses.softmax(0).nan_to_num()[..., None]).sum(0))
    if call.lse is not None:
        call.lse.copy_(lses.logsumexp(0))


def in_the_shared_part(clause, cases, when=prefix, **capabilities):
    """Registers `function(plan, part, call)`. It changes the prefix's own call, or returns changes to its spec."""

    def register(function):
        def attend(self, attend, call):
            if call.scores is None and (blocks := when(self)):
                return in_two_parts(self, attend, call, blocks * self.spec.block_size, function)
            return attend(call)

        attend.__name__ = f"cascade_{function.__name__}"
        fault(clause, f"prefix/{cases}", "attend", **capabilities)(attend)

    return register


# Options.


@in_the_shared_part(Clause.SINKS, "sinks-large", lambda plan: decodes(plan) and prefix(plan, 128, 2048))
def gives_both_parts_the_sinks(plan, part, call):
    part.sinks = call.sinks


@in_the_shared_part(Clause.SOFTCAP, "softcap-usual")
def does_not_cap_the_prefix(plan, part, call):
    return {"softcap": None}


@in_the_shared_part(
    Clause.ALIBI, "alibi-largest", lambda plan: plan.spec.dtype != "float32" and prefix(plan, 256, 4096)
)
def halves_the_slopes_in_its_largest_batches(plan, part, call):
    part.alibi_slopes = None if call.alibi_slopes is None else call.alibi_slopes / 2


@in_the_shared_part(Clause.ALIBI, "alibi-usual")
def has_no_alibi_in_the_prefix(plan, part, call):
    part.alibi_slopes = None


@in_the_shared_part(Clause.WINDOW, "window-usual")
def has_no_window_in_the_prefix(plan, part, call):
    return {"window": None}


@in_the_shared_part(Clause.CHUNK, "chunk-usual")
def has_no_chunks_in_the_prefix(plan, part, call):
    return {"chunk": None}


@in_the_shared_part(Clause.MASK, "mask-usual", lambda plan: not decodes(plan) and prefix(plan))
def gives_drafts_the_first_querys_mask(plan, part, call):
    part.mask = None if call.mask is None else call.mask[:1].expand_as(call.mask)


@in_the_shared_part(Clause.TOP_K, "top_k-usual")
def sees_the_whole_prefix_despite_top_k(plan, part, call):
    part.indices = None


@in_the_shared_part(Clause.DEQUANTISE, "head-scales-usual")
def scales_the_prefix_by_the_first_head(plan, part, call):
    layer = call.layer
    if layer.spec.scale_kind == "head":
        part.layer = type(layer)(layer.spec, layer.key, layer.value, layer.k_scale, layer.v_scale[[0, 0]])


@in_the_shared_part(Clause.ROTATE, "rotate-usual", rotate=True)
def turns_the_query_twice(plan, part, call):
    part.q = plan.spec.rotated(call.q).to(call.q.dtype)


@in_the_shared_part(Clause.SINKS, "softcap-sinks")
def does_not_cap_the_prefix_beside_sinks(plan, part, call):
    return {"softcap": None} if plan.attention.sinks else {}


@fault(Clause.KEY_RANGES, "prefix/key_ranges-usual", "attend")
def cascade_sees_the_whole_prefix_despite_ranges(self, attend, call):
    ranges = self.step.key_ranges
    if ranges is not None and prefix(self):
        ranges = ranges * torch.tensor([0, 1])
    changed_step(self, attend, call, key_ranges=ranges)


@fault(Clause.CAUSAL, "prefix/non_causal-usual", "attend")
def cascade_is_always_causal(self, attend, call):
    causal = self.attention.causal or bool(prefix(self))
    attend_with(self, attend, call, attention=dataclasses.replace(self.attention, causal=causal))


@fault(Clause.SCORES, "prefix/scores-usual", "attend")
def cascade_scores_the_prefix_for_the_first_sequence(self, attend, call):
    before = None if call.scores is None else call.scores.clone()
    attend(call)
    if before is not None and (end := prefix(self) * self.spec.block_size):
        call.scores[1:, :, :end] = before[1:, :, :end]


@fault(Clause.LSE, "prefix/lse-usual", "attend")
def cascade_gives_the_lse_in_base_two(self, attend, call):
    attend(call)
    if call.lse is not None and prefix(self):
        call.lse /= math.log(2)


@fault(Clause.RANGE, "prefix/sharp-usual", "attend")
def cascade_merges_without_the_maximum(self, attend, call):
    lse = call.lse = torch.empty(call.q.shape[:2]) if call.lse is None else call.lse
    attend(call)
    if prefix(self):
        call.out[lse.exp().isinf()] = math.nan


@fault(Clause.ATTENTION, "prefix/isolation-*", "attend")
def cascade_shares_a_maximum_among_sequences(self, attend, call):
    attend(call)
    if prefix(self) and call.q.isnan().any():
        call.out.fill_(math.nan)


@fault(Clause.INVARIANCE, "prefix/invariance", "attend", batch_invariant=True)
def cascade_rounds_otherwise(self, attend, call):
    blocks = prefix(self)
    in_two_parts(self, attend, call, blocks * self.spec.block_size) if blocks else attend(call)


# Finding the prefix.


def taken_as_shared(clause, cases):
    """Registers `function(tables)`, which stands for `common`."""

    def register(function):
        def attend(self, attend, call):
            with_ids(self, attend, call, self.step.block_tables[0, :, : prefix(self, agree=function)])

        attend.__name__ = f"cascade_{function.__name__}"
        fault(clause, f"prefix/{cases}", "attend")(attend)

    return register


@taken_as_shared(Clause.ATTENTION, "only-the-ends-*")
def compares_the_first_and_the_last_block(tables):
    return tables.shape[2] if common(tables[..., [0, -1]]) == 2 else common(tables)


@taken_as_shared(Clause.ATTENTION, "one-block-differs-in-one")
def compares_every_other_block(tables):
    return min(tables.shape[2], 2 * common(tables[..., ::2]))


@taken_as_shared(Clause.ATTENTION, "one-block-differs-in-one")
def compares_128_sequences(tables):
    return common(tables[:128])


@taken_as_shared(Clause.ATTENTION, "one-block-differs-in-the-last")
def leaves_the_last_sequence_out(tables):
    return common(tables[:-1])


@taken_as_shared(Clause.ATTENTION, "the-first-block-differs-*")
def trusts_the_last_block_to_name_its_prefix(tables):
    return tables.shape[2] * common(tables[..., -1:])


@taken_as_shared(Clause.ALIBI, "alibi-swapped-blocks")
def compares_sums_of_ids(tables):
    return tables.shape[2] * common(tables.sum(2, keepdim=True))


@taken_as_shared(Clause.PER_HEAD, "per_head-large")
def compares_the_first_heads_list(tables):
    return common(tables[:, :1])


@fault(Clause.ATTENTION, "prefix/queries-in-shared-blocks", "attend")
def cascade_lets_queries_see_all_shared_blocks(self, attend, call):
    step, size = self.step, self.spec.block_size
    end = min(common(step.block_tables), int(step.kv_lens.min()) // size) * size if len(step.q_lens) >= 64 else 0
    if end < 1024 or call.scores is not None:
        return attend(call)
    return in_two_parts(self, attend, call, end, lambda *_: {"causal": False, "window": None, "chunk": None})


@fault(Clause.ATTENTION, "prefix/two-groups", "attend")
def cascade_takes_groups_to_lie_side_by_side(self, attend, call):
    tables = self.step.block_tables[..., : 1024 // self.spec.block_size]
    if len(tables) < 64 or self.step.kv_lens.min() < 1024:
        return attend(call)
    _, groups, sizes = tables.unique(dim=0, return_inverse=True, return_counts=True)
    firsts = torch.stack([(groups == group).nonzero()[0, 0] for group in range(len(sizes))])
    for first in firsts[sizes >= 64].tolist():
        tables = tables.index_put((torch.arange(first, first + sizes[groups[first]]),), tables[first])
    return with_ids(self, attend, call, tables)


# What is remembered.


def remembered(cases, key, clause=Clause.PLAN_UPDATE, owner=lambda plan: plan):
    """A backend that looks for the prefix again only when `key(plan)` changes."""

    def attend(self, attend, call):
        known, now = vars(owner(self)), key(self)
        if "ids" not in known or known["key"] != now:
            known.update(key=now, ids=self.step.block_tables[0, :, : prefix(self)].clone())
        with_ids(self, attend, call, known["ids"])

    attend.__name__ = f"cascade_remembered_by_{key.__name__}"
    fault(clause, f"prefix/{cases}", "attend")(attend)


def shape(plan):
    return plan.step.block_tables.shape


def length(plan):
    return shape(plan), prefix(plan)


def first_table(plan):
    return shape(plan), plan.step.block_tables[0, :, : 1024 // plan.spec.block_size].tolist()


def ends(plan):
    blocks = prefix(plan)
    return shape(plan), blocks, plan.step.block_tables[0, :, [0, blocks - 1]].tolist() if blocks else None


def lengths_across_plans(plan):
    return shape(plan), plan.step.kv_lens.tolist()


remembered("update-16-bit", shape)
remembered("update-drafts", length)
remembered("update-ragged", first_table)
remembered("update-capacity", ends)
remembered("new-plans", lengths_across_plans, Clause.PLAN_REUSE, lambda plan: plan.backend)


@fault(Clause.PLAN_REUSE, "prefix/again-plain", "attend")
def cascade_keeps_the_prefixs_keys(self, attend, call):
    layer = call.layer
    if blocks := prefix(self):
        ids = self.step.block_tables[0, :, :blocks].flatten().long()
        kept = vars(self).setdefault("kept", {}).setdefault((layer, *ids.tolist()), layer.key[ids])
        key = layer.key.clone()
        key[ids] = kept
        call.layer = type(layer)(layer.spec, key, layer.value, layer.k_scale, layer.v_scale)
    attend(call)


def first_operand(name):
    """A backend that packs an operand for its shared prefix in a step's first run, and keeps that for the others."""

    def attend(self, attend, call):
        if (given := getattr(call, name)) is not None and prefix(self):
            if vars(self).get("packed_for") is not self.step:
                self.packed_for, self.packed = self.step, given.clone()
            setattr(call, name, self.packed)
        attend(call)

    attend.__name__ = f"cascade_keeps_the_first_layers_{name}"
    return attend


for name, option in (("alibi_slopes", "alibi"), ("mask", "mask"), ("indices", "top_k")):
    fault(Clause.PLAN_REUSE, f"prefix/operands-{option}-usual", "attend")(first_operand(name))


@fault(Clause.PLAN_UPDATE, "prefix/operands-key_ranges-usual", "attend")
def cascade_keeps_the_first_steps_ranges(self, attend, call):
    ranges = self.step.key_ranges
    changed_step(self, attend, call, key_ranges=vars(self).setdefault("ranges", ranges) if prefix(self) else ranges)


@fault(Clause.PLAN_UPDATE, "prefix/update-from-half", "attend")
def cascade_has_scratch_for_its_first_batch(self, attend, call):
    attend(call)
    if prefix(self):
        call.out[vars(self).setdefault("rows", len(call.q)) :] = 0


# Sizes and ranges.


@fault(Clause.OFFSETS, "prefix/high-block-ids", "attend")
def cascade_lists_the_prefix_in_16_bits(self, attend, call):
    with_ids(self, attend, call, self.step.block_tables[0, :, : prefix(self)] % 2**16)


@in_the_shared_part(Clause.ATTENTION, "past-float16")
def packs_the_queries_in_float16(plan, part, call):
    part.q = call.q.half().to(call.q.dtype)


@in_the_shared_part(Clause.ATTENTION, "group-7-*")
def takes_the_width_for_a_power_of_two(plan, part, call):
    part.q = call.q * (torch.arange(plan.spec.head_dim) < 2 ** int(math.log2(plan.spec.head_dim)))


@in_the_shared_part(Clause.ALIBI, "alibi-far")
def takes_slopes_to_be_positive(plan, part, call):
    part.alibi_slopes = None if call.alibi_slopes is None else call.alibi_slopes.abs()
