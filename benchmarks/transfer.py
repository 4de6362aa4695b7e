"""Export and import against a plain copy, and a transfer against a raw torch.distributed send of the same bytes.

    python benchmarks/transfer.py
    python benchmarks/transfer.py --only transfer --transport nixl    # against a raw NIXL read

Llama-3-8B's cache for 4,096 tokens (512 MiB of bfloat16), in shuffled blocks.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from timing import show, take_turns

import hal
from hal.transfer import Channel, export_kv, import_kv

LAYERS, TOKENS, NBYTES = 32, 4096, 512 << 20
TRANSFERS = {  # the sender's and the receiver's arguments of make_cache
    "from HND to NHD": (("HND", 16), ("NHD", 32)),
    "from NHD to HND": (("NHD", 16), ("HND", 32)),
    "within HND": (("HND", 16), ("HND", 16)),
    "within HND, no two blocks neighbours": (("HND", 16, 1), ("HND", 16, 1)),
    "from HND to NHD, no two blocks neighbours": (("HND", 16, 1), ("NHD", 32, 1)),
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


def snapshots(first: str, second: str) -> None:
    source, target = make_cache(first, 16), make_cache(second, 32)
    snapshot = export_kv(*source)
    plain = torch.ones(2, snapshot.nbytes, dtype=torch.uint8)
    calls = {
        "copy_": lambda: plain[0].copy_(plain[1]),
        "export": lambda: export_kv(*source),
        "import": lambda: import_kv(*target, snapshot),
    }
    turns = take_turns(calls)
    show(turns, f"export from {first}", "copy_", "export")
    show(turns, f"import into {second}", "copy_", "import")
    kept = [calls["export"]()]  # so that no export finds freed pages to reuse
    calls = {"copy_": calls["copy_"], "clone": plain[1].clone, "export": lambda: kept.append(export_kv(*source))}
    turns = take_turns(calls, turns=3)
    for peer in ("copy_", "clone"):
        show(turns, f"export from {first} to fresh pages", peer, "export")


def transfer(rank: int, folder: str, options: dict[str, Any]) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    plain = torch.ones(NBYTES, dtype=torch.uint8)
    nixl = options["transport"] == "nixl"
    peer, raw = ("raw read", raw_nixl_read(rank, plain)) if nixl else ("dist.send", partial(raw_send, rank, plain))
    for title, ends in TRANSFERS.items():
        cache = make_cache(*ends[rank])
        with Channel([0], [1], **options) as channel:
            turns = take_turns({peer: raw, "channel": partial(channel.receive if rank else channel.send, *cache)})
        if rank:
            show(turns, f"transfer {title}", peer, "channel")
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("snapshots", "transfer"))
    parser.add_argument("--staging-bytes", type=int)
    parser.add_argument("--transport", choices=("torch", "nixl"), default="torch")
    args = parser.parse_args()
    if args.only != "transfer":
        snapshots("HND", "NHD")
        snapshots("NHD", "HND")
    if args.only != "snapshots":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        options = {"transport": args.transport} | ({"staging_bytes": args.staging_bytes} if args.staging_bytes else {})
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(transfer, (folder, options), nprocs=2)


if __name__ == "__main__":
    main()
