"""What a request's keys depend on, besides its tokens and its salt."""

import hashlib
import json
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig

from hal.vllm._support import logger

_NOT_OF_THE_MODEL = ("_name_or_path", "transformers_version")
_Stamps = tuple[tuple[Path, int, int], ...]  # files, with their sizes and times of modification


def model_identity(weights: str, config: VllmConfig, layers: dict[str, Any]) -> str:
    """The user's name for the weights, with the settings that change the keys. The store adds the cache's format."""
    model = config.model_config
    settings = {name: value for name, value in model.hf_text_config.to_dict().items() if name not in _NOT_OF_THE_MODEL}
    if "longrope" in str(settings.get("rope_parameters")):  # vLLM chooses its frequencies by the longest sequence
        settings["max_model_len"] = model.max_model_len
    if model.using_transformers_backend():  # another implementation may order a key's columns differently
        settings["model_impl"] = "transformers"
    scales = {name: [layer._k_scale.tolist(), layer._v_scale.tolist()] for name, layer in layers.items()}  # noqa: SLF001
    return json.dumps(["vllm", weights, settings, model.dtype, model.quantization, scales], sort_keys=True, default=str)


class Adapters:
    """Knows LoRA adapters by their files, since a name or a number may mean other weights in another process."""

    def __init__(self) -> None:
        self._first_seen: dict[int | str, _Stamps] = {}
        self._digests: dict[_Stamps, str] = {}

    def identity(self, lora: Any) -> str | None:
        """None if the weights that vLLM uses for the adapter are unknown."""
        try:
            stamps = _stamps(Path(lora.lora_path).expanduser())
            if stamps not in self._digests:
                self._digests[stamps] = " ".join(_digest(file) for file, _, _ in stamps)
        except OSError:
            stamps = ()
        # vLLM keeps weights by number and prefixes by path, so after a change it may hold old ones or new ones.
        handles = lora.lora_int_id, lora.lora_path
        for handle in handles:
            if self._first_seen.setdefault(handle, stamps) != stamps:
                self._first_seen[handle] = ()
        if all(self._first_seen[handle] for handle in handles):
            return self._digests[stamps]
        logger.warning_once(
            "The adapter %r does not use the prefix store, as it is not in a local folder or its files have changed.",
            lora.lora_name,
        )
        return None


def _stamps(folder: Path) -> _Stamps:
    files = sorted(file for file in folder.glob("adapter_*") if file.is_file())
    return tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in files)


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
