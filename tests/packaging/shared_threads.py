"""Fails unless the cpu kernels start as many threads as torch is told to use, and torch then finds them its own."""

import hal_backends.cpu._native  # noqa: F401  even before torch

# isort: split
import os
import re
from pathlib import Path

import torch

import hal


def threads():
    return set(os.listdir("/proc/self/task"))


torch.set_num_threads(1)
backend = hal.get_backend("cpu")
spec = hal.CacheSpec(num_kv_heads=8, head_dim=64, block_size=16, dtype="float32")
layer, rows = backend.allocate(spec, num_blocks=16), torch.randn(256, 8, 64)
backend.write(layer, rows, rows, slot_mapping=range(256))
batch = hal.ForwardMeta(block_tables=[list(range(16))], kv_lens=[256], q_lens=[256])
alone = backend.plan(spec, hal.AttentionSpec(num_heads=8), batch).run(rows, layer)

for count, more in (3, 2), (4, 1):
    torch.set_num_threads(count)
    before = threads()
    out = backend.plan(spec, hal.AttentionSpec(num_heads=8), batch).run(rows, layer)
    started = threads() - before
    assert len(started) == more, started
    torch.ones(1 << 20).add_(1)
    assert threads() == before | started
    torch.testing.assert_close(out, alone)

runtimes = set(re.findall(r"/\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))
assert len(runtimes) == 1, runtimes
