"""Opens the snapshots that earlier releases' engines saved, with other layers or under another kind of name."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from transformers import PreTrainedModel

from hal._core.formats import Format
from hal.hf._cache.config import PoolConfig, Quantisation
from hal.hf._cache.forward import paged_logits
from hal.hf._cache.validation import ROUNDING
from hal.hf._inspect.observers import records_of
from hal.hf._inspect.overrides import Override
from hal.hf._inspect.runner import ModelRunner
from hal.transfer import Snapshot

_ROUNDED_TO = {"hal.hf:any": torch.bfloat16, "hal.hf:float16": torch.float16}
_INCIDENTAL = {"architectures", "dtype", "transformers_version", "use_cache", "training", "gradient_checkpointing"}
_INCIDENTAL |= {"pad_token_id", "bos_token_id", "eos_token_id", "padding_idx"}
_ADAPTER_STATE = {"_active_adapter", "_disable_adapters"}
_CHUNK = 1024
_FINE_ROUNDING, _COARSE_ROUNDING = 0.1, 0.4  # for integers of 8 bits, and for other quantised formats


def without_copies(snapshot: Snapshot, pool_config: PoolConfig) -> Snapshot:
    """Some saved snapshots also hold the layers that read an earlier one's keys."""
    stores = [layer.writes for layer in pool_config.info.layers]
    if all(stores) or len(snapshot.layers) != len(stores):
        return snapshot
    layers = tuple(itertools.compress(snapshot.layers, stores))
    rows = list(itertools.compress(snapshot.rows, stores))
    return Snapshot(msgspec.structs.replace(snapshot.manifest, layers=layers), rows)


def with_index_layers(snapshot: Snapshot, pool_config: PoolConfig) -> Snapshot:
    """A group's index key used to lie in a token field of the layer that attends, at the group's last token."""
    added, count = pool_config.info.compressed, len(snapshot.layers)
    if not added or count + len(added) != len(pool_config.specs):
        return snapshot
    layers, rows = list(snapshot.layers), [dict(each) for each in snapshot.rows[:count]]
    for own in added:
        old, ratio = layers[own.stored_in], own.cache.tokens_per_entry
        if [(each.name, len(each.shape)) for each in old.fields] != [("indexer", 1)]:
            return snapshot
        keys = rows[own.stored_in].pop("indexer")[ratio - 1 :: ratio].contiguous()
        layers[own.stored_in] = bare = dataclasses.replace(old, fields=())
        changes: dict[str, Any] = dict.fromkeys(("head_dim", "value_dim", "latent_dim"), keys.shape[1])
        changes |= dict.fromkeys(("scales", "k_scale", "v_scale", "value_dtype"))
        changes |= {"total_kv_heads": 1, "heads": (0,), "lengths": (len(keys),), "dtype": old.fields[0].dtype}
        layers.append(dataclasses.replace(bare, **changes, rotate=False, tokens_per_entry=ratio))
        rows.append({"key": keys})
    return Snapshot(msgspec.structs.replace(snapshot.manifest, layers=tuple(layers)), rows + snapshot.rows[count:])


def is_old_name(name: str | None) -> bool:
    return (name or "").rpartition(":")[0] in _ROUNDED_TO


def came_from(runner: ModelRunner, pool_config: PoolConfig, snapshots: Sequence[Snapshot], has_own_code: bool) -> bool:
    """Whether snapshots with an old name are this model's.

    That name missed much, so their tokens are run again and the rows compared. That cannot be done after eviction.
    """
    manifest = snapshots[0].manifest
    named = manifest.model == _old_name(runner.model, str(manifest.model).rpartition(":")[0])
    tokens = manifest.num_tokens or 0
    evicted = any(set(x.lengths) != {tokens // x.tokens_per_entry - x.first_position} for x in manifest.layers)
    if evicted or not manifest.token_ids or len(manifest.token_ids) != manifest.num_tokens:
        return named and not has_own_code
    # Under hooks the name held numbers from a trial run, so the rows alone decide, with no room for rounding.
    return (named or has_own_code) and _rows_agree(runner, pool_config, snapshots, strictly=not named)


def _rows_agree(runner: ModelRunner, pool_config: PoolConfig, snapshots: Sequence[Snapshot], strictly: bool) -> bool:
    manifest = snapshots[0].manifest
    tokens = list(manifest.token_ids or ())
    if max(tokens) >= runner.vocab_size:
        return False
    if strictly and manifest.layers[0].dtype == pool_config.spec.dtype:  # quantised rows must round alike
        specs = pool_config.specs_in(pool_config.options.format)
        pool = pool_config.trial_pool(specs, len(tokens), **pool_config.scales)
    else:
        pool = pool_config.trial_pool(pool_config.specs_in(Quantisation()), len(tokens))
    pool.import_sequence("saved", snapshots)
    pool.add("again", tokens)
    overrides = [*runner.adapters.switched_to(manifest.adapter), *_without_observers(runner)]
    for start in range(0, len(tokens), _CHUNK):
        paged_logits(runner, pool_config.info, pool, {"again": tokens[start : start + _CHUNK]}, overrides=overrides)
    saved, again = (pool.export_sequence(request) for request in ("saved", "again"))
    for stored, layer, theirs, ours in zip(manifest.layers, again.layers, saved.rows, again.rows, strict=False):
        dtypes = ["float32"] if strictly else [stored.dtype, stored.value_dtype or stored.dtype, layer.dtype]
        most = max(_rounding(Format.named(dtype)) for dtype in dtypes)
        for name in ours.keys() & {"key", "value", "k_scale", "v_scale"}:
            # Each head's rows lie together, and in a window the two may start at different tokens.
            shape = len(layer.heads), -1, ours[name].shape[1:].numel()
            first, second = (rows[name].float().reshape(shape) for rows in (theirs, ours))
            if count := min(first.shape[1], second.shape[1]):
                first, second = first[:, -count:], second[:, -count:]
                errors = (first - second).norm(dim=(0, 2)) / second.norm(dim=(0, 2)).clamp_min(1e-30)
                if not (errors.max() if most <= ROUNDING["float32"] else errors.median()) <= most:
                    return False
    return True


def _rounding(stored: Format) -> float:
    return ROUNDING.get(stored.name, _FINE_ROUNDING if stored.integer and stored.bits >= 8 else _COARSE_ROUNDING)


def _without_observers(runner: ModelRunner) -> list[Override]:
    return [
        (module, name, {key: hook for key, hook in hooks.items() if records_of(hook) is None})
        for module in runner.modules
        for name in ("_forward_pre_hooks", "_forward_hooks")
        if (hooks := vars(module)[name])
    ]


def _old_name(model: Any, family: str) -> str:
    """A hash of the config, the modules' plain attributes and the state dict, rounded to bfloat16."""
    parts = [module for module in model.modules() if not isinstance(module, PreTrainedModel)]
    settings = [_settings(model.config.to_dict()), *(_plain(_settings(vars(module))) for module in parts)]
    digest = hashlib.sha256(json.dumps(settings, default=lambda _: None).encode())
    for tensor in model.state_dict().values():
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
            tensor = tensor.to(_ROUNDED_TO[family]).bfloat16() if tensor.is_floating_point() else tensor
            digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"{family}:{digest.hexdigest()}"


def _settings(attributes: dict[Any, Any]) -> dict[str, Any]:
    named = sorted(((str(name), value) for name, value in attributes.items()), key=lambda pair: pair[0])
    return {
        name: _settings(value) if isinstance(value, dict) else value
        for name, value in named
        if name in _ADAPTER_STATE or not (name.startswith("_") or name in _INCIDENTAL)
    }


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in settings.items() if isinstance(value, int | float | str | list | tuple | dict)
    }
