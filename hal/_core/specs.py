"""What a cache holds, and how it is attended over."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import torch

from hal._core import rotation, values
from hal._core.dtypes import QUANTISED_MAX, dtype_name, storage_dtype
from hal._core.errors import HalError, UnsupportedError, summarise
from hal._core.layout import parse_layout
from hal._core.validation import Count, Flag, Positive, Real, validate

_LARGEST_SOFTCAP = 1e30


@dataclass(frozen=True)
class _Spec:
    _added_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that version 0.1.0 does not know."""

    def to_json(self) -> str:
        """The spec as a JSON object. Newer options appear only when on, so that older releases can read the rest."""
        fields = dataclasses.asdict(self)
        return json.dumps({name: value for name, value in fields.items() if value or name not in self._added_fields})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The inverse of `to_json`. An unknown field is an error, as it would be a dropped option."""
        try:
            return cls(**json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text))
        except (TypeError, ValueError, RecursionError) as error:
            raise HalError(
                f"This is not a {cls.__name__} in JSON ({summarise(error)}). Pass what to_json() gave."
            ) from None

    def _settle(self, field: str, value: object) -> None:
        object.__setattr__(self, field, value)


@dataclass(frozen=True, kw_only=True)
class CacheSpec(_Spec):
    """One layer's cache on one rank. `dtype` and `layout` are kept as canonical names."""

    num_kv_heads: Count
    head_dim: Count
    block_size: Count = 16
    dtype: str | torch.dtype
    value_head_dim: Count | None = None
    layout: str | None = None
    per_head: Flag = False
    scales: str | None = None
    latent_dim: Count | None = None
    value_dtype: str | torch.dtype | None = None
    rotate: Flag = False

    _added_fields = "value_dtype", "rotate"

    def __post_init__(self) -> None:
        validate(self)
        self._settle("dtype", dtype_name(self.dtype))
        if self.value_dtype is not None:
            name = dtype_name(self.value_dtype)
            self._settle("value_dtype", None if name == self.dtype else name)
        if self.layout is not None:
            self._settle("layout", parse_layout(self.layout))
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
        self._check_quantisation()

    def _check_quantisation(self) -> None:
        if self.scales is not None:
            if not isinstance(self.scales, str) or self.scales not in ("layer", "head", "token"):
                raise HalError(f"scales must be 'layer', 'head', 'token' or None, not {values.show(self.scales)}.")
            if self.scale_kind is None:
                raise HalError(f"A {self.dtype} cache has no scales. Drop scales=, or use a quantised dtype.")
        if (self.dtype == "int4" and self.head_dim % 2) or (self.value_format == "int4" and self.value_dim % 2):
            raise HalError(
                f"int4 packs two elements a byte: head sizes must be even, not {self.head_dim} and {self.value_dim}."
            )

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
    ) -> Self:
        """A latent cache: one head of `latent_dim + rope_dim`, whose leading `latent_dim` is the value."""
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
        )

    @cached_property
    def value_dim(self) -> int:
        """The width of a value, and so of attention's output."""
        return self.latent_dim or self.value_head_dim or self.head_dim

    @cached_property
    def storage_dtype(self) -> torch.dtype:
        """The dtype of the cache's tensors: uint8 for int4."""
        return storage_dtype(str(self.dtype))

    @cached_property
    def value_format(self) -> str:
        """The name of the format that values are stored in: `value_dtype`, or else `dtype`."""
        return str(self.value_dtype or self.dtype)

    @cached_property
    def verbatim(self) -> bool:
        """Whether rows are stored bit for bit as they are written: in one float dtype, and not rotated."""
        return self.scale_kind is None and self.value_dtype is None and not self.rotate

    @cached_property
    def scale_kind(self) -> str | None:
        """`scales` with the dtype's default filled in: "layer", "head", "token", or None if not quantised."""
        quantised = {self.dtype, self.value_format} & QUANTISED_MAX.keys()
        if not quantised:
            return None
        return self.scales or ("token" if quantised & {"int8", "int4"} else "layer")

    @cached_property
    def geometry(self) -> tuple[object, ...]:
        """Equal for two specs if a plan for one can run on a layer of the other."""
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
    """One layer's attention on one rank. A query sees a key only if every rule that is on allows it."""

    num_heads: Count
    scale: Real | None = None
    causal: Flag = True
    window: Count | None = None
    softcap: Positive | None = None
    sinks: Flag = False
    alibi: Flag = False
    dtype: str | torch.dtype | None = None
    """The queries', if it is known."""
    chunk: Count | None = None
    """A query sees only the keys whose position // chunk is its own."""
    key_ranges: Flag = False
    """Each step's `ForwardMeta` gives every query a range of positions."""
    mask: Flag = False
    """Each run takes a bool or additive `mask`."""
    top_k: Count | None = None
    """Each run takes `indices`, this many positions for each query."""

    _added_fields = "chunk", "key_ranges", "mask", "top_k"

    def __post_init__(self) -> None:
        validate(self)
        if self.softcap is not None and self.softcap > _LARGEST_SOFTCAP:
            raise HalError(f"softcap is {self.softcap:g}, so logits over it would underflow. For no cap, pass None.")
        if self.dtype is not None:
            self._settle("dtype", dtype_name(self.dtype))
        for rule in ("window", "chunk"):
            if getattr(self, rule) is not None and not self.causal:
                raise HalError(f"A {rule} needs causal=True. Drop {rule}=, or make the attention causal.")
