"""The storage backend on a Redis or Valkey server."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from hal._core.errors import HalError, UnavailableError

SCHEMES = ("redis://", "rediss://", "unix://")
_PREFIX = "kv-hal:"
_READ_BYTES = 256 << 10
_LIFETIME_SECONDS = 7 * 24 * 3600
_Command = tuple[object, ...]
logger = logging.getLogger(__name__)

# Marks records as used, in order. With a size, they are about to be written: it drops the least recently used down to
# the limit, and returns how many of them still fit. The index is one key, so that a server can lose it only whole.
_USE = """
local index, lifetime, size, limit = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local function cost(bytes)  -- allocators have four sizes for each doubling, and the key and its entry take memory too
    local step = 2 ^ (math.floor(math.log(bytes + 16) / math.log(2)) - 2)
    return math.ceil((bytes + 16) / step) * step + 384
end
local used = -redis.call('ZINCRBY', index, 0, 'bytes')
if ARGV[4] == 'default' then
    local info = tostring(redis.pcall('INFO', 'memory'))
    local room = tonumber(info:match('\\nmaxmemory:(%d+)') or 0)
    if room > 0 then
        local others = info:find('policy:noeviction') and math.max(0, info:match('used_memory:(%d+)') - used) or 0
        limit = math.min(limit, (room - others) / 2)
    end
end
local fitting = size > 0 and math.max(0, math.min(#KEYS - 1, math.floor(limit / cost(size)))) or #KEYS - 1
local time = redis.call('TIME')
local now = math.max(time[1] * 1e6 + time[2], tonumber(redis.call('ZRANGE', index, -1, -1, 'WITHSCORES')[2]))
for i = #KEYS - fitting + 1, #KEYS do
    local bytes = size > 0 and size or redis.call('EXPIRE', KEYS[i], lifetime) * redis.call('STRLEN', KEYS[i])
    if bytes > 0 then
        used = used + cost(bytes) * redis.call('ZADD', index, now + i, string.format('%s %d', KEYS[i], bytes))
    end
end
while size > 0 and fitting > 0 and used > limit do
    local oldest = redis.call('ZRANGEBYSCORE', index, 1, '+inf', 'LIMIT', 0, 1)[1]
    if not oldest then used = 0 break end
    redis.call('ZREM', index, oldest)
    local key, bytes = oldest:match('^(kv%-hal:%x+) (%d+)$')
    if key then
        redis.call('UNLINK', key)
        used = used - cost(tonumber(bytes))
    end
end
redis.call('ZADD', index, -math.max(0, used), 'bytes')
redis.call('EXPIRE', index, lifetime)
return fitting
"""
_JOIN = "redis.call('SADD', KEYS[1], ARGV[1]) redis.call('EXPIRE', KEYS[1], ARGV[2])"  # never one without the other


class RedisBackend:
    """Its keys expire, and it keeps within `limit` bytes by deleting the records that were used longest ago.

    A limit that the user has not `chosen` also leaves half of a small server's room to others.
    """

    def __init__(self, url: str, limit: int, chosen: bool, timeout: float) -> None:
        self._limit = limit, "chosen" if chosen else "default"
        try:
            import redis
        except ImportError:
            raise UnavailableError('A Redis prefix store needs redis-py: pip install ".[redis]".') from None
        self._redis: Any = redis
        try:
            no_retry = self._redis.retry.Retry(self._redis.backoff.NoBackoff(), 0)
            password = os.environ.get("HAL_REDIS_PASSWORD") or None  # one in the URL takes its place
            self._client = self._redis.Redis.from_url(
                url,
                password=password,
                socket_timeout=timeout,
                socket_connect_timeout=timeout,
                retry=no_retry,
                protocol=2,
                socket_read_size=_READ_BYTES,
            )
        except ValueError:
            raise _bad_url() from None
        options = self._client.connection_pool.connection_kwargs
        # In a URL with "/", "?" or "#" in its password, the parser takes part of the password for the host.
        if url.count("@") != urlsplit(url).netloc.count("@"):
            raise _bad_url()
        self._password = options.get("password")
        self.description = repr(options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}")

    def has(self, names: Sequence[str]) -> list[bool]:
        return [bool(count) for count in self._ask(*(("EXISTS", _PREFIX + name) for name in names))]

    def read(self, names: Sequence[str], into: np.ndarray) -> list[int | None]:
        """It takes one reply at a time. A pipeline would hold them all, in fresh pages, which are slow."""
        pool = self._client.connection_pool
        with self._plain_errors():
            connection = pool.get_connection()
            try:
                connection.send_packed_command(connection.pack_commands([("GET", _PREFIX + name) for name in names]))
                return [_fill(row, connection.read_response()) for row in into]
            except BaseException:
                connection.disconnect()
                raise
            finally:
                pool.release(connection)

    def write(self, names: Sequence[str], records: np.ndarray) -> None:
        [fitting] = self._ask(self._use(names, records[0].nbytes))
        if not fitting:
            raise OSError(f"its limit or its free memory has no room for a record of {records[0].nbytes:,} bytes")
        last = zip(names[-fitting:], records[-fitting:], strict=True)
        self._ask(*(("SET", _PREFIX + name, record.data, "EX", _LIFETIME_SECONDS) for name, record in last))

    def touch(self, names: Sequence[str]) -> None:
        self._ask(renewal=self._use(names, 0))

    def members(self, group: str, most: int) -> list[bytes]:
        key = _PREFIX + group
        return list(self._ask(("SRANDMEMBER", key, most), renewal=("EXPIRE", key, _LIFETIME_SECONDS))[0])

    def join(self, group: str, text: bytes) -> None:
        key = _PREFIX + group
        self._ask(("EVAL", _JOIN, 1, key, text, _LIFETIME_SECONDS))

    def _use(self, names: Sequence[str], size: int) -> _Command:
        keys = [_PREFIX + name for name in ("usage", *names)]
        return "EVAL", _USE, len(keys), *keys, _LIFETIME_SECONDS, size, *self._limit

    def _ask(self, *commands: _Command, renewal: _Command = ()) -> list[Any]:
        """The replies, in one round trip. The `renewal` may be refused, as by a server that is only ours to read."""
        with self._plain_errors():
            pipeline = self._client.pipeline(transaction=False)
            for command in filter(None, (*commands, renewal)):
                pipeline.execute_command(*command)
            replies = list(pipeline.execute(raise_on_error=False))  # its own error would quote the record
            if renewal and isinstance(refusal := replies.pop(), Exception):
                logger.debug("The prefix store at %s did not renew its keys: %s", self.description, refusal)
            if errors := [reply for reply in replies if isinstance(reply, Exception)]:
                raise errors[0]
            return replies

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except self._redis.TimeoutError:
            raise TimeoutError from None
        except self._redis.RedisError as error:
            text = str(error).replace(self._password, "***") if self._password else str(error)
            raise OSError(text[:200]) from None


def _fill(row: np.ndarray, reply: bytes | None) -> int | None:
    if reply is not None and len(reply) == len(row):
        row[:] = np.frombuffer(reply, np.uint8)
    return None if reply is None else len(reply)


def _bad_url() -> HalError:
    """The URL is not quoted, as it may hold a password."""
    return HalError(
        "prefix_store is no valid Redis URL. Write redis://[user:password@]host[:port][/database], "
        "and percent-encode any special character in the password."
    )
