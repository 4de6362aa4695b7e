"""Sends sequences from one tensor-parallel group of processes to another."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError
from hal.transfer._channel.endpoint import Endpoint, OpenSource
from hal.transfer._channel.protocol import Progress
from hal.transfer._rows.manifest import Manifest
from hal.transfer._rows.match import match
from hal.transfer._rows.side import Layers, Shards, Side, SlotMapping
from hal.transfer._rows.source import Source
from hal.transfer._rows.target import Target
from hal.transfer._transports.distributed import Transport
from hal.transfer._transports.nixl import NixlTransport

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_TRANSPORTS = {"torch": Transport, "nixl": NixlTransport}
_MOST_RANKS = 65536


class LayerStream:
    """Tells a channel which layers may leave. `Channel.stream` yields one."""

    def __init__(self, _progress: Progress) -> None:
        self._progress = _progress

    def ready(self, layer: int) -> None:
        """Says that a layer's writes have been issued on the current stream. It does not wait for them.

        Args:
            layer: The layer's index in the list that `stream` was given.

        Raises:
            HalError: If there is no such layer.
        """
        self._progress.ready(layer)


class Channel:
    """A one-way connection from one tensor-parallel group of processes to another.

    Each of those ranks, and no other, makes the channel and takes part in every transfer, one transfer at a time. A
    refusal on any rank is raised on all of them, and the channel goes on. A lost peer raises `TransferError`, and
    closes the channel. Used as a context manager, it closes when the block ends.

    Each head travels once to each rank that needs it. Recurrent state goes last, once the forward pass is over. After a
    failure, a request's blocks return to the pool only once nothing can land in them. Ctrl-C ends any wait within about
    a second, and closes the channel.

    Args:
        senders: The torch.distributed ranks that send.
        receivers: The ranks that receive.
        timeout: The most seconds that any one wait for a peer may last. That includes the wait for a transfer to start
            and making the channel, even if the stalled peer hosts the store.
        staging_bytes: The most that this rank holds in buffers, however long the sequence is. They are pinned for a
            device's cache. With NIXL they take at least 4 MiB.
        store: The torch.distributed store through which the ranks meet. By default it is that of `init_process_group`.
        rank: This process's rank. Pass it together with `store`.
        transport: What moves the data: `"torch"` for torch.distributed, or `"nixl"`.

    Raises:
        HalError: If an argument is malformed, or this rank is neither a sender nor a receiver.
        UnavailableError: If the transport's library is missing.
        TransferError: If another rank does not join in time.
    """

    def __init__(
        self,
        senders: Sequence[int],
        receivers: Sequence[int],
        *,
        timeout: float = 60.0,
        staging_bytes: int = 64 << 20,
        store: "Store | None" = None,
        rank: int | None = None,
        transport: str = "torch",
    ) -> None:
        senders, receivers = _ranks("senders", senders), _ranks("receivers", receivers)
        if both := sorted({*senders} & {*receivers}):
            raise HalError(f"Rank {both[0]} is both a sender and a receiver. Within a process, use import_kv.")
        if not 0.001 <= values.real("timeout", timeout) <= 1e6:
            raise HalError(f"timeout must be from 0.001 to 1e6 seconds, not {timeout}.")
        staging_bytes = values.integer("staging_bytes", staging_bytes, least=1024, most=2**62)
        if not isinstance(transport, str) or transport not in _TRANSPORTS:
            raise HalError(f"transport must be 'torch' or 'nixl', not {values.show(transport)}.")
        self.endpoint = Endpoint(_TRANSPORTS[transport](senders, receivers, staging_bytes, timeout, store, rank))
        """The pool's way into the channel. It is no part of the public API."""

    def send(
        self,
        backend: Backend,
        layers: Layers,
        slot_mapping: SlotMapping,
        shard: Shards = None,
        *,
        model: str | None = None,
        num_tokens: int | None = None,
        first_position: int | Sequence[int] | None = None,
    ) -> None:
        """Sends what `export_kv` would copy, and returns once every receiver has its heads.

        The arguments are those of `export_kv`.

        Raises:
            TransferError: If a peer dies or stalls.
            HalError: If any rank refuses the transfer, or this rank is not a sender.
        """
        self.endpoint.send(_opener(backend, layers, shard, slot_mapping, num_tokens, first_position, model=model))

    @contextlib.contextmanager
    def stream(
        self,
        backend: Backend,
        layers: Layers,
        slot_mapping: SlotMapping,
        shard: Shards = None,
        *,
        model: str | None = None,
        num_tokens: int | None = None,
        first_position: int | Sequence[int] | None = None,
    ) -> Iterator[LayerStream]:
        """Sends a sequence while its forward pass runs. The arguments are those of `export_kv`.

        It is a context manager. Run the forward pass inside it, and call `ready` after each layer is written. Leaving
        the block waits for the receivers. If the block raises, they get an error.

        Yields:
            A `LayerStream`.

        Raises:
            TransferError: If a peer dies or stalls.
            HalError: If any rank refuses the transfer, or the block ends before every layer is ready.
        """
        opener = _opener(backend, layers, shard, slot_mapping, num_tokens, first_position, model=model)
        with self.endpoint.stream(opener) as progress:
            yield LayerStream(progress)

    def receive(
        self,
        backend: Backend,
        layers: Layers,
        slot_mapping: SlotMapping,
        shard: Shards = None,
        *,
        model: str | None = None,
    ) -> None:
        """Receives a sequence, and writes it as `import_kv` would. The arguments are those of `import_kv`.

        A mismatch writes nothing. After a later error the slots may hold anything, but nothing more lands in them.

        Raises:
            TransferError: If a peer dies or stalls.
            HalError: If any rank refuses the transfer, or this rank is not a receiver.
        """

        def target(manifests: Sequence[Manifest]) -> AbstractContextManager[Target]:
            side = Side(backend, layers, shard)
            return contextlib.nullcontext(Target(side, manifests, match(side, manifests, model), slot_mapping))

        self.endpoint.receive(target)

    def close(self) -> None:
        """Drops the connections. Peers that are waiting for this rank get a `TransferError`."""
        self.endpoint.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def endpoint_of(channel: Channel) -> Endpoint:
    return values.instance("channel", channel, Channel).endpoint


def _opener(backend: Backend, layers: Layers, shard: Shards, *arguments: Any, model: str | None) -> OpenSource:
    return lambda: contextlib.nullcontext(Source(Side(backend, layers, shard), *arguments, model=model))


def _ranks(name: str, ranks: Sequence[int]) -> list[int]:
    if not isinstance(ranks, list | tuple | range):
        raise HalError(f"{name} must be a list of integers, not {values.show(ranks)}.")
    if ranks[_MOST_RANKS:]:
        raise HalError(f"{name} lists more than {_MOST_RANKS} ranks. List those of one tensor-parallel group.")
    listed = [values.integer(f"Each of {name}", rank, least=0) for rank in ranks]
    if not listed or len(set(listed)) < len(listed):
        raise HalError(f"{name} must list one or more ranks, each once, not {values.show(ranks)}.")
    return sorted(listed)
