"""Lets transformers' own config classes fill in a family's defaults."""

import contextlib
import copy
import re
import warnings
from collections.abc import Iterator
from typing import Any

from hal._core.errors import HalError, UnsupportedError, summarise
from hal.models._view import View

_SIZES = ("num_hidden_layers", "num_attention_heads", "hidden_size")
_OTHER_SIZES = ("num_key_value_heads", "head_dim", "v_head_dim", "kv_lora_rank", "qk_rope_head_dim", "sliding_window")
SIZES = (*_SIZES, "num_key_value_heads", "head_dim")


def config_class(family: str) -> Any:
    """The family's config class, or None if transformers lacks it. Raises ImportError without transformers."""
    from transformers import CONFIG_MAPPING

    return CONFIG_MAPPING[family] if family in CONFIG_MAPPING else None  # noqa: SIM401 (its `get` does not load)


def bare(family: str | None) -> tuple[Any, Any] | None:
    """A multimodal family's default config and its decoder's. It is None for any other, or if there are no defaults."""
    try:
        outer, decoder = (
            build({"model_type": family}) if getattr(config_class(family or ""), "sub_configs", None) else (None, None)
        )
    except (ImportError, HalError):  # reading the real config reports these
        return None
    return None if decoder is outer else (outer, decoder)


def states_anything(keys: dict[str, Any]) -> bool:
    """Whether there is a key beyond those that every config has."""
    from transformers import PreTrainedConfig

    return not all(hasattr(PreTrainedConfig, key) for key in keys)


def build(data: dict[str, Any]) -> tuple[Any, Any]:
    """The config object, and its text decoder's, which may be the same."""
    # As in AutoConfig: these checkpoints alternate windows, which Mistral's own code cannot.
    family = "ministral" if data["model_type"] == "mistral" and data.get("layer_types") else data["model_type"]
    with _quiet():
        config = _build(config_class(family), copy.deepcopy(data) | {"model_type": family})
        if config.is_encoder_decoder:
            raise UnsupportedError(
                f"{family} is an encoder-decoder. Its cross-attention cache grows with the input, and is not counted."
            )
        decoder = config.get_text_config(decoder=True)
        if not hasattr(decoder, "model_type"):
            raise HalError(f"A {family} config has no text_config. Mend its model_type, or remove that section.")
        return config, decoder


def view(config: Any, layer: int | None = None) -> View:
    family, kind = type(config).model_type, type(config)  # the file may name an alias
    if layer is not None:
        config = config.per_layer_config[layer]

    def get(key: str) -> Any:
        try:
            return getattr(config, key, None)
        except Exception as error:  # a property can fail, and a key that differs by layer has no value for the whole
            raise UnsupportedError(
                f"This {family} config gives no single value for {key} ({summarise(error)[:200]}). "
                "Mend it, or write the model's CacheSpec by hand."
            ) from None

    return View(
        family, get, lambda key: hasattr(kind, key) or key in kind.attribute_map or key in _DERIVED.get(family, ())
    )


# Keys that a family's config works out when it is built, so that its class does not list them.
_DERIVED = {
    "bailing_hybrid": ("linear_num_heads",),
    "deepseek_v4": ("qk_rope_head_dim",),
    "gpt_neo": ("attention_layers",),
    "modernbert-decoder": ("sliding_window",),
    "zamba2": ("mamba_headdim",),
}


def defaulted(config: Any, stated: dict[str, Any]) -> list[str]:
    """The sizes that come from the family's defaults, except those that follow from the stated sizes as usual."""
    held = vars(config)
    heads = held.get(config.attribute_map.get("num_attention_heads", "num_attention_heads"))
    usual = {"num_key_value_heads": heads, "v_head_dim": held.get("head_dim")}
    with contextlib.suppress(TypeError, ZeroDivisionError):
        usual["head_dim"] = held.get("qk_rope_head_dim") or view(config).get("hidden_size") // heads
    names = {key: config.attribute_map.get(key, key) for key in (*_SIZES, *_OTHER_SIZES)}
    missing = (key for key, name in names.items() if key not in stated and name not in stated)
    return [*dict.fromkeys(names[key] for key in missing if held.get(names[key]) not in (None, usual.get(key)))]


def _build(kind: Any, data: dict[str, Any]) -> Any:
    """Builds the config. The class is stricter about types than JSON is, so refused values are retyped and retried."""
    while True:
        try:
            return kind.from_dict(copy.deepcopy(data))
        except Exception as error:
            complaint = str(error)
            quoted = set(re.findall(r"'(\w+)'", complaint))
            named = [(part, key) for part in _parts(data) for key in part if key in quoted]
            changed = [_retype(kind, part, key, complaint) for part, key in named]
            if not any(changed):
                raise HalError(
                    f"transformers refuses this {kind.model_type} config: {summarise(error)[:300]}"
                ) from None


def _parts(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield data
    for part in data.values():
        if isinstance(part, dict):
            yield from _parts(part)


def _retype(kind: Any, part: dict[str, Any], key: str, complaint: str) -> bool:
    """Drops a null, or turns a whole number into a float. Returns whether anything changed."""
    value = part[key]
    if value is None:
        if key in _SIZES or key in (kind.attribute_map.get(size) for size in _SIZES):
            raise HalError(f"{key} is null, but the cache's size depends on it. Give its value.")
        del part[key]
        if key == "num_key_value_heads" and part.get("num_attention_heads") is not None:
            part[key] = part["num_attention_heads"]
        return True
    items = value if isinstance(value, list) else [value]
    if "float" not in complaint or not any(map(_is_whole, items)):
        return False
    floats = [float(item) if _is_whole(item) else item for item in items]
    part[key] = floats if isinstance(value, list) else floats[0]
    return True


def _is_whole(item: object) -> bool:
    return type(item) is int and abs(item) <= 2**53


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers, whose warnings here concern generation and RoPE, and not the cache."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
