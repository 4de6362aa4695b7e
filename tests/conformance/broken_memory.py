"""More faults for `FAULTS`: something is kept from an earlier call, or one sequence's NaN reaches another."""

import dataclasses
import weakref

import torch

from hal_conformance._clauses import Clause
from tests.conformance.broken import fault


def kept(owner, key, value):
    """What `owner` was first given under this key."""
    return vars(owner).setdefault("kept", {}).setdefault(key, value)


def identity(tensor):
    """What a careful cache goes by. It holds the tensor too, so that its address is never another's."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version


def kept_copy(owner, tensor):
    return None if tensor is None else kept(owner, identity(tensor), (tensor, tensor.clone()))[1]


def shortcut(cases):
    """Registers `function(plan, old, new)`, which gives the fields that a step wrongly takes over from the last."""

    def register(function):
        def update(self, update, meta):
            old = getattr(self, "step", None)
            update(meta)
            new = self.step
            if old is not None and old.block_tables.shape == new.block_tables.shape and new.tokens == old.tokens:
                self.step = dataclasses.replace(new, **function(self, old, new) or {})

        update.__name__ = function.__name__
        fault(Clause.PLAN_UPDATE, cases, "update")(update)

    return register


def all_go_on(old, new):
    return torch.equal(new.kv_lens, old.kv_lens + new.q_lens[:, None]) and torch.equal(old.q_lens, new.q_lens)


def old_full_blocks(plan, old, new):
    full = torch.arange(new.block_tables.shape[2]) < (old.kv_lens // plan.spec.block_size)[..., None]
    return {"block_tables": old.block_tables.where(full, new.block_tables)}


@shortcut("steps/beams")
def decode_uploads_only_the_last_column(plan, old, new):
    return all_go_on(old, new) and new.q_lens.max() == 1 and old_full_blocks(plan, old, new)


@shortcut("steps/drafts*")
def drafts_under_a_capacity_keep_their_tables(plan, old, new):
    return plan.capacity and all_go_on(old, new) and new.q_lens.min() > 1 and old_full_blocks(plan, old, new)


@shortcut("steps/decode")
def tables_compared_by_their_sum(plan, old, new):
    same = torch.equal(old.block_tables.sum(2), new.block_tables.sum(2))
    return same and {"block_tables": old.block_tables}


@shortcut("steps/decode")
def tables_compared_by_their_ends(plan, old, new):
    last = ((new.kv_lens.long() - 1) // plan.spec.block_size).clamp(min=0)[..., None]
    ends = (tables.gather(2, torch.cat([0 * last, last], 2)) for tables in (old.block_tables, new.block_tables))
    return torch.equal(old.kv_lens, new.kv_lens) and torch.equal(*ends) and {"block_tables": old.block_tables}


@shortcut("steps/decode")
def lengths_compared_by_their_sum(plan, old, new):
    return old.kv_lens.sum() == new.kv_lens.sum() and {"kv_lens": old.kv_lens}


@shortcut("steps/mixed")
def queries_compared_by_their_sum(plan, old, new):
    return torch.equal(old.kv_lens, new.kv_lens) and {"q_lens": old.q_lens}


@shortcut("steps/per_head")
def heads_compared_by_the_longest(plan, old, new):
    return torch.equal(old.kv_lens.amax(1), new.kv_lens.amax(1)) and {"kv_lens": old.kv_lens}


@shortcut("steps/key_ranges")
def ranges_go_with_the_lengths(plan, old, new):
    return torch.equal(old.kv_lens, new.kv_lens) and {"key_ranges": old.key_ranges}


@shortcut("steps/long-contexts")
def long_tables_keep_their_start(plan, old, new):
    return new.max_kv_len > 4096 and all_go_on(old, new) and old_full_blocks(plan, old, new)


@fault(Clause.PLAN_UPDATE, "steps/decode", "update")
def the_last_sequence_taken_to_be_the_one_that_left(self, update, meta):
    old = getattr(self, "step", None)
    update(meta)
    if old is not None and len(self.step.q_lens) == len(old.q_lens) - 1 and self.step.max_kv_len == old.max_kv_len:
        self.step = dataclasses.replace(self.step, block_tables=old.block_tables[:-1])


@fault(Clause.PLAN_UPDATE, "steps/same-meta", "update")
def same_meta_taken_as_the_same_step(self, update, meta):
    if getattr(self, "meta", None) is not meta:
        update(meta)
    self.meta = meta


@fault(Clause.PLAN_REUSE, "again/options-*", "plan")
def plans_shared_across_softcaps(self, plan, spec, attention, meta, **options):
    made = plan(spec, attention, meta, **options)
    return kept(self, (meta, spec, dataclasses.replace(attention, softcap=None), *options.values()), made)


@fault(Clause.PLAN_REUSE, "again/caches-*", "plan")
def default_scale_kept_with_the_tables(self, plan, spec, attention, meta, **options):
    made = plan(spec, attention, meta, **options)
    made.scale = kept(self, (attention, str(meta.block_tables.tolist()), str(meta.kv_lens.tolist())), made.scale)
    return made


def operand_kept(name, cases):
    def attend(self, attend, call):
        operand = getattr(call, name)
        if operand is not None and not operand.is_inference():
            setattr(call, name, kept_copy(self, operand))
        attend(call)

    attend.__name__ = f"{name}_kept_by_address"
    fault(Clause.PLAN_REUSE, cases, "attend")(attend)


operand_kept("q", "again/run-bfloat16-*")
operand_kept("mask", "again/run-mask-*")


@fault(Clause.PLAN_REUSE, "again/run-sinks-*", "run")
def sinks_kept_by_address(self, run, q, layer, sinks=None, **options):
    return run(q, layer, sinks=kept_copy(self, sinks), **options)


@fault(Clause.PLAN_REUSE, "again/run-top_k-*", "run")
def indices_kept_by_address(self, run, q, layer, indices=None, **options):
    return run(q, layer, indices=kept_copy(self, indices), **options)


def field_kept(name, kind, cases):
    def attend(self, attend, call):
        layer = call.layer
        if layer.spec.scale_kind == kind and getattr(layer, name) is not None:
            call.layer = dataclasses.replace(layer, **{name: kept(self, layer, getattr(layer, name).clone())})
        attend(call)

    attend.__name__ = f"{name}_copied_once_under_{kind}_scales"
    fault(Clause.PLAN_REUSE, cases, "attend")(attend)


field_kept("v_scale", "layer", "plan/scales-*")
field_kept("v_scale", "head", "again/run-head-scales-*")
field_kept("k_scale", "token", "again/run-token-scales-*")
field_kept("value", None, "again/run-float16-*")


@fault(Clause.PLAN_REUSE, "again/run-*32-*", "attend")
def strides_of_the_first_layer(self, attend, call):
    layer = call.layer
    if kept(self, "layout", layer.spec.layout) != layer.spec.layout and not layer.spec.per_head:
        call.q = call.q.roll(1, 2)
    attend(call)


@fault(Clause.PLAN_REUSE, "again/query-dtypes-*", "attend")
def dtype_of_the_first_queries(self, attend, call):
    first = kept(self, "dtype", call.q.dtype)
    call.q = call.q.view(first) if first.itemsize == call.q.dtype.itemsize else call.q.to(torch.bfloat16)
    attend(call)


@fault(Clause.WRITE, "again/write-*", "store")
def slots_kept_by_address(self, store, layer, key, value, slots):
    store(layer, key, value, slots if slots.is_inference() else kept_copy(self, slots))


@fault(Clause.WRITE, "again/write-layer-scales", "store")
def write_keeps_its_scale(self, store, layer, key, value, slots):
    if layer.spec.scale_kind == "layer":
        layer = dataclasses.replace(layer, k_scale=kept(self, layer, layer.k_scale.clone()))
    store(layer, key, value, slots)


@fault(Clause.READ, "again/read-layer-scales", "load")
def read_keeps_its_scale(self, load, layer, slots, key, value):
    if layer.spec.scale_kind == "layer":
        layer = dataclasses.replace(layer, k_scale=kept(self, layer, layer.k_scale.clone()))
    load(layer, slots, key, value)


@fault(Clause.BAD_INDEX, "again/checks-*", "check_slots")
def slots_checked_once(self, check, layer, slots):
    if getattr(self, "checked", None) is not slots:
        check(layer, slots)
    self.checked = slots
    return slots.clamp(max=layer.num_blocks * layer.spec.block_size - 1)


@fault(Clause.WRAP, "again/wrap-*", "wrap")
def layer_kept_by_address(self, wrap, spec, key, value=None, **scales):
    layer = wrap(spec, key, value, **scales)
    return kept(self, (spec, key.data_ptr()), layer) if spec.scale_kind == "layer" and scales else layer


@fault(Clause.ALLOCATE, "again/new-layers-*", "allocate")
def freed_memory_not_zeroed(self, allocate, spec, blocks, **scales):
    layer = allocate(spec, blocks, **scales)
    last, self.last = getattr(self, "last", None), (spec, weakref.ref(layer), layer.key)
    if last and last[0] == spec and last[1]() is None and last[2].shape == layer.key.shape:
        layer.key.data.copy_(last[2])
    return layer


# Isolation.


@fault(Clause.ATTENTION, "isolation/*", "attend")
def accumulator_cleared_by_a_product(self, attend, call):
    attend(call)
    spoilt = ~call.out.isfinite()
    call.out.masked_fill_((spoilt.cumsum(0) > 0) & ~spoilt, torch.nan)


@fault(Clause.ATTENTION, "isolation/*-split", "attend")
def split_merges_share_a_maximum(self, attend, call):
    attend(call)
    if self.step.max_kv_len > 1024:
        call.out += 0 * call.out[-1]


@fault(Clause.ATTENTION, "isolation/mixed", "attend")
def infinite_query_reaches_the_sequence_before(self, attend, call):
    attend(call)
    call.out[:-1].masked_fill_((call.q[1:] == -torch.inf).any(2, keepdim=True), torch.nan)


@fault(Clause.ATTENTION, "isolation/lse-*", "attend")
def nan_reaches_the_next_lse(self, attend, call):
    attend(call)
    if call.lse is not None:
        call.lse[1:].masked_fill_(call.lse[:-1].isnan(), torch.nan)


@fault(Clause.PLAN_REUSE, "isolation/bfloat16-*", "attend")
def nan_stays_in_the_workspace(self, attend, call):
    attend(call)
    if getattr(self, "spoilt", False) and call.out.isfinite().all():
        call.out.fill_(torch.nan)
    self.spoilt = not call.out.isfinite().all()


@fault(Clause.TOKEN_SCALES, "isolation/rows-*", "store")
def nan_reaches_the_next_scale(self, store, layer, key, value, slots):
    if layer.spec.scale_kind == "token":
        real = (slots >= 0).reshape(len(slots), -1, 1)
        key = key + 0 * key.where(real, 0).roll(1, 0)
    store(layer, key, value, slots)
