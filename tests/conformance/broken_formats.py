"""Faults in `value_dtype` and `rotate`."""

import dataclasses

import torch

import hal
from hal_backends.reference import _rows
from hal_conformance._clauses import Clause
from tests.conformance.broken import attend_with, fault

BOTH = {"value_dtype": True, "rotate": True}


def unturned(layer):
    """The same tensors, which the reference then takes as they are."""
    return dataclasses.replace(layer, spec=dataclasses.replace(layer.spec, rotate=False))


@fault(Clause.VALUE_DTYPE, "shape/*", "get_kv_cache_shape", **BOTH)
def values_shaped_as_keys(self, shape, spec, blocks):
    return shape(dataclasses.replace(spec, value_dtype=None), blocks)


@fault(Clause.VALUE_DTYPE, "attend/*-values-*", "attend", **BOTH)
def values_read_in_the_keys_format(self, attend, call):
    layer = call.layer
    if layer.value.dtype.itemsize == layer.key.dtype.itemsize == 2:
        spec = dataclasses.replace(layer.spec, value_dtype=None)
        call.layer = hal.LayerCache(spec, layer.key, layer.value.view(layer.key.dtype))
    attend(call)


@fault(Clause.SATURATE, "write/*-too-large", "store", **BOTH)
def float16_overflows(self, store, layer, key, value, slots):
    store(layer, key, value.half(), slots)


@fault(Clause.ROTATE, "write/rotated-*", "store", **BOTH)
def rotate_is_ignored(self, store, layer, key, value, slots):
    store(unturned(layer), key, value, slots)


@fault(Clause.ROTATE, "write/rotated-head_dim-*", "store", **BOTH)
def only_powers_of_two_are_rotated(self, store, layer, key, value, slots):
    store(layer if layer.spec.head_dim.bit_count() == 1 else unturned(layer), key, value, slots)


@fault(Clause.ROTATE, "write/rotated-*", "store", **BOTH)
def rotated_in_half_precision(self, store, layer, key, value, slots):
    store(unturned(layer), *(layer.spec.rotated(rows).half() for rows in (key, value)), slots)


@fault(Clause.ROTATE, "write/rotated-mla-*", "store", **BOTH)
def latent_mixed_with_the_rest(self, store, layer, key, value, slots):
    store(unturned(layer), dataclasses.replace(layer.spec, latent_dim=None).rotated(key), value, slots)


@fault(Clause.ROTATE, "read/rotated-*", "load", **BOTH)
def read_turns_the_same_way_again(self, load, layer, slots, key, value):
    load(unturned(layer), slots, key, value)
    key.copy_(layer.spec.rotated(key))
    value.copy_(layer.spec.unrotated(value))


@fault(Clause.ROTATE, "attend/rotated-*", "attend", **BOTH)
def output_is_not_turned_back(self, attend, call):
    call.q = self.spec.rotated(call.q)
    attend_with(self, attend, call, spec=dataclasses.replace(self.spec, rotate=False))


@fault(Clause.ROTATED_INT4, "write/rotated-int4-token*", "store", **BOTH)
def only_fifteen_levels(self, store, layer, key, value, slots):
    store(unturned(layer), layer.spec.rotated(key), layer.spec.rotated(value), slots)


@fault(Clause.ROTATED_INT4, "write/rotated-int4-token*", "store", **BOTH)
def scale_is_left_as_the_unit(self, store, layer, key, value, slots):
    store(layer, key, value, slots)
    tokens, heads, where = self._locate(layer, slots)
    rows = layer.spec.rotated(key[tokens, heads])
    rows = rows * layer.k_scale[_rows._index(layer, where, heads)].sign()[:, None]
    unit = torch.maximum(rows.amax(-1) / 7, rows.amin(-1) / -8)
    layer.k_scale[_rows._index(layer, where, heads)] = unit.copysign(layer.k_scale[_rows._index(layer, where, heads)])


@fault(Clause.ROTATED_INT4, "attend/rotated-int4-token*", "attend", **BOTH)
def scales_taken_for_positive(self, attend, call):
    call.layer = dataclasses.replace(call.layer, v_scale=call.layer.v_scale.abs())
    attend(call)
