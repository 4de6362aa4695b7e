"""Plans a batch, as a function that then attends over any layer."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn.functional import pad

import hal
from hal.flash_attn._batch import Batch
from hal.flash_attn._route import Route

Result: TypeAlias = tuple[torch.Tensor, torch.Tensor | None]
"""The output `[tokens, heads, value_dim]`, and the LSE `[tokens, heads]` if it is wanted."""
Attend: TypeAlias = Callable[[torch.Tensor, hal.LayerCache, Any], Result]
"""Takes queries `[tokens, heads, dim]`, a layer from `Route.wrap`, and ALiBi's slopes or None."""


class InPlace:
    """The backend reads the caller's cache where it lies."""

    def __init__(self, route: Route, meta: hal.ForwardMeta, spare: Attend | None, batch: Batch | None = None) -> None:
        """`spare` is what the route last used, and its plan is taken over. `meta` shares `batch`'s `kv_lens`."""
        self.plan: hal.Plan
        self.meta, self.batch, self._lse = meta, batch, route.lse
        if isinstance(spare, InPlace):
            self.plan = spare.plan
            self.plan.update(meta)
        else:
            self.plan = route.backend.plan(route.spec, route.attention, meta)

    def __call__(self, q: torch.Tensor, layer: hal.LayerCache, slopes: Any, write: Any = None) -> Result:
        if self._lse:
            return self.plan.run(q, layer, write=write, return_lse=True, alibi_slopes=slopes)
        return self.plan.run(q, layer, write=write, alibi_slopes=slopes), None


def plan(route: Route, batch: Batch, slopes_by_sequence: bool, spare: Attend | None) -> Attend:
    if slopes_by_sequence:
        return _by_sequence(route, batch)
    if not route.in_place:
        return _on_copies(route, batch)
    if isinstance(spare, InPlace) and spare.batch is batch:  # only its lengths have changed
        spare.plan.update(spare.meta)
        return spare
    table, kv_lens = (x if route.spec.per_head else x[:, 0] for x in (batch.table, batch.kv_lens))
    first_keys = batch.first_keys if route.kind.left_padded else None
    meta = hal.ForwardMeta(table, kv_lens, batch.q_lens, first_keys=first_keys)
    return InPlace(route, meta, spare, batch)


def _by_sequence(route: Route, batch: Batch) -> Attend:
    """A plan has one slope for each head, so sequences with slopes of their own get plans of their own."""
    sizes = batch.q_lens.tolist()
    plans = [plan(route, Batch(*(x[seq : seq + 1] for x in batch)), False, None) for seq in range(len(sizes))]

    def attend(q: torch.Tensor, layer: hal.LayerCache, slopes: Any) -> Result:
        parts = zip(plans, q.split(sizes), slopes, strict=True)
        return _joined([each(queries, layer, own) for each, queries, own in parts], 0)

    return attend


def _on_copies(route: Route, batch: Batch) -> Attend:
    """For a cache that the backend cannot read: the keys that are seen are copied, and padded with zeros if need be."""
    spec, attention = route.specs_of_copies(route.backend)
    first, lists = batch.first_seen(route.attention), range(batch.table.shape[1])
    # Every rule counts back from a sequence's last key, so leaving out its first ones changes nothing.
    metas = (hal.ForwardMeta.contiguous(batch.kv_lens[:, each] - first[:, each], batch.q_lens) for each in lists)
    plans = [route.backend.plan_uncached(spec, attention, meta) for meta in metas]
    places = [_places(route, batch.table[:, each], first[:, each], batch.kv_lens[:, each]) for each in lists]

    def attend_list(index: int, q: torch.Tensor, layer: hal.LayerCache, slopes: Any) -> Result:
        assert layer.value is not None
        heads = slice(index * attention.num_heads, (index + 1) * attention.num_heads)
        k, v = (x[:, :, None] if route.spec.per_head else x for x in (layer.key, layer.value))
        rows = (q[:, heads], spec.head_dim), (k[places[index]], spec.head_dim), (v[places[index]], spec.value_dim)
        q, k, v = (x if x.shape[2] == width else pad(x, (0, width - x.shape[2])) for x, width in rows)
        slopes = None if slopes is None else slopes[heads]
        if route.lse:
            out, lse = plans[index].run(q, k, v, return_lse=True, alibi_slopes=slopes)
        else:
            out, lse = plans[index].run(q, k, v, alibi_slopes=slopes), None
        return out[..., : route.spec.value_dim].contiguous(), lse

    return lambda *tensors: _joined([attend_list(index, *tensors) for index in lists], 1)


def _places(route: Route, table: np.ndarray, first: np.ndarray, end: np.ndarray) -> tuple[Any, ...]:
    """An index into `[blocks, block_size]` that picks each sequence's keys from `first` to `end`, back to back."""
    if route.kind.packed and len(first) and (first[1:] == end[:-1]).all():
        return 0, slice(int(first[0]), int(end[-1]))
    counts = end - first
    positions = np.arange(counts.sum()) + np.repeat(end - counts.cumsum(), counts)
    columns, offsets = np.divmod(positions, route.spec.block_size)
    blocks = table[np.repeat(np.arange(len(counts)), counts), columns]
    return tuple(torch.from_numpy(x).to(route.backend.device) for x in (blocks, offsets))


def _joined(results: list[Result], axis: int) -> Result:
    if len(results) == 1:
        return results[0]
    outs, lses = zip(*results, strict=True)
    with torch.autocast(outs[0].device.type, enabled=False):  # its `cat` refuses the other 16-bit dtype
        return torch.cat(outs, axis), None if lses[0] is None else torch.cat(lses, axis)
