"""Opens a channel's transport by its name."""

from typing import Any

from hal._core import values
from hal._core.errors import HalError
from hal.transfer import _distributed, _nixl
from hal.transfer._agent import Agent
from hal.transfer._transport import READERS, Transport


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
        agents = [Agent()]  # first, so that a missing NIXL is reported without waiting for the peers
        notes = _distributed.connect(f"{name} by nixl", ranks, timeout, store, rank)
        if notes.rank in senders:
            return _nixl.NixlTransport(agents, notes, receivers, staging_bytes, timeout)
        agents += [Agent() for _ in range(1, READERS)]
        return _nixl.NixlTransport(agents, notes, senders, staging_bytes, timeout)
    raise HalError(f"transport must be 'torch' or 'nixl', not {values.show(kind)}.")
