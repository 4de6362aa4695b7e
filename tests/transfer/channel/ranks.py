"""What each real process of test_processes.py does."""

import ctypes
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import hal
from hal.transfer import Channel, HeadShard, TransferError, attach
from hal.transfer._channel import zero_copy
from hal.transfer._rows.side import Side
from hal.transfer._rows.target import Target
from hal.transfer._transports.nixl_agent import Agent
from tests.transfer.support import Rank, forward, pool, prefilled


def reshard(rank, total, senders, receivers, transport):
    os.environ["UCX_TLS"] = "tcp,self"  # as between hosts
    ends = range(senders), range(senders, senders + receivers)
    with Channel(*ends, staging_bytes=4096, transport=transport) as channel:
        if rank < senders:
            mine = Rank(HeadShard(total, senders, rank), dtype="bfloat16", backend_name="cpu", layout="HND").filled()
            channel.send(*mine.cache, mine.shard)
        else:
            mine = Rank(HeadShard(total, receivers, rank - senders), dtype="bfloat16", block_size=3)
            channel.receive(*mine.cache, mine.shard)
            mine.check()
    dist.barrier()


def survive(rank, victim, fate, transport, exposed):
    """Rank 0 sends to rank 1, and the victim dies or freezes after the first layer. Rank 2 only watches."""
    pair = dist.new_group([1 - victim, 2])
    if exposed:
        zero_copy.SHORTEST_RUN_BYTES = 1
    if rank < 2:
        cache, channel = pool(), Channel([0], [1], timeout=2 if fate == signal.SIGSTOP else 600, transport=transport)
        free, start = cache.free_blocks, time.monotonic()
        if rank == victim == 1:
            setattr(
                *((Side, "scatter_chunks") if exposed else (Target, "write")), lambda *_: os.kill(os.getpid(), fate)
            )
        try:
            if rank == 1:
                cache.receive_sequence("a", channel)
            else:
                cache.add("a", list(range(21)))
                with cache.step({"a": 21}) as step, cache.stream_sequence("a", channel):
                    forward(step, [0])
                    if victim == 0:
                        time.sleep(0.3)
                        os.kill(os.getpid(), fate)
                    forward(step, [1])
        except TransferError as error:
            assert f"lost rank {victim}" in str(error) and time.monotonic() - start < 30
        else:
            sys.exit("the transfer succeeded")
        assert cache.free_blocks == free and ("a" in cache) == (rank == 0)
        assert cache.add("same prompt", list(range(21))) == 0
        prefilled(cache, "next")
    total = torch.ones(1)
    dist.all_reduce(total, group=pair)  # the engine's own groups are unharmed
    assert total == 2


def wake_late(rank):
    """Over TCP, the sender freezes with a read unanswered, and goes on once the receiver has given up."""
    os.environ["UCX_TLS"], zero_copy.SHORTEST_RUN_BYTES = "tcp,self", 1
    mine, channel = Rank(HeadShard(2)), Channel([0], [1], transport="nixl")
    call = channel.receive if rank else channel.send
    call(*mine.cache)  # which connects the agents
    read, poll = Agent.read, Agent.poll

    def freeze(_):
        time.sleep(0.1)
        Agent.poll = poll
        ctypes.PyDLL(None).sleep(2)  # it keeps the GIL, and so stops every thread

    Agent.read, Agent.poll = lambda *args: read(*args[:-1], 0.2), freeze
    with pytest.raises(TransferError):
        call(*mine.cache)


def negate_keys(text, backend, device):
    for layer in attach(hal.get_backend(backend, device=device), text):
        key, value = hal.get_backend(backend, device=device).read(layer, [0, 1])
        hal.get_backend(backend, device=device).write(layer, -key, value, [0, 1])
    if device != "cpu":
        torch.accelerator.synchronize()


def in_world(rank, size, store, job, *args):
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    job(rank, *args)
