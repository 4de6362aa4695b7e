"""The pool's sending end of a `Channel`. A refusal is raised inside the transfer, so that the peers hear of it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator

from hal._cache import exchange
from hal._cache.pool import Pool
from hal._cache.step import CacheStep
from hal._core import values
from hal._core.errors import HalError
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


class Streaming:
    """Sends a request during the step that ends its prompt: one that is open, or one that opens in the block."""

    def __init__(self, pool: Pool, channel: Channel, request: Hashable, shard: Shards, model: str | None) -> None:
        self._pool, self._channel, self._request, self._shard, self._model = pool, channel, request, shard, model
        self._held = contextlib.ExitStack()
        self._joined = False
        self._sending: tuple[CacheStep, LayerStream] | None = None

    @contextlib.contextmanager
    def around(self, last_step: CacheStep | None, on_step: list[Callable[[CacheStep], None]]) -> Iterator[None]:
        with self._held:
            on_step.append(self._watch)
            try:
                self._pool.find(self._request)
                if last_step is not None and last_step._open:
                    self._watch(last_step)
                yield
                if self._sending is None:
                    raise HalError(
                        f"No step in the block ended the prompt of request {values.show(self._request)}. "
                        "Run the prompt inside the block, or use send_sequence."
                    )
            except Exception as error:
                if not self._joined:
                    self._channel._refuse(error)
                raise
            finally:
                on_step.remove(self._watch)
            step, stream = self._sending
            if not step._open and not step._abandoned:  # committed, so every layer is stored, by `attend` or not
                stream._all_ready()

    def _watch(self, step: CacheStep) -> None:
        pool, request = self._pool, self._request
        if self._joined or request not in step.requests:
            return
        sequence = pool.find(request)
        if sequence.length + step.q_lens[step.requests.index(request)] >= sequence.prompt_length:
            self._joined = True
            opening = self._channel._stream(lambda: exchange.sending(pool, step, request, self._shard, self._model))
            stream = self._held.enter_context(opening)
            self._sending = step, stream
            step._on_layer.append(stream.ready)
            self._held.callback(step._on_layer.remove, stream.ready)
