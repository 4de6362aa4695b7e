"""Finds a config and parses it into a dict that is safe to hand on."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hal._core import values
from hal._core.errors import HalError, summarise
from hal.models import _declared

MOST_LAYERS = 4096
_MOST_BYTES = 16 << 20
_MOST_DEPTH = 32
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# transformers builds lists as long as these keys say, so a huge value is refused before it gets there.
_COUNT = re.compile(r"layers?$|^n(um)?_.*(layer|block|loop)|layers_per|attention_types|_cycles$|first_k_dense")
_UNUSED = {
    *("num_labels", "id2label", "label2id", "auto_map", "vision_config", "audio_config"),
    *("quantization_config", "compression_config", *_declared.KEYS),
}
_SPECIAL_FLOATS = [{"__float__": name} for name in ("Infinity", "-Infinity", "NaN")]  # as transformers saves them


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
    return _cleaned("", data, 0), _declared.declared_format(data)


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

        return str(hf_hub_download(name, "config.json"))
    except ImportError:
        raise HalError(f"There is no file {name!r}, and a hub name needs `pip install 'kv-hal[hf]'`.") from None
    except Exception as error:
        raise HalError(
            f"There is no file or folder {name!r}, and the hub gave no config.json for it ({summarise(error)[:200]}). "
            "Check the name, or download the file and pass its path."
        ) from None


def _parse(path: str) -> Mapping[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise HalError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise HalError(
            f"{path} is larger than {_MOST_BYTES >> 20} MiB, so it cannot be a config. Name the config.json."
        )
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


def _cleaned(key: str, item: Any, depth: int) -> Any:
    """A copy without the parts that have no bearing on the cache, and with 32.0 as 32."""
    if depth > _MOST_DEPTH:
        raise HalError(f"The config is nested too deeply: over {_MOST_DEPTH} levels, at {values.show(key)}.")
    if isinstance(item, Mapping):
        if depth and item in _SPECIAL_FLOATS:
            return float(item["__float__"])
        return {str(name): _cleaned(str(name), item[name], depth + 1) for name in item if name not in _UNUSED}
    if isinstance(item, list | tuple):
        return [_cleaned(key, each, depth + 1) for each in item]
    if isinstance(item, float) and item.is_integer() and abs(item) <= 2**53:
        item = int(item)
    if isinstance(item, int) and item < 1 and key in ("num_attention_heads", "n_head", "n_heads") and depth == 1:
        raise HalError(f"{key} must be at least 1, not {values.show(item)}. Mend the config.")
    if isinstance(item, int) and item > MOST_LAYERS and _COUNT.search(key):
        raise HalError(f"{key} is {values.show(item)}, which no model has: the most is {MOST_LAYERS}. Mend the config.")
    return item
