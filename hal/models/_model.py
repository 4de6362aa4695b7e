"""A model's layers as specs for one tensor-parallel rank."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hal._cache.packing import tensor_bytes
from hal._core import values
from hal._core.dtypes import FLOATS, QUANTISED_MAX, dtype_name
from hal._core.errors import HalError, UnsupportedError
from hal._core.specs import AttentionSpec, CacheSpec
from hal.models import _hosted, _source, _stated
from hal.models._families import KNOWN, Facts
from hal.models._layers import SHARED, STATE, layer_facts, layer_kinds
from hal.models._view import View
from hal.transfer import HeadShard

_SECTIONS = ("text_config", "llm_config", "language_config")
# Families that need nothing from transformers, if the file has these keys.
_SELF_CONTAINED = {
    "llama": (),
    "mistral": ("num_key_value_heads", "sliding_window"),
    "qwen2": ("num_key_value_heads", "use_sliding_window"),
    "qwen3": ("num_key_value_heads", "use_sliding_window", "head_dim"),
    "deepseek_v2": ("kv_lora_rank",),
    "deepseek_v3": ("kv_lora_rank",),
}


@dataclass(frozen=True, kw_only=True)
class ModelLayer:
    """A layer that stores keys, on one rank. `index` is its number in the model."""

    index: int
    cache: CacheSpec
    attention: AttentionSpec
    shard: HeadShard


@dataclass(frozen=True, kw_only=True)
class ModelSpecs:
    """What `read_model` found. `notes` name all that is left out of the sizes, or that the file did not say."""

    model_type: str
    layers: tuple[ModelLayer, ...]
    notes: tuple[str, ...]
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
    def bytes_per_token(self) -> int:
        """Over all layers of this rank, with "token" scales, and with no window freed."""
        return sum(
            sum(tensor_bytes(spec).values()) // spec.block_size * (spec.num_kv_heads if spec.per_head else 1)
            for spec in (layer.cache for layer in self.layers)
        )


class _Decoder(NamedTuple):
    whole: View
    layer: Callable[[int], View]
    notes: list[str]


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

    `dtype` is the cache's: by default the model's own, or bfloat16 if the config names none.
    """
    HeadShard(1, tp_size, tp_rank)
    options = {"block_size": values.integer("block_size", block_size), "per_head": values.flag("per_head", per_head)}
    dtype = None if dtype is None else dtype_name(dtype)
    if dtype not in (None, *FLOATS, *QUANTISED_MAX):
        raise HalError(f"A cache cannot be {dtype}. Use one of: {', '.join((*FLOATS, *QUANTISED_MAX))}.")
    data = _source.load(source)
    decoder = _decoder(data)
    dtype = dtype or _own_dtype(data, decoder.notes)
    kinds = layer_kinds(decoder.whole)
    attending = [index for index, kind in enumerate(kinds) if kind - {STATE, SHARED}]
    facts = [layer_facts(decoder.layer(index), index, kinds[index]) for index in attending]
    beyond_spec = next((layer.beyond_spec for layer in facts if layer.beyond_spec), None)
    remarks = {
        "Fixed-size state (Mamba, linear attention or convolution) is left out": [STATE in kind for kind in kinds],
        "An earlier layer's cache is read, and none is kept": [SHARED in kind for kind in kinds],
        "There is no attention": [not kind for kind in kinds],
    }
    for remark, applies in remarks.items():
        if any(applies):
            decoder.notes.append(f"{remark}, in layers {ranges(itertools.compress(itertools.count(), applies))}.")
    if beyond_spec:
        decoder.notes.append(f"The model has {beyond_spec}. hal can size its cache, but not attend over it.")
    layers = tuple(_on_rank(layer, tp_size, tp_rank, dtype, options) for layer in facts)
    return ModelSpecs(
        model_type=decoder.whole.family, layers=layers, notes=tuple(decoder.notes), _beyond_spec=beyond_spec
    )


def ranges(indices: Iterable[int]) -> str:
    """0, 1, 2, 5 as "0-2, 5"."""
    runs = [[index for _, index in run] for _, run in itertools.groupby(enumerate(indices), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _section(data: dict[str, Any]) -> dict[str, Any] | None:
    return next((data[key] for key in _SECTIONS if isinstance(data.get(key), dict) and data[key]), None)


def _decoder(data: dict[str, Any]) -> _Decoder:
    family, section = data.get("model_type"), _section(data)
    if family is not None:
        values.instance("model_type", family, str)
    notes = [f"The family {family or 'unnamed'!r} is not in transformers, so the usual meaning of its keys is assumed."]
    try:
        if family and _hosted.config_class(family) is not None:
            return _known_decoder(data)
    except ImportError:
        if family in _SELF_CONTAINED and all(key in data for key in _SELF_CONTAINED[family]):
            notes = []
        elif family not in (None, "", "chatglm"):
            raise HalError(f"Reading a {family} config needs transformers. Run `pip install 'kv-hal[hf]'`.") from None
    if section is not None and not data.get("is_encoder_decoder"):
        return _decoder(section)
    view = _stated.view(data)
    return _Decoder(view, lambda _: view, notes)


def _known_decoder(data: dict[str, Any]) -> _Decoder:
    config = _hosted.decoder_config(data)
    whole = _hosted.view(config)
    if whole.family not in KNOWN:
        indexed = "indexed_attention" in (whole.get("layer_types") or ())
        why = "its sparse attention's indexer keeps state for each token too" if indexed else "it has not been verified"
        raise UnsupportedError(f"The cache of {whole.family} cannot be sized: {why}. Write its CacheSpec by hand.")
    if whole.get("index_head_dim") and not whole.option("index_head_dim"):
        raise UnsupportedError(
            f"The config sets index_head_dim, which {whole.family} lacks, so the model keeps an indexer's keys too. "
            "Write its CacheSpec by hand."
        )
    missing = _hosted.defaulted(config, data | (_section(data) or {}))
    notes = [f"The config lacks {', '.join(missing)}, so {whole.family}'s defaults are used."] if missing else []
    return _Decoder(whole, lambda index: _hosted.view(config, index), notes)


def _own_dtype(data: dict[str, Any], notes: list[str]) -> str:
    for part in (_section(data) or {}, data):
        for key in ("dtype", "torch_dtype"):
            if (name := str(part.get(key)).removeprefix("torch.")) in FLOATS:
                return name
    notes.append("The config names no float dtype, so the cache is bfloat16.")
    return "bfloat16"


def _on_rank(layer: Facts, tp_size: int, tp_rank: int, dtype: str, options: dict[str, Any]) -> ModelLayer:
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
        dtype=dtype,
        **options,
    )
    attention = AttentionSpec(
        num_heads=layer.heads // tp_size,
        scale=layer.scale,
        window=layer.window,
        softcap=layer.softcap,
        sinks=layer.sinks,
        alibi=layer.alibi,
    )
    return ModelLayer(index=layer.index, cache=cache, attention=attention, shard=shard)
