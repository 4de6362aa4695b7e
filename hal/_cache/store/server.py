"""A vault on a Redis or Valkey server."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hal._core.errors import HalError, UnavailableError

SCHEMES = ("redis://", "rediss://", "unix://")
_PREFIX = "kv-hal:"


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
            self._client = self._redis.Redis.from_url(
                url, socket_timeout=timeout, socket_connect_timeout=timeout, retry=no_retry
            )
        except ValueError:
            raise _bad_url() from None
        options = self._client.connection_pool.connection_kwargs
        # In a URL with "/", "?" or "#" in its password, the parser takes part of the password for the host.
        if "@" in url and not (options.get("password") or options.get("username")):
            raise _bad_url()
        self._password = options.get("password")
        self.description = repr(options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}")

    def has(self, names: Sequence[str]) -> list[bool]:
        return [bool(count) for count in self._each("EXISTS", [(name,) for name in names])]

    def read(self, names: Sequence[str], into: np.ndarray) -> list[int | None]:
        records = self._each("GET", [(name,) for name in names])
        for record, row in zip(records, into, strict=True):
            if record is not None and len(record) == len(row):
                row[:] = np.frombuffer(record, np.uint8)
        return [None if record is None else len(record) for record in records]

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


def _bad_url() -> HalError:
    """The URL is not quoted, as it may hold a password."""
    return HalError(
        "prefix_store is no valid Redis URL. Write redis://[user:password@]host[:port][/database], "
        "and percent-encode any special character in the password."
    )
