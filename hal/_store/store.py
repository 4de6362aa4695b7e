"""The prefix store's public face, for an engine that has its own cache and block tables."""

import math
import os
from array import array

import numpy as np

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.prefix_keys import digest
from hal._core.tensors import Indices, index_tensor
from hal._core.values import parse_bytes
from hal._store.prefixes import LayerGroup, Missing, PlainPrompt, StoredPrefixes, require_shard, slots_at
from hal._store.records import Records
from hal._store.schema import LayerSlots, Schema
from hal.transfer._rows.side import Layers, Shards, Side, SlotMapping

_SPAN = 16


class PrefixStore:
    """Saves prompts from an engine's own cache in a prefix store, and loads them back. One thread may use it at a time.

    The layers must be causal and keep every token. Trouble in the store is a miss and a warning, never an error.

    Args:
        prefix_store: A folder or a `redis://` URL.
        backend: The backend that the layers belong to.
        layers: The engine's layers, as `Backend.wrap` gives them. Their fixed scales must not change afterwards.
        model: Any text that identifies the weights, and all else that the keys depend on, such as windows.
        shard: This rank's heads, or a list with one shard for each layer. A process group of several ranks needs it.
        store_limit: As for `KVCache`.
        store_timeout: As for `KVCache`.
        staging_memory: The host memory for records that wait to be loaded, or that overflow the write queue.

    Raises:
        HalError: If an argument is malformed. So do the methods.
        UnavailableError: If the store needs a library that is missing.
    """

    def __init__(
        self,
        prefix_store: str | os.PathLike[str],
        backend: Backend,
        layers: Layers,
        *,
        model: str,
        shard: Shards = None,
        store_limit: int | str | None = None,
        store_timeout: float = 2.0,
        staging_memory: int | str = "1GiB",
    ) -> None:
        if not values.instance("model", model, str).strip():
            raise HalError("model is empty. Pass a text that identifies the weights.")
        self._side = side = Side(backend, layers, shard)
        if any(layer.spec.tokens_per_entry > 1 for layer in side.layers):
            raise UnsupportedError("PrefixStore takes a slot for each token. Give compressed layers to a KVCache.")
        self._shard = shard
        require_shard(shard)
        self._records = Records(prefix_store, store_limit, store_timeout, parse_bytes("staging_memory", staging_memory))
        self._unit, count = math.lcm(*(layer.spec.block_size for layer in side.layers)), len(side.layers)
        schema, group = Schema(model, side, [(None, None)] * count), LayerGroup(tuple(range(count)), _SPAN)
        self._prefixes = StoredPrefixes(self._records, schema, [group], _SPAN)

    def find(self, tokens: Indices, *, start: int = 0, adapter: str | None = None, salt: str | None = None) -> int:
        """Looks a prompt up. It reads the hit into staging memory, so a damaged record is no hit.

        Args:
            tokens: The token ids, from the prompt's first. Leave out the last one if it must run to give logits.
            start: How many of them the engine already has. Their records are not read.
            adapter: As for `KVCache.add`.
            salt: As for `KVCache.add`.

        Returns:
            The token at which the hit ends, which is the end of a block, or `start` if the store adds nothing.
        """
        return self._hit(_prompt(tokens, start, adapter, salt), start, None)

    def load(
        self,
        tokens: Indices,
        slot_mapping: SlotMapping,
        *,
        start: int = 0,
        adapter: str | None = None,
        salt: str | None = None,
    ) -> int:
        """Writes a prompt's hit into the layers. The other arguments are those of `find`.

        Args:
            slot_mapping: The slots of the tokens from `start` on, shaped as for `hal.transfer.export_kv`.

        Returns:
            What `find` would now. The store may have lost records meanwhile, and later slots may hold anything.
        """
        prompt = _prompt(tokens, start, adapter, salt)
        tables = self._tables(slot_mapping, len(prompt.tokens) - start)
        return self._hit(prompt, start, tables.__getitem__)

    def save(
        self,
        tokens: Indices,
        slot_mapping: SlotMapping,
        *,
        start: int = 0,
        reused: int = 0,
        wait: bool = False,
        adapter: str | None = None,
        salt: str | None = None,
    ) -> None:
        """Copies a prompt out of the layers, in whole records of 16 tokens, and writes it in the background.

        Args:
            tokens: The token ids whose keys are in the layers, from the prompt's first.
            slot_mapping: The slots of all those tokens, shaped as for `hal.transfer.export_kv`.
            start: How many of them an earlier call has saved.
            reused: How many of them were a hit, in the engine or in the store. Those are saved if the store lacks them.
            wait: Whether to return only once they are in the store. Otherwise what finds the queue full is not saved.
            adapter: As for `KVCache.add`.
            salt: As for `KVCache.add`.
        """
        prompt, records = _prompt(tokens, start, adapter, salt), self._records
        tables, columns = self._tables(slot_mapping, len(prompt.tokens)), range(start // _SPAN, len(tokens) // _SPAN)
        old, wait = values.integer("reused", reused, least=0) // _SPAN - columns.start, values.flag("wait", wait)
        require_shard(self._shard)
        if records.resting:
            return
        with records.reporting():
            names = self._prefixes.names(0, [digest(prompt, _SPAN, (column + 1) * _SPAN) for column in columns])
            present = np.zeros(len(names), bool)
            present[: max(0, old)] = records.has(names[: max(0, old)])
            lacking, count = np.flatnonzero(~present), self._prefixes.batch_size(0)
            for batch in (lacking[at : at + count] for at in range(0, len(lacking), count)):
                if not (records.has_room or (wait and records.drain())):
                    break
                positions = ((columns.start + batch[:, None]) * _SPAN + np.arange(_SPAN)).ravel()
                self._prefixes.save(0, [names[at] for at in batch], slots_at(tables.__getitem__, positions))
            records.touch(names)
        if wait:
            self.flush()

    def flush(self) -> None:
        """Returns once every save so far is in the store, or the store has failed or timed out."""
        self._records.drain()

    def _hit(self, prompt: PlainPrompt, start: int, slots: LayerSlots | None) -> int:
        require_shard(self._shard)
        if self._records.resting:
            return start
        with self._records.reporting():
            stored, length, _ = self._prefixes.find(prompt, len(prompt.tokens), self._unit)
            while start < length:
                try:
                    stored.load(0, range(start, length), slots)
                    break
                except Missing as missing:
                    length = missing.token // self._unit * self._unit
            stored.touch()
            return max(start, length)
        return start

    def _tables(self, slot_mapping: SlotMapping, count: int) -> list[np.ndarray]:
        tables = self._side.tables(slot_mapping)
        if any(table.shape[1] != count or (table < 0).any() for table in tables):
            raise HalError(f"slot_mapping must have a slot for each of {count} tokens, and none of -1.")
        if any((np.diff(np.sort(table)) == 0).any() for table in {id(each): each for each in tables}.values()):
            raise HalError("slot_mapping holds a slot twice. Give each token a slot of its own.")
        return tables


def _prompt(tokens: Indices, start: int, adapter: str | None, salt: str | None) -> PlainPrompt:
    if (ids := index_tensor("tokens", tokens)).ndim != 1:
        raise HalError(f"tokens has shape {tuple(ids.shape)}. Pass a flat list of token ids.")
    values.integer("start", start, least=0, most=len(ids))
    for name, text in (("adapter", adapter), ("salt", salt)):
        if text is not None:
            values.instance(name, text, str)
    return PlainPrompt(array("q", ids.tolist()), adapter, salt)
