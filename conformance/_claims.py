"""What a backend claims: its declared capabilities, less whatever its `unsupported` refuses besides."""

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance._clauses import Clause, Violation
from hal_conformance._formats import FLOATS, LARGEST, row_length, torch_dtype


def formats(spec: hal.CacheSpec) -> dict[str, str]:
    """The format of "key" and, unless the cache is MLA, of "value"."""
    return {"key": str(spec.dtype)} | ({} if spec.latent_dim else {"value": str(spec.value_dtype or spec.dtype)})


def scale_kind(spec: hal.CacheSpec) -> str | None:
    quantised = [name for name in formats(spec).values() if name in LARGEST]
    if not quantised:
        return None
    return spec.scales or ("token" if any(name.startswith("int") for name in quantised) else "layer")


def input_dtypes(offer: hal.Capabilities, spec: hal.CacheSpec) -> tuple[str, ...]:
    """What q, k and v may be."""
    return offer.query_dtypes if spec.dtype not in FLOATS or spec.value_dtype or spec.rotate else (str(spec.dtype),)


def shapes(spec: hal.CacheSpec, layout: str | None, blocks: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The documented key and value shapes."""
    size, heads = spec.block_size, spec.num_kv_heads
    middle = (size,) if spec.per_head else (size, heads) if layout == "NHD" else (heads, size)
    widths = {"key": spec.head_dim, "value": spec.value_dim}
    found = {side: (blocks, *middle, row_length(name, widths[side])) for side, name in formats(spec).items()}
    return found["key"], found.get("value", ())


def width_declared(offer: hal.Capabilities, width: int) -> bool:
    return width % offer.head_dim_multiple == 0 and width <= (offer.max_head_dim or width)


def undeclared(offer: hal.Capabilities, spec: hal.CacheSpec, attention: hal.AttentionSpec | None) -> list[str]:
    """What the specs need beyond the declaration. Each item calls for a reason of its own."""
    met = {
        "dtype": spec.dtype in offer.dtypes,
        "scales": offer.head_scales if spec.scales == "head" else scale_kind(spec) in (None, *offer.scales),
        "layout": spec.per_head or spec.layout in (None, *offer.layouts),
        "block_size": offer.block_sizes is None or spec.block_size in offer.block_sizes,
        "head_dim": width_declared(offer, spec.head_dim) and width_declared(offer, spec.value_dim),
        "mla": offer.mla or spec.latent_dim is None,
        "value_head_dim": offer.value_head_dim or spec.value_head_dim in (None, spec.head_dim),
        "per_head": offer.per_head or not spec.per_head,
        "value_dtype": offer.value_dtype or spec.value_dtype is None,
        "the values' dtype": spec.value_dtype in (None, *offer.dtypes),
        "rotate": offer.rotate or not spec.rotate,
    }
    if attention is not None:
        met |= {
            "non_causal": offer.non_causal or attention.causal,
            "window": offer.window or attention.window is None,
            "softcap": offer.softcap or attention.softcap is None,
            "sinks": offer.sinks or not attention.sinks,
            "alibi": offer.alibi or not attention.alibi,
            "chunk": offer.chunk or attention.chunk is None,
            "key_ranges": offer.key_ranges or not attention.key_ranges,
            "mask": offer.mask or not attention.mask,
            "top_k": offer.top_k or attention.top_k is None,
            "whole query groups": attention.num_heads % spec.num_kv_heads == 0,
            "a scale for MLA": spec.latent_dim is None or attention.scale is not None,
            "query dtype": attention.dtype in (None, *input_dtypes(offer, spec)),
        }
    return [name for name, is_met in met.items() if not is_met]


def reasons(backend: hal.Backend, spec: hal.CacheSpec, attention: hal.AttentionSpec | None = None) -> list[str]:
    """Returns what `unsupported` answers, after checking that against the backend's declared capabilities."""
    given = backend.unsupported(spec) if attention is None else backend.unsupported(spec, attention)
    call = f"unsupported({spec}, {attention})"
    if not isinstance(given, list) or not all(isinstance(reason, str) and reason.strip() for reason in given):
        raise Violation(Clause.REASONS, call, "a list of sentences", repr(given))
    lacking = undeclared(backend.capabilities, spec, attention)
    if len(set(given)) < len(lacking):
        raise Violation(Clause.REASONS, call, f"a reason for each of: {', '.join(lacking)}", given)
    return given


def check_refusal(
    backend: hal.Backend, spec: hal.CacheSpec, attention: hal.AttentionSpec | None, has_device: bool
) -> None:
    """Checks that every call refuses specs that `unsupported` gave a reason against."""
    if reasons(backend, spec):
        expect.refused(Clause.REFUSAL, f"get_kv_cache_shape of {spec}", lambda: backend.get_kv_cache_shape(spec, 2))
        if has_device:
            expect.refused(Clause.REFUSAL, f"allocate of {spec}", lambda: backend.allocate(spec, 2))
            expect.refused(Clause.REFUSAL, f"wrap of {spec}", lambda: _wrap_fresh(backend, spec))
    if has_device and attention is not None:
        heads = spec.num_kv_heads
        for count in (1, 2):  # decode and prefill may take different paths
            tables, lengths = ([[[0, 1]] * heads], [[2] * heads]) if spec.per_head else ([[0, 1]], [2])
            meta = hal.ForwardMeta(
                tables, lengths, [count], key_ranges=[[0, 2]] * count if attention.key_ranges else None
            )
            what = f"plan of {spec} and {attention}"
            expect.refused(Clause.REFUSAL, what, lambda: backend.plan(spec, attention, meta))  # noqa: B023


def _wrap_fresh(backend: hal.Backend, spec: hal.CacheSpec) -> hal.LayerCache:
    tensors = {}
    for (side, name), shape in zip(formats(spec).items(), shapes(spec, spec.layout, 2), strict=False):
        tensors[side] = torch.empty(shape, dtype=torch_dtype(name), device=backend.device)
        if name in LARGEST and scale_kind(spec) == "token":
            tensors[f"{side[0]}_scale"] = torch.ones(shape[:-1], device=backend.device)
    return backend.wrap(spec, tensors.pop("key"), tensors.pop("value", None), **tensors)
