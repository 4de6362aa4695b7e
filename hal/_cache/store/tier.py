"""The store as one of a pool's tiers."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from functools import partial

import msgspec
import numpy as np
import torch

from hal._cache.allocator import Keyed
from hal._cache.geometry import Kind
from hal._cache.pool import Pool
from hal._cache.sequence import Sequence
from hal._cache.sizes import parse_bytes
from hal._cache.store import rows
from hal._cache.store.reading import Missing, StoredPrompt, batch_size, result_in_time, start
from hal._cache.store.records import CHECKSUM_BYTES, Format, checksum
from hal._cache.store.vault import Health, Vault
from hal._cache.store.writing import WriteQueue
from hal._cache.tiers import Found, Wanted
from hal._core.errors import HalError
from hal._store.folder import FolderBackend
from hal._store.redis import SCHEMES, RedisBackend
from hal.transfer._side import Shards

_DEFAULT_LIMIT = "10GiB"
_MOST_WRITERS = 64
_TOUCHES_A_JOB = 1024
_NOTHING = Found(0, lambda _: 0)


def open_vault(place: object, limit: int | str | None, timeout: float) -> Vault:
    """It neither connects nor writes. Errors never quote `place`, which may hold a password."""
    if not isinstance(place, str | os.PathLike) or not (text := os.fsdecode(place)) or "\0" in text:
        raise HalError("prefix_store must be a folder's path or a redis:// URL.")
    nbytes = parse_bytes("store_limit", _DEFAULT_LIMIT if limit is None else limit)
    if url := re.match(r"\s*([\w+]+):/+(.*?)\s*\Z", text, re.DOTALL):  # a Path drops one of a URL's slashes
        scheme = f"{url[1].lower()}://"
        if scheme not in SCHEMES:
            raise HalError(f"prefix_store has the scheme {url[1]!r}. Use a folder, or one of {', '.join(SCHEMES)}.")
        bare_path = scheme == "unix://" and "@" not in url[2]
        return RedisBackend(f"{scheme}/{url[2]}" if bare_path else scheme + url[2], nbytes, limit is not None, timeout)
    folder = os.path.expanduser(text)
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise HalError(f"prefix_store is {text!r}, which is a file. Pass a folder.")
    return FolderBackend(folder, nbytes)


class StoreTier:
    """Copies each published column to the write queue. When that is full, the column waits in the pool's own pages."""

    name = "store"

    def __init__(self, pool: Pool, vault: Vault, timeout: float, shard: Shards) -> None:
        # It keeps only the pool's parts, because a reference cycle would delay the freeing of the pool's memory.
        self._geometry, self._storage, self._index = pool.geometry, pool.storage, pool.allocator.index
        self._keys, self._state, self._shard = pool.prefixes.keys, pool.state, shard
        self._vault, self._health = vault, Health(vault.description, timeout)
        self._queue = WriteQueue(self._health)
        self._form: Format | None = None
        self._waiting: dict[bytes, None] = {}
        self._written = [0]  # shared with the jobs, which must not keep the pool's memory alive

    @property
    def nbytes(self) -> int:
        return self._written[0]

    def use_for(self, model: str) -> None:
        self._form = Format(self._geometry, self._storage, model, self._shard)

    def clear(self) -> None:
        """Stops using the store until `use_for` names the new model."""
        self._form = None
        self._waiting.clear()

    # Reading.

    def find(self, sequence: Sequence, most: int) -> Found:
        best, form = _NOTHING, self._form
        if form is None or self._health.resting or most < self._geometry.hash_unit:
            return best
        with self._only_a_help():
            texts = result_in_time(start(partial(self._vault.members, form.group, _MOST_WRITERS)), self._health)
            for writer in form.writers(texts):
                stored = StoredPrompt(self._vault, self._health, form, self._keys, writer, sequence)
                length, lasting = stored.longest(most)
                if length > best.length:
                    best = Found(length, partial(self._fill, stored, length), best.lasting_length)
                best = best._replace(lasting_length=max(lasting, best.lasting_length))
        return best

    def _fill(self, stored: StoredPrompt, length: int, wanted: Wanted) -> int | None:
        assert self._form is not None
        with self._only_a_help():
            try:
                stored.load(self._state, length, wanted)
            except Missing as missing:
                if missing.damaged:
                    self._health.damaged()
                return missing.token
            self._touch([name for _, name in sorted(stored.read, reverse=True)])
            if stored.writer != self._form.writer:  # this pool's later records need a start under its own names
                self._waiting.update((column.key, None) for column, _ in wanted if column.key)
            return None
        return 0

    # Writing.

    def on_publish(self, keys: Collection[bytes]) -> None:
        if self._form is not None and not self._health.resting:
            self._waiting.update(dict.fromkeys(keys))
            self.enqueue_waiting()

    def on_reclaim(self, pages: Keyed, worth_saving: Collection[bytes], keep: Collection[bytes]) -> None:
        if leaving := {key: own for key, own in pages.items() if key in self._waiting}:
            self._enqueue(leaving)
            for key in leaving:
                self._waiting.pop(key, None)

    def on_free(self, sequence: Sequence) -> None:
        """Marks its records as used from the last to the first, as a prefix is useless without its start."""
        if (form := self._form) is None or self._health.resting:
            return
        self.enqueue_waiting()
        with self._only_a_help():
            needed = self._keys.needed(sequence, self._keys.resumable(sequence, sequence.length))
            needed.sort(key=lambda column: column.number * column.kind.span, reverse=True)
            self._touch(form.names(form.writer, form.shard.tp_rank, [column.key for column in needed if column.key]))

    def _touch(self, names: list[str]) -> None:
        for at in range(0, len(names) if self._queue.room > 0 else 0, _TOUCHES_A_JOB):
            some = names[at : at + _TOUCHES_A_JOB]
            self._queue.put(partial(self._vault.touch, some), sum(map(len, some)))

    def enqueue_waiting(self) -> bool:
        """Copies waiting columns as far as the queue has room. Says whether any still wait."""
        if self._waiting and self._queue.room > 0:
            self._waiting = {key: None for key in self._waiting if key in self._index}
            self._enqueue({key: self._index[key] for key in self._waiting})
        return bool(self._waiting)

    def drain(self) -> bool:
        """Waits for the queue, and says whether the store kept up."""
        return self._queue.drain()

    def _enqueue(self, pages: Keyed) -> None:
        if (form := self._form) is None:
            return
        for kind, described in zip(self._geometry.kinds, form.writer.kinds, strict=True):
            keys = [key for key in pages if key.endswith(kind.tag)]
            pieces = form.pieces(described, form.shard.tp_size, 0) or form.state_pieces(form.shard.tp_size)
            count = batch_size(pieces)
            for at in range(0, len(keys), count):
                if self._queue.room <= 0:
                    return
                batch = keys[at : at + count]
                with self._only_a_help():
                    self._put(form, kind, batch, np.array([pages[key] for key in batch]))
                for key in batch:
                    self._waiting.pop(key, None)

    def _put(self, form: Format, kind: Kind, keys: list[bytes], pages: np.ndarray) -> None:
        described = form.writer.kinds[kind.number]
        with torch.inference_mode():
            if described.layers:
                records = rows.pack(form, kind, described, pages)
            else:
                records = rows.pack_state(form, self._state, pages)
        names, member = form.names(form.writer, form.shard.tp_rank, keys), msgspec.json.encode(form.writer)
        job = partial(_write, self._vault, form.group, member, names, records.numpy(), self._written)
        self._queue.put(job, records.nbytes)

    @contextlib.contextmanager
    def _only_a_help(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._health.failed(error)


def _write(vault: Vault, group: str, member: bytes, names: list[str], records: np.ndarray, written: list[int]) -> None:
    for name, record in zip(names, records, strict=True):
        record[:CHECKSUM_BYTES] = np.frombuffer(checksum(name, record), np.uint8)
    vault.join(group, member)
    vault.write(names[::-1], records[::-1])  # so that a prefix's start is the more recently used
    written[0] += records.nbytes
