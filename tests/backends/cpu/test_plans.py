"""What planning costs, and how a plan stands up to other threads and to a lack of memory."""

import contextlib
import mmap
import resource
import sys
import threading
from pathlib import Path

import pytest
import torch

import hal
from tests.backends.cpu.batches import make_batch

SPEC = hal.CacheSpec(num_kv_heads=2, head_dim=8, dtype="float32")
limits_memory = pytest.mark.skipif(
    "libasan" in Path("/proc/self/maps").read_text(), reason="the sanitiser's allocator aborts when it runs out"
)


@contextlib.contextmanager
def spare_memory(nbytes):
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (mapped + nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_a_plan_names_the_native_kernel(cpu):
    assert cpu.plan(SPEC, hal.AttentionSpec(num_heads=2), hal.ForwardMeta([[0]], [1], [1])).kernel == "native"


@limits_memory
@pytest.mark.parametrize("rule", [{"window": 64}, {"chunk": 64}])
def test_keys_that_are_not_read_cost_nothing(cpu, rule):
    torch.set_num_threads(1)
    batch = make_batch(SPEC, hal.AttentionSpec(num_heads=2, **rule), [64], [1], torch.float32)
    right, seqs = batch.run(cpu)[0], 100
    ids = batch.meta.block_tables[0, :4].repeat(seqs)
    with spare_memory(32 << 20):
        meta = hal.ForwardMeta.ragged(ids, range(0, len(ids) + 1, 4), [2**31 - 128] * seqs, [1] * seqs)
        out = cpu.plan(SPEC, batch.attention, meta).run(batch.q.expand(seqs, -1, -1), batch.layer)
    torch.testing.assert_close(out, right.expand_as(out))


@limits_memory
def test_a_lack_of_native_memory_is_a_hal_error_and_the_plan_goes_on():
    backend, tokens = hal.get_backend("cpu"), 3_000_000  # top_k schedules each token by itself
    batch = make_batch(SPEC, hal.AttentionSpec(num_heads=2, top_k=1), [1], [1], torch.float32)
    plan = backend.plan(SPEC, batch.attention, hal.ForwardMeta(batch.meta.block_tables, [1], [tokens]))
    indices, out = torch.zeros(tokens, 1, dtype=torch.int32), torch.empty(tokens, 2, 8)
    with spare_memory(128 << 20), pytest.raises(hal.HalError, match="cannot allocate their working memory"):
        plan.run(batch.q.expand(tokens, -1, -1), batch.layer, indices=indices, out=out)
    plan.update(batch.meta)
    value = backend.read(batch.layer, batch.slots(0, 0))[1]
    assert torch.equal(plan.run(batch.q, batch.layer, indices=indices[:1]), value)


def test_a_run_beside_updates_is_right_or_refused():
    batch = make_batch(SPEC, hal.AttentionSpec(num_heads=2), [16], [1], torch.float32)
    plan = hal.get_backend("cpu").plan(SPEC, batch.attention, batch.meta)
    right, large = plan.run(batch.q, batch.layer), hal.ForwardMeta([[0]] * 3000, [16] * 3000, [16] * 3000)

    def update():
        for meta in [large, batch.meta] * 100:
            plan.update(meta)

    updater, interval = threading.Thread(target=update), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        updater.start()
        while updater.is_alive():
            with contextlib.suppress(hal.HalError):
                assert torch.equal(plan.run(batch.q, batch.layer), right)
    finally:
        sys.setswitchinterval(interval)
        updater.join()
    assert torch.equal(plan.run(batch.q, batch.layer), right)
