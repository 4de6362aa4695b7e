"""A model's layers as specs for one tensor-parallel rank."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch

from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import Field, attention_fields
from hal._core.formats import FLOATS, FORMATS, dtype_name, storage_dtype
from hal._core.specs import AttentionSpec, CacheSpec
from hal.models import _source
from hal.models._decoder import Decoder, find_decoder, max_context, own_dtype
from hal.models._families import Facts
from hal.models._layers import CROSS, SHARED, STATE, layer_facts, layer_kinds
from hal.models._state import StateLayer, states_of
from hal.transfer import HeadShard

_MOST_STATE_BYTES = 16 << 30


@dataclass(frozen=True, kw_only=True)
class ModelLayer:
    """One layer that stores keys, as one tensor-parallel rank sees it.

    Attributes:
        index: The layer's number in the model, counting the layers that store no keys too.
        cache: What the layer stores on this rank.
        attention: How this rank's query heads attend over it.
        shard: Which of the model's KV heads this rank holds.
        token_fields: What else the layer keeps for each token, such as the key of a sparse attention's indexer.
        is_indexer: Whether it holds only an indexer's keys. Those stay in the model's dtype, whatever the cache's is.
    """

    index: int
    cache: CacheSpec
    attention: AttentionSpec
    shard: HeadShard
    token_fields: tuple[Field, ...] = ()
    is_indexer: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSpecs:
    """A model's cache on one rank, as `read_model` found it.

    Attributes:
        model_type: The family of the text decoder, such as "llama".
        layers: The layers that store keys, in order. After them come the compressed layers that some of those
            also have, for compressed rows or for index keys that stand for groups of tokens.
        notes: Sentences for the user. They name what was assumed or ignored, and the layers that store no keys.
        states: The fields of each recurrent layer and of each layer's unfinished groups, as `KVCache` takes them.
        max_context: The most tokens that the config says the model handles, or None if it does not say.
    """

    model_type: str
    layers: tuple[ModelLayer, ...]
    notes: tuple[str, ...]
    states: tuple[tuple[Field, ...], ...] = ()
    max_context: int | None = None
    _beyond_spec: str | None = field(default=None, repr=False)

    @property
    def specs(self) -> list[tuple[CacheSpec, AttentionSpec]]:
        """The layers as `KVCache` takes them.

        Raises:
            UnsupportedError: If the model's attention does something that an `AttentionSpec` cannot describe.
        """
        if self._beyond_spec:
            raise UnsupportedError(
                f"An AttentionSpec cannot describe {self.model_type}: it has {self._beyond_spec}. "
                "The sizes in `layers` are right; attend with your own kernel."
            )
        return [(layer.cache, layer.attention) for layer in self.layers]

    @property
    def token_fields(self) -> dict[int, tuple[Field, ...]]:
        """The layers' `token_fields`, keyed by their places in `specs`, as `KVCache` takes them."""
        return {place: layer.token_fields for place, layer in enumerate(self.layers) if layer.token_fields}

    @cached_property
    def bytes_per_token(self) -> int:
        """What one token takes in all layers of this rank, with its scales and indexer keys, if no window is freed."""
        return math.ceil(sum(Fraction(entry_bytes(layer), layer.cache.tokens_per_entry) for layer in self.layers))

    @cached_property
    def state_bytes_per_sequence(self) -> int:
        """What one sequence takes in all recurrent layers of this rank, whatever its length."""
        return sum(each.nbytes for fields in self.states for each in fields)


def entry_bytes(layer: ModelLayer) -> int:
    """What a token takes in all its heads, or in a compressed layer a group of tokens."""
    head_bytes = sum(each.nbytes for each in attention_fields(layer.cache))
    return layer.cache.num_kv_heads * head_bytes + sum(each.nbytes for each in layer.token_fields)


def read_model(
    source: object,
    *,
    dtype: str | torch.dtype | None = None,
    block_size: int = 16,
    tp_size: int = 1,
    tp_rank: int = 0,
    per_head: bool = False,
    value_dtype: str | torch.dtype | None = None,
    rotate: bool = False,
) -> ModelSpecs:
    """Reads a model's config into the specs of its layers, without loading weights or running the model's code.

    It understands MLA, windows, chunks, indexers, compressed attention, recurrent state, layers that store no keys or
    read another's, shapes that differ by layer, and KV heads that several ranks share. The specs equal what
    `hal.hf.Engine` allocates. For DiffLlama and JetMoE, which repeat their cache before they attend, that is more than
    transformers keeps. State is counted as transformers keeps it, so a quantised `dtype` does not shrink it.

    transformers supplies a family's defaults. A file may have a BOM, nulls, and whole numbers written as `32.0`.
    `notes` tells of each of these cases:

    - A size comes from the family's defaults.
    - transformers lacks the family, so its keys have their usual meaning.
    - A multimodal config has no `text_config`, so the keys at its top are the text decoder's.
    - A key is both beside `text_config` and in it, with different values. The inner one counts, as in the model.
    - The family's code does not read a key, such as `sliding_window`, so it has no effect.
    - The checkpoint declares a format for the cache. It is used only if you pass it as `dtype`.
    - There is cross-attention to images, which is not counted.

    A key that is only beside `text_config` and would change a layer is refused, because the model would not read it.
    So is recurrent state whose kind the config does not say.

    Args:
        source: A config.json, its folder, a hub name, a dict or a transformers config.
        dtype: The cache's format. The default is the model's dtype, or bfloat16 if the config names none. Indexer
            keys and a convolution's state are in the model's dtype, which is taken to be `dtype` unless that is
            quantised.
        block_size: The tokens in a block.
        tp_size: The number of tensor-parallel ranks.
        tp_rank: The rank to describe.
        per_head: Whether each KV head has its own blocks, as eviction needs.
        value_dtype: The values' format, if it differs from the keys'. An MLA model stores no values, and refuses it.
        rotate: Whether rows are stored rotated, as in `CacheSpec`. It changes no size.

    Returns:
        The model's cache on that rank.

    Raises:
        UnsupportedError: If the model keeps something that kv-hal cannot size.
        HalError: If the config is missing, malformed or contradicts itself, or its heads cannot be split over
            `tp_size`.
    """
    HeadShard(1, tp_size, tp_rank)  # refuses a bad size or rank before anything is read
    options: dict[str, Any] = {
        "block_size": values.integer("block_size", block_size),
        "per_head": values.flag("per_head", per_head),
        "value_dtype": _cache_format(value_dtype),
        "rotate": values.flag("rotate", rotate),
    }
    dtype = _cache_format(dtype)
    data, declared_format = _source.load(source)
    named_dtype = dtype if dtype in FLOATS else own_dtype(data)
    options |= {"dtype": dtype or named_dtype or "bfloat16"}
    model_dtype = storage_dtype(named_dtype or "bfloat16")
    decoder, (kinds, facts, states) = find_decoder(data, lambda found: _describe(found, model_dtype, tp_size))
    if named_dtype is None and dtype is None:
        decoder.notes.append("The config names no float dtype, so the cache is bfloat16.")
    parts = [_on_rank(layer, tp_size, tp_rank, model_dtype, options) for layer in facts.values()]
    plain = (own[0] for own, layer in zip(parts, facts.values(), strict=True) for _ in range(layer.attentions))
    layers = (*plain, *(compressed for own in parts for compressed in own[1:]))
    beyond_spec = next((layer.beyond_spec for layer in facts.values() if layer.beyond_spec), None)
    notes = [*decoder.notes, *([declared_format] if declared_format else []), *_remarks(kinds, layers, beyond_spec)]
    model = ModelSpecs(
        model_type=decoder.whole.family,
        layers=layers,
        notes=tuple(notes),
        states=states,
        max_context=max_context(decoder.whole.get),
        _beyond_spec=beyond_spec,
    )
    if model.state_bytes_per_sequence > _MOST_STATE_BYTES:
        raise HalError(
            f"A sequence's recurrent state would take {model.state_bytes_per_sequence:,} bytes, which no model has: "
            f"the most is {_MOST_STATE_BYTES >> 30} GiB. Mend the config."
        )
    return model


def _describe(
    decoder: Decoder, model_dtype: torch.dtype, tp_size: int
) -> tuple[list[frozenset[str]], dict[int, Facts], tuple[tuple[Field, ...], ...]]:
    """Each layer's kinds, the facts of those that store keys, and the fields of those that keep state."""
    kinds = layer_kinds(decoder.whole)
    attending = [index for index, kind in enumerate(kinds) if kind - {STATE, SHARED, CROSS}]
    facts = {index: layer_facts(decoder.layer(index), index, kinds[index]) for index in attending}
    states = tuple(
        fields
        for index, kind in enumerate(kinds)
        if STATE in kind or index in facts
        for fields in states_of(
            StateLayer(decoder.layer(index), facts.get(index), model_dtype, tp_size), index, STATE in kind
        )
    )
    return kinds, facts, states


def _cache_format(dtype: str | torch.dtype | None) -> str | None:
    name = None if dtype is None else dtype_name(dtype)
    if name not in (None, *FORMATS):
        raise HalError(f"A cache cannot be {name}. Use one of: {', '.join(FORMATS)}.")
    return name


def _remarks(kinds: list[frozenset[str]], layers: Sequence[ModelLayer], beyond_spec: str | None) -> Iterator[str]:
    remarks = {
        "A sparse attention's indexer keeps a key for each token": [x.index for x in layers if x.token_fields],
        "An indexer keeps a key for each group of tokens": [x.index for x in layers if x.is_indexer],
        "A compressed row is kept for each group of tokens": [
            x.index for x in layers if x.cache.tokens_per_entry > 1 and not x.is_indexer
        ],
        "Fixed-size state (Mamba, linear attention or convolution) is kept for each sequence": [
            index for index, kind in enumerate(kinds) if STATE in kind
        ],
        "An earlier layer's cache is read, and none is kept": [i for i, kind in enumerate(kinds) if SHARED in kind],
        "Cross-attention to images is not counted": [index for index, kind in enumerate(kinds) if CROSS in kind],
        "Attention runs twice, each time with a cache of its own": [
            first.index for first, second in itertools.pairwise(layers) if first == second
        ],
        "There is no attention": [index for index, kind in enumerate(kinds) if not kind],
    }
    yield from (f"{remark}, in layers {ranges(indices)}." for remark, indices in remarks.items() if indices)
    if beyond_spec:
        yield f"The model has {beyond_spec}. kv-hal can size its cache, but not attend over it."


def ranges(indices: Iterable[int]) -> str:
    """Writes 0, 1, 2, 5 as "0-2, 5"."""
    runs = [[index for _, index in run] for _, run in itertools.groupby(enumerate(indices), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _on_rank(
    layer: Facts, tp_size: int, tp_rank: int, model_dtype: torch.dtype, options: dict[str, Any]
) -> list[ModelLayer]:
    """The layer itself, and then its compressed layers."""
    if layer.heads % tp_size:
        raise HalError(
            f"{layer.heads} attention heads cannot be split over tp_size {tp_size}. Use a TP that divides them."
        )
    shard = HeadShard(layer.kv_heads, tp_size, tp_rank)
    cache = CacheSpec(
        num_kv_heads=len(shard.heads),
        head_dim=layer.head_dim,
        value_head_dim=layer.value_dim,
        latent_dim=layer.latent_dim,
        **options,
    )
    attention = AttentionSpec(
        num_heads=layer.heads // tp_size,
        scale=layer.scale,
        window=layer.window,
        chunk=layer.chunk,
        top_k=layer.top_k,
        softcap=layer.softcap,
        sinks=layer.sinks,
        alibi=layer.alibi,
    )
    own = [ModelLayer(index=layer.index, cache=cache, attention=attention, shard=shard)]
    indexer = layer.indexer
    if layer.tokens_per_row:
        rows = dataclasses.replace(cache, tokens_per_entry=layer.tokens_per_row)
        over_rows = dataclasses.replace(attention, window=None, sinks=False, top_k=indexer.top_k if indexer else None)
        own.append(dataclasses.replace(own[0], cache=rows, attention=over_rows))
    if indexer is None:
        return own
    dtype = torch.float32 if indexer.in_float32 else model_dtype
    if indexer.tokens_per_key == 1:
        keys = Field("indexer_key", dtype, (indexer.width,), per="token")
        return [*own[:-1], dataclasses.replace(own[-1], token_fields=(keys,))]
    paging: dict[str, Any] = {
        "block_size": cache.block_size,
        "per_head": cache.per_head,
        "tokens_per_entry": indexer.tokens_per_key,
    }
    cache = dataclasses.replace(CacheSpec.mla(latent_dim=indexer.width, rope_dim=0, dtype=dtype), **paging)
    attention = AttentionSpec(num_heads=indexer.heads, scale=1.0, top_k=indexer.top_k)  # every rank has all its heads
    shard = HeadShard(1, tp_size, tp_rank)
    return [*own, ModelLayer(index=layer.index, cache=cache, attention=attention, shard=shard, is_indexer=True)]
