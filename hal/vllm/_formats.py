"""What each of vLLM's `kv_cache_dtype` names stands for, and where a row's bytes lie."""

import dataclasses
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec

import hal
from hal.vllm._releases import has_registered_dtype, register_cache_dtype
from hal.vllm._support import refusal

Options = dict[str, Any]
"""The fields of a `hal.CacheSpec` that make up its format."""

_E4M3 = current_platform.fp8_dtype  # ROCm's differs
_THEIR_NAMES: dict[str, Options] = {
    "auto": {},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "fp8": {"dtype": _E4M3, "scales": "layer"},
    "fp8_e4m3": {"dtype": _E4M3, "scales": "layer"},
    "fp8_e5m2": {"dtype": "float8_e5m2", "scales": "layer"},
    "fp8_per_token_head": {"dtype": _E4M3, "scales": "token"},
    "int8_per_token_head": {"dtype": "int8"},
    "fp8_ds_mla": {"dtype": "fp8_ds_mla"},
}
"""One is listed only if we lay its rows out as vLLM does, since another process may read them by that name."""
OUR_NAMES: dict[str, Options] = {
    f"kv_hal_{'_'.join(sides)}{'_rotated' * rotate}": {"dtype": sides[0], "value_dtype": sides[-1], "rotate": rotate}
    for sides in (["int8"], ["int8", "int4"], ["int4"], ["nvfp4"], ["mxfp4"])
    for rotate in (False, True)
}
_NOT_OURS = {
    "int4_per_token_head": "vLLM's has zero points and a rotation of its own. Ours is kv_hal_int4_rotated.",
    "nvfp4": "vLLM's keeps a page's scales after all its rows. Ours is kv_hal_nvfp4.",
}
_known = dict(_THEIR_NAMES)


def register_formats() -> None:
    _known.update({name: options for name, options in OUR_NAMES.items() if register_cache_dtype(name)})


def cache_format(name: str) -> Options:
    if name not in _known:
        reason = "This vLLM takes no names from plugins, as 0.33 and later do." if name in OUR_NAMES else None
        reasons = reason or _NOT_OURS.get(name), f"It takes {', '.join(_known)}."
        raise refusal(f"kv_cache_dtype {name}", *filter(None, reasons))
    return {field: value() if value is _E4M3 else value for field, value in _known[name].items()}


def in_format(spec: hal.CacheSpec, name: str) -> hal.CacheSpec:
    """`spec` has the model's dtype."""
    options = cache_format(name)
    try:
        spec = dataclasses.replace(spec, **options)
    except hal.HalError as error:
        raise refusal(f"this model with kv_cache_dtype {name}", str(error)) from None
    if spec.scale_kind == "token" and any(size % 4 for _, size in row_parts(spec).values()):
        raise refusal(f"this model with kv_cache_dtype {name}", "Its rows' scales would not be aligned to 4 bytes.")
    return spec


def row_parts(spec: hal.CacheSpec) -> dict[str, tuple[torch.dtype, int]]:
    """The dtype and the bytes of all that one head keeps for a token, in order, by the name that `wrap` gives it."""
    parts = {}
    for side, stored in spec.formats.items():
        parts[side] = stored.dtype, stored.row_bytes(spec.width(side))
        if spec.scale_kind == "token":
            parts[f"{side[0]}_scale"] = torch.float32, 4
    return parts


def sized(spec: AttentionSpec, our_name: str | None) -> AttentionSpec:
    """Tells vLLM the bytes of a row where it cannot work them out. A spec does not say which of our names it has."""
    if has_registered_dtype(spec):
        name = our_name or get_current_vllm_config().cache_config.cache_dtype  # a layer that is skipped may be asked
    elif spec.kv_quant_mode.is_per_token_head:
        name = spec.kv_quant_mode.name.lower()
    else:
        return spec
    values: Options = {"value_head_dim": spec.head_size_v} if spec.head_size_v else {"latent_dim": spec.head_size}
    rows = in_format(hal.CacheSpec(num_kv_heads=1, head_dim=spec.head_size, dtype="float32", **values), name)
    return dataclasses.replace(spec, state_content_bytes=sum(size for _, size in row_parts(rows).values()))
