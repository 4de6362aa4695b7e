"""Sends sequences from one tensor-parallel group of processes to another."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Self

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError
from hal.transfer._connect import open_transport
from hal.transfer._endpoint import Endpoint
from hal.transfer._manifest import Manifest
from hal.transfer._match import match
from hal.transfer._side import Layers, Shards, Side, SlotMapping
from hal.transfer._source import Source
from hal.transfer._stream import LayerStream
from hal.transfer._target import Target

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_MOST_RANKS = 65536


class Channel:
    """A one-way connection from the `senders` to the `receivers`, which are torch.distributed ranks.

    Each of those ranks, and no other, makes it and takes part in every transfer, one transfer at a time. A refusal
    on any rank is raised on all, and the channel goes on. A lost peer raises `TransferError`, and closes it.

    timeout: seconds that any one wait for a peer may last, the wait for a transfer to start among them.
    staging_bytes: the most that this rank holds in buffers, whatever the sequence's length.
    store, rank: by default those of `torch.distributed.init_process_group`.
    transport: what moves the data: "torch" for torch.distributed, or "nixl".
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
        opened = open_transport(transport, senders, receivers, timeout, staging_bytes, store, rank)
        self.endpoint = Endpoint(opened, senders, receivers, staging_bytes)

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
        """Sends what `export_kv` would copy. It returns once every receiver has its heads."""
        self.endpoint.send(lambda: _source(backend, layers, slot_mapping, shard, model, num_tokens, first_position))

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
    ) -> AbstractContextManager[LayerStream]:
        """`send`, during the forward pass in a `with` block: each layer goes once `ready(layer)` is called.

        Leaving the block waits for the receivers. If it raises, or leaves a layer out, they get an error.
        """

        @contextlib.contextmanager
        def streaming() -> Iterator[LayerStream]:
            arguments = backend, layers, slot_mapping, shard, model, num_tokens, first_position
            with self.endpoint.stream(lambda: _source(*arguments)) as progress:
                yield LayerStream(progress)

        return streaming()

    def receive(
        self,
        backend: Backend,
        layers: Layers,
        slot_mapping: SlotMapping,
        shard: Shards = None,
        *,
        model: str | None = None,
    ) -> None:
        """Writes what `import_kv` would. A mismatch writes nothing; after a later error the slots hold anything."""

        def target(manifests: Sequence[Manifest]) -> AbstractContextManager[Target]:
            side = Side(backend, layers, shard)
            return contextlib.nullcontext(Target(side, manifests, match(side, manifests, model), slot_mapping))

        self.endpoint.receive(target)

    def close(self) -> None:
        """Drops the connections. Peers that are waiting for this rank get a `TransferError`."""
        self.endpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def endpoint_of(channel: Channel) -> Endpoint:
    return values.instance("channel", channel, Channel).endpoint


def _source(
    backend: Backend,
    layers: Layers,
    slot_mapping: SlotMapping,
    shard: Shards,
    model: str | None,
    num_tokens: int | None,
    first_position: int | Sequence[int] | None,
) -> AbstractContextManager[Source]:
    side = Side(backend, layers, shard)
    return contextlib.nullcontext(Source(side, slot_mapping, num_tokens, first_position, model=model))


def _ranks(name: str, ranks: Sequence[int]) -> list[int]:
    if not isinstance(ranks, list | tuple | range):
        raise HalError(f"{name} must be a list of integers, not {values.show(ranks)}.")
    if ranks[_MOST_RANKS:]:
        raise HalError(f"{name} lists more than {_MOST_RANKS} ranks. List those of one tensor-parallel group.")
    listed = [values.integer(f"Each of {name}", rank, least=0) for rank in ranks]
    if not listed or len(set(listed)) < len(listed):
        raise HalError(f"{name} must list one or more ranks, each once, not {values.show(ranks)}.")
    return sorted(listed)
