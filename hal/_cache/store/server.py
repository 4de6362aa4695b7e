"""A vault on a Redis or Valkey server."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from hal._core.errors import HalError, UnavailableError

SCHEMES = ("redis://", "rediss://", "unix://")
_PREFIX = "kv-hal:"
_LONGEST_HEADER = 200


class ServerVault:
    """The server's own `maxmemory-policy` decides what it drops."""

    def __init__(self, url: str, timeout: float) -> None:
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
        return [bool(count) for count in self._each("EXISTS", [(name,) for name in names])]

    def read(self, names: Sequence[str], into: np.ndarray) -> list[int | None]:
        """The replies go from the socket straight into the rows, as redis-py would copy each one several times."""
        pool = self._client.connection_pool
        with self._plain_errors():
            connection = pool.get_connection()
            try:
                connection.send_packed_command(connection.pack_commands([("GET", _PREFIX + name) for name in names]))
                with connection._sock.makefile("rb") as replies:  # noqa: SLF001
                    return [_read_reply(replies, row) for row in into]
            except BaseException:
                connection.disconnect()
                raise
            finally:
                pool.release(connection)

    def write(self, names: Sequence[str], records: np.ndarray) -> None:
        self._each("SET", [(name, record.data) for name, record in zip(names, records, strict=True)])

    def touch(self, names: Sequence[str]) -> None:
        self._each("TOUCH", [(name,) for name in names])

    def members(self, group: str, most: int) -> list[bytes]:
        return list(self._each("SRANDMEMBER", [(group, most)])[0])

    def join(self, group: str, text: bytes) -> None:
        self._each("SADD", [(group, text)])

    def _each(self, command: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The replies to one command for each name, in one round trip."""
        with self._plain_errors():
            pipeline = self._client.pipeline(transaction=False)
            for name, *arguments in calls:
                pipeline.execute_command(command, _PREFIX + name, *arguments)
            replies = pipeline.execute(raise_on_error=False)  # its own error would quote the record
            if errors := [reply for reply in replies if isinstance(reply, Exception)]:
                raise errors[0]
            return list(replies)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except self._redis.TimeoutError:
            raise TimeoutError from None
        except self._redis.RedisError as error:
            text = str(error).replace(self._password, "***") if self._password else str(error)
            raise OSError(text[:200]) from None


def _read_reply(replies: io.BufferedReader, row: np.ndarray) -> int | None:
    """Fills `row` from the reply to one GET if it has the same size. Returns that size, or None if there is no key."""
    header = replies.readline(_LONGEST_HEADER).rstrip()
    if header in (b"$-1", b"_"):  # the second is from a URL that asks for protocol 3
        return None
    if not header.startswith(b"$"):
        raise OSError(header.decode(errors="replace") or "the server closed the connection")
    size = int(header[1:])
    parts = (min(len(row), size - start) for start in range(0, size, len(row)))  # one, unless the record is too long
    if any(replies.readinto(row.data[:part]) != part for part in parts) or replies.read(2) != b"\r\n":
        raise OSError("the server closed the connection")
    return size


def _bad_url() -> HalError:
    """The URL is not quoted, as it may hold a password."""
    return HalError(
        "prefix_store is no valid Redis URL. Write redis://[user:password@]host[:port][/database], "
        "and percent-encode any special character in the password."
    )
