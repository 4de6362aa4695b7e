"""Turns a reservation into each layer's slots and plan."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch

from hal._backend.plan import Plan
from hal._cache.pool import Pool
from hal._cache.steps.batch import Batch
from hal._cache.steps.reserve import Reservation
from hal._cache.steps.trees import Trees
from hal._core.errors import HalError
from hal._core.meta import Capacity, ForwardMeta
from hal._core.tensors import Indices


class LayerWork(NamedTuple):
    slots: torch.Tensor
    plan: Plan
    tree_mask: torch.Tensor | None


class Planner:
    """Keeps one plan for each set of layers with the same lanes and specs, and updates it every step.

    With a capacity, the slots and positions stay in place too, so that a captured graph can read them.
    """

    def __init__(self, pool: Pool, capacity: Capacity | None) -> None:
        self._pool, self._capacity = pool, capacity
        geometry = pool.geometry
        first: dict[object, int] = {}
        keys = zip(geometry.lanes, geometry.specs, geometry.attentions, strict=True)
        self._leaders = [first.setdefault(key, layer) for layer, key in enumerate(keys)]
        self._distinct = list(first.values())
        self._takes_ranges = any(attention.key_ranges for attention in geometry.attentions)
        self._plans: dict[tuple[int, bool], Plan] = {}
        self._buffers: dict[object, torch.Tensor] = {}

    def plan(
        self, batch: Batch, reserved: Reservation, trees: Trees | None, key_ranges: "Indices | None"
    ) -> list[LayerWork]:
        geometry = self._pool.geometry
        if (key_ranges is not None) != self._takes_ranges:
            raise HalError("Pass key_ranges to a step if a layer's AttentionSpec has key_ranges=True, and only then.")
        slots = reserved.slots(geometry.spans[: geometry.state_lanes.start], batch)
        work = {}
        for layer in self._distinct:
            plan = self._updated_plan(layer, batch, reserved, trees, key_ranges)
            lanes = geometry.lanes[layer]
            own = slots[lanes.start : lanes.stop].T if geometry.per_head else slots[lanes.start]
            mask = None if trees is None else self._send(trees.mask(geometry.retentions[layer]))
            work[layer] = LayerWork(self._keep(lanes, own, padding=-1), plan, mask)
        return list(map(work.__getitem__, self._leaders))

    def positions(self, batch: Batch, trees: Trees | None) -> torch.Tensor:
        owners, offsets = batch.by_token
        return self._keep("positions", batch.starts[owners] + offsets if trees is None else trees.positions, padding=0)

    def _updated_plan(
        self, layer: int, batch: Batch, reserved: Reservation, trees: Trees | None, key_ranges: "Indices | None"
    ) -> Plan:
        geometry = self._pool.geometry
        attention, lanes = geometry.attentions[layer], geometry.lanes[layer]
        lists, kv_lens = reserved.lists, reserved.kv_lens[:, lanes.start : lanes.stop]
        if len(lanes) < len(geometry.spans):
            lists = lists.select(geometry.list_numbers(np.arange(len(kv_lens)), lanes).ravel())
        blocks = geometry.blocks(layer, lists, kv_lens.ravel())
        options: dict[str, Any] = {"key_ranges": key_ranges} if attention.key_ranges else {}
        if trees is not None:
            retention = geometry.retentions[layer]
            attention = dataclasses.replace(attention, window=None, chunk=None, mask=True, key_ranges=retention.expires)
            if retention.expires:
                # A plan without a window wants every block, so keys are counted from the first page that is held.
                expired = lists.first[:: len(lanes)] * geometry.span_of(layer)
                kv_lens, owners = kv_lens - expired[:, None], batch.by_token[0]
                options["key_ranges"] = np.stack([trees.first_keys(retention) - expired[owners], kv_lens[owners, 0]], 1)
        parts = blocks.pages, blocks.offsets, kv_lens if geometry.per_head else kv_lens[:, 0], batch.counts
        spec = self._pool.storage.layers[layer].spec
        meta = ForwardMeta.ragged(*map(torch.from_numpy, parts), block_size=spec.block_size, **options)
        key = layer, trees is not None
        if key in self._plans:
            self._plans[key].update(meta)
        else:
            sized = {} if self._capacity is None else {"capacity": self._capacity}
            self._plans[key] = self._pool.backend.plan(spec, attention, meta, **sized)
        return self._plans[key]

    def _send(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        """The array on the device. From pinned memory, the host does not wait for the copy."""
        device, tensor = self._pool.backend.device, torch.from_numpy(np.ascontiguousarray(array))
        if device.type != "cpu":
            tensor = tensor.pin_memory()
        if into is not None:
            return into.copy_(tensor, non_blocking=True)
        return tensor.to(device, non_blocking=True)

    def _keep(self, name: object, array: np.ndarray, padding: int) -> torch.Tensor:
        """Sends int64 [tokens, ...] to the device. With a capacity, it goes to the start of a padded, fixed buffer."""
        if self._capacity is None:
            return self._send(array)
        padded = np.full((self._capacity.tokens, *array.shape[1:]), padding, dtype=np.int64)
        padded[: len(array)] = array
        if name not in self._buffers:
            with torch.inference_mode(False):
                self._buffers[name] = torch.empty(padded.shape, dtype=torch.int64, device=self._pool.backend.device)
        return self._send(padded, self._buffers[name])[: len(array)]
