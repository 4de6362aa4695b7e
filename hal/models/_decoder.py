"""Finds the text decoder in a config. transformers reads the families that it has, and `_stated` reads the rest."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hal._core import values
from hal._core.dtypes import FLOATS
from hal._core.errors import HalError, UnsupportedError
from hal.models import _hosted, _stated
from hal.models._families import KNOWN
from hal.models._view import View

_SECTIONS = ("text_config", "llm_config", "language_config")
_SHAPING_KEYS = (
    *("sliding_window", "use_sliding_window", "attention_chunk_size", "layer_types"),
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


class Decoder(NamedTuple):
    """The decoder's config as a whole, each layer's by its index, and notes for the user on how it was read."""

    whole: View
    layer: Callable[[int], View]
    notes: list[str]


def _section(data: dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(data.get("thinker_config"), dict):  # where a model with speech output keeps its text model
        data = data["thinker_config"]
    return next((data[key] for key in _SECTIONS if isinstance(data.get(key), dict) and data[key]), None)


def find_decoder(data: dict[str, Any]) -> Decoder:
    decoder = _decoder(data)
    if (section := _section(data)) is not None:
        decoder.notes.extend(
            f"The config sets {key} at its top, where the decoder does not read it, so it is ignored. "
            "If it is meant for the decoder, move it into the decoder's own section, such as text_config."
            for key in _ignored_at_top(data, section, decoder.whole)
        )
    return decoder


def _ignored_at_top(data: dict[str, Any], section: dict[str, Any], whole: View) -> Iterator[str]:
    """The keys that would change the cache, if the decoder did not take them from its own section alone."""
    for key in _SHAPING_KEYS:
        switched_off = key == "sliding_window" and data.get("use_sliding_window") is False
        if switched_off or data.get(key) in (None, False, section.get(key)):
            continue
        with contextlib.suppress(UnsupportedError):  # raised if the layers differ in it
            if data[key] == whole.get(key):
                continue
        yield key


def _decoder(data: dict[str, Any]) -> Decoder:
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
        return find_decoder(section)
    return Decoder(*_stated.views(data), notes)


def _known_decoder(data: dict[str, Any]) -> Decoder:
    config = _hosted.decoder_config(data)
    whole = _hosted.view(config)
    if not isinstance(config, _hosted.config_class(data["model_type"])) and (moved := _misplaced(data, config)):
        decoder = _decoder(moved)
        decoder.notes.append(f"The sizes are not in text_config, so they are read as those of a {moved['model_type']}.")
        return decoder
    if whole.family not in KNOWN:
        raise UnsupportedError(
            f"The cache of {whole.family} cannot be sized: {_why_unknown(whole)}. Write its CacheSpec by hand."
        )
    if whole.get("index_head_dim") and not whole.option("index_head_dim"):
        raise UnsupportedError(
            f"The config sets index_head_dim, which {whole.family} lacks, so the model keeps an indexer's keys too. "
            "Write its CacheSpec by hand."
        )
    missing = _hosted.defaulted(config, data | (_section(data) or {}))
    notes = [f"The config lacks {', '.join(missing)}, so {whole.family}'s defaults are used."] if missing else []
    return Decoder(whole, lambda index: _hosted.view(config, index), notes)


def _misplaced(data: dict[str, Any], config: Any) -> dict[str, Any] | None:
    """The decoder's own config, if a multimodal file states its sizes where transformers does not look for them."""
    section, family = _section(data), type(config).model_type
    if section is None:
        return data | {"model_type": family} if _hosted.ignored_sizes(config, data) else None
    if "text_config" not in data and _hosted.ignored_sizes(config, section):
        return {"model_type": family} | section
    outer = _hosted.config_class(data["model_type"])
    if stray := [key for key in _hosted.ignored_sizes(config, data) if key not in section and not hasattr(outer, key)]:
        raise HalError(
            f"The config sets {stray[0]} at its top, but the decoder's own section leaves it to a default that "
            "differs. Move the key into that section, or remove it."
        )
    return None


def _why_unknown(config: View) -> str:
    kinds = str(config.get("layer_types"))
    if "compressed" in kinds:
        return "its compressed attention keeps one entry for several tokens"
    if "indexed" in kinds:
        return "its sparse attention's indexer keeps pooled keys, or others that have not been verified"
    return "it has not been verified"


def own_dtype(data: dict[str, Any]) -> str | None:
    for part in (_section(data) or {}, data):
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
