"""How calls of one kind are served: by which backend, under which specs, and whether on the caller's own memory."""

import dataclasses
import functools
import operator
import os
from typing import Any, NamedTuple, TypeAlias

import torch

import hal

Form: TypeAlias = tuple[tuple[int, ...], torch.dtype, torch.device]
"""A tensor's shape, dtype and device."""

_FLOATS = torch.float16, torch.bfloat16, torch.float32
_NO_LIMIT = 2**31 - 1


class Options(NamedTuple):
    """A call's plain arguments. A query sees `before` keys behind it and `after` ahead, where -1 is no limit."""

    scale: float | None
    before: int
    after: int
    softcap: float
    lse: bool

    @classmethod
    def parse(cls, softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, lse: Any) -> "Options":
        try:
            before, after = map(operator.index, window_size)
        except (TypeError, ValueError):
            raise hal.HalError(
                "window_size must be two integers, (left, right). For no window, pass (-1, -1)."
            ) from None
        try:
            scale = None if softmax_scale is None else float(softmax_scale)
            return cls(scale, before, 0 if causal else after, float(softcap), bool(lse))
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise hal.HalError(
                f"softmax_scale and softcap must be numbers, and flags True or False: {error}."
            ) from None


class Kind(NamedTuple):
    """All of a call but the numbers in its tensors. Keys are `[blocks, block_size, (kv_heads,) dim]`."""

    q: Form
    """Its shape is `[heads, dim]`."""
    k: Form
    v: Form
    options: Options
    alibi: bool
    table_heads: int | None
    """The number of KV heads, if each has a table of its own."""
    contiguous: bool
    decode: bool
    """Whether no sequence has more than one query."""
    left_padded: bool
    packed: bool
    """Whether all the sequences lie back to back in one block."""


class Route:
    """Holds no tensor of the caller's, so it may outlive them."""

    def __init__(self, kind: Kind, backend: hal.Backend) -> None:
        self.kind, self.lse, self.on_host = kind, kind.options.lse, backend.device.type == "cpu"
        self.capturing = getattr(torch.get_device_module(backend.device), "is_current_stream_capturing", None)
        self.blocks, self.block_size = kind.k[0][:2]
        self.spec, self.attention = _cache_spec(kind), _attention_spec(kind)
        self.idle: list[Any] = []
        """The last step, unless a call has taken it out. So threads share nothing that changes, and need no lock."""
        self._form: hal.LayerForm | None = None
        ranged = dataclasses.replace(self.attention, key_ranges=True) if kind.left_padded else self.attention
        layout = self._layout_in_place(backend, ranged)
        self.in_place = layout is not None
        if self.in_place:
            self.spec, self.attention = dataclasses.replace(self.spec, layout=layout), ranged
            self.backend = self.writer = backend
        else:
            self.writer = hal.get_backend("reference", device=backend.device)
            if backend.unsupported(*self.specs_of_copies(backend)):  # this refuses, if HAL_BACKEND names the backend
                spec, attention = self.specs_of_copies(backend)
                backend = hal.get_backend(spec=spec, attention=attention, device=backend.device)
            self.backend = backend
        if self.lse and not backend.capabilities.lse:
            raise hal.UnsupportedError(f"{backend.name} gives no LSE. Do not ask for it, or use another backend.")

    def _layout_in_place(self, backend: hal.Backend, attention: hal.AttentionSpec) -> str | None:
        offer = backend.capabilities
        # FlashAttention's callers may leave anything in unused slots, so whole blocks must not be read.
        if offer.own_layout or offer.reads_whole_blocks or self.kind.packed or not self.blocks * self.block_size:
            return None
        layouts = ("NHD", "HND") if offer.strided else ("NHD",) * self.kind.contiguous
        served = (x for x in layouts if not backend.unsupported(dataclasses.replace(self.spec, layout=x), attention))
        return next(served, None)

    def specs_of_copies(self, backend: hal.Backend) -> tuple[hal.CacheSpec, hal.AttentionSpec]:
        """The specs of rows that are copied for a backend: padded to a width that it takes, and if need be by head."""
        spec, offer = self.spec, backend.capabilities
        widths = [width + -width % offer.head_dim_multiple for width in (spec.head_dim, spec.value_dim)]
        lists = self.kind.table_heads or 1
        copies = hal.CacheSpec(
            num_kv_heads=spec.num_kv_heads // lists,
            head_dim=widths[0] if offer.value_head_dim else max(widths),
            value_head_dim=widths[1] if offer.value_head_dim and widths[0] != widths[1] else None,
            block_size=offer.block_sizes[0] if offer.block_sizes else 16,
            dtype=spec.dtype,
        )
        scale = spec.head_dim**-0.5 if self.attention.scale is None else self.attention.scale
        return copies, dataclasses.replace(self.attention, num_heads=self.attention.num_heads // lists, scale=scale)

    def wrap(self, k: torch.Tensor, v: torch.Tensor, read_only: bool) -> hal.LayerCache:
        if not self.blocks * self.block_size:  # a layer has at least one slot
            k, v = (x.new_zeros(1, self.spec.block_size, *x.shape[2:]) for x in (k, v))
        elif self.spec.layout == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        if self._form is None or (layer := self._form.over(k, v)) is None:
            try:
                layer = self.writer.wrap(self.spec, k, v)
                self._form = hal.LayerForm(layer)
                return layer
            except hal.HalError:
                if not read_only:
                    raise
            # Tensors that are only read may overlap, or be read-only. Any other fault is refused again.
            layer = hal.LayerCache(self.spec, k, v, read_only=True)
        self.writer.admit(layer)
        return layer


def route_for(*kind: Any) -> Route:
    """Takes the fields of a `Kind`."""
    route = _route(os.environ.get("HAL_BACKEND"), kind)
    if route.capturing is not None and route.capturing():  # a replay would use a plan that has since been dropped
        raise hal.UnsupportedError(
            "hal.flash_attn cannot be captured in a graph. Run it eagerly, or capture a plan that has a capacity."
        )
    return route


@functools.lru_cache(64)
def _route(named: str | None, fields: tuple[Any, ...]) -> Route:
    kind = Kind(*fields)
    _check_forms(kind)
    return Route(kind, _backend(named, kind.q[2]))


@functools.lru_cache(64)
def _backend(named: str | None, device: torch.device) -> hal.Backend:
    """`named` is only a key: `get_backend` reads the variable itself, and so can name it in a refusal."""
    return hal.get_backend(device=device)


def _check_forms(kind: Kind) -> None:
    ((heads, dim), dtype, device), keys, values = kind.q, tuple(kind.k[0]), tuple(kind.v[0])
    if dtype not in _FLOATS:
        raise hal.UnsupportedError(f"q is {dtype}. Convert it to float16, bfloat16 or float32.")
    for name, form in (("keys", kind.k), ("values", kind.v)):
        if form[1:] != (dtype, device):
            raise hal.HalError(f"The {name} are {form[1]} on {form[2]}, but q is {dtype} on {device}. Make them alike.")
    if keys[-1] != dim or keys[:-1] != values[:-1]:
        raise hal.HalError(
            f"The keys have shape {keys[kind.packed :]} and the values {values[kind.packed :]}. "
            f"They must agree in all but their last axis, and that of the keys must be q's, {dim}."
        )
    kv_heads = keys[2] if kind.table_heads is None else kind.table_heads
    if not kv_heads or heads % kv_heads:
        raise hal.HalError(f"q has {heads} heads, which must be a multiple of the {kv_heads} KV heads.")


def _cache_spec(kind: Kind) -> hal.CacheSpec:
    (keys, dtype, _), value_dim = kind.k, kind.v[0][-1]
    return hal.CacheSpec(
        num_kv_heads=kind.table_heads or keys[2],
        head_dim=keys[-1],
        value_head_dim=None if value_dim == keys[-1] else value_dim,
        block_size=keys[1] or 1,
        dtype=dtype,
        layout="NHD",
        per_head=kind.table_heads is not None,
    )


def _attention_spec(kind: Kind) -> hal.AttentionSpec:
    options = kind.options
    before, after = (side if 0 <= side < _NO_LIMIT else None for side in (options.before, options.after))
    causal = after == 0 or kind.decode  # no key lies ahead of a sequence's last query
    return hal.AttentionSpec(
        num_heads=kind.q[0][0],
        dtype=kind.q[1],
        scale=options.scale,
        causal=causal,
        window=before + 1 if causal and before is not None else None,
        band=None if causal or before is after is None else (before, after),
        softcap=None if options.softcap <= 0 else options.softcap,
        alibi=kind.alibi,
    )
