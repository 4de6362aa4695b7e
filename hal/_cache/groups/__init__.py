"""One cache group class for each kind of layer. This is the only place that asks which kind a layer is.

To add a kind:

1. Derive a class from `FullAttention`, or from `CacheGroup` if the layer does not attend, as compressed.py and
   recurrent.py do. Override `first_needed` and `peak_columns` if old entries expire, `planned` if a backend needs other
   rules than the user's, and `fields` if an entry keeps anything else. Other state for a request lives in the class.
2. Give the specs an option that marks such a layer, and return the class for it from `kind_of`. Steps, hits, forks,
   truncation, offload, snapshots and `hal plan` follow.
3. If its records differ from a row for each token, describe them in hal/_store/schema.py and in `SnapshotLayer`.
4. Teach `hal.models` to read it from a config, and add a model with it to tests/cache/test_state_machine.py.
"""

from collections.abc import Hashable, Sequence

from hal._cache.groups.compressed import Compressed
from hal._cache.groups.evicting import Evicting
from hal._cache.groups.full import FullAttention
from hal._cache.groups.windows import ChunkedAttention, SlidingWindow
from hal._core.specs import AttentionSpec, CacheSpec


def kind_of(spec: CacheSpec, attention: AttentionSpec) -> tuple[type[FullAttention], Hashable]:
    """A layer's group class, and what else layers must agree in to share a group."""
    if spec.tokens_per_entry > 1:  # an indexer's narrow keys fill a page best in a group of their own
        return Compressed, (spec.tokens_per_entry, spec.head_dim)
    if attention.chunk is not None:
        return ChunkedAttention, (attention.chunk, attention.window)
    if attention.window is not None:  # it finds its keys by their order, which eviction does not keep
        return SlidingWindow, attention.window
    return Evicting if spec.per_head else FullAttention, None


def planned(layers: Sequence[tuple[CacheSpec, AttentionSpec]]) -> list[tuple[CacheSpec, AttentionSpec]]:
    """The layers as a backend must serve them."""
    return [(spec, kind_of(spec, attention)[0].planned(spec, attention)) for spec, attention in layers]


def attention_groups(
    layers: Sequence[tuple[CacheSpec, AttentionSpec]], tables: list[list[int]], repeats: list[int], max_truncate: int
) -> list[FullAttention]:
    """Joins the layers of one kind and page size into a group. `tables` and `repeats` are those of a `Packing`."""
    lists: dict[tuple[type[FullAttention], Hashable, int], dict[int, range]] = {}
    for shared, repeat in sorted(zip(tables, repeats, strict=True)):
        spec, attention = layers[shared[0]]
        own = lists.setdefault((*kind_of(spec, attention), spec.block_size * repeat), {})
        start = next(reversed(own.values()), range(0)).stop
        own |= dict.fromkeys(shared, range(start, start + (spec.num_kv_heads if spec.per_head else 1)))
    return [kind({x: layers[x] for x in own}, own, size, max_truncate) for (kind, _, size), own in lists.items()]
