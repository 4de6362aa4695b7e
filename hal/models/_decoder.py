"""Finds the text decoder in a config. transformers reads the families that it has, and `_stated` reads the rest."""

import bisect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.formats import FLOATS
from hal.models import _hosted, _stated
from hal.models._families import KNOWN
from hal.models._view import View

_SECTIONS = ("text_config", "llm_config", "language_config")
_HOLDERS = ("thinker_config", "vlm_config")  # where a model with further parts keeps its multimodal one
_SHAPING_KEYS = (
    *("sliding_window", "attention_chunk_size", "layer_types"),
    *("v_head_dim", "kv_lora_rank", "qk_rope_head_dim", "num_kv_shared_layers"),
)
# Families that need nothing from transformers, if the file has these keys.
_SELF_CONTAINED = {
    "llama": (),
    "mistral": ("num_key_value_heads", "sliding_window"),
    "qwen2": ("num_key_value_heads", "use_sliding_window"),
    "qwen3": ("num_key_value_heads", "use_sliding_window", "head_dim"),
    "deepseek_v2": ("kv_lora_rank",),
    "deepseek_v3": ("kv_lora_rank",),
}
_Layers = TypeVar("_Layers")


class Decoder(NamedTuple):
    """The decoder's config as a whole, each layer's by its index, and notes for the user on how it was read."""

    whole: View
    layer: Callable[[int], View]
    notes: list[str]


def _split(data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The keys that lie outside the decoder's own section, and that section, if there is one."""
    outside = {key: value for key, value in data.items() if key not in ("model_type", *_SECTIONS, *_HOLDERS)}
    for key in _HOLDERS:
        if isinstance(data.get(key), dict):
            inner, section = _split(data[key])
            return outside | inner, section or _section(data)
    return outside, _section(data)


def _section(data: dict[str, Any]) -> dict[str, Any] | None:
    return next((data[key] for key in _SECTIONS if isinstance(data.get(key), dict) and data[key]), None)


def find_decoder(data: dict[str, Any], describe: Callable[[Decoder], _Layers]) -> tuple[Decoder, _Layers]:
    """The decoder, and what `describe` makes of it. Every key that bears on that is read, refused or noted."""
    decoder = _decoder(data)
    layers = describe(decoder)
    outside, section = _split(data)
    decoder.notes.extend(_unread(decoder.whole, outside if section is None else section))
    if section is None:
        return decoder, layers

    def changes_layers(keys: list[str]) -> bool:
        moved = _replaced(data, section, section | {key: outside[key] for key in keys})
        try:
            return describe(_decoder(moved)) != layers
        except HalError as error:  # an unknown family's top may hold any word, such as its vision tower's heads
            return not isinstance(error, UnsupportedError)

    outer, _ = _hosted.bare(data.get("model_type")) or (None, None)  # its own keys are not the decoder's
    own = {*dir(outer), *getattr(outer, "attribute_map", ())}  # reading a deprecated one would print a warning
    outside = {key: value for key, value in outside.items() if value is not None and key not in own}
    if (stray := [key for key in outside if key not in section]) and changes_layers(stray):
        key = stray[bisect.bisect_left(range(len(stray)), True, key=lambda last: changes_layers(stray[: last + 1]))]
        raise HalError(
            f"The config sets {key} at its top, but the decoder's own section leaves it to a default that differs. "
            "Move the key into that section, such as text_config, or remove it."
        )
    decoder.notes.extend(
        f"The config sets {key} at its top, but the decoder's own section overrules it."
        for key in (*_hosted.SIZES, *_SHAPING_KEYS)
        if _is_set(outside, key) and section.get(key, outside[key]) != outside[key]
    )
    return decoder, layers


def _is_set(stated: dict[str, Any], key: str) -> bool:
    return bool(stated.get(key)) and (key != "sliding_window" or stated.get("use_sliding_window") is not False)


def _unread(whole: View, stated: dict[str, Any]) -> Iterator[str]:
    for key in _SHAPING_KEYS:
        if _is_set(stated, key) and not whole.declares(key):
            yield f"The config sets {key}, which a {whole.family} model does not read. Check its model_type."


def _replaced(part: Any, old: dict[str, Any], new: dict[str, Any]) -> Any:
    if part is old:
        return new
    return {key: _replaced(value, old, new) for key, value in part.items()} if isinstance(part, dict) else part


def _decoder(data: dict[str, Any]) -> Decoder:
    if (family := data.get("model_type")) is not None:
        values.instance("model_type", family, str)
    notes = [f"The family {family or 'unnamed'!r} is not in transformers, so the usual meaning of its keys is assumed."]
    try:
        if family and _hosted.config_class(family) is not None:
            return _known_decoder(data)
    except ImportError:
        if family in _SELF_CONTAINED and all(key in data for key in _SELF_CONTAINED[family]):
            notes = []
        elif family not in (None, "", "chatglm"):
            raise HalError(
                f"Reading a {family} config needs transformers. Run `pip install 'transformers>=5.17'`."
            ) from None
    if (section := _split(data)[1]) is not None and not data.get("is_encoder_decoder"):
        return _decoder(section)
    return Decoder(*_stated.views(data), notes)


def _known_decoder(data: dict[str, Any]) -> Decoder:
    # transformers may pass over keys that are not where it looks for them, so those are read as a decoder's own config.
    outside, section = _split(data)
    if section is None and _hosted.states_anything(outside) and (defaults := _hosted.bare(data["model_type"])):
        return _read_as(defaults[1], outside)
    outer, config = _hosted.build(data)
    if section is not None and config is not outer and section in vars(outer).values():
        return _read_as(config, section)
    whole = _hosted.view(config)
    if whole.family not in KNOWN:
        raise UnsupportedError(
            f"The cache of {whole.family} cannot be sized: it has not been verified. Write its CacheSpec by hand."
        )
    if whole.get("index_head_dim") and not whole.option("index_head_dim"):
        raise UnsupportedError(
            f"The config sets index_head_dim, which {whole.family} lacks, so the model keeps an indexer's keys too. "
            "Write its CacheSpec by hand."
        )
    missing = _hosted.defaulted(config, outside | (section or {}))
    notes = [f"The config lacks {', '.join(missing)}, so {whole.family}'s defaults are used."] if missing else []
    return Decoder(whole, lambda index: _hosted.view(config, index), notes)


def _read_as(config: Any, keys: dict[str, Any]) -> Decoder:
    decoder = _decoder({"model_type": type(config).model_type} | keys)
    decoder.notes.append(f"The keys are not in text_config, so they are read as those of a {decoder.whole.family}.")
    return decoder


def own_dtype(data: dict[str, Any]) -> str | None:
    outside, section = _split(data)
    for part in (section or {}, outside):
        for key in ("dtype", "torch_dtype"):
            if (name := str(part.get(key)).removeprefix("torch.")) in FLOATS:
                return name
    return None


def max_context(get: Callable[[str], Any]) -> int | None:
    """The positions that a config, read by `get`, states. It is None if a stretched RoPE may reach past them."""
    positions = get("max_position_embeddings")
    if type(positions) is not int or positions < 1:
        return None
    rope = get("rope_parameters") or get("rope_scaling")
    if isinstance(rope, dict) and rope.get("factor") not in (None, 1):
        return positions if rope.get("original_max_position_embeddings") not in (None, positions) else None
    return positions
