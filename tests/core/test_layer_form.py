"""A layer's form skips most checks for like tensors, and lets none slip past them."""

import numpy as np
import pytest
import torch

import hal

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float32")
ROW = torch.ones(1, 2, 8)


def test_each_layer_is_over_its_own_tensors(backend):
    caches = torch.zeros(2, 2, 3, 4, 2, 8)
    layer = hal.LayerForm(backend.wrap(SPEC, *caches[0])).over(*caches[1])
    backend.write(layer, ROW, 2 * ROW, [5])
    assert caches.sum((2, 3, 4, 5)).tolist() == [[0, 0], [16, 32]]
    layer.key.resize_(1)
    with pytest.raises(hal.HalError, match="resized"):
        backend.write(layer, ROW, ROW, [0])


def test_tensors_that_differ_overlap_or_are_read_only_must_be_wrapped(backend):
    key, value = torch.zeros(3, 2, 4, 2, 8).unbind(1)
    frozen = hal.as_tensor(np.frombuffer(bytes(1536), np.float32)).view(3, 2, 4, 2, 8)[:, 0]
    form = hal.LayerForm(backend.wrap(SPEC, key, value))
    assert form.over(key, value).value is value
    for tensors in ((key, key), (key[:2], value[:2]), (key, value.contiguous()), (frozen, value), (key, frozen)):
        assert form.over(*tensors) is None


def test_a_layer_with_scales_or_overlapping_tensors_has_no_form(backend):
    with pytest.raises(hal.HalError, match="no scales"):
        hal.LayerForm(backend.allocate(hal.CacheSpec(num_kv_heads=2, head_dim=8, dtype="int8"), 1))
    layer = backend.allocate(SPEC, 1)
    with pytest.raises(hal.HalError, match="overlap"):
        hal.LayerForm(hal.LayerCache(layer.spec, layer.key, layer.key, read_only=True))
