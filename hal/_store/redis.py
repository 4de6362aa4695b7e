"""The storage backend on a Redis or Valkey server."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from hal._core.arithmetic import round_up
from hal._core.errors import HalError, UnavailableError
from hal._store.catalog import DEFAULT_LIMIT, NAME, Item, Written

SCHEMES = ("redis://", "rediss://", "unix://")
_PREFIX = "kv-hal:"
_INDEX = f"{_PREFIX}usage"
_OURS = re.compile(rf"{_PREFIX}({NAME})(?: (\d{{1,12}}))?".encode())  # a key, or with a size the index's entry for it
_KEYS_A_PAGE = 2000
_READ_BYTES = 256 << 10
_LIFETIME_SECONDS = 7 * 24 * 3600
_Command = tuple[object, ...]
logger = logging.getLogger(__name__)

# The index is one key, so that a server can lose it only whole. Its two totals are negative, to sort before all uses.
_WITH_INDEX = f"""
local index, lifetime = KEYS[1], {_LIFETIME_SECONDS}
local function cost(bytes)  -- as `_cost`
    local step = 2 ^ (select(2, math.frexp(bytes + 16)) - 3)
    return math.ceil((bytes + 16) / step) * step + 384
end
local function entry(key, bytes) return string.format('%s %d', key, bytes) end
local used = -redis.call('ZINCRBY', index, 0, 'bytes')
local time = redis.call('TIME')
local now = math.max(time[1] * 1e6 + time[2], tonumber(redis.call('ZRANGE', index, -1, -1, 'WITHSCORES')[2]))
local function mark(key, bytes, use) used = used + cost(bytes) * redis.call('ZADD', index, use, entry(key, bytes)) end
local function drop(listed)
    local key, bytes = listed:match('^(kv%-hal:%x+) (%d+)$')
    if redis.call('ZREM', index, listed) == 1 and key then used = used - cost(tonumber(bytes)) end
    return key and redis.call('UNLINK', key) or 0, key, tonumber(bytes)
end
local function finish(reply)
    redis.call('ZADD', index, -math.max(0, used), 'bytes')
    redis.call('EXPIRE', index, lifetime)
    if redis.call('ZCARD', index) == 1 then redis.call('DEL', index) end
    return reply
end
"""
_TOUCH = f"""{_WITH_INDEX}
local gone = {{}}
for i = 2, #KEYS do
    if redis.call('EXPIRE', KEYS[i], lifetime) == 1 then mark(KEYS[i], redis.call('STRLEN', KEYS[i]), now + i)
    else gone[#gone + 1] = i - 2 end
end
return finish(gone)
"""
# The keys are pairs of a new record and its parent, which for none is the record itself. It lists each just behind its
# parent, and evicts down to the limit. It returns the evicted records and bytes, and then the new ones that may be set.
_MAKE_ROOM = f"""{_WITH_INDEX}
local size, chosen, is_set = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3] == '1'
local limit = -(redis.call('ZSCORE', index, 'limit') or 0)
if chosen > 0 and not (is_set and limit > 0) then limit = chosen
elseif limit == 0 and used > tonumber(ARGV[4]) then limit = used end  -- a writer of version 1 had a larger one
if limit > 0 then redis.call('ZADD', index, -limit, 'limit') else
    limit = tonumber(ARGV[4])
    local info = tostring(redis.pcall('INFO', 'memory'))
    local room = tonumber(info:match('\\nmaxmemory:(%d+)') or 0)
    if room > 0 then
        local others = info:find('policy:noeviction') and math.max(0, info:match('used_memory:(%d+)') - used) or 0
        limit = math.min(limit, (room - others) / 2)
    end
end
if cost(size) > limit then return finish({{}}) end
local uses, reply = {{}}, {{0, 0}}
for i = 2, #KEYS, 2 do
    local key, parent = KEYS[i], KEYS[i + 1]
    local use = key == parent and now + #KEYS or uses[parent]
    if not use and redis.call('EXISTS', parent) == 1 then
        use = redis.call('ZSCORE', index, entry(parent, redis.call('STRLEN', parent))) or now
    end
    if use then uses[key] = use - 1 mark(key, size, use - 1) end
end
while used > limit do
    local oldest = redis.call('ZRANGEBYSCORE', index, 1, '+inf', 'LIMIT', 0, 1)[1]
    if not oldest then used = 0 break end
    local count, key, bytes = drop(oldest)
    if key then uses[key], reply[1], reply[2] = nil, reply[1] + count, reply[2] + count * bytes end
end
for i = 2, #KEYS, 2 do
    if uses[KEYS[i]] then reply[#reply + 1] = i / 2 - 1 end
end
return finish(reply)
"""
# Its first write frees memory, which lets it run on a server that is full.
_REMOVE = f"""redis.call('UNLINK', unpack(KEYS, 2)) {_WITH_INDEX}
for _, listed in ipairs(ARGV) do drop(listed) end
return finish(0)
"""
_JOIN = "redis.call('SADD', KEYS[1], ARGV[1]) redis.call('EXPIRE', KEYS[1], ARGV[2])"  # never one without the other


class RedisBackend:
    """Its keys expire, and it keeps within the store's limit by deleting the records that were used longest ago.

    limit: as for a folder. A store that has none also leaves half of a small server's room to others.
    """

    def __init__(self, url: str, limit: int | None, timeout: float) -> None:
        self._chosen, self._limit_is_set = limit or 0, False
        try:
            import redis
        except ImportError:
            raise UnavailableError("A Redis prefix store needs `pip install 'redis[hiredis]>=5.3'`.") from None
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
        if "path" not in options and not re.fullmatch(r"/*(\d+/*)?", urlsplit(url).path):  # it would use database 0
            raise _bad_url()
        options["decode_responses"] = False  # a URL that other programs use too may ask for text
        self._password = options.get("password")
        address = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.description = repr(address) + (f" (database {options['db']})" if options.get("db") else "")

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

    def write(self, names: Sequence[str], parents: Sequence[str | None], records: np.ndarray) -> Written:
        pairs = [each for name, parent in zip(names, parents, strict=True) for each in (name, parent or name)]
        limits = self._chosen, int(self._limit_is_set), DEFAULT_LIMIT
        [reply] = self._ask(_script(_MAKE_ROOM, pairs, records[0].nbytes, *limits))
        self._limit_is_set = True
        if not reply:
            raise OSError(f"its limit or its free memory has no room for a record of {records[0].nbytes:,} bytes")
        evicted, evicted_bytes, *kept = reply
        self._ask(*(("SET", _PREFIX + names[at], records[at].data, "EX", _LIFETIME_SECONDS) for at in kept))
        return Written(len(kept), evicted, evicted_bytes)

    def touch(self, names: Sequence[str]) -> list[str]:
        [gone] = self._ask(optional=[_script(_TOUCH, names)])
        return [names[at] for at in gone or ()]

    def members(self, group: str, most: int, use: bool = True) -> list[bytes]:
        key = _PREFIX + group
        return list(self._ask(("SRANDMEMBER", key, most), optional=[("EXPIRE", key, _LIFETIME_SECONDS)] * use)[0])

    def join(self, group: str, text: bytes) -> None:
        key = _PREFIX + group
        self._ask(("EVAL", _JOIN, 1, key, text, _LIFETIME_SECONDS))

    def limit(self) -> int | None:
        [score] = self._ask(("ZSCORE", _INDEX, "limit"))
        return None if score is None else -int(score)

    def scan(self) -> Iterator[Item]:
        """The index has most records' sizes and uses, so that few keys need a question of their own."""
        [clock], now = self._ask(optional=[("TIME",)]), time.time_ns()
        ahead = (clock[0] * 10**6 + clock[1]) * 1000 - now if clock else 0  # the server's clock, of ours
        listed: dict[str, Item] = {}
        for page in self._pages("ZSCAN", _INDEX):
            for entry, use in page:
                if (ours := _OURS.fullmatch(entry)) and ours[2]:
                    name, size = ours[1].decode(), int(ours[2])
                    item = Item("record", name, int(use) * 1000 - ahead, size, _cost(size), entry.decode())
                    if (other := listed.setdefault(name, item)).address != item.address:  # it once had another size
                        stale, listed[name] = sorted((other, item))
                        yield stale._replace(kind="leftover")
        seen: set[str] = set()  # a scan may give a key twice
        for page in self._pages("SCAN", match=f"{_PREFIX}*"):
            names = {ours[1].decode() for ours in map(_OURS.fullmatch, page) if ours and not ours[2]} - seen
            seen |= names
            yield from self._unlisted([name for name in names if name not in listed], now)
            yield from (listed.pop(name) for name in names if name in listed)
        yield from (item._replace(kind="leftover") for item in listed.values())

    def remove(self, items: Sequence[Item]) -> None:
        self._ask(_script(_REMOVE, [item.name for item in items], *(item.address for item in items)))

    def _pages(self, *command: str, match: str = "*") -> Iterator[list[Any]]:
        cursor = None
        while cursor != 0:
            [(cursor, page)] = self._ask((*command, cursor or 0, "MATCH", match, "COUNT", _KEYS_A_PAGE))
            yield page

    def _unlisted(self, names: list[str], now: int) -> Iterator[Item]:
        """Groups, and records that the index lacks. Asking for an exact size would count as a use."""
        questions = ("TYPE",), ("OBJECT", "IDLETIME"), ("MEMORY", "USAGE")
        replies = self._ask(optional=[(*question, _PREFIX + name) for name in names for question in questions])
        for name, kind, idle, size in zip(names, replies[::3], replies[1::3], replies[2::3], strict=True):
            if kind in (b"string", b"set"):
                used, size = now - (idle or 0) * 10**9, size or 1
                yield Item("group" if kind == b"set" else "record", name, used, size, size, _PREFIX + name)

    def _ask(self, *commands: _Command, optional: Sequence[_Command] = ()) -> list[Any]:
        """The replies, in one round trip. An `optional` one is None if it is refused, as by a read-only server."""
        with self._plain_errors():
            pipeline = self._client.pipeline(transaction=False)
            for command in (*commands, *optional):
                pipeline.execute_command(*command)
            replies = list(pipeline.execute(raise_on_error=False))  # its own error would quote the record
            for at, reply in enumerate(replies):
                if isinstance(reply, Exception):
                    if at < len(commands):
                        raise reply
                    logger.debug("The prefix store at %s refused a command: %s", self.description, reply)
                    replies[at] = None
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


def _script(text: str, names: Sequence[str], *arguments: object) -> _Command:
    return "EVAL", text, 1 + len(names), _INDEX, *(_PREFIX + name for name in names), *arguments


def _cost(nbytes: int) -> int:
    """Allocators have four sizes for each doubling, and the key and its entry take memory too."""
    return round_up(nbytes + 16, 1 << (nbytes + 16).bit_length() - 3) + 384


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
