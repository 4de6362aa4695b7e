"""What a backend declares that it serves, and the reasons for refusal that follow from that."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from hal._core.errors import HalError
from hal._core.formats import FLOATS, dtype_name, storage_dtype
from hal._core.specs import AttentionSpec, CacheSpec, parse_layout
from hal._core.values import integer


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """Declares what a backend serves. Its refusals and its conformance cases both follow from this.

    Every flag is off until it is declared.

    Raises:
        HalError: If a dtype or layout is unknown, or if there is no layout.
    """

    dtypes: tuple[str, ...] = ()
    """The names of the formats that a cache may have."""
    query_dtypes: tuple[str, ...] = FLOATS
    """The dtypes that queries, keys and values may have with a cache that does not store them verbatim."""
    scales: tuple[str, ...] = ("layer", "token")
    """Which of `"layer"` and `"token"` scales a quantised cache may have. See also `head_scales`."""
    layouts: tuple[str, ...] = ("NHD", "HND")
    """The layouts that it serves, of which the first is its default."""
    block_sizes: tuple[int, ...] | None = None
    """The block sizes that it serves, or None for any."""
    head_dim_multiple: int = 1
    """The number of which the widths of keys and values must be multiples."""
    max_head_dim: int | None = None
    """The greatest width of a key or a value, or None for no limit."""
    mla: bool = False
    """It serves `CacheSpec.mla`."""
    value_head_dim: bool = False
    """Values may have another width than keys."""
    per_head: bool = False
    """It serves per-head paging."""
    strided: bool = False
    """`wrap` takes views that are not contiguous."""
    non_causal: bool = False
    """It serves `AttentionSpec(causal=False)`."""
    window: bool = False
    """It serves `AttentionSpec.window`."""
    softcap: bool = False
    """It serves `AttentionSpec.softcap`."""
    sinks: bool = False
    """It serves `AttentionSpec.sinks`."""
    alibi: bool = False
    """It serves `AttentionSpec.alibi`."""
    lse: bool = False
    """`run` takes `return_lse=True`."""
    scores: bool = False
    """`run` can add up each key's squared attention probability."""
    batch_invariant: bool = False
    """A sequence's output is bit for bit the same in any batch."""
    sends_from_device: bool = False
    """torch.distributed can send the device's tensors without a copy through the host."""
    notes: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Sentences to add to refusals, by the name of a dtype or a flag: why it is missing, or what to use instead."""
    own_layout: bool = False
    """The backend chooses its tensors' shapes and byte order, except that axis 0 is the block.

    Only its own `store`, `load` and kernels then interpret a block.
    """
    reads_whole_blocks: bool = False
    """Its kernels read the unused slots of a block that is in use, so those must hold finite numbers."""
    chunk: bool = False
    """It serves `AttentionSpec.chunk`."""
    key_ranges: bool = False
    """It serves `AttentionSpec.key_ranges`, and so bands and first keys, which reach its kernels as key ranges."""
    mask: bool = False
    """It serves `AttentionSpec.mask`."""
    top_k: bool = False
    """It serves `AttentionSpec.top_k`."""
    head_scales: bool = False
    """A quantised cache may have `scales="head"`."""
    device_lengths: bool = False
    """The kernels take `Step.device_kv_lens`. Without it, lengths on the device are copied to the host."""
    copies_views: bool = False
    """`store` and `load` copy floats bit for bit and faster than torch's indexing, and `load` fills strided views.

    Transfers then copy rows through these two hooks.
    """
    value_dtype: bool = False
    """It serves `CacheSpec.value_dtype`, so keys and values may be stored in any two of `dtypes`."""
    rotate: bool = False
    """It serves `CacheSpec.rotate`."""
    head_indices: bool = False
    """With `top_k`, `run` takes `indices` that differ for each KV head."""
    select: bool = False
    """A plan with `top_k` serves `select`, through `BasePlan.select_keys`."""

    def __post_init__(self) -> None:
        for name in ("dtypes", "query_dtypes"):
            object.__setattr__(self, name, tuple(map(dtype_name, getattr(self, name))))
        object.__setattr__(self, "layouts", tuple(map(parse_layout, self.layouts)))
        integer("head_dim_multiple", self.head_dim_multiple)
        if not self.layouts:
            raise HalError("Capabilities.layouts is empty. Declare 'NHD', 'HND' or both.")


# Each flag that a spec may need: its name in a refusal, and whether a spec needs it.
_CACHE_FEATURES: dict[str, tuple[str, Callable[[CacheSpec], object]]] = {
    "mla": ("MLA", lambda spec: spec.latent_dim),
    "value_head_dim": ("a value_head_dim other than head_dim", lambda x: x.value_head_dim not in (None, x.head_dim)),
    "per_head": ("per-head paging (per_head)", lambda spec: spec.per_head),
    "head_scales": ("scales for each head (head_scales)", lambda spec: spec.scale_kind == "head"),
    "value_dtype": ("a value_dtype other than dtype", lambda spec: spec.value_dtype),
    "rotate": ("rotated rows (rotate)", lambda spec: spec.rotate),
}
_ATTENTION_FEATURES: dict[str, tuple[str, Callable[[AttentionSpec], object]]] = {
    "non_causal": ("attention that is not causal", lambda attention: not attention.causal),
    "window": ("a sliding window", lambda attention: attention.window),
    "softcap": ("softcap", lambda attention: attention.softcap),
    "sinks": ("attention sinks", lambda attention: attention.sinks),
    "alibi": ("ALiBi (alibi)", lambda attention: attention.alibi),
    "chunk": ("chunked attention (chunk)", lambda attention: attention.chunk),
    "key_ranges": ("a range of keys for each query (key_ranges, or a band)", lambda attention: attention.key_ranges),
    "mask": ("a mask", lambda attention: attention.mask),
    "top_k": ("attention over chosen keys (top_k)", lambda attention: attention.top_k),
}
_OTHER_FEATURES = {
    "strided": "cache tensors that are not contiguous",
    "lse": "return_lse",
    "scores": "key scores",
    "head_indices": "indices that differ for each KV head (head_indices)",
    "select": "choosing keys (select)",
}


def _refusal(name: str, declared: Capabilities, key: str, what: str, offer: str = "") -> str:
    sentence = f"{name} does not support {what}" + (f"; it takes {offer}." if offer else ".")
    return f"{sentence} {declared.notes.get(key, '')}".strip()


def missing_feature(name: str, declared: Capabilities, feature: str) -> str:
    return _refusal(name, declared, feature, _OTHER_FEATURES[feature])


def _not_among(name: str, declared: Capabilities, what: str, value: object, offered: tuple[object, ...]) -> list[str]:
    if value is None or value in offered:
        return []
    return [_refusal(name, declared, str(value), f"{what} {value}", ", ".join(map(str, offered)) or "none")]


def _missing_features(name: str, declared: Capabilities, features: Mapping[str, Any], spec: object) -> list[str]:
    lacking = (flag for flag, (_, needs) in features.items() if not getattr(declared, flag) and needs(spec))
    return [_refusal(name, declared, flag, features[flag][0]) for flag in lacking]


def cache_reasons(name: str, declared: Capabilities, spec: CacheSpec) -> Iterator[str]:
    yield from _not_among(name, declared, "cache dtype", spec.dtype, declared.dtypes)
    yield from _not_among(name, declared, "value_dtype", spec.value_dtype, declared.dtypes)
    if spec.scale_kind != "head":
        yield from _not_among(name, declared, "scales", spec.scale_kind, declared.scales)
    if not spec.per_head:
        yield from _not_among(name, declared, "layout", spec.layout, declared.layouts)
    if declared.block_sizes is not None:
        yield from _not_among(name, declared, "block_size", spec.block_size, declared.block_sizes)
    widths = {"head_dim": spec.head_dim}
    if spec.value_dim != spec.head_dim:
        widths["latent_dim" if spec.latent_dim else "value_head_dim"] = spec.value_dim
    for what, width in widths.items():
        if width % declared.head_dim_multiple:
            yield _refusal(name, declared, "head_dim", f"{what} {width}", f"multiples of {declared.head_dim_multiple}")
        if declared.max_head_dim is not None and width > declared.max_head_dim:
            yield _refusal(name, declared, "head_dim", f"{what} {width}", f"at most {declared.max_head_dim}")
    yield from _missing_features(name, declared, _CACHE_FEATURES, spec)


def attention_reasons(name: str, declared: Capabilities, attention: AttentionSpec) -> list[str]:
    return _missing_features(name, declared, _ATTENTION_FEATURES, attention)


def pairing_reasons(name: str, declared: Capabilities, spec: CacheSpec, attention: AttentionSpec) -> Iterator[str]:
    if attention.num_heads % spec.num_kv_heads:
        yield f"num_heads ({attention.num_heads}) must be a multiple of num_kv_heads ({spec.num_kv_heads})."
    if spec.per_head and attention.band is not None:
        yield "A band needs one position for each query, but with per-head paging each head counts its own. Drop one."
    if spec.latent_dim is not None and attention.scale is None:
        yield "MLA has no default scale. Set AttentionSpec.scale to the model's own (qk_head_dim ** -0.5, with YaRN)."
    if spec.tokens_per_entry > 1 and attention.causal:
        yield "A plan cannot tell where compressed entries end. Use causal=False with key_ranges, or a KVCache."
    what = f"a {spec.dtype} cache with query dtype"
    yield from _not_among(name, declared, what, attention.dtype, input_dtypes(declared, spec))


def input_dtypes(declared: Capabilities, spec: CacheSpec) -> tuple[str, ...]:
    """The names of the dtypes that queries, keys and values may have."""
    return (str(spec.dtype),) if spec.verbatim else declared.query_dtypes


def query_dtypes(declared: Capabilities, spec: CacheSpec, attention: AttentionSpec) -> tuple[torch.dtype, ...]:
    names = input_dtypes(declared, spec) if attention.dtype is None else (str(attention.dtype),)
    return tuple(map(storage_dtype, names))
