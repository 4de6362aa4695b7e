"""Finds a config and parses it into a dict that is safe to hand on."""

import itertools
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hal._core import values
from hal._core.errors import HalError, summarise
from hal._core.formats import FORMATS, Format

_log = logging.getLogger(__name__)

MOST_LAYERS = 4096
_MOST_BYTES = 8 << 20
_MOST_VALUES = 1 << 17
_MOST_ITEMS = 2 * MOST_LAYERS  # in one list or object
_MOST_CHARACTERS = 1 << 16
_MOST_KEY_CHARACTERS = 256
_MOST_DEPTH = 32
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# transformers builds lists as long as these keys say, so a huge value is refused before it gets there.
_COUNT = re.compile(r"layers?$|(^n|num)_.*(layer|block|loop)|layers_per|attention_types|_cycles$|first_k_dense")
# Each tool that quantises a checkpoint declares the cache's format under a key of its own.
_FORMAT_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_dtype", "kv_cache_quant_config")
_UNUSED = {
    *("num_labels", "id2label", "label2id", "auto_map", "vision_config", "audio_config", "vocabulary_map"),
    *("quantization_config", "compression_config", *_FORMAT_KEYS),
}
_SPECIAL_FLOATS = [{"__float__": name} for name in ("Infinity", "-Infinity", "NaN")]  # as transformers saves them
_PARENTS = ("text_config", "quantization_config", "compression_config", "quantization")
_MOST_PARENTS = 3


def load(source: object) -> tuple[dict[str, Any], str | None]:
    """The config that `read_model`'s source names, and a note on the cache format that it declares, if any."""
    if isinstance(source, str | os.PathLike):
        data = _parse(_locate(os.fsdecode(source)))
    elif isinstance(source, Mapping):
        data = source
    elif hasattr(source, "to_dict") and hasattr(source, "model_type"):
        data = source.to_dict()
        if source.model_type == "mistral":  # transformers reads a file with layer_types as Ministral, but this is built
            data = {key: value for key, value in data.items() if key != "layer_types"}
    else:
        raise HalError(f"A model is a path, a hub name, a dict or a transformers config, not {values.show(source)}.")
    return _cleaned("", data, 0, itertools.count(1)), _format_note(data)


def _locate(name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if not os.path.exists(path := os.path.join(path, "config.json")):
            raise HalError(f"The folder {name} has no config.json. Name the folder that holds the model's.")
        return path
    if os.path.exists(path):
        return path
    if not _HUB_NAME.fullmatch(name) or name.lower().endswith(".json") or os.path.isdir(Path(path).parent.name):
        raise HalError(f"There is no file or folder {name!r}. Check the path.")
    try:
        from huggingface_hub import hf_hub_download

        if _size_on_hub(name) <= _MOST_BYTES:
            return str(hf_hub_download(name, "config.json"))
    except ImportError:
        raise HalError(f"There is no file {name!r}, and a hub name needs `pip install 'transformers>=5.17'`.") from None
    except Exception as error:
        raise HalError(
            f"There is no file or folder {name!r}, and the hub gave no config.json for it ({summarise(error)[:200]}). "
            "Check the name, or download the file and pass its path."
        ) from None
    raise _too_large(f"{name}'s config.json")


def _size_on_hub(name: str) -> int:
    """0 if the hub does not say, as when the file comes from its cache."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        return get_hf_file_metadata(hf_hub_url(name, "config.json")).size or 0
    except Exception as error:
        _log.debug("The hub gave no size for %s: %s", name, summarise(error))
        return 0


def _too_large(name: str) -> HalError:
    return HalError(
        f"{name} is larger than {_MOST_BYTES >> 20} MiB, the limit for a config. Name a model's config.json."
    )


def _parse(path: str) -> Mapping[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise HalError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise _too_large(path)
    try:
        data = json.loads(content)
    except UnicodeDecodeError as error:
        raise HalError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None
    except RecursionError:
        raise HalError(f"{path} is nested too deeply to be a config.") from None
    except ValueError as error:
        hint = "It is a Git LFS pointer: run `git lfs pull`." if content.startswith(b"version ") else "Mend the file."
        raise HalError(f"{path} is not valid JSON: {error if content.strip() else 'it is empty'}. {hint}") from None
    if not isinstance(data, dict):
        raise HalError(f"{path} holds a JSON {type(data).__name__}, but a config is an object. Name the config.json.")
    return data


def _cleaned(key: str, item: Any, depth: int, counter: Iterator[int]) -> Any:
    """A copy without the parts that have no bearing on the cache, and with 32.0 as 32. `counter` numbers the values."""
    if depth > _MOST_DEPTH:
        raise HalError(f"The config is nested too deeply: over {_MOST_DEPTH} levels, at {values.show(key)}.")
    _require_at_most(_MOST_VALUES, "values in all", next(counter), key)
    _require_at_most(_MOST_KEY_CHARACTERS, "characters in a key", len(key), key)
    if isinstance(item, str):
        _require_at_most(_MOST_CHARACTERS, "characters in a string", len(item), key)
    if isinstance(item, Mapping):
        _require_at_most(_MOST_ITEMS, "keys in an object", len(item), key)
        if depth and item in _SPECIAL_FLOATS:
            return float(item["__float__"])
        names = (name for name in item if name not in _UNUSED)
        return {str(name): _cleaned(str(name), item[name], depth + 1, counter) for name in names}
    if isinstance(item, list | tuple):
        _require_at_most(_MOST_ITEMS, "items in a list", len(item), key)
        items = [_cleaned(key, each, depth + 1, counter) for each in item]
        if key == "attention_types":
            _require_at_most(MOST_LAYERS, "layers", sum(map(_repeated_length, items)), key)
        return items
    if isinstance(item, float) and item.is_integer() and abs(item) <= 2**53:
        item = int(item)
    if isinstance(item, int) and item < 1 and key in ("num_attention_heads", "n_head", "n_heads") and depth == 1:
        raise HalError(f"{key} must be at least 1, not {values.show(item)}. Mend the config.")
    if isinstance(item, int) and abs(item) > (most := MOST_LAYERS if _COUNT.search(key) else 2**128):
        raise HalError(f"{key} is {values.show(item)}, which no model has: the most is {most:.4g}. Mend the config.")
    return item


def _repeated_length(pair: Any) -> int:
    """The layers that one of GPT-Neo's pairs of a pattern and a count stands for."""
    match pair:
        case [list() | str() | dict() as pattern, int() as count, *_]:
            return max(len(pattern), 1) * abs(count)
    return 0


def _require_at_most(most: int, what: str, count: int, key: str) -> None:
    if count > most:
        raise HalError(f"The config has more than {most:,} {what}, the limit, at {values.show(key)}. Mend the config.")


def declared_format(config: Mapping[str, Any]) -> Format | None:
    """The format for which a checkpoint's cache was calibrated, if its config names one that kv-hal has."""
    name = next((_format_name(declared) for _, declared in _declarations(config, _MOST_PARENTS)), None)
    return Format.named(name) if name else None


def _format_note(config: Mapping[str, Any]) -> str | None:
    """A note for the user that names the declared format, or None if the config declares none."""
    for key, declared in _declarations(config, _MOST_PARENTS):
        if (name := _format_name(declared)) is None:
            return f"The config declares a cache format of {values.show(declared)} in {key}, which is not applied."
        return f"The config declares an {name} cache in {key}. That format is used only if you ask for it by dtype."
    return None


def _format_name(declared: object) -> str | None:
    if isinstance(declared, Mapping) and "num_bits" in declared:
        scheme = declared["num_bits"], declared.get("group_size"), declared.get("type")
        for each in FORMATS.values():
            if [(part.numbers.bits, part.group, "float") for part in each.parts] == [scheme]:
                return each.name
        declared = f"{declared.get('type', 'int')}{declared['num_bits']}"
    text = str(declared).lower().replace("float", "fp")
    words = (word for each in FORMATS.values() if each.quantised for word in (each.name, *each.aliases))
    return max((word for word in words if word in text), key=len, default=None)


def _declarations(part: Mapping[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    yield from ((key, part[key]) for key in _FORMAT_KEYS if part.get(key) and part[key] != "auto")
    for parent in _PARENTS if depth else ():
        if isinstance(part.get(parent), Mapping):
            yield from _declarations(part[parent], depth - 1)
