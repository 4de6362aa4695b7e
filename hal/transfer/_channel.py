"""Sends sequences from one tensor-parallel group of processes to another."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
import torch.distributed as dist

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError, UnavailableError, summarise
from hal.transfer import _protocol
from hal.transfer._link import Link
from hal.transfer._manifest import Manifest, integers
from hal.transfer._match import match
from hal.transfer._messages import BUFFERS, Staging
from hal.transfer._protocol import End, OpenTarget, Outcome
from hal.transfer._side import Layers, Shards, Side, SlotMapping
from hal.transfer._source import Source
from hal.transfer._stream import LayerStream
from hal.transfer._target import Target

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

OpenSource = Callable[[], AbstractContextManager[Source]]


class Channel:
    """A one-way connection from the `senders` to the `receivers`, which are torch.distributed ranks.

    Each of those ranks, and no other, makes it and takes part in every transfer, one transfer at a time. A refusal
    on any rank is raised on all, and the channel goes on. A lost peer raises `TransferError`, and closes it.

    timeout: seconds that any one wait for a peer may last, the wait for a transfer to start among them.
    staging_bytes: the most that this rank holds in buffers, whatever the sequence's length.
    store, rank: by default those of `torch.distributed.init_process_group`.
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
    ) -> None:
        if not dist.is_available():
            raise UnavailableError("This build of torch lacks torch.distributed. Move snapshots as files instead.")
        senders, receivers = _ranks("senders", senders), _ranks("receivers", receivers)
        if both := sorted({*senders} & {*receivers}):
            raise HalError(f"Rank {both[0]} is both a sender and a receiver. Within a process, use import_kv.")
        if not 0.001 <= values.real("timeout", timeout) <= 1e6:
            raise HalError(f"timeout must be from 0.001 to 1e6 seconds, not {timeout}.")
        message_bytes = values.integer("staging_bytes", staging_bytes, least=1024, most=2**62) // BUFFERS
        if store is None and rank is None and dist.is_initialized():
            store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
            values.integer("Each rank", max(*senders, *receivers), least=0, most=dist.get_world_size() - 1)
        if store is None or rank is None:
            raise HalError("Call torch.distributed.init_process_group first, or pass both store= and rank=.")
        if values.integer("rank", rank, least=0) not in (*senders, *receivers):
            raise HalError(f"Rank {rank} is neither a sender nor a receiver, so it must not make this Channel.")
        name = f"kv-hal/{senders} to {receivers}"
        link = Link(store, rank, [*senders, *receivers], name, timeout)
        self._sends, self._busy = rank in senders, threading.Lock()
        self._end = End(link, Staging(link), rank, receivers if self._sends else senders, message_bytes)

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
        options: dict[str, Any] = {"model": model, "num_tokens": num_tokens, "first_position": first_position}
        with self.stream(backend, layers, slot_mapping, shard, **options) as stream:
            stream._all_ready()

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

        def source() -> Source:
            return Source(Side(backend, layers, shard), slot_mapping, num_tokens, first_position, model=model)

        return self._stream(lambda: contextlib.nullcontext(source()))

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

        self._receive(target)

    def close(self) -> None:
        """Drops the connections. Peers that are waiting for this rank get a `TransferError`."""
        self._end.link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _turn(self, sends: bool) -> Iterator[tuple[Outcome, contextlib.ExitStack]]:
        """What is entered on the stack sees the transfer's error, if any, as it exits."""
        if sends != self._sends:
            role = "sender" if self._sends else "receiver"
            raise HalError(f"Rank {self._end.rank} is a {role} on this channel. Make another for the other direction.")
        if not self._busy.acquire(blocking=False):
            raise HalError("This channel is in the middle of a transfer. Wait for it, or make another Channel.")
        with contextlib.ExitStack() as held:
            held.callback(self._busy.release)
            outcome = Outcome(self._end)
            yield outcome, held
            if outcome.error is not None:
                raise outcome.error

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """A rank that leaves the protocol midway cannot rejoin it."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _refuse(self, error: Exception) -> None:
        """Plays a transfer that fails at once, so that the peers do not wait for it."""

        def fail() -> NoReturn:
            raise HalError(summarise(error))

        with contextlib.suppress(HalError), self._stream(fail):
            pass

    def _receive(self, open_target: OpenTarget) -> None:
        with self._turn(sends=False) as (outcome, held), self._in_step():
            _protocol.receive(self._end, outcome, open_target, held)

    @contextlib.contextmanager
    def _stream(self, open_source: OpenSource) -> Iterator[LayerStream]:
        with self._turn(sends=True) as (outcome, held):
            source = None
            with outcome.catching():
                source = held.enter_context(open_source())
            if source is None:
                with self._in_step():
                    _protocol.send(self._end, outcome, None, lambda _: None)
            else:
                yield from self._alongside(outcome, source)

    def _alongside(self, outcome: Outcome, source: Source) -> Iterator[LayerStream]:
        device = source.side.backend.device
        stream = LayerStream(len(source.manifest.layers), device)

        def send() -> None:
            # On a stream of its own, packing does not queue behind the later layers' kernels.
            with self._in_step(), contextlib.nullcontext() if device.type == "cpu" else torch.Stream(device) as own:
                with torch.inference_mode():
                    _protocol.send(self._end, outcome, source, stream._await)
                if own is not None:
                    own.synchronize()

        # Leaving the executor joins its thread, so the blocks are no longer read when the caller has them back.
        with ThreadPoolExecutor(1, "hal-send") as executor:
            sent = executor.submit(send)
            try:
                yield stream
                stream._finish()
                sent.result()
            except BaseException:
                stream._abort()
                raise


def _ranks(name: str, ranks: Sequence[int]) -> list[int]:
    listed = integers(name, list(ranks) if isinstance(ranks, range) else ranks, values.INT32_MAX)
    if not listed or len(set(listed)) < len(listed):
        raise HalError(f"{name} must list one or more ranks, each once, not {values.show(ranks)}.")
    return sorted(listed)
