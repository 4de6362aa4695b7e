"""The pool's sending end of a `Channel`. A refusal is raised inside the transfer, so that the peers hear of it."""

import contextlib
from collections.abc import Hashable, Iterator

from hal._contract import values
from hal._contract.errors import HalError
from hal._pool import exchange
from hal._pool.pool import Pool
from hal._pool.step import CacheStep
from hal.transfer._channel import Channel
from hal.transfer._side import Shards
from hal.transfer._source import Source
from hal.transfer._stream import LayerStream


def channel_of(channel: Channel) -> Channel:
    return values.instance("channel", channel, Channel)


@contextlib.contextmanager
def sending_settled(pool: Pool, request: Hashable, shard: Shards, model: str | None) -> Iterator[Source]:
    with contextlib.ExitStack() as held:
        with pool.lock:
            pool.settled(request)
            source = held.enter_context(exchange.sending(pool, None, request, shard, model))
        yield source


@contextlib.contextmanager
def streaming(
    pool: Pool, step: CacheStep | None, channel: Channel, request: Hashable, shard: Shards, model: str | None
) -> Iterator[LayerStream]:
    def open_source() -> contextlib.AbstractContextManager[Source]:
        pool.resident(request)
        if request not in (pool.stepping or ()):
            raise HalError(f"Request {values.show(request)} is in no open step. Open one first, or use send_sequence.")
        return exchange.sending(pool, step, request, shard, model)

    with channel._stream(open_source) as stream:
        assert step is not None
        step._on_layer.append(stream.ready)
        try:
            yield stream
        finally:
            step._on_layer.remove(stream.ready)
