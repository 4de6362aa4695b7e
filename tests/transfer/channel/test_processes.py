import contextlib
import json
import multiprocessing
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hal
from hal.transfer import HeadShard, _shared, attach, share
from tests.transfer.channel import ranks
from tests.transfer.support import Rank, next_outputs, pool, prefilled

# Forks of a server that has imported torch, and computed nothing, start at once and are safe.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch.distributed.tensor", ranks.__name__])  # assert_close imports the first


@contextlib.contextmanager
def started(target, *argument_lists):
    processes = [CONTEXT.Process(target=target, args=arguments) for arguments in argument_lists]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def exit_code(process):
    process.join(120)
    return process.exitcode


def world(tmp_path, size, job, *args):
    return started(ranks.in_world, *((rank, size, tmp_path / "store", job, *args) for rank in range(size)))


@pytest.mark.parametrize(
    ("heads", "senders", "receivers", "transport"),
    [(6, 2, 3, "torch"), (2, 4, 1, "torch"), (2, 1, 4, "torch"), (6, 2, 3, "nixl")],
    indirect=["transport"],
)
def test_between_tp_degrees(tmp_path, heads, senders, receivers, transport):
    with world(tmp_path, senders + receivers, ranks.reshard, heads, senders, receivers, transport) as processes:
        assert [exit_code(process) for process in processes] == [0] * (senders + receivers)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize(
    ("transport", "exposed"),
    [("torch", False), ("nixl", False), pytest.param("nixl", True, marks=pytest.mark.full)],
    indirect=["transport"],
)
def test_a_lost_peer_gives_an_error_and_every_block_back(tmp_path, victim, fate, transport, exposed):
    with world(tmp_path, 3, ranks.survive, victim, fate, transport, exposed) as processes:
        assert [exit_code(processes[rank]) for rank in (1 - victim, 2)] == [0, 0]


@pytest.mark.full
def test_a_sender_that_wakes_after_its_reader_has_gone_gets_an_error(tmp_path):
    pytest.importorskip("nixl")
    with world(tmp_path, 2, ranks.wake_late) as processes:
        assert [exit_code(process) for process in processes] == [0, 0]


GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("dtype", ["bfloat16", "int4", "float8_e4m3fn"])
def test_a_helper_reads_and_writes_the_owners_memory(dtype, device):
    owner = Rank(HeadShard(2), dtype=dtype, device=device)
    owner.slots = torch.arange(21)
    with started(ranks.negate_keys, (share(owner.filled().layers), "reference", device)) as (helper,):
        assert exit_code(helper) == 0
    for index in range(owner.depth):
        expected = owner.expected(index)
        expected[0, :2] *= -1
        assert torch.equal(owner.read(index), expected)


def test_a_pool_goes_on_working_once_it_is_shared():
    shared, private = (prefilled(pool(windows=(None, 6, 6), backend="cpu", memory=8 << 20)) for _ in range(2))
    views = attach(hal.get_backend("reference"), share(shared.layers))
    assert torch.equal(torch.stack(next_outputs(shared)), torch.stack(next_outputs(private)))
    assert all(torch.equal(view.key, layer.key) for view, layer in zip(views, private.layers, strict=True))


def test_a_gpu_is_found_by_its_identity_and_not_by_the_owners_number(monkeypatch):
    monkeypatch.setattr(_shared, "_gpu", lambda device: f"uuid of {device.index}")
    handles = [[0, "handle"]]
    _shared._renumber(handles, ["uuid of 3"], torch.device("cuda", 3))
    assert handles == [[3, "handle"]]
    with pytest.raises(hal.HalError, match="on their GPU"):
        _shared._renumber(handles, ["uuid of 3"], torch.device("cuda", 0))


def test_bad_and_stale_handles_are_refused():
    backend, owner = hal.get_backend("reference"), Rank(HeadShard(2))
    text = share(owner.layers)
    beyond = json.loads(text)
    beyond["layers"][0]["tensors"]["key"]["offset"] = 10**9
    for wrong in ("", "[]", text[:-9], json.dumps(beyond), None):
        with pytest.raises(hal.HalError, match="not what share"):
            attach(backend, wrong)
    del owner
    with pytest.raises(hal.HalError, match="still hold"):
        attach(backend, text)


@pytest.mark.full
def test_the_example_decodes_what_a_single_process_would():
    example = Path(__file__).parents[3] / "examples/disaggregated.py"
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    done = subprocess.run([sys.executable, *launch.split(), example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "The same tokens as a single process: True" in done.stdout
