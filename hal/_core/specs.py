"""The specs, which describe one layer's cache and the attention over it, and the layout that a spec gets by default."""

import dataclasses
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from hal._core import rotation, values
from hal._core.errors import HalError, UnsupportedError, summarise
from hal._core.formats import Format, dtype_name
from hal._core.tracing import untraced
from hal._core.values import Count, Flag, Positive, Real

_LARGEST_SOFTCAP = 1e30
_LAYOUT_VARIABLE = "HAL_KV_CACHE_LAYOUT"
_preferred_layout: str | None = None
_validate = untraced("a spec")(values.validate)


@dataclass(frozen=True)
class _Spec:
    def to_json(self) -> str:
        """Returns the spec as a JSON object."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Makes a spec from the text that `to_json` gave. A missing field gets its default.

        Raises:
            HalError: If the text is not such an object. An unknown field is an error, so that no option is dropped.
        """
        try:
            return cls(**json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text))
        except (TypeError, ValueError, RecursionError) as error:
            raise HalError(
                f"This is not a {cls.__name__} in JSON ({summarise(error)}). Pass what to_json() gave."
            ) from None


@dataclass(frozen=True, kw_only=True)
class CacheSpec(_Spec):
    """Describes one layer's KV cache on one rank. It is frozen, and takes only keywords.

    Raises:
        HalError: If a field has a wrong type or value, or if two fields contradict each other.
    """

    num_kv_heads: Count
    """The number of KV heads on this rank."""
    head_dim: Count
    """The width of a key and of a query."""
    block_size: Count = 16
    """The number of tokens in a block."""
    dtype: str | torch.dtype
    """The format of keys, and by default of values: a torch dtype, or a format's name. It is kept as a name."""
    value_head_dim: Count | None = None
    """The width of a value, if that differs from `head_dim`."""
    layout: str | None = None
    """`"NHD"` or `"HND"`. By default the process's preference decides, or else the backend."""
    per_head: Flag = False
    """Whether each KV head has its own blocks and its own length, which eviction needs."""
    scales: str | None = None
    """Whether a quantised cache has a scale for the `"layer"`, for each `"head"` or for each `"token"` and head.

    The default is `"token"` if keys or values are integers, and `"layer"` for fp8 and nvfp4.
    """
    latent_dim: Count | None = None
    """For MLA, the number of a key's leading columns that are also its value. `CacheSpec.mla` sets it."""
    value_dtype: str | torch.dtype | None = None
    """The format of the values, if that differs from `dtype`. It is kept as a name, or as None if they are the same."""
    rotate: Flag = False
    """Whether rows are stored turned by a fixed orthogonal matrix, which makes quantising them more accurate.

    `write`, `read` and `run` still take and give rows that are not turned.
    """
    tokens_per_entry: Count = 1
    """Above 1, the layer is compressed: it keeps one entry for each complete group of this many tokens.

    Blocks, slots and a plan's lengths then count entries.
    """

    def __post_init__(self) -> None:
        _validate(self)
        vars(self)["dtype"] = dtype_name(self.dtype)
        if self.value_dtype is not None:
            name = dtype_name(self.value_dtype)
            vars(self)["value_dtype"] = None if name == self.dtype else name
        if self.layout is not None:
            vars(self)["layout"] = parse_layout(self.layout)
        if self.latent_dim is not None and (
            self.num_kv_heads != 1 or self.value_head_dim is not None or self.latent_dim > self.head_dim
        ):
            raise HalError(
                "An MLA cache has one KV head, no value_head_dim, and latent_dim <= head_dim. "
                "Build it with CacheSpec.mla(latent_dim=, rope_dim=, ...)."
            )
        if self.latent_dim is not None and self.value_dtype is not None:
            raise UnsupportedError(
                "An MLA cache stores no values of its own: they are the key's leading columns. Drop value_dtype."
            )
        if self.scales is not None:
            if not isinstance(self.scales, str) or self.scales not in ("layer", "head", "token"):
                raise HalError(f"scales must be 'layer', 'head', 'token' or None, not {values.show(self.scales)}.")
            if self.scale_kind is None:
                raise HalError(f"A {self.dtype} cache has no scales to choose. Ask for none, or use another dtype.")
        for side, stored in self.formats.items():
            if reason := stored.misfit(self.width(side), self.latent_dim):
                raise HalError(reason)

    @classmethod
    def mla(
        cls,
        *,
        latent_dim: int,
        rope_dim: int,
        block_size: int = 16,
        dtype: str | torch.dtype,
        layout: str | None = None,
        per_head: bool = False,
        scales: str | None = None,
        rotate: bool = False,
        tokens_per_entry: int = 1,
    ) -> Self:
        """Describes the cache of a layer with multi-head latent attention (MLA).

        It has one KV head of width `latent_dim + rope_dim` and no value tensor, because the latent is also the value.

        Args:
            latent_dim: The width of the compressed latent, which comes first in each key.
            rope_dim: The width of the rotary part that follows it.
            block_size: The number of tokens in a block.
            dtype: The format of the keys.
            layout: `"NHD"` or `"HND"`.
            per_head: Whether to use per-head paging, which eviction needs.
            scales: The kind of scale that a quantised format has.
            rotate: Whether to store rows rotated. The latent and the rotary part are turned separately.
            tokens_per_entry: How many tokens each row of a compressed layer stands for.

        Raises:
            HalError: If an argument has a wrong type or value.
        """
        return cls(
            num_kv_heads=1,
            head_dim=values.integer("latent_dim", latent_dim) + values.integer("rope_dim", rope_dim, least=0),
            latent_dim=latent_dim,
            block_size=block_size,
            dtype=dtype,
            layout=layout,
            per_head=per_head,
            scales=scales,
            rotate=rotate,
            tokens_per_entry=tokens_per_entry,
        )

    @cached_property
    def value_dim(self) -> int:
        """The width of a value, and so of attention's output."""
        return self.latent_dim or self.value_head_dim or self.head_dim

    @cached_property
    def formats(self) -> dict[str, Format]:
        """The formats of the `"key"` and of the `"value"` tensor. An MLA cache has only the first."""
        keys = Format.named(self.dtype)
        return {"key": keys} if self.latent_dim else {"key": keys, "value": Format.named(self.value_format)}

    def width(self, side: str) -> int:
        """Returns the width of a `"key"` or of a `"value"`."""
        return self.head_dim if side == "key" else self.value_dim

    @cached_property
    def storage_dtype(self) -> torch.dtype:
        """The torch dtype of the key tensor: uint8 for packed rows. Without a `value_dtype`, values have it too."""
        return self.formats["key"].dtype

    @cached_property
    def value_format(self) -> str:
        """The name of the format that values are stored in: `value_dtype`, or else `dtype`."""
        return str(self.value_dtype or self.dtype)

    @cached_property
    def verbatim(self) -> bool:
        """Whether rows are stored bit for bit as they are written: in one float dtype, and not rotated."""
        return not (self.formats["key"].quantised or self.value_dtype or self.rotate)

    @cached_property
    def scale_kind(self) -> str | None:
        """`scales` with its default filled in, or None if neither keys nor values take scales."""
        defaults = {stored.scales for stored in self.formats.values()} - {None}
        return (self.scales or ("token" if "token" in defaults else defaults.pop())) if defaults else None

    @cached_property
    def geometry(self) -> tuple[object, ...]:
        """A value that is equal for two specs if a plan for one can run on a layer of the other."""
        sizes = self.num_kv_heads, self.head_dim, self.value_dim, self.latent_dim, self.block_size
        return *sizes, self.dtype, self.per_head, self.scale_kind, self.value_dtype, self.rotate

    def rotated(self, rows: torch.Tensor) -> torch.Tensor:
        """Turns rows as this cache does before it stores them. Only the author of a backend needs this.

        Args:
            rows: Queries, keys or values, `[..., head_dim]` or `[..., value_dim]`.

        Returns:
            The turned rows in float32, or `rows` itself if the spec has `rotate=False`.

        Raises:
            HalError: If the rows have another width.
        """
        return self._turned(rotation.rotate, rows) if self.rotate else rows

    def unrotated(self, rows: torch.Tensor) -> torch.Tensor:
        """Turns stored rows, or attention's output over them, back again. It is the inverse of `rotated`."""
        return self._turned(rotation.unrotate, rows) if self.rotate else rows

    def _turned(self, turn: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
        if values.instance("rows", rows, torch.Tensor).shape[-1:] not in ((self.head_dim,), (self.value_dim,)):
            raise HalError(f"rows has shape {tuple(rows.shape)}, but its last axis must be head_dim or value_dim.")
        if self.latent_dim is None:
            return turn(rows)
        # The latent is also the value, so it must not be mixed with the rest of the key.
        parts = rows.tensor_split([self.latent_dim], dim=-1)
        return torch.cat([turn(part) for part in parts if part.shape[-1]], dim=-1)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(_Spec):
    """Describes one layer's attention on one rank. It is frozen, and takes only keywords.

    A query sees a key only if every rule that is switched on allows it.

    Raises:
        HalError: If a field has a wrong type or value, or if `window` or `chunk` is given without `causal`.
    """

    num_heads: Count
    """The number of query heads on this rank, which must be a multiple of the cache's `num_kv_heads`."""
    scale: Real | None = None
    """The factor by which logits are multiplied. The default is `head_dim ** -0.5`, but MLA has no default."""
    causal: Flag = True
    """Whether a query sees only the keys up to its own position. The last query is aligned with the last key."""
    window: Count | None = None
    """If it is set, a query sees only the last `window` tokens, its own among them."""
    softcap: Positive | None = None
    """If it is set to c, a logit x becomes `c * tanh(x / c)`. It may be at most 1e30."""
    sinks: Flag = False
    """Whether each head has one more logit, whose value is zero. `run` then needs `sinks` of shape `[heads]`."""
    alibi: Flag = False
    """Whether logits fall with distance, as in ALiBi. `run` then needs `alibi_slopes` of shape `[heads]`."""
    dtype: str | torch.dtype | None = None
    """The dtype of the queries. It is optional, and lets a backend refuse that dtype before the first run."""
    chunk: Count | None = None
    """If it is set, a query sees only the keys whose `position // chunk` equals its own."""
    key_ranges: Flag = False
    """Whether each step's `ForwardMeta` gives `key_ranges` for its queries, or `first_keys` for its sequences."""
    mask: Flag = False
    """Whether each run takes a bool or additive `mask`."""
    top_k: Count | None = None
    """If it is set, each run takes `indices` of shape `[tokens, top_k]`, and a query sees only those positions."""
    band: tuple[int | None, int | None] | None = None
    """A window with two sides, `(before, after)`: the query at p sees from `p - before` to `p + after`.

    None is no limit on that side. To see ahead, set `causal=False`. It sets `key_ranges`, which serve it. It goes by
    the queries' exact positions, so a plan fetches lengths that are on the device, and refuses per-head paging. Unlike
    `window`, it lets no block be left out of a table.
    """

    def __post_init__(self) -> None:
        _validate(self)
        if self.softcap is not None and self.softcap > _LARGEST_SOFTCAP:
            raise HalError(
                f"softcap is {self.softcap:g}, and dividing logits by it would underflow. For no cap, pass None."
            )
        if self.dtype is not None:
            vars(self)["dtype"] = dtype_name(self.dtype)
        for rule in ("window", "chunk"):
            if getattr(self, rule) is not None and not self.causal:
                raise HalError(
                    f"A {rule} needs causal=True. Drop {rule}=, or make the attention causal. "
                    "A window with two sides is band=(before, after)."
                )
        if self.band is not None:
            if not isinstance(self.band, tuple | list) or len(self.band) != 2:
                raise HalError(f"band must be a pair (before, after), not {values.show(self.band)}.")
            sides = tuple(x if x is None else values.integer("Each side of band", x, least=0) for x in self.band)
            if self.causal and sides[1]:
                raise HalError(f"band sees {sides[1]} keys ahead, which causal attention hides. Set causal=False.")
            vars(self).update(band=sides, key_ranges=True)


def parse_layout(layout: object, source: str = "layout") -> str:
    name = "".join(layout.split()).upper() if isinstance(layout, str) else None
    if name not in ("NHD", "HND"):
        raise HalError(f"{source} is {values.show(layout)}, which is no layout. Use 'NHD' or 'HND'.")
    return str(name)


def set_kv_cache_layout(layout: str | None) -> None:
    """Sets the layout that this process prefers for new layers whose spec names none.

    Args:
        layout: `"NHD"` or `"HND"`. None clears the preference.

    Raises:
        HalError: If `layout` is anything else.
    """
    global _preferred_layout
    _preferred_layout = None if layout is None else parse_layout(layout)


def get_kv_cache_layout() -> str | None:
    """Returns the preferred layout: that of `set_kv_cache_layout`, or else that of `HAL_KV_CACHE_LAYOUT`.

    Returns:
        `"NHD"` or `"HND"`, or None if neither is set, in which case each backend uses its own default.

    Raises:
        HalError: If the variable is used and names no layout.
    """
    if _preferred_layout is not None:
        return _preferred_layout
    text = os.environ.get(_LAYOUT_VARIABLE, "")
    return parse_layout(text, _LAYOUT_VARIABLE) if text.strip() else None
