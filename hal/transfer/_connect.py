"""Opens a channel's transport by its name."""

from typing import Any

from hal._core import values
from hal._core.errors import HalError
from hal.transfer import _distributed, _nixl
from hal.transfer._transport import Transport


def open_transport(
    kind: str,
    senders: list[int],
    receivers: list[int],
    timeout: float,
    staging_bytes: int,
    store: Any,
    rank: int | None,
) -> Transport:
    name, ranks = f"kv-hal/{senders} to {receivers}", [*senders, *receivers]
    if kind == "torch":
        return _distributed.connect(name, ranks, timeout, store, rank)
    if kind == "nixl":
        agent = _nixl.new_agent()
        notes = _distributed.connect(f"{name} by nixl", ranks, timeout, store, rank)
        peers = receivers if notes.rank in senders else senders
        return _nixl.NixlTransport(agent, notes, peers, staging_bytes, timeout)
    raise HalError(f"transport must be 'torch' or 'nixl', not {values.show(kind)}.")
