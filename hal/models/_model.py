"""A model's layers as specs for one tensor-parallel rank."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from hal._core import values
from hal._core.dtypes import FLOATS, QUANTISED_MAX, dtype_name, storage_dtype
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import Field, attention_fields
from hal._core.specs import AttentionSpec, CacheSpec
from hal.models import _source
from hal.models._decoder import find_decoder, own_dtype
from hal.models._families import Facts
from hal.models._layers import SHARED, STATE, layer_facts, layer_kinds
from hal.models._state import StateLayer, state_fields
from hal.transfer import HeadShard

_MOST_STATE_BYTES = 16 << 30


@dataclass(frozen=True, kw_only=True)
class ModelLayer:
    """A layer that stores keys, on one rank. `index` is its number in the model."""

    index: int
    cache: CacheSpec
    attention: AttentionSpec
    shard: HeadShard
    token_fields: tuple[Field, ...] = ()
    """What else it keeps for each token: a sparse attention's indexer has a key."""


@dataclass(frozen=True, kw_only=True)
class ModelSpecs:
    """What `read_model` found. `notes` name the layers that store no keys, and all that the file did not say."""

    model_type: str
    layers: tuple[ModelLayer, ...]
    notes: tuple[str, ...]
    states: tuple[tuple[Field, ...], ...] = ()
    """The fields of each recurrent layer, as `KVCache` takes them."""
    _beyond_spec: str | None = field(default=None, repr=False)

    @property
    def specs(self) -> list[tuple[CacheSpec, AttentionSpec]]:
        """The layers as `KVCache` takes them. It raises if attending by them would not be the model's attention."""
        if self._beyond_spec:
            raise UnsupportedError(
                f"An AttentionSpec cannot describe {self.model_type}: it has {self._beyond_spec}. "
                "The sizes in `layers` are right; attend with your own kernel."
            )
        return [(layer.cache, layer.attention) for layer in self.layers]

    @property
    def token_fields(self) -> dict[int, tuple[Field, ...]]:
        """The layers' `token_fields` by their places in `specs`, as `KVCache` takes them."""
        return {place: layer.token_fields for place, layer in enumerate(self.layers) if layer.token_fields}

    @property
    def bytes_per_token(self) -> int:
        """Over all layers of this rank, with "token" scales and indexer keys, and with no window or chunk freed."""
        return sum(map(token_bytes, self.layers))

    @property
    def state_bytes_per_sequence(self) -> int:
        """Over all recurrent layers of this rank."""
        return sum(each.nbytes for fields in self.states for each in fields)


def token_bytes(layer: ModelLayer) -> int:
    entry_bytes = sum(each.nbytes for each in attention_fields(layer.cache))
    return layer.cache.num_kv_heads * entry_bytes + sum(each.nbytes for each in layer.token_fields)


def read_model(
    source: object,
    *,
    dtype: str | torch.dtype | None = None,
    block_size: int = 16,
    tp_size: int = 1,
    tp_rank: int = 0,
    per_head: bool = False,
) -> ModelSpecs:
    """Each layer's specs, from a config.json, its folder, a hub name, a dict or a transformers config.

    `dtype` is the cache's: by default the model's own, or bfloat16 if the config names none. Indexer keys and
    convolutions' state are in the model's dtype, which is taken to be `dtype` too unless that is quantised.
    """
    HeadShard(1, tp_size, tp_rank)
    options: dict[str, Any] = {
        "block_size": values.integer("block_size", block_size),
        "per_head": values.flag("per_head", per_head),
    }
    dtype = None if dtype is None else dtype_name(dtype)
    if dtype not in (None, *FLOATS, *QUANTISED_MAX):
        raise HalError(f"A cache cannot be {dtype}. Use one of: {', '.join((*FLOATS, *QUANTISED_MAX))}.")
    data, declared_format = _source.load(source)
    decoder = find_decoder(data)
    model_dtype = dtype if dtype in FLOATS else own_dtype(data)
    if model_dtype is None and dtype is None:
        decoder.notes.append("The config names no float dtype, so the cache is bfloat16.")
    model_dtype = model_dtype or "bfloat16"
    options |= {"dtype": dtype or model_dtype}
    kinds = layer_kinds(decoder.whole)
    attending = [index for index, kind in enumerate(kinds) if kind - {STATE, SHARED}]
    facts = {index: layer_facts(decoder.layer(index), index, kinds[index]) for index in attending}
    layers = tuple(_on_rank(layer, tp_size, tp_rank, storage_dtype(model_dtype), options) for layer in facts.values())
    states = tuple(
        state_fields(StateLayer(decoder.layer(index), facts.get(index), storage_dtype(model_dtype), tp_size), index)
        for index, kind in enumerate(kinds)
        if STATE in kind
    )
    beyond_spec = next((layer.beyond_spec for layer in facts.values() if layer.beyond_spec), None)
    notes = [*decoder.notes, *([declared_format] if declared_format else []), *_remarks(kinds, layers, beyond_spec)]
    model = ModelSpecs(
        model_type=decoder.whole.family, layers=layers, notes=tuple(notes), states=states, _beyond_spec=beyond_spec
    )
    if model.state_bytes_per_sequence > _MOST_STATE_BYTES:
        raise HalError(
            f"A sequence's recurrent state would take {model.state_bytes_per_sequence:,} bytes, which no model has: "
            f"the most is {_MOST_STATE_BYTES >> 30} GiB. Mend the config."
        )
    return model


def _remarks(kinds: list[frozenset[str]], layers: Iterable[ModelLayer], beyond_spec: str | None) -> Iterator[str]:
    remarks = {
        "A sparse attention's indexer keeps a key for each token": [x.index for x in layers if x.token_fields],
        "Fixed-size state (Mamba, linear attention or convolution) is kept for each sequence": [
            index for index, kind in enumerate(kinds) if STATE in kind
        ],
        "An earlier layer's cache is read, and none is kept": [i for i, kind in enumerate(kinds) if SHARED in kind],
        "There is no attention": [index for index, kind in enumerate(kinds) if not kind],
    }
    yield from (f"{remark}, in layers {ranges(indices)}." for remark, indices in remarks.items() if indices)
    if beyond_spec:
        yield f"The model has {beyond_spec}. hal can size its cache, but not attend over it."


def ranges(indices: Iterable[int]) -> str:
    """0, 1, 2, 5 as "0-2, 5"."""
    runs = [[index for _, index in run] for _, run in itertools.groupby(enumerate(indices), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _on_rank(layer: Facts, tp_size: int, tp_rank: int, model_dtype: torch.dtype, options: dict[str, Any]) -> ModelLayer:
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
    fields = (Field("indexer_key", model_dtype, (layer.indexer_dim,), per="token"),) if layer.indexer_dim else ()
    return ModelLayer(index=layer.index, cache=cache, attention=attention, shard=shard, token_fields=fields)
