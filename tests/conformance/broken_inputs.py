"""More faults for `FAULTS`: in the forms in which engines hold their inputs."""

import dataclasses

import torch

import hal
from hal_conformance._clauses import Clause
from tests.conformance.broken import fault


@fault(Clause.RAGGED, "attend/ragged-*", "update")
def ragged_list_taken_to_start_at_its_first_key(self, update, meta):
    update(meta)
    if meta.ragged_tables is not None:
        vars(self.step)["table_starts"] = meta.ragged_tables.offsets[:-1].long().view_as(self.step.table_starts)
        vars(self.step)["block_ids"] = torch.nn.functional.pad(self.step.block_ids, (0, self.step.max_kv_len))


@fault(Clause.LENGTHS, "attend/bounded-*", "update")
def bound_taken_for_the_length(self, update, meta):
    update(meta)
    if meta.max_kv_len is not None:
        room = self.step.block_tables.shape[2] * self.spec.block_size
        bounds = meta.max_kv_len.clamp(max=room).int().view(-1, 1).expand_as(self.step.kv_lens)
        self.step = dataclasses.replace(self.step, kv_lens=bounds)


@fault(Clause.PADDED, "write/padded-rows-*", "write")
def padding_rows_written(self, write, layer, key, value, slots, tokens=None):
    write(layer, key, value, slots, tokens=tokens and min(len(key), len(slots)))


@fault(Clause.PADDED, "attend/padded-rows-*", "run")
def padding_rows_left_unwritten(self, run, q, layer, **options):
    result = run(q, layer, **options)
    (result[0] if isinstance(result, tuple) else result)[self.step.tokens :].data.fill_(1)
    return result


@fault(Clause.MLA, "write/latent-in-parts-*", "write")
def rotary_part_stored_first(self, write, layer, key, *rest, **options):
    if isinstance(key, tuple):
        key = torch.cat([part.reshape(len(part), 1, -1) for part in reversed(key)], 2)
    write(layer, key, *rest, **options)


@fault(Clause.DEQUANTISE, "attend/*-head-*", "attend")
def first_heads_scale_for_all(self, attend, call):
    layer = call.layer
    if layer.spec.scale_kind == "head":
        call.layer = dataclasses.replace(layer, k_scale=layer.k_scale[:1].repeat(layer.spec.num_kv_heads))
    attend(call)


@fault(Clause.WRAP, "wrap/one-buffer-*", "wrap")
def bytes_converted_to_fp8(self, wrap, spec, key, *value, **scales):
    return wrap(spec, key.to(spec.storage_dtype) if key.dtype is torch.uint8 else key, *value, **scales)


@fault(Clause.UNCACHED, "uncached/*", "plan_uncached")
def contiguous_cache_read_to_its_end(self, plan_uncached, spec, attention, meta, length=None):
    if length:
        meta = hal.ForwardMeta.contiguous([length] * len(meta.q_lens), meta.q_lens, key_ranges=meta.key_ranges)
    return plan_uncached(spec, attention, meta, length=length)


@fault(Clause.RANGE, "probe/rounded-logits-*", "_weights")
def multiply_fused_into_the_exponent(self, weights, call, dots, *rest):
    """The maximum is of rounded logits, and the exponent of exact ones. The weights then go to q's dtype."""
    found, lse = weights(call, dots, *rest)
    scale = torch.tensor(self.scale / self._early_scale * 1.4426950408889634)
    error = dots.double() * scale.double() - (dots * scale).double()
    return found.where(error.exp2().to(call.q.dtype).isfinite() | (found == 0), torch.nan), lse
