"""Turns the groups' tables for a step into each layer's slots and plan."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch

from hal._backend.plan import Plan
from hal._cache.batch import Batch
from hal._cache.buffers import Buffers
from hal._cache.geometry import Geometry
from hal._cache.trees import Trees
from hal._core.errors import HalError
from hal._core.fields import Field
from hal._core.layer import LayerCache
from hal._core.meta import Capacity
from hal._core.specs import CacheSpec
from hal._core.step import CheckedMeta, trusted_step
from hal._core.tensors import Indices


class LayerWork(NamedTuple):
    slots: torch.Tensor
    plan: Plan
    tree_mask: torch.Tensor | None
    batch: CheckedMeta | None
    """It is None if the plan was only advanced, which that of a layer with `top_k` never is."""

    @property
    def meta(self) -> CheckedMeta:
        assert self.batch is not None
        return self.batch


class Planner:
    """Keeps one plan for each set of layers with the same lists and specs, and updates it every step.

    With a capacity, the slots and positions stay in place too, so that a captured graph can read them.
    """

    def __init__(self, geometry: Geometry, buffers: Buffers, capacity: Capacity | None) -> None:
        self._buffers, self.capacity = buffers, capacity
        self.on_host = buffers.device.type == "cpu"
        first: dict[object, int] = {}
        keys = list(zip(geometry.group_of, (layer.spec for layer in buffers.layers), geometry.planned, strict=True))
        leaders = [first.setdefault((*key, key[0].lists[layer]), layer) for layer, key in enumerate(keys)]
        self._leaders = {layer: keys[layer] for layer in first.values()}
        self.work_of: list[int] = np.searchsorted([*self._leaders], leaders).tolist()
        """For each layer, its index in what `plan` returns."""
        self.layers = list(zip(buffers.layers, geometry.group_of, self.work_of, strict=True))
        self._takes_ranges = any(attention.key_ranges for attention in geometry.attentions)
        self._needs_ranges = any(each.key_ranges and each.band is None for each in geometry.attentions)
        self._plans: dict[tuple[int, bool], Plan] = {}
        self._field_plans: dict[tuple[int, CacheSpec, int], Plan] = {}
        """By the index of a layer's work, the index keys' spec and the indexer's heads."""
        self._field_layers: dict[tuple[int, Field], LayerCache] = {}
        self._kept: dict[object, torch.Tensor] = {}

    def plan(
        self, batch: Batch, positions: np.ndarray, trees: Trees | None, key_ranges: "Indices | None"
    ) -> list[LayerWork]:
        if self._needs_ranges if key_ranges is None else not self._takes_ranges:
            raise HalError("Pass key_ranges to a step if a layer's AttentionSpec has key_ranges=True, and only then.")
        work = []
        for layer, (group, spec, attention) in self._leaders.items():
            lists = group.lists[layer]
            slots = group.slots[lists.start : lists.stop].T if spec.per_head else group.slots[lists.start]
            is_alike = group.advanced and not (trees or attention.key_ranges or attention.top_k)
            if is_alike and self._plans[layer, True].advance():
                work.append(LayerWork(self.keep((group, lists), slots, -1), self._plans[layer, True], None, None))
                continue
            kv_lens, mask = group.layer_lengths(layer), None
            ranges: object = group.key_ranges(positions)
            if ranges is None and attention.key_ranges:
                ranges = key_ranges
            ids, stops, origins = group.block_ids(layer, spec.block_size)
            if trees is not None:
                attention = dataclasses.replace(attention, window=None, chunk=None, mask=True, key_ranges=group.expires)
                mask = self._send(trees.mask(group))
                if group.expires:
                    # A plan without a window wants every block, so keys are counted from the first page that is held.
                    expired, owners = np.asarray(group.first) * group.size, batch.runs[0]
                    kv_lens = kv_lens - expired[:, None]
                    origins = origins + expired.repeat(len(lists)) // spec.block_size
                    ranges = np.stack([trees.first_keys(group) - expired[owners], kv_lens[owners, 0]], 1)
            meta = CheckedMeta(spec, trusted_step(attention, ids, stops, origins, kv_lens, batch.counts, ranges))
            if (plan := self._plans.get((layer, trees is None))) is None:
                plan = self._buffers.backend.plan(spec, attention, meta, capacity=self.capacity)
                self._plans[layer, trees is None] = plan
            else:
                plan.update(meta)
            work.append(LayerWork(self.keep((group, lists), slots, -1), plan, mask, meta))
        self._work = work
        for (index, _, _), plan in self._field_plans.items():  # a graph may select without a call
            plan.update(work[index].meta)
        return work

    def work(self, layer: int) -> LayerWork:
        """That of the open step."""
        return self._work[self.work_of[layer]]

    def for_field(self, layer: int, field: Field, spec: CacheSpec, heads: int) -> tuple[Plan, LayerCache] | None:
        """A plan that selects in a token field by the layer's rules, and the field as a layer, if the backend can."""
        backend, index = self._buffers.backend, self.work_of[layer]
        if not backend.capabilities.select or backend.capabilities.own_layout:
            return None
        if (index, spec, heads) not in self._field_plans:
            rules = list(self._leaders.values())[index][2]
            changes: dict[str, Any] = {"softcap": None, "sinks": False, "alibi": False, "dtype": None}
            attention = dataclasses.replace(rules, num_heads=heads, scale=1.0, **changes)
            if backend.unsupported(spec, attention):
                return None
            meta = self._work[index].meta
            self._field_plans[index, spec, heads] = backend.plan(spec, attention, meta, capacity=self.capacity)
        if (layer, field) not in self._field_layers:
            with torch.inference_mode(False):
                self._field_layers[layer, field] = backend.wrap(spec, self._buffers.extras[layer][field].unsqueeze(2))
        return self._field_plans[index, spec, heads], self._field_layers[layer, field]

    def keep(self, name: object, array: np.ndarray, padding: int) -> torch.Tensor:
        """Sends int64 [tokens, ...] to the device. With a capacity, it goes to the start of a padded, fixed buffer."""
        if self.capacity is None:
            return self._send(array)
        padded = np.full((self.capacity.tokens, *array.shape[1:]), padding, dtype=np.int64)
        padded[: len(array)] = array
        if name not in self._kept:
            with torch.inference_mode(False):
                self._kept[name] = torch.empty(padded.shape, dtype=torch.int64, device=self._buffers.device)
        return self._send(padded, self._kept[name])[: len(array)]

    def _send(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        """A copy of the array on the device. From pinned memory, the host does not wait for it."""
        tensor = torch.from_numpy(array.copy())
        if not self.on_host:
            tensor = tensor.pin_memory()
        if into is not None:
            return into.copy_(tensor, non_blocking=True)
        return tensor if self.on_host else tensor.to(self._buffers.device, non_blocking=True)
