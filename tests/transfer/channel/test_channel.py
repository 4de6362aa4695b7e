"""Both ends in threads of this process, over loopback. test_processes.py has real deaths and stalls."""

import collections
import json
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import hal
from hal.transfer import Channel, HeadShard, TransferError
from hal.transfer._transports import distributed
from hal.transfer._transports.distributed import DeviceRoute, Transport
from tests.transfer.support import DIM, Rank, channels, forward, group, next_outputs, pool, prefilled, together


def transfer(ends, sources, targets, **options):
    sends = (lambda e=end, r=rank: e.send(*r.cache, r.shard) for end, rank in zip(ends, sources, strict=False))
    pairs = zip(ends[len(sources) :], targets, strict=True)
    return together(*sends, *(lambda e=end, r=rank: e.receive(*r.cache, r.shard, **options) for end, rank in pairs))


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def posted(monkeypatch):
    """(peer, bytes, direct) of every data message that is sent."""
    seen, send = [], Transport.send

    def spy(self, peer, data, direct):
        seen.append((peer, data.nbytes, direct))
        return send(self, peer, data, direct)

    monkeypatch.setattr(Transport, "send", spy)
    return seen


def test_each_head_travels_once_to_each_rank_that_needs_it(posted):
    sources, targets = [rank.filled() for rank in group(2, 4)], group(2, 2)
    assert transfer(channels(4, 2), sources, targets) == [None] * 6
    received = collections.Counter()
    for peer, size, _ in posted:
        received[peer] += size
    assert received == dict.fromkeys((4, 5), 2 * 2 * 21 * DIM * 4)


@pytest.mark.parametrize("tokens", [300, 3000])
def test_staging_is_bounded_whatever_the_length(tokens):
    ends, target = channels(staging_bytes=40_000), Rank(HeadShard(2), tokens)
    assert transfer(ends, [Rank(HeadShard(2), tokens).filled()], [target]) == [None, None]
    target.check()
    assert all(0 < sum(x.nbytes for x in end.endpoint.transport._buffers.values()) <= 40_000 for end in ends)


def test_staging_bytes_may_be_any_number(transport):
    ends, target = channels(transport=transport, staging_bytes=5_000_004), Rank(HeadShard(2))
    assert transfer(ends, [Rank(HeadShard(2)).filled()], [target]) == [None, None]
    target.check()


def test_a_layer_arrives_while_later_ones_are_still_unwritten(transport):
    (sender, receiver), source, target = (
        channels(transport=transport),
        Rank(HeadShard(2)),
        Rank(HeadShard(2), layout="HND"),
    )

    def prefill():
        with sender.stream(*source.cache) as stream:
            for index in range(2):
                source.write(index)
                stream.ready(index)
                until(lambda index=index: torch.equal(target.read(index), target.expected(index)))

    assert together(prefill, lambda: receiver.receive(*target.cache)) == [None, None]


def test_one_ranks_refusal_reaches_all_writes_nothing_and_spares_the_channel(transport):
    ends, sources, targets = channels(2, 2, transport=transport), [rank.filled() for rank in group(2, 2)], group(2, 2)
    errors = transfer(ends, sources, [targets[0], Rank(HeadShard(2, 2, 1), tokens=20)])
    assert all(type(error) is hal.HalError and "token count" in str(error) for error in errors)
    spoilt = Rank(HeadShard(2, 2, 1))
    spoilt.slots[0] = 999
    assert all("slot 999" in str(error) for error in transfer(ends, [sources[0], spoilt], targets))
    assert all("model differs" in str(error) for error in transfer(ends, sources, targets, model="other"))
    assert targets[0].untouched()
    assert transfer(ends, sources, targets) == [None] * 4
    for rank in targets:
        rank.check()


@pytest.mark.parametrize("change", [{"version": 2}, {"message_bytes": "many"}, {"error": 5}])
def test_another_protocol_version_is_refused(monkeypatch, change):
    hear = Transport.hear
    monkeypatch.setattr(Transport, "hear", lambda *args: json.dumps(json.loads(hear(*args)) | change))
    errors = transfer(channels(), [Rank(HeadShard(2))], [Rank(HeadShard(2))])
    assert all("same kv-hal release" in str(error) for error in errors)


@pytest.mark.parametrize(
    ("libraries", "direct"),
    [
        ([["nccl", "a"], ["nccl", "b"]], True),
        ([["nccl", "a"], ["nccl", "a"]], False),
        ([["nccl", "a"], ["rccl", "b"]], False),
        ([["nccl", "a"], None], False),
    ],
)
def test_device_memory_is_sent_directly_only_if_every_rank_can(monkeypatch, posted, libraries, direct):
    """A second gloo group stands in for the device's library."""
    source, target = Rank(HeadShard(2)).filled(), Rank(HeadShard(2), backend_name="cpu")
    monkeypatch.setitem(distributed._DEVICE_GROUPS, "cpu", "ProcessGroupGloo")
    routes = [library and DeviceRoute(*library) for library in libraries]
    monkeypatch.setattr(Transport, "device_route", lambda _, backend: routes[backend.name == "cpu"])
    assert transfer(channels(), [source], [target]) == [None, None]
    target.check()
    assert {message[2] for message in posted} == {direct}


def test_a_backend_must_declare_that_it_sends_from_its_device(monkeypatch):
    monkeypatch.setitem(distributed._DEVICE_GROUPS, "cpu", "ProcessGroupGloo")
    monkeypatch.setattr(distributed, "_identity", lambda device: 0)
    route = channels()[0].endpoint.transport.device_route
    assert route(hal.get_backend("cpu")) and not route(hal.get_backend("reference"))


def test_a_closed_channel_fails_its_peer_and_a_new_one_works(transport):
    store, source, target = dist.HashStore(), Rank(HeadShard(2)).filled(), Rank(HeadShard(2))
    with pytest.raises(TransferError, match="rank 1 did not join"):
        Channel([0], [1], store=store, rank=0, timeout=0.05, transport=transport)
    sender, receiver = channels(store=store, timeout=600, transport=transport)
    assert "lost rank 0" in str(together(sender.close, lambda: receiver.receive(*target.cache))[1])
    with pytest.raises(TransferError, match="closed"):
        receiver.receive(*target.cache)
    assert transfer(channels(store=store, transport=transport), [source], [target]) == [None, None]
    target.check()


@pytest.mark.parametrize(
    ("senders", "receivers", "options", "cause"),
    [
        ([0], [0], {}, "both"),
        ([], [1], {}, "one or more"),
        ([0], [1], {}, "init_process_group"),
        ([0], [1], {"transport": "rdma"}, "'torch' or 'nixl'"),
        ([0], [1], {"timeout": 0}, "timeout"),
        ([0], [1], {"store": dist.HashStore(), "rank": 2}, "neither"),
    ],
)
def test_bad_channels(senders, receivers, options, cause):
    with pytest.raises(hal.HalError, match=cause):
        Channel(senders, receivers, **options)


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_pool_resumes_what_another_prefilled(streamed, per_head, transport):
    first = pool(windows=(None, 6), per_head=per_head)
    second = pool(windows=(None, 6), per_head=per_head, backend="cpu", layout="HND", block_size=3)
    sender, receiver = channels(transport=transport)
    eviction = hal.Eviction(12, when="continual", recent=2) if per_head else None

    def prefill():
        if not streamed:
            return prefilled(first, eviction=eviction).send_sequence("a", sender)
        first.add("a", list(range(21)), eviction=eviction)
        with first.step({"a": 21}) as step, first.stream_sequence("a", sender):
            forward(step, range(2))
        return None

    assert together(prefill, lambda: second.receive_sequence("a", receiver, eviction=eviction)) == [None, 21]
    if per_head and streamed:  # each side has evicted by its own block size
        assert second.slots("a", 0).shape[0] < 21
    else:
        torch.testing.assert_close(next_outputs(second), next_outputs(first))
    for cache in (first, second):
        cache.free("a")
        assert cache.stats().used_blocks == 0


def test_a_committed_step_that_left_a_layer_out_is_not_received():
    first, second, (sender, receiver) = pool(), pool(), channels()
    first.add("a", list(range(21)))

    def prefill():
        with first.stream_sequence("a", sender), first.step({"a": 21}) as step:
            forward(step, range(1))

    sent, received = together(prefill, lambda: second.receive_sequence("a", receiver))
    assert "unwritten" in str(sent) and isinstance(received, hal.HalError)
    assert ("a" in second, second.add("again", list(range(21)))) == (False, 0)


def test_a_chunked_prefill_is_sent_with_its_last_chunk():
    first, second, (sender, receiver) = pool(), pool(), channels()
    first.add("a", list(range(21)))

    def prefill(*starts):
        with first.stream_sequence("a", sender):
            for start in starts:
                with first.step({"a": 7}) as step:
                    forward(step, range(2), start)

    errors = together(lambda: prefill(0), lambda: second.receive_sequence("a", receiver))
    assert all("No step in the block ended the prompt" in str(error) for error in errors)
    assert together(lambda: prefill(7, 14), lambda: second.receive_sequence("a", receiver)) == [None, 21]
    torch.testing.assert_close(next_outputs(second), next_outputs(prefilled(pool())))


@pytest.mark.parametrize("fault", ["before", "during", "layer left out", "after", "no room", "unknown request"])
def test_an_abort_leaks_no_block_and_shows_no_sequence(fault, transport):
    first, second = pool(), pool(memory=4096 if fault == "no room" else 1 << 18)
    sender, receiver = channels(transport=transport)
    first.add("a", list(range(21)))

    def prefill():
        with first.step({"a": 21}) as step, first.stream_sequence("b" if "unknown" in fault else "a", sender):
            forward(step, range({"before": 0, "during": 1, "layer left out": 1}.get(fault, 2)))
            if fault in ("before", "during", "after"):
                raise ZeroDivisionError

    sent, received = together(prefill, lambda: second.receive_sequence("a", receiver))
    assert isinstance(sent, hal.HalError | ZeroDivisionError) and isinstance(received, hal.HalError)
    assert isinstance(received, hal.OutOfBlocksError) == (fault == "no room")
    assert "a" not in second and first.stats().used_blocks == second.stats().used_blocks == 0
    assert second.add("again", list(range(21))) == 0
    prefilled(first, "c", 3)
    assert together(lambda: first.send_sequence("c", sender), lambda: second.receive_sequence("c", receiver)) == [
        None,
        3,
    ]


def test_blocks_are_not_reused_while_data_may_land_in_them():
    first, second, (sender, receiver) = pool(windows=[None]), pool(windows=[None], memory=1024), channels()
    assert second.free_blocks == 1
    first.add("a", [1, 2, 3])
    aborted = threading.Event()

    def prefill():
        with first.step({"a": 3}) as step, first.stream_sequence("a", sender):
            aborted.wait(20)
            forward(step, [0], start=30)

    def abort():
        until(lambda: second.free_blocks == 0)
        second.free("a")
        second.add("b", [0, 1, 2])
        try:
            return second.step({"b": 3})
        finally:
            aborted.set()

    _, received, stepped = together(prefill, lambda: second.receive_sequence("a", receiver), abort)
    assert isinstance(stepped, hal.OutOfBlocksError) and "freed while it was arriving" in str(received)
    assert second.free_blocks == 1 and "a" not in second


class StalledStore(dist.Store):
    """A store whose host does not answer. Such a call has no time-out in torch."""

    def __init__(self):
        super().__init__()
        self.released = threading.Event()

    def add(self, key, value):
        self.released.wait(30)
        raise RuntimeError("gone")


def test_making_a_channel_times_out_although_the_store_never_answers():
    store = StalledStore()
    with pytest.raises(TransferError, match="hosts the store"):
        Channel([0], [1], timeout=0.05, store=store, rank=1)
    store.released.set()


@pytest.mark.parametrize("waiting", ["join", "send", "receive"])
def test_ctrl_c_ends_a_wait_and_closes_the_channel(waiting, transport):
    """The time-out is longer than the test's own, so only the interrupt can end the wait."""
    cache, (sender, receiver) = prefilled(pool()), channels(timeout=1e5, transport=transport)
    used = cache.stats().used_blocks
    calls = {
        "join": lambda: Channel([0], [1], timeout=1e5, store=dist.HashStore(), rank=0, transport=transport),
        "send": lambda: cache.send_sequence("a", sender),
        "receive": lambda: cache.receive_sequence("b", receiver),
    }
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            calls[waiting]()
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert cache.stats().used_blocks == used
    for call in (calls["send"], calls["receive"]) if waiting != "join" else ():
        with pytest.raises(TransferError):
            call()


def test_a_lost_nccl_peer_is_an_error_and_no_watchdog_is_started(monkeypatch):
    """A stand-in for NCCL notes how it was made, and fails as a blocking wait does."""
    made, aborted = [], []

    class Nccl:
        def __init__(self, store, rank, size, timeout):
            made.append((os.environ["TORCH_NCCL_BLOCKING_WAIT"], timeout.total_seconds()))

        def send(self, *_):
            return self

        def wait(self, timeout):
            raise dist.DistBackendError("NCCL communicator was aborted")

        def abort(self):
            aborted.append(self)

        recv = send

    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setitem(distributed._DEVICE_GROUPS, "cpu", "ProcessGroupNCCL")
    monkeypatch.setattr(Transport, "device_route", lambda self, _: DeviceRoute("nccl", str(self.rank)))
    errors = transfer(channels(timeout=7), [Rank(HeadShard(2))], [Rank(HeadShard(2))])
    assert all(isinstance(error, TransferError) for error in errors)
    assert made == [("1", 7)] * 2 and len(aborted) == 2 and "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


def test_without_nixl_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(hal.UnavailableError, match="pip install 'nixl>="):
        Channel([0], [1], store=dist.HashStore(), rank=0, transport="nixl")
