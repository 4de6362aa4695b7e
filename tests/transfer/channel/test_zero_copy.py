"""Over NIXL, a receiver reads a sender's own blocks. Real caches have long runs; here any run is long enough."""

import collections
import time
import weakref
from functools import partial

import pytest
import torch

from hal.transfer import HeadShard, TransferError
from hal.transfer._channel import zero_copy
from hal.transfer._rows.side import Side
from hal.transfer._rows.source import Source
from hal.transfer._transports.nixl_agent import Agent
from tests.transfer.channel.test_channel import transfer, until
from tests.transfer.support import Rank, channels, forward, group, next_outputs, pool, prefilled, together

pytest.importorskip("nixl")


@pytest.fixture(autouse=True)
def _any_run(monkeypatch):
    monkeypatch.setattr(zero_copy, "SHORTEST_RUN_BYTES", 1)
    monkeypatch.setattr(zero_copy, "_TURN_BYTES", 4000)
    monkeypatch.setattr(zero_copy, "_BUFFERED_BYTES", 1500)
    monkeypatch.setattr(zero_copy, "_DIRECT_BYTES", 1500)


@pytest.fixture
def copied(monkeypatch):
    """How many tokens were "packed" at a sender, and how many were "stored" from a receiver's buffer."""
    counts, read, scatter = collections.Counter(), Source.read, Side.scatter_chunks

    def pack(self, index, heads, entries, out):
        counts["packed"] += self.places[index].part(heads, entries).slots.shape[1]
        read(self, index, heads, entries, out)

    def store(self, index, heads, places, chunks):
        stored.append(int((places.slots >= 0).sum()))
        scatter(self, index, heads, places, chunks)

    stored = []
    monkeypatch.setattr(Source, "read", pack)
    monkeypatch.setattr(Side, "scatter_chunks", store)

    def take():
        found = counts.pop("packed", 0), sum(stored)
        stored.clear()
        return found

    return take


def only_its_slots_are_written(rank):
    count = rank.layers[0].num_blocks * rank.block_size
    others = sorted({*range(count)} - {*rank.slots.tolist()})
    return not any(rows.any() for layer in rank.layers for rows in rank.backend.read(layer, others) if rows is not None)


def test_each_pair_of_caches_takes_the_shortest_way(copied):
    """21 tokens in 2 layers. One channel serves them all, so what is registered changes each time."""
    ends, cpu = channels(transport="nixl"), {"backend_name": "cpu"}
    for sender, receiver, packed, stored in (
        ({}, {}, 0, 2),  # only the last block, which is not full, goes through a buffer
        ({"layout": "HND"}, {"layout": "HND"} | cpu, 0, 2),
        ({}, {"block_size": 8}, 0, 2),
        ({"dtype": "int4", "layout": "HND"}, {"dtype": "int4", "layout": "HND"}, 0, 2),
        ({"dtype": "float8_e4m3fn"}, {"dtype": "float8_e4m3fn"}, 0, 2),
        ({"mla": True, "layout": "HND"}, {"mla": True}, 0, 2),
        ({"layout": "HND"}, {"block_size": 3} | cpu, 0, 42),
        ({"layout": "HND"}, {"layout": "HND", "block_size": 8} | cpu, 0, 42),
        ({"dtype": "bfloat16"}, {"dtype": "bfloat16", "layout": "HND"} | cpu, 0, 42),
        ({"layout": "HND"}, {}, 42, 0),
        ({}, {"dtype": "bfloat16"}, 42, 0),
        ({"per_head": True}, {}, 42, 0),
        ({}, {"per_head": True}, 42, 0),
        ({}, {"backend_name": "scrambled"}, 42, 0),
        ({"backend_name": "scrambled"}, {}, 42, 0),
    ):
        shard = HeadShard(1 if sender.get("mla") else 2)
        source, target = Rank(shard, **sender), Rank(shard, **receiver)
        for tensor in (x for layer in source.layers for x in layer.block_tensors().values()):
            tensor.view(torch.uint8).fill_(0x33)  # another sequence's bytes
        assert transfer(ends, [source.filled()], [target]) == [None, None]
        target.check()
        assert copied() == (packed, stored), (sender, receiver)
        assert target.per_head or only_its_slots_are_written(target)


def test_slots_that_start_within_a_block_or_follow_no_table(copied):
    ends, source = channels(transport="nixl"), Rank(HeadShard(2)).filled()
    for tokens, expected in ((torch.arange(2, 21), (0, 6)), (torch.arange(21).flip(0), (42, 0))):
        target = Rank(HeadShard(2))
        sends = partial(ends[0].send, source.backend, source.layers, source.slots[tokens])
        receives = partial(ends[1].receive, target.backend, target.layers, target.slots[tokens])
        assert together(sends, receives) == [None, None]
        assert torch.equal(target.read(1)[:, tokens], target.expected(1)[:, tokens])
        assert not target.read(1)[:, : tokens.min()].any()
        assert copied() == expected


@pytest.mark.parametrize(("senders", "receivers", "packed"), [(2, 2, False), (2, 4, False), (2, 1, True)])
def test_ranks_read_in_place_from_a_sender_with_just_their_heads(copied, senders, receivers, packed):
    sources, targets = [rank.filled() for rank in group(2, senders)], group(2, receivers)
    assert transfer(channels(senders, receivers, transport="nixl"), sources, targets) == [None] * (senders + receivers)
    for rank in targets:
        rank.check()
    assert bool(copied()[0]) == packed


@pytest.mark.parametrize("routes", ["sm,tcp,self", "tcp,self"])
def test_a_pool_streams_its_blocks_and_spares_a_prefix_that_the_receiver_holds(monkeypatch, copied, routes):
    monkeypatch.setenv("UCX_TLS", routes)
    first, second = (pool(windows=(None, 6, 6), backend="cpu") for _ in range(2))
    sender, receiver = channels(transport="nixl")
    prefilled(second, "earlier", 9)
    held = second.slots("earlier", 0)[:8]
    second.set_kv_buffer(0, held, *torch.ones(2, 8, 2, 16))

    def prefill():
        first.add("a", range(21))
        with first.step({"a": 21}) as step, first.stream_sequence("a", sender):
            forward(step, range(3))

    assert together(prefill, lambda: second.receive_sequence("a", receiver)) == [None, 21]
    assert copied()[0] == 0 and second.backend.read(second.layers[0], held)[0].eq(1).all()
    first.set_kv_buffer(0, first.slots("a", 0)[:8], *torch.ones(2, 8, 2, 16))
    torch.testing.assert_close(next_outputs(second), next_outputs(first))


def test_a_layer_is_read_only_once_it_is_written():
    (sender, receiver), source, target = channels(transport="nixl"), Rank(HeadShard(2)), Rank(HeadShard(2))

    def prefill():
        with sender.stream(*source.cache) as stream:
            for index in range(2):
                time.sleep(0.05)
                source.write(index)
                stream.ready(index)
                until(lambda index=index: torch.equal(target.read(index), target.expected(index)))

    assert together(prefill, lambda: receiver.receive(*target.cache)) == [None, None]


def test_a_read_that_timed_out_never_lands(monkeypatch):
    """Over TCP a read waits for the sender's agent, which here never answers. The reading agents must be gone."""
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    source, target = Rank(HeadShard(2), 20).filled(), Rank(HeadShard(2), 20)
    ends = channels(transport="nixl")
    assert transfer(ends, [source], [target]) == [None, None]  # which connects the agents
    for layer in target.layers:
        layer.key.zero_()
        layer.value.zero_()
    agents, read = [weakref.ref(agent._agent) for agent in ends[1].endpoint.transport._agents], Agent.read
    monkeypatch.setattr(Agent, "read", lambda *arguments: read(*arguments[:-1], 0.2))
    monkeypatch.setattr(Agent, "poll", lambda _: None)
    errors = transfer(ends, [source], [target])
    assert all(isinstance(error, TransferError) for error in errors) and "timed out" in str(errors[1])
    assert [agent() for agent in agents] == [None, None]
    assert target.untouched()


def test_memory_that_cannot_be_registered_is_packed(monkeypatch, copied):
    ends, register = channels(transport="nixl"), Agent.register

    def only_buffers(self, tensors):
        if len(tensors) > 4:
            raise OSError("Cannot allocate memory")
        register(self, tensors)

    monkeypatch.setattr(Agent, "register", only_buffers)
    target = Rank(HeadShard(2))
    assert transfer(ends, [Rank(HeadShard(2)).filled()], [target]) == [None, None]
    target.check()
    assert copied() == (42, 0)


@pytest.mark.parametrize("routes", ["sm,tcp,self", "tcp,self"])
def test_packed_layers_arrive_while_exposed_ones_are_read(monkeypatch, copied, routes):
    """Every other layer must be converted, so two threads read through the receiver's first agent."""
    monkeypatch.setenv("UCX_TLS", routes)
    monkeypatch.setattr(zero_copy, "_TURN_BYTES", 1 << 15)
    (sender, receiver), source = channels(transport="nixl"), Rank(HeadShard(2), 100, depth=12).filled()
    target, narrow = (Rank(HeadShard(2), 100, dtype, depth=12) for dtype in ("float32", "bfloat16"))
    target.layers[1::2] = narrow.layers[1::2]
    assert transfer([sender, receiver], [source], [target]) == [None, None]
    target.check()
    assert copied() == (600, 0)
