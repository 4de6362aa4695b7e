"""Reads a family whose code lives outside transformers, from what its file states and nothing else."""

import re
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal.models._source import MOST_LAYERS
from hal.models._view import View

_SYNONYMS = {
    "num_hidden_layers": ("num_layers", "n_layers", "n_layer"),
    "num_attention_heads": ("num_heads", "n_heads", "n_head"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "n_head_kv", "num_query_groups", "multi_query_group_num"),
    "hidden_size": ("d_model", "n_embd", "dim"),
    "head_dim": ("kv_channels", "attention_head_dim"),
}
_UNDERSTOOD = {
    *_SYNONYMS,
    *(name for names in _SYNONYMS.values() for name in names),
    *("v_head_dim", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "qk_head_dim", "multi_query_attention"),
    *("layer_types", "sliding_window", "use_sliding_window", "multi_query", "block_configs"),
}
_BLOCK_KEYS = {"attention", "ffn", "n_heads_in_group", "no_op", "replace_with_linear"}
# Words that mark a change to what is cached, in one family or another.
_STRUCTURAL = re.compile(
    r"kv|key_value|head|query_group|mamba|ssm|rwkv|recurr|lightning|hybrid|mixer|linear_(att|key|num|conv)|conv_|d_state|"
    r"state_size|index(er|_)|cross_att|encoder_decoder|(^|_)(cla|mla|swa|ut|local)(_|$)|window|sliding|chunk|loop|latent|"
    r"block_(configs|types?)|layers?_types?|per_layer|att(n|ention)_(type|layer|config|interval|period|pattern|idx)|"
    r"full_att|global_att|sparse_(att|config)|compress|bidirectional"
)
_HARMLESS = re.compile(
    r"lm_head|norm_head|pruned_heads|chunk_size_feed_forward|(token|pad)_ind|bias|drop|norm$|moe|expert"
)


def views(data: dict[str, Any]) -> tuple[View, Callable[[int], View]]:
    """The whole decoder, and each layer by its index."""
    family = data.get("model_type") or "unnamed"
    stated = _understood(family, data)
    whole = View(family, stated.get, lambda _: True)
    if "block_configs" not in stated:
        return whole, lambda _: whole
    blocks = whole.listed("block_configs", whole.size("num_hidden_layers", most=MOST_LAYERS))
    kv_heads = [_kv_heads_of_block(whole, index, block) for index, block in enumerate(blocks)]
    stated["layer_types"] = ["mlp" if heads is None else "full_attention" for heads in kv_heads]
    return whole, lambda index: View(
        family, ChainMap({"num_key_value_heads": kv_heads[index]}, stated).get, lambda _: True
    )


def _kv_heads_of_block(config: View, index: int, block: object) -> int | None:
    """A layer's KV heads in a pruned model, which describes each layer apart. None means that it has no attention."""
    where = f"block_configs[{index}]"
    parts = values.instance(where, block, dict)
    attention = values.instance(f"{where}'s attention", parts.get("attention"), dict)
    unknown = [key for key, value in (parts | attention).items() if value and key not in _BLOCK_KEYS]
    unknown += [key for key in ("sliding_window", "layer_types") if config.get(key) is not None]
    if unknown:
        raise UnsupportedError(
            f"{where} comes with {values.show(unknown[0])}, which may change what is cached. "
            "Write this model's CacheSpec by hand."
        )
    if attention.get("no_op") or attention.get("replace_with_linear"):
        return None
    heads = config.size("num_attention_heads")
    group = values.integer(f"{where}'s n_heads_in_group", attention.get("n_heads_in_group"))
    if heads % group:
        raise HalError(f"num_attention_heads ({heads}) is no multiple of {where}'s n_heads_in_group. Mend the config.")
    return heads // group


def _understood(family: str, data: dict[str, Any]) -> dict[str, Any]:
    """The config under its keys' usual names. It raises for a key that may change the cache in an unknown way."""
    stated = {key: value for key, value in data.items() if value is not None}
    if not stated.get("use_sliding_window", "sliding_window" in stated):
        stated = {key: value for key, value in stated.items() if key not in ("sliding_window", "max_window_layers")}
    if "layer_types" in stated or stated.get("max_window_layers") == 0:
        stated.pop("max_window_layers", None)
    if not stated.get("multi_query_attention"):
        stated.pop("multi_query_group_num", None)
    for key, value in stated.items():
        if (
            value not in (False, [], {})
            and key not in _UNDERSTOOD
            and _STRUCTURAL.search(key)
            and not _HARMLESS.search(key)
        ):
            raise UnsupportedError(
                f"The config sets {key} to {values.show(value)}, which may change what is cached, and the family "
                f"{family!r} is not known. Write its layers' CacheSpec by hand."
            )
    for key, synonyms in _SYNONYMS.items():
        found = {name: stated[name] for name in (key, *synonyms) if name in stated}
        for value in found.values():
            if stated.setdefault(key, value) != value:
                raise HalError(f"The config disagrees with itself: {values.show(found)}. Remove the stale key.")
    if stated.get("multi_query") or stated.get("multi_query_attention"):
        stated.setdefault("num_key_value_heads", 1)
    return stated
