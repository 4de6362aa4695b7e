"""The code between the kernels and the driver, against stand-ins for torch.cuda and CuPy."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import hal
from hal_backends._gpu.buffers import Buffers
from hal_backends._gpu.layouts import CacheShape, Item
from hal_backends._gpu.runtime import Runtime, StreamOrder
from hal_backends._gpu.schedule import Work
from hal_backends.cuda import _nvrtc
from hal_backends.cuda._launches import Launch, Program
from tests.backends.gpu.support import Problem, fresh_emulator


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs, of which the first is current, each with a stream of its own."""
    state = SimpleNamespace(current=0)

    @contextlib.contextmanager
    def device(index):
        before, state.current = state.current, index
        yield
        state.current = before

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current)
    monkeypatch.setattr(Runtime, "_triton_driver", SimpleNamespace(get_current_stream=lambda index: 700 + index))
    return state


def test_triton_launches_with_the_backends_device_current(gpus):
    seen = []
    kernel = {(3,): lambda *args, **options: seen.append((gpus.current, args, options["num_warps"]))}
    Runtime(torch.device("cuda:1")).launch(kernel, (3,), (1, 2), {"num_warps": 8})
    assert (seen, gpus.current) == ([(1, (1, 2), 8)], 0)


def test_cupy_loads_once_for_each_device_and_launches_on_torchs_stream(gpus, monkeypatch):
    cupy, loads, launches = pytest.importorskip("cupy"), [], []

    class Module:
        def load(self, cubin):
            self.device = gpus.current
            loads.append((self.device, cubin[:4], b"hal_write" in cubin))

        def get_function(self, name):
            def function(grid, block, args, stream):
                assert args[0].size == 1, "CuPy passes only an array of one element by value"
                launches.append((name, self.device, gpus.current, stream.ptr, grid, block, args[0].tobytes()))

            return function

    monkeypatch.setattr(cupy.cuda, "Module", Module)
    monkeypatch.setattr(_nvrtc, "_loaded", _nvrtc.functools.cache(_nvrtc._loaded.__wrapped__))
    for index in (1, 0, 1):
        launcher = _nvrtc.CupyLauncher(Runtime(torch.device("cuda", index)), "sm_90")
        launcher.launch(Launch(Program("write"), 5, b"12345678"))
    assert loads == [(1, b"\x7fELF", True), (0, b"\x7fELF", True)]
    assert launches == [("hal_write", i, i, 700 + i, (5,), (128,), b"12345678") for i in (1, 0, 1)]


def test_streams_wait_for_each_other_only_when_they_differ():
    first, second, buffer, runtime = mock.Mock(), mock.Mock(), mock.Mock(), mock.Mock()
    order = StreamOrder(runtime)
    runtime.stream_handle = lambda: id(runtime.stream())
    runtime.stream.return_value = first
    order.before_write(buffer)
    order.after_write()
    order.before_read(buffer)
    assert first.method_calls == [mock.call.record_event()]
    runtime.stream.return_value = second
    order.before_read(buffer)
    order.before_read(buffer)
    second.wait_event.assert_called_once_with(first.record_event())
    buffer.record_stream.assert_called_once_with(second)
    runtime.stream.return_value = first
    order.before_write(buffer)
    first.wait_stream.assert_called_once_with(second)


def test_slots_on_the_host_are_checked_at_once():
    backend = fresh_emulator("rocm")
    layer = backend.allocate(hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float16"), 2)
    backend.device = torch.device("meta")  # so that CPU tensors are not on the device
    assert backend.check_slots(layer, torch.tensor([31, -1])).is_meta
    for slot in (32, -2):
        with pytest.raises(hal.HalError, match=f"holds slot {slot}"):
            backend.check_slots(layer, torch.tensor([0, slot]))
    backend.runtime.capturing = lambda: True
    with pytest.raises(hal.HalError, match="Pass a tensor on the device"):
        backend.check_slots(layer, torch.tensor([0]))


def test_a_tile_too_large_for_the_chip_gives_way_to_a_frugal_one():
    from triton.runtime.errors import OutOfResources

    backend, refused = fresh_emulator("rocm"), []
    launch = backend.runtime.launch

    def picky(kernel, grid, args, options):
        if kernel.__name__ in ("attend", "score") and not args[-1].streamed:
            refused.append(kernel.__name__)
            raise OutOfResources(2, 1, "shared memory")
        launch(kernel, grid, args, options)

    backend.runtime.launch = picky
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=192, dtype="float16")
    case = Problem(backend, spec, hal.AttentionSpec(num_heads=4), [(70, 1), (20, 9)])
    case.check()
    case.check()
    assert refused == ["attend", "attend", "score"]


def test_tables_on_the_device_are_copied_there():
    class OnDevice(torch.Tensor):
        is_cpu = False

        def numpy(self):
            pytest.fail("the tables went through the host")

    none, ids = np.empty(0), torch.arange(6, dtype=torch.int32).as_subclass(OnDevice)
    work = Work(np.arange(len(Item))[None], none, none, none, 0)
    buffers = Buffers(fresh_emulator("rocm").runtime, work.sizes, 0, 8)
    with buffers.uploading(work, SimpleNamespace(block_ids=ids, tokens=1, key_ranges=None)):
        assert buffers.lists.narrow[4:].tolist() == list(range(len(Item)))
        assert buffers.lists.block_ids[:6].tolist() == list(range(6))


def test_a_step_takes_memory_for_its_own_blocks():
    spec, lengths = hal.CacheSpec(num_kv_heads=8, head_dim=128, dtype="bfloat16"), np.array([2**20] + [16] * 1000)
    offsets = np.cumsum([0, *lengths // 16])
    meta = hal.ForwardMeta.ragged(np.arange(offsets[-1]), offsets, lengths, np.ones_like(lengths))
    plan = fresh_emulator("cuda").plan(spec, hal.AttentionSpec(num_heads=32), meta)
    assert sum(words.nbytes for words in plan.upload(plan.step).buffers.lists) < 1 << 20
    assert "block_tables" not in vars(plan.step)


def test_a_layer_whose_memory_moves_is_followed():
    case = Problem(
        fresh_emulator("cuda"),
        hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float16"),
        hal.AttentionSpec(num_heads=1),
        [(9, 1)],
    )
    case.check()
    before = case.layer.value.data
    case.layer.value.data = before.clone()
    before.fill_(torch.nan)
    case.check()


def test_contiguous_caches_of_growing_length_share_their_compiled_kernels():
    specs = (hal.CacheSpec(num_kv_heads=1, head_dim=8, dtype="float16", block_size=size) for size in range(65, 128))
    assert len(set(map(CacheShape.of, specs))) == 1
