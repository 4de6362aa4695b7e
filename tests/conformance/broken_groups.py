"""Faults in nvfp4, mxfp4 and fp8_ds_mla."""

import dataclasses

import torch

import hal
from hal_conformance._clauses import Clause
from tests.conformance.broken import fault

FOUR_BITS, DS_MLA = Clause.FOUR_BIT_FLOATS, Clause.DS_MLA
E2M1 = hal.Format.named("nvfp4").parts[0].numbers


def with_part(layer, **changes):
    """The same tensors, in formats whose first part has been changed."""
    spec = dataclasses.replace(layer.spec)
    vars(spec)["formats"] = {
        side: dataclasses.replace(each, parts=(dataclasses.replace(each.parts[0], **changes), *each.parts[1:]))
        for side, each in layer.spec.formats.items()
    }
    return dataclasses.replace(layer, spec=spec)


def with_bytes(layer, columns, change, side="key"):
    """A copy of the layer in which some bytes of every key or value have been changed."""
    rows = getattr(layer, side).clone(memory_format=torch.contiguous_format)
    rows[..., columns] = change(rows[..., columns])
    return dataclasses.replace(layer, **{side: rows})


def packing(change):
    return dataclasses.replace(E2M1, pack=lambda numbers: E2M1.pack(change(numbers)))


@fault(FOUR_BITS, "write/nvfp4", "store")
def even_element_in_the_high_nibble(self, store, layer, *rows):
    store(with_part(layer, numbers=packing(lambda x: x.unflatten(1, (-1, 2)).flip(2).flatten(1))), *rows)


@fault(FOUR_BITS, "attend/mxfp4-decode", "attend")
def nibbles_read_in_the_other_order(self, attend, call):
    call.layer = with_bytes(call.layer, slice(self.spec.head_dim // 2), lambda x: x << 4 | x >> 4)
    attend(call)


@fault(FOUR_BITS, "attend/nvfp4-decode", "attend")
def one_scale_for_two_groups(self, attend, call):
    scales = slice(self.spec.head_dim // 2, None)
    call.layer = with_bytes(call.layer, scales, lambda x: x[..., ::2].repeat_interleave(2, -1))
    attend(call)


@fault(FOUR_BITS, "read/mxfp4*", "load")
def scales_in_reverse(self, load, layer, *rest):
    load(with_bytes(layer, slice(layer.spec.head_dim // 2, None), lambda x: x.flip(-1)), *rest)


@fault(Clause.ROUND, "write/mxfp4", "store")
def e2m1_rounded_towards_zero(self, store, layer, *rows):
    store(with_part(layer, numbers=packing(lambda x: (2 * x).trunc() / 2)), *rows)


@fault(FOUR_BITS, "write/mxfp4-extremes", "store")
def ties_away_from_zero(self, store, layer, *rows):
    store(with_part(layer, numbers=packing(lambda x: x * (1 + 2.0**-22))), *rows)


@fault(Clause.SATURATE, "write/mxfp4*", "store")
def e2m1_wraps_round(self, store, layer, *rows):
    store(with_part(layer, numbers=dataclasses.replace(E2M1, largest=8.0)), *rows)


@fault(FOUR_BITS, "write/mxfp4", "store")
def e8m0_scale_rounded_up(self, store, layer, *rows):
    store(with_part(layer, fit=lambda largest: (largest / 6).log2().ceil().exp2()), *rows)


@fault(FOUR_BITS, "write/nvfp4-extremes", "store")
def small_groups_lose_their_scale(self, store, layer, *rows):
    store(with_part(layer, fit=lambda largest: largest / 6), *rows)


@fault(FOUR_BITS, "attend/nvfp4-every-code", "attend")
def subnormal_scales_read_as_zero(self, attend, call):
    call.layer = with_bytes(call.layer, slice(self.spec.head_dim // 2, None), lambda x: x * (x > 7), "value")
    attend(call)


@fault(FOUR_BITS, "write/*fp4-nan", "store")
def nan_becomes_zero(self, store, layer, key, value, slots):
    store(layer, key.nan_to_num(), value, slots)


@fault(FOUR_BITS, "write/nvfp4", "store")
def write_ignores_the_layers_scale(self, store, layer, *rows):
    store(dataclasses.replace(layer, k_scale=torch.ones(())), *rows)


@fault(FOUR_BITS, "attend/nvfp4-decode", "attend")
def attention_ignores_the_layers_scale(self, attend, call):
    call.layer = dataclasses.replace(call.layer, v_scale=torch.ones(()))
    attend(call)


@fault(FOUR_BITS, "attend/mxfp4-far-scales-*", "attend")
def scales_held_in_float16(self, attend, call):
    call.layer = with_bytes(call.layer, slice(self.spec.head_dim // 2, None), lambda x: x.clamp(max=127 + 15))
    attend(call)


@fault(Clause.ROTATED_NVFP4, "write/nvfp4-rotated", "store", rotate=True)
def only_one_scale_is_tried(self, store, layer, *rows):
    store(with_part(layer, refit=None), *rows)


@fault(DS_MLA, "write/fp8_ds_mla", "store")
def scale_is_no_power_of_two(self, store, layer, *rows):
    store(with_part(layer, fit=lambda largest: largest / 448), *rows)


@fault(DS_MLA, "attend/fp8_ds_mla-decode", "attend")
def only_the_scales_exponent_is_read(self, attend, call):
    call.layer = with_bytes(call.layer, slice(512, 528), lambda x: (x.view(torch.int32) >> 23 << 23).view(torch.uint8))
    attend(call)


@fault(DS_MLA, "attend/fp8_ds_mla-decode", "attend")
def rotary_part_is_left_out(self, attend, call):
    call.layer = with_bytes(call.layer, slice(528, None), torch.zeros_like)
    attend(call)


@fault(Clause.ROUND, "write/fp8_ds_mla*", "store")
def rotary_part_is_truncated(self, store, layer, key, value, slots):
    rope = (key[..., 512:].float().view(torch.int32) >> 16 << 16).view(torch.float32)
    store(layer, torch.cat([key[..., :512].float(), rope], -1), value, slots)


@fault(DS_MLA, "read/fp8_ds_mla", "load")
def scales_after_the_rotary_part(self, load, layer, *rest):
    load(with_bytes(layer, slice(512, None), lambda x: x.roll(16, -1)), *rest)
