"""More faults for `FAULTS`: in what is remembered between calls, and in what is refused."""

import contextlib
import dataclasses

import torch

import hal
from hal_conformance._clauses import Clause
from tests.conformance.broken import changed_step, fault


@fault(Clause.PLAN_COPY, "plan/owns-*", "update")
def table_not_copied(self, update, meta):
    update(meta)
    if meta.block_tables.ndim == 2 and meta.block_tables.dtype is torch.int32:
        self.step = dataclasses.replace(self.step, block_tables=meta.block_tables[:, None])


@fault(Clause.PLAN_REUSE, "plan/runs-again-*", "attend")
def first_layer_remembered(self, attend, call):
    call.layer = vars(self).setdefault("layer", call.layer)
    attend(call)


@fault(Clause.PLAN_REUSE, "plan/runs-again-*", "run")
def output_buffer_reused(self, run, q, layer, **options):
    if "out" not in options:
        options["out"] = vars(self).setdefault("out", q.new_empty(*q.shape[:2], self.spec.value_dim))
    return run(q, layer, **options)


@fault(Clause.PLAN_UPDATE, "plan/update-*", "attend")
def update_keeps_the_first_longest(self, attend, call):
    longest = vars(self).setdefault("longest", self.step.max_kv_len)
    changed_step(self, attend, call, kv_lens=self.step.kv_lens.clamp(max=longest))


@fault(Clause.PLAN_ADVANCE, "plan/advances-*", "advance")
def advance_leaves_out_the_new_key(self, advance):
    step, moved = self.step, advance()
    if moved:
        self.step = dataclasses.replace(self.step, kv_lens=step.kv_lens)
    return moved


@fault(Clause.RUN_WRITES, "plan/writes-*", "run")
def written_before_the_checks(self, run, q, layer, write=None, **options):
    if write is not None:
        self.backend.write(layer, *write)
    return run(q, layer, **options)


@fault(Clause.INPUTS, "probe/*", "attend")
def queries_scaled_in_place(self, attend, call):
    attend(call)
    call.q *= 0.5


@fault(Clause.INPUTS, "write/int4-*", "store")
def quantised_in_place(self, store, layer, key, value, slots):
    store(layer, key, value, slots)
    if layer.spec.dtype == "int4":
        key.round_()


@fault(Clause.FORMS, "write/*-rows", "store")
def rows_taken_as_contiguous(self, store, layer, key, value, slots):
    store(layer, key.as_strided(key.shape, torch.empty(key.shape).stride()), value, slots)


@fault(Clause.REASONS, "refusals/*", "unsupported")
def first_reason_only(self, unsupported, *specs):
    return unsupported(*specs)[:1]


@fault(Clause.REFUSAL, "refusals/*", "plan", softcap=False)
def refused_option_dropped(self, plan, spec, attention, meta, **options):
    return plan(spec, dataclasses.replace(attention, softcap=None), meta, **options)


@fault(Clause.SERVES, "*", "unsupported")
def serves_nothing(self, unsupported, *specs):
    return [*unsupported(*specs), "Not today."]


@fault(Clause.SERVES, "*", "unsupported")
def serves_no_attention(self, unsupported, spec, attention=None):
    return unsupported(spec, attention) + ["No attention."] * (attention is not None)


@fault(Clause.BAD_TENSOR, "bad/*", "write")
def rows_cast_silently(self, write, layer, key, value, slots, **options):
    if layer.spec.verbatim and value is not None:
        key, value = key.to(layer.key.dtype), value.to(layer.key.dtype)
    write(layer, key, value, slots, **options)


@fault(Clause.BAD_INDEX, "bad/*", "check_slots")
def any_negative_slot_is_padding(self, check, layer, slots):
    return check(layer, slots.clamp(min=-1))


@fault(Clause.NO_HARM, "bad/*", "write")
def refused_write_half_done(self, write, layer, key, value, slots, **options):
    try:
        write(layer, key, value, slots, **options)
    except hal.HalError:
        with contextlib.suppress(hal.HalError, TypeError):
            write(layer, key[:1], value[:1], slots[:1])
        raise
