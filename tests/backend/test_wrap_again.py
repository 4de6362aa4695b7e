"""Tensors of the same form as the last that were wrapped skip most checks, and must not slip past any."""

import numpy as np
import pytest
import torch

import hal

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=4, dtype="float32", layout="NHD")
ROW = torch.ones(1, 2, 8)


def test_each_layer_is_over_its_own_tensors(backend):
    caches = torch.zeros(2, 2, 3, 4, 2, 8)
    first, second = (backend.wrap(SPEC, *cache) for cache in caches)
    backend.write(second, ROW, 2 * ROW, [5])
    assert caches.sum((2, 3, 4, 5)).tolist() == [[0, 0], [16, 32]]
    assert first.compile_handle != second.compile_handle
    second.key.resize_(1)
    with pytest.raises(hal.HalError, match="resized"):
        backend.write(second, ROW, ROW, [0])


def test_interleaved_tensors_that_come_to_overlap_are_refused(backend):
    key, value = torch.zeros(3, 2, 4, 2, 8).unbind(1)
    backend.wrap(SPEC, key, value)
    with pytest.raises(hal.HalError, match="overlap"):
        backend.wrap(SPEC, key, key)
    with pytest.raises(hal.HalError, match="k_scale"):
        backend.wrap(SPEC, key, value, k_scale=2.0)


def test_read_only_memory_is_refused(backend):
    frozen = hal.as_tensor(np.frombuffer(bytes(768), np.float32)).view(3, 4, 2, 8)
    key, value = torch.zeros(2, 3, 4, 2, 8)
    backend.wrap(SPEC, key, value)
    for tensors in ((frozen, value), (key, frozen)):
        with pytest.raises(hal.HalError, match="read-only"):
            backend.wrap(SPEC, *tensors)
