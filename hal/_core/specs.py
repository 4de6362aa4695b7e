"""What a cache holds, and how it is attended over."""

import dataclasses
import json
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import torch

from hal._core import values
from hal._core.dtypes import QUANTISED_MAX, dtype_name, storage_dtype
from hal._core.errors import HalError, summarise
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

    def __post_init__(self) -> None:
        validate(self)
        self._settle("dtype", dtype_name(self.dtype))
        if self.layout is not None:
            self._settle("layout", parse_layout(self.layout))
        if self.latent_dim is not None and (
            self.num_kv_heads != 1 or self.value_head_dim is not None or self.latent_dim > self.head_dim
        ):
            raise HalError(
                "An MLA cache has one KV head, no value_head_dim, and latent_dim <= head_dim. "
                "Build it with CacheSpec.mla(latent_dim=, rope_dim=, ...)."
            )
        self._check_quantisation()

    def _check_quantisation(self) -> None:
        if self.scales is not None:
            if not isinstance(self.scales, str) or self.scales not in ("layer", "head", "token"):
                raise HalError(f"scales must be 'layer', 'head', 'token' or None, not {values.show(self.scales)}.")
            if self.dtype not in QUANTISED_MAX:
                raise HalError(f"A {self.dtype} cache has no scales. Drop scales=, or use a quantised dtype.")
        if self.dtype == "int4" and (self.head_dim % 2 or self.value_dim % 2):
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
    def scale_kind(self) -> str | None:
        """`scales` with the dtype's default filled in: "layer", "head", "token", or None if not quantised."""
        if self.dtype not in QUANTISED_MAX:
            return None
        return self.scales or ("token" if self.dtype in ("int8", "int4") else "layer")

    @cached_property
    def geometry(self) -> tuple[object, ...]:
        """Equal for two specs if a plan for one can run on a layer of the other."""
        sizes = self.num_kv_heads, self.head_dim, self.value_dim, self.latent_dim, self.block_size
        return *sizes, self.dtype, self.per_head, self.scale_kind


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
