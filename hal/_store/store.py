"""The prefix store's public face, for an engine that has its own cache and block tables."""

import logging
import math
import os
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from hal._backend.backend import Backend
from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import Field
from hal._core.tensors import Indices, index_tensor, require_dense, require_writable
from hal._core.values import parse_bytes
from hal._store.prefixes import LayerGroup, Missing, PlainPrompt, StoredPrefixes, StoredPrompt, require_shard, slots_at
from hal._store.records import Records
from hal._store.schema import Schema
from hal._store.stats import StoreStats
from hal.transfer._rows.shards import HeadShard
from hal.transfer._rows.side import Layers, Shards, Side, SlotMapping

_SPAN = 16
StateSlots: TypeAlias = Mapping[int, int | Sequence[int]]


class PrefixStore:
    """Saves prompts from an engine's own cache in a prefix store, and loads them back. One thread may use it at a time.

    The layers must be causal. Trouble in the store is a miss and a warning, never an error.

    Args:
        prefix_store: A folder or a `redis://` URL.
        backend: The backend that the layers belong to.
        layers: The engine's layers, as `Backend.wrap` gives them. Their fixed scales must not change afterwards.
        model: Any text that identifies the weights, and all else that the keys depend on.
        label: What `hal store` calls the model. It is `model` by default, and plays no part in a hit.
        windows: For each layer, the `window` of its `AttentionSpec`, if the engine keeps only that of it.
        chunks: The same for `chunk`.
        model_has_windows: Whether `model` identifies the windows and chunks too. An engine that keeps only those then
            shares records with one that keeps every token, and not with a pool.
        states: For each recurrent layer, its tensors `[slots, ...]` by name. With these, `layers` may be empty.
        shard: This rank's heads, or a list with one shard for each layer. A process group of several ranks needs it.
        store_limit: As for `KVCache`.
        store_timeout: As for `KVCache`.
        staging_memory: The host memory for records that wait to be loaded, or that overflow the write queue.
        logger: It takes the place of a logger under `hal`. It hears when the store is first reached, at level INFO, and
            each time that it is lost or back, at WARNING.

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
        label: str | None = None,
        windows: Sequence[int | None] | None = None,
        chunks: Sequence[int | None] | None = None,
        model_has_windows: bool = False,
        states: Sequence[Mapping[str, torch.Tensor]] = (),
        shard: Shards = None,
        store_limit: int | str | None = None,
        store_timeout: float = 2.0,
        staging_memory: int | str = "1GiB",
        logger: logging.Logger | None = None,
    ) -> None:
        if not values.instance("model", model, str).strip():
            raise HalError("model is empty. Pass a text that identifies the weights.")
        label = model if label is None else values.instance("label", label, str)
        if logger is not None:
            values.instance("logger", logger, logging.Logger)
        self._states = _checked_states(states)
        fields = [
            [Field(name, x.dtype, x.shape[1:], per="sequence") for name, x in own.items()] for own in self._states
        ]
        self._side = side = Side(backend, layers, shard, states=fields)
        if any(layer.spec.tokens_per_entry > 1 for layer in side.layers):
            raise UnsupportedError("PrefixStore takes a slot for each token. Give compressed layers to a KVCache.")
        self._shard = shard
        require_shard(shard)
        staging_bytes = parse_bytes("staging_memory", staging_memory)
        self._records = Records(prefix_store, store_limit, store_timeout, staging_bytes, logger)
        self._unit = math.lcm(*(layer.spec.block_size for layer in side.layers))
        reaches = list(zip(self._reaches("windows", windows), self._reaches("chunks", chunks), strict=True))
        self._groups: list[LayerGroup] = []
        for reach in dict.fromkeys(reaches):
            own = tuple(layer for layer, each in enumerate(reaches) if each == reach)
            block = math.lcm(*(side.layers[layer].spec.block_size for layer in own))
            self._groups.append(LayerGroup(own, _SPAN, partial(_first_needed, *reach, block) if any(reach) else None))
        if values.flag("model_has_windows", model_has_windows):
            reaches = [(None, None)] * len(reaches)
        if fields:
            self._groups.append(LayerGroup((), 1, lambda length: max(0, length - 1)))
        rank = None if side.layers or shard is None else values.instance("shard", shard, HeadShard)
        self._prefixes = StoredPrefixes(self._records, Schema(model, side, reaches, rank), self._groups, _SPAN, label)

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

        def read(stored: StoredPrompt, length: int) -> bool:
            for number in range(len(self._groups)):
                stored.load(number, self._lacking(number, start, length), None)
            return True

        return self._hit(_prompt(tokens, start, adapter, salt), start, read)

    def load(
        self,
        tokens: Indices,
        slot_mapping: SlotMapping,
        *,
        start: int = 0,
        state_slots: StateSlots | None = None,
        adapter: str | None = None,
        salt: str | None = None,
    ) -> int:
        """Writes a prompt's hit into the layers. The other arguments are those of `find`.

        Args:
            slot_mapping: The slots of the tokens from `start` on, shaped as for `hal.transfer.export_kv`. A layer with
                a window or a chunk may have -1 in the blocks that the next token does not see.
            state_slots: With `states`, `{length: slot}` says where the state after that many tokens goes. A list
                in place of the slot has one for each recurrent layer. The hit's length must be among these.

        Returns:
            What `find` would now. The store may have lost records meanwhile, and later slots may hold anything. If the
            shorter hit needs slots that were not given, it is `start`.
        """
        prompt, places = _prompt(tokens, start, adapter, salt), self._state_slots(state_slots)
        tables = self._tables(slot_mapping, len(prompt.tokens) - start)

        def has_slots(length: int) -> bool:
            for number, group in enumerate(self._groups):
                lacking = self._lacking(number, start, length)
                if any((tables[x][:, lacking.start - start : length - start] < 0).any() for x in group.layers):
                    return False
            return not self._states or length in places

        def fill(stored: StoredPrompt, length: int) -> bool:
            for number, group in enumerate(self._groups if (fits := has_slots(length)) else ()):
                lacking = self._lacking(number, start, length)
                if group.layers:
                    stored.load(number, lacking, slots_at(tables.__getitem__, np.arange(lacking.start, length) - start))
                else:
                    self._load_state(stored, length, places[length])
            return fits

        whole = max(places, default=0) if self._states else len(prompt.tokens) // self._unit * self._unit
        if (self._states and not places) or (start < whole and not has_slots(whole)):
            raise HalError("A hit needs a slot for each token that its windows see, and state_slots for its states.")
        return self._hit(prompt, start, fill)

    def save(
        self,
        tokens: Indices,
        slot_mapping: SlotMapping,
        *,
        start: int = 0,
        reused: int = 0,
        state_slots: StateSlots | None = None,
        wait: bool = False,
        adapter: str | None = None,
        salt: str | None = None,
    ) -> None:
        """Copies a prompt out of the layers, in whole records of 16 tokens, and writes it in the background.

        The engine may reuse the slots once it returns. Call it for a prompt that was all a hit too, as it writes again
        whatever the store has lost.

        Args:
            tokens: The token ids whose keys are in the layers, from the prompt's first.
            slot_mapping: The slots of all those tokens, shaped as for `hal.transfer.export_kv`. A layer with a window
                or a chunk has -1 where it holds no keys.
            start: How many of them an earlier call has saved. Those are saved again if the store has lost them.
            reused: How many of them were a hit, in the engine or in the store. So are those.
            state_slots: Where the engine holds states, as for `load`. Each length is a multiple of 16. A hit can end
                only at one of them.
            wait: Whether to return only once they are in the store. Otherwise what finds the queue full is not saved.
            adapter: As for `KVCache.add`.
            salt: As for `KVCache.add`.
        """
        prompt, records, places = _prompt(tokens, start, adapter, salt), self._records, self._state_slots(state_slots)
        length, wait = len(prompt.tokens), values.flag("wait", wait)
        tables, old = self._tables(slot_mapping, length), max(start, values.integer("reused", reused, least=0))
        if any(end > length or end % _SPAN for end in places):
            raise HalError(f"state_slots must have lengths that are multiples of {_SPAN}, and at most {length}.")
        require_shard(self._shard)
        with records.reporting():
            held = {x: self._prefixes.own(prompt, x, self._ends(x, tables, places)) for x in self._prefixes.save_order}
            lacking = set()
            if not records.resting:
                lacking = records.lacking([each for own in held.values() for each in own if each.end <= old])
                records.touch([each for own in held.values() for each in own], self._prefixes.member)
            for number, own in held.items():
                new, count = [x for x in own if x.end > old or x in lacking], self._prefixes.batch_size(number)
                for batch in (new[at : at + count] for at in range(0, len(new), count)):
                    if records.resting or not (records.has_room or (wait and records.drain())):
                        self._prefixes.drop(number, len(batch))
                    elif self._groups[number].layers:
                        positions = (np.array([x.end for x in batch])[:, None] + np.arange(-_SPAN, 0)).ravel()
                        self._prefixes.save(number, batch, slots_at(tables.__getitem__, positions))
                    else:
                        self._prefixes.save_states(number, batch, (self._state_at(places[x.end]) for x in batch))
        if wait:
            self.flush()

    def stats(self) -> StoreStats:
        """Returns what it has written, read and lost so far. Any thread may call this at any time."""
        return self._records.stats()

    def flush(self) -> None:
        """Returns once every save so far is in the store, or the store has failed or timed out."""
        self._records.drain()

    def _hit(self, prompt: PlainPrompt, start: int, take: Callable[[StoredPrompt, int], bool]) -> int:
        """`take` reads a hit, and says whether it could use it."""
        require_shard(self._shard)
        if self._records.resting:
            return start
        with self._records.reporting():
            stored, length, _ = self._prefixes.find(prompt, len(prompt.tokens), self._unit)
            while start < length:
                try:
                    if not take(stored, length):
                        break
                    stored.touch(length)
                    return length
                except Missing as missing:
                    length, _ = stored.longest(missing.token, self._unit)
        return start

    def _lacking(self, number: int, start: int, length: int) -> range:
        """The tokens of a group that a hit needs from the store."""
        first_needed = self._groups[number].first_needed
        return range(max(start, first_needed(length) if first_needed else 0), length)

    def _ends(self, number: int, tables: list[np.ndarray], places: dict[int, list[int]]) -> list[int]:
        """Where those of a group's records end that the engine holds whole."""
        if not (layers := self._groups[number].layers):
            return sorted(places)
        held = np.concatenate([*{id(tables[layer]): tables[layer] for layer in layers}.values()]).min(0) >= 0
        whole = held[: len(held) // _SPAN * _SPAN].reshape(-1, _SPAN).all(1)
        return [(column + 1) * _SPAN for column in np.flatnonzero(whole).tolist()]

    def _state_at(self, slots: list[int]) -> list[dict[str, torch.Tensor]]:
        layers = zip(self._states, slots, strict=True)
        return [{name: tensor[slot].contiguous() for name, tensor in own.items()} for own, slot in layers]

    @torch.inference_mode()
    def _load_state(self, stored: StoredPrompt, length: int, slots: list[int]) -> None:
        stored.load_state(len(self._groups) - 1, length, state := self._state_at(slots))
        for own, slot, loaded in zip(self._states, slots, state, strict=True):
            for name, tensor in own.items():
                tensor[slot] = loaded[name]  # it is a copy if the engine's has gaps

    def _reaches(self, name: str, given: Sequence[int | None] | None) -> list[int | None]:
        sizes = self._side.each(name, given, isinstance(given, list | tuple))
        return [None if size is None else values.integer(f"Each of {name}", size) for size in sizes]

    def _state_slots(self, given: StateSlots | None) -> dict[int, list[int]]:
        """For each length, each recurrent layer's slot."""
        if given is not None and not isinstance(given, Mapping):
            raise HalError(f"state_slots must map a length to its slots, not be {values.show(given)}.")
        places, counts = {}, [min(map(len, own.values())) for own in self._states]
        for length, slots in (given or {}).items():
            listed = slots if isinstance(slots, Sequence) else [slots] * len(counts)
            if not counts or len(listed) != len(counts):
                raise HalError(f"state_slots needs one slot for each of the {len(counts)} layers in states.")
            places[values.integer("Each length in state_slots", length)] = [
                values.integer("Each of state_slots", slot, least=0, most=count - 1)
                for slot, count in zip(listed, counts, strict=True)
            ]
        return places

    def _tables(self, slot_mapping: SlotMapping, count: int) -> list[np.ndarray]:
        tables = self._side.tables(slot_mapping) if self._side.layers else []
        lasting = (tables[layer] for group in self._groups if not group.first_needed for layer in group.layers)
        if any(table.shape[1] != count for table in tables) or any((table < 0).any() for table in lasting):
            raise HalError(f"slot_mapping must have a slot for each of {count} tokens, and none of -1 but in a window.")
        ordered = (np.sort(table) for table in {id(each): each for each in tables}.values())
        if any(((np.diff(table) == 0) & (table[:, 1:] >= 0)).any() for table in ordered):
            raise HalError("slot_mapping holds a slot twice. Give each token a slot of its own.")
        return tables


def _first_needed(window: int | None, chunk: int | None, block: int, length: int) -> int:
    """The start of the first block that the token after `length` sees."""
    return max(0, length + 1 - window if window else 0, length // chunk * chunk if chunk else 0) // block * block


def _checked_states(states: object) -> list[dict[str, torch.Tensor]]:
    if not isinstance(states, list | tuple) or not all(isinstance(own, Mapping) and own for own in states):
        raise HalError("states must be a list that has, for each recurrent layer, a dict of its tensors by name.")
    checked = [{name: require_dense("Each value in states", x) for name, x in own.items()} for own in states]
    for tensor in (tensor for own in checked for tensor in own.values()):
        if not tensor.ndim:
            raise HalError("Each value in states must be a tensor [slots, ...].")
        require_writable("A tensor in states", tensor)
    return checked


def _prompt(tokens: Indices, start: int, adapter: str | None, salt: str | None) -> PlainPrompt:
    if (ids := index_tensor("tokens", tokens)).ndim != 1:
        raise HalError(f"tokens has shape {tuple(ids.shape)}. Pass a flat list of token ids.")
    values.integer("start", start, least=0, most=len(ids))
    for name, text in (("adapter", adapter), ("salt", salt)):
        if text is not None:
            values.instance(name, text, str)
    return PlainPrompt(array("q", ids.tolist()), adapter, salt)
