"""Export and import against a plain copy, and a channel against a raw transfer of the same bytes.

python -m benchmarks.transfer [MEASURE]

It moves Llama-3-8B's cache for 4,096 tokens (512 MiB of bfloat16), in shuffled blocks.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

import hal
from benchmarks.timing import run_named, show_speed, take_turns
from hal.transfer import Channel, export_kv, import_kv

LAYERS, TOKENS, NBYTES = 32, 4096, 512 << 20
TRANSFERS = {  # the sender's and the receiver's arguments of make_cache
    "within HND": (("HND", 16), ("HND", 16)),
    "from HND to NHD": (("HND", 16), ("NHD", 32)),
    "from HND to NHD, no two blocks adjacent": (("HND", 16, 1), ("NHD", 32, 1)),
}


def make_cache(layout: str, block_size: int, spare: int = 0) -> tuple[hal.Backend, list[hal.LayerCache], torch.Tensor]:
    """The sequence fills the cache, or with `spare` blocks beside each of its own it has no two neighbouring ones."""
    backend, blocks = hal.get_backend("cpu"), TOKENS // block_size
    spec = hal.CacheSpec(num_kv_heads=8, head_dim=128, block_size=block_size, dtype="bfloat16", layout=layout)
    layers = [backend.allocate(spec, blocks * (1 + spare)) for _ in range(LAYERS)]
    for layer in layers:
        for tensor in layer.block_tensors().values():
            tensor.fill_(1)
    table = torch.randperm(blocks) * (1 + spare)
    return backend, layers, (table[:, None] * block_size + torch.arange(block_size)).flatten()


def snapshots(first: str = "HND", second: str = "NHD") -> None:
    source, target = make_cache(first, 16), make_cache(second, 32)
    snapshot = export_kv(*source)
    plain = torch.ones(2, snapshot.nbytes, dtype=torch.uint8)
    copy = {"`copy_`": lambda: plain[0].copy_(plain[1])}
    show_speed(take_turns({f"Export from {first}": lambda: export_kv(*source), **copy}))
    show_speed(take_turns({f"Import into {second}": lambda: import_kv(*target, snapshot), **copy}))
    kept = [export_kv(*source)]  # so that no export finds freed pages to reuse
    fresh = {"Export into fresh memory": lambda: kept.append(export_kv(*source)), **copy, "`clone`": plain[1].clone}
    show_speed(take_turns(fresh, turns=3))


def transfer(rank: int, folder: str, transport: str) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    plain = torch.ones(NBYTES, dtype=torch.uint8)
    nixl = transport == "nixl"
    peer, raw = ("a raw read", raw_nixl_read(rank, plain)) if nixl else ("a raw send", partial(raw_send, rank, plain))
    for title, ends in TRANSFERS.items():
        cache = make_cache(*ends[rank])
        with Channel([0], [1], transport=transport) as channel:
            move = partial(channel.receive if rank else channel.send, *cache)
            turns = take_turns({f"A `{transport}` channel {title}": move, peer: raw})
        if rank:
            show_speed(turns)
    dist.destroy_process_group()


def raw_send(rank: int, plain: torch.Tensor) -> None:
    (dist.recv if rank else dist.send)(plain, 1 - rank)
    dist.barrier()


def raw_nixl_read(rank: int, plain: torch.Tensor) -> Callable[[], None]:
    """Rank 1 reads rank 0's `plain` in one piece. Rank 0 polls its agent meanwhile, as a read over TCP needs."""
    from nixl import nixl_agent, nixl_agent_config

    agent = nixl_agent(f"raw {rank} {os.getpid()} {plain.data_ptr()}", nixl_agent_config(enable_prog_thread=False))
    agent.register_memory(plain)
    offers: list[Any] = [None, None]
    dist.all_gather_object(offers, (agent.get_agent_metadata(), plain.data_ptr()))
    metadata, address = offers[1 - rank]
    peer, theirs = agent.add_remote_agent(metadata), agent.get_xfer_descs([(address, len(plain), 0)], "DRAM")

    def read() -> None:
        if rank:
            handle = agent.initialize_xfer("READ", agent.get_xfer_descs(plain), theirs, peer)
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
        done = dist.barrier(async_op=True)
        while not done.is_completed():
            agent.get_new_notifs()

    return read


def channels() -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo", UCX_TLS="sm,tcp,self")
    for transport in ("torch", "nixl"):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(transfer, (folder, transport), nprocs=2)


if __name__ == "__main__":
    run_named(snapshots, channels)
