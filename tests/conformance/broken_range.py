"""More faults for `FAULTS`: those that only rare numbers, widths or lengths reveal."""

import torch

import hal
from hal_conformance._clauses import Clause
from tests.conformance.broken import fault


@fault(Clause.ATTENTION, "probe/*", "attend")
def bfloat16_through_float16(self, attend, call):
    attend(call)
    if call.out.dtype == torch.bfloat16:
        call.out.masked_fill_(call.out.half().isinf(), torch.inf)


@fault(Clause.SOFTCAP, "probe/*", "_weights")
def tanh_overflows(self, weights, call, dots, *args):
    if self.attention.softcap:
        dots = dots.where(
            (2 * dots * self.scale / self._early_scale / self.attention.softcap).exp().isfinite(), torch.nan
        )
    return weights(call, dots, *args)


@fault(Clause.RANGE, "probe/*", "attend")
def huge_stand_in_for_minus_infinity(self, attend, call):
    if call.sinks is None and self.step.kv_lens.min() > 0:
        call.sinks = torch.full(call.q.shape[1:2], -1e30)
    attend(call)


@fault(Clause.EMPTY, "attend/per_head-*", "attend")
def empty_head_beside_a_full_one(self, attend, call):
    attend(call)
    lengths = self.step.kv_lens
    if ((lengths.amin(1) == 0) & (lengths.amax(1) > 0) & (self.step.q_lens > 0)).any():
        call.out.fill_(torch.nan)


@fault(Clause.ATTENTION, "attend/value_head_dim-*", "attend")
def tail_of_a_narrow_value_dropped(self, attend, call):
    attend(call)
    if self.spec.value_head_dim:
        call.out[..., self.spec.value_dim // 32 * 32 :] = 0


@fault(Clause.WRITE_TWICE, "write/twice-*", "store")
def scale_of_one_write_with_numbers_of_the_other(self, store, layer, key, value, slots):
    store(layer, key, value, slots)
    if layer.spec.scale_kind == "token":
        scales = layer.k_scale.clone()
        store(layer, *(None if x is None else x.flip(0) for x in (key, value, slots)))
        layer.k_scale.data.copy_(scales)


@fault(Clause.PLAN_REUSE, "plan/scales-*", "attend")
def layer_scale_read_once(self, attend, call):
    layer = call.layer
    if layer.spec.scale_kind == "layer":
        first = vars(self).setdefault("scales", {}).setdefault(layer, layer.k_scale.clone())
        call.layer = hal.LayerCache(layer.spec, layer.key, layer.value, first, layer.v_scale)
    attend(call)
