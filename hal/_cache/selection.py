"""Chooses each query's best index keys, which are a layer's own keys or one of its token fields."""

import functools

import numpy as np
import torch

from hal._cache.batch import Batch
from hal._cache.buffers import as_words, index_on
from hal._cache.pool import Pool
from hal._core.errors import HalError
from hal._core.fields import Field
from hal._core.formats import FLOATS, storage_dtype
from hal._core.specs import CacheSpec
from hal._core.tensors import require_dense, require_tensor

_FLOATS = tuple(map(storage_dtype, FLOATS))
_MOST_SCORES_AT_ONCE = 1 << 24


def select(
    pool: Pool, batch: Batch, layer: int, field: Field | None, q: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """int32 [tokens, top_k]."""
    attention, cache, backend = pool.geometry.planned[layer], pool.buffers.layers[layer], pool.backend
    if attention.top_k is None or attention.mask:
        raise HalError(f"To select in layer {layer}, its AttentionSpec needs top_k, and no mask.")
    if field is None:
        if (
            cache.spec.num_kv_heads > 1
            or cache.spec.per_head
            or attention.softcap
            or attention.sinks
            or attention.alibi
        ):
            raise HalError(
                f"Layer {layer}'s keys are no index keys, which have one KV head and no per_head, softcap, sinks or "
                "ALiBi. Describe them with CacheSpec.mla(rope_dim=0), or pass field=."
            )
        if backend.capabilities.select:
            return pool.planner.work(layer).plan.select(q, cache, weights)
        spec, heads, scale = cache.spec, attention.num_heads, attention.scale
    else:
        spec, scale = _spec_of(field, cache.spec.block_size), None
        heads = q.shape[1] if (q := require_dense("q", q)).ndim > 1 else 1
        if (found := pool.planner.for_field(layer, field, spec, heads)) is not None:
            return found[0].select(q, found[1], weights)
    tokens, dtypes = sum(batch.q_lens), (spec.storage_dtype,) if spec.verbatim else _FLOATS
    q = require_tensor("q", q, (tokens, heads, spec.head_dim), dtypes, cache.device)
    weights = require_tensor("weights", weights, (tokens, heads), _FLOATS, cache.device)
    return _from_copies(pool, batch, layer, field, q, weights.float() * (1.0 if scale is None else scale))


@functools.lru_cache(maxsize=256)
def _spec_of(field: Field, block_size: int) -> CacheSpec:
    if len(field.shape) != 1 or not field.dtype.is_floating_point:
        raise HalError(f"Field {field.name!r} holds no index keys. Give it one axis, and a float or fp8 dtype.")
    return CacheSpec.mla(latent_dim=field.shape[0], rope_dim=0, block_size=block_size, dtype=field.dtype, layout="NHD")


def _from_copies(
    pool: Pool, batch: Batch, layer: int, field: Field | None, q: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """For a backend that cannot select: it reads each request's keys out of the pool."""
    group, attention = pool.geometry.group_of[layer], pool.geometry.planned[layer]
    owners, offsets = batch.runs
    positions = batch.starts[owners] + offsets
    begins, ends = group.first_needed(positions), positions + 1 if attention.causal else batch.ends[owners]
    if (given := pool.planner.work(layer).meta.key_ranges) is not None:
        begins, ends = np.maximum(begins, given[:, 0].numpy()), np.minimum(ends, given[:, 1].numpy())
    ranges = index_on(np.stack([begins, ends], 1), q.device)
    chosen = torch.full((len(q), attention.top_k or 0), -1, dtype=torch.int32, device=q.device)
    for index, own in enumerate(zip(*(x.split(batch.q_lens) for x in (q, weights, ranges, chosen)), strict=True)):
        keys = read_entries(pool, batch, index, layer, field).float()
        count = max(1, _MOST_SCORES_AT_ONCE // max(1, q.shape[1] * len(keys)))
        for some, weighing, seen, out in zip(*(each.split(count) for each in own), strict=True):
            columns = torch.arange(len(keys), device=q.device)
            hidden = (columns < seen[:, :1]) | (columns >= seen[:, 1:])
            scores = index_scores(some, weighing, keys).masked_fill(hidden, -torch.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, : out.shape[1]]
            out[:, : best.shape[1]] = best.masked_fill(hidden.gather(1, best), -1)
    return chosen


def index_scores(q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """float32 [tokens, keys], from q [tokens, heads, dim], weights [tokens, heads] and keys [keys, dim]."""
    return (weights.float()[:, None] @ (q.float() @ keys.float().T).relu())[:, 0]


def read_entries(pool: Pool, batch: Batch, index: int, layer: int, field: Field | None) -> torch.Tensor:
    """A field, or else the first head's keys, for all entries of the batch's request `index`. Freed ones are zero."""
    group, device = pool.geometry.group_of[layer], pool.backend.device
    table, lengths = group.step_tables[index], group.lengths(batch.requests[index], batch.ends[index])
    slots = table.slots(lengths, group.lists[layer])[0]
    if field is None:
        dtype = pool.buffers.row_dtype(layer)
        return pool.backend.read(pool.buffers.layers[layer], index_on(slots, device), dtype=dtype)[0][:, 0]
    data = as_words(pool.buffers.by_slot(layer, field)).index_select(0, index_on(slots.clip(0), device))
    data[: table.start] = 0
    return data.view(field.dtype)
