"""The specs, backend and scales from which a model's pool is made."""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from hal._backend.backend import Backend
from hal._backend.registry import backend_for, get_backend
from hal._cache.cache import KVCache
from hal._cache.eviction import Eviction
from hal._cache.groups import planned
from hal._core.errors import UnsupportedError
from hal._core.fields import scale_names
from hal._core.formats import Format
from hal._core.specs import AttentionSpec, CacheSpec
from hal.hf._cache.scales import UnknownScalesError, calibrated_scales
from hal.hf._inspect import ModelInfo
from hal.hf._inspect.runner import ModelRunner
from hal.models._source import declared_format

_E4M3 = Format.named("fp8")

Specs = list[tuple[CacheSpec, AttentionSpec]]


class Quantisation(NamedTuple):
    """How rows are stored, in the words of `Engine`'s options. By default they keep the model's own dtype."""

    kv_dtype: str | torch.dtype | None = None
    kv_scales: str | None = None
    value_dtype: str | torch.dtype | None = None
    rotate: bool = False


class CacheOptions(NamedTuple):
    """What `Engine` and `PagedCache` are told about their pool, except its size."""

    format: Quantisation
    backend: Backend | str | None
    evict_to_tokens: int | Eviction | None
    block_size: int
    layout: str | None
    passed_on: dict[str, Any]
    """Keywords of `KVCache`."""

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        """Picks them out of a constructor's arguments."""
        passed_on = {name: given[name] for name in ("prefix_caching", "host_memory", "max_truncate", "capacity")}
        stored = Quantisation(*(given[name] for name in Quantisation._fields))
        return cls(stored, given["backend"], given["evict_to_tokens"], given["block_size"], given["layout"], passed_on)


class PoolConfig:
    """All that is needed to make a pool for a model. It holds the attention modules, but not the model itself."""

    def __init__(self, runner: ModelRunner, info: ModelInfo, options: CacheOptions) -> None:
        self.info, self.options = info, options
        budget = options.evict_to_tokens
        self.eviction = budget if isinstance(budget, Eviction | None) else Eviction(budget)
        if self.eviction is not None and info.compressed:
            raise UnsupportedError("This model's compressed keys must stay in their order. Drop evict_to_tokens.")
        if any(layer.attention.chunk for layer in info.layers) and not _has_chunks(options.backend, runner.device):
            info.keep_to_first_chunk()
        self.specs = self.specs_in(options.format, per_head=self.eviction is not None)
        self.spec = self.specs[0][0]
        """The first layer's. All layers have its block size, and all but an indexer's its format."""
        _require_known_scales(self.spec)
        self.backend = backend_for(planned(self.specs + self.specs_in(Quantisation())), options.backend, runner.device)
        found = info.specs
        self.fields: dict[str, Any] = {"token_fields": found.token_fields or None, "states": found.states or None}
        self.scales = self._calibrated(runner) if self.spec.scale_kind == "layer" else {}
        self.arguments: dict[str, Any] = {"layers": self.specs, "backend": self.backend, **options.passed_on}
        """The keywords that make the `KVCache`, but for `memory`."""
        self.arguments |= self.scales | self.fields

    def specs_in(self, stored: Quantisation, per_head: bool = False) -> Specs:
        """The pool's layers, if they were stored in this format."""
        paging: dict[str, Any] = {"block_size": self.options.block_size, "layout": self.options.layout}
        changes = paging | {"scales": stored.kv_scales, "value_dtype": stored.value_dtype, "rotate": stored.rotate}
        changes |= {"per_head": per_head} | ({} if stored.kv_dtype is None else {"dtype": stored.kv_dtype})
        return [
            (dataclasses.replace(x.cache, **paging if x.is_indexer else changes), x.attention) for x in self.info.stored
        ]

    def memory_for(self, lengths: Sequence[int], chunk: int | None = None) -> int:
        sizing = {name: self.arguments[name] for name in ("backend", "max_truncate")}
        return KVCache.memory_for(self.specs, lengths, chunk, **sizing, **self.fields)

    def trial_pool(self, specs: Specs, tokens: int, **scales: Any) -> KVCache:
        """A pool with room for two sequences of `tokens` tokens."""
        memory = KVCache.memory_for(specs, [tokens] * 2, backend=self.backend, **self.fields)
        return KVCache(specs, memory, self.backend, prefix_caching=False, **scales, **self.fields)

    def _calibrated(self, runner: ModelRunner) -> dict[str, list[float | None]]:
        """KVCache's `k_scales` and `v_scales`, if the checkpoint has any."""
        if (scales := calibrated_scales(runner.model, [layer.module for layer in self.info.stored])) is None:
            return {}
        # Tools calibrate for e4m3 whichever fp8 the config names, but for nvfp4 they use its own, wider range.
        declared = declared_format(runner.model.config.to_dict())
        largest = (declared if declared and declared.parts and declared.scales else _E4M3).largest
        keywords = {}
        for name, rows, numbers in zip(("k_scale", "v_scale"), ("key", "value"), scales, strict=True):
            keywords[f"{name}s"] = [
                scale * _headroom(spec, rows, largest) if name in scale_names(spec) else None
                for (spec, _), scale in zip(self.specs, numbers, strict=True)
            ]
        return keywords


def configure(runner: ModelRunner, info: ModelInfo, options: CacheOptions) -> PoolConfig:
    """Where a checkpoint's scales are the default but are unknown, each token gets a scale of its own."""
    try:
        return PoolConfig(runner, info, options)
    except UnknownScalesError as error:
        if options.format.kv_scales is not None:
            raise
        logging.getLogger(__name__).info("The cache takes a scale for each token. %s", error)
    return PoolConfig(runner, info, options._replace(format=options.format._replace(kv_scales="token")))


def spare_memory(device: torch.device, wanted: int) -> int:
    """Limits `wanted` to the share of the device's memory that a pool may take by default."""
    if device.type == "cpu":
        return min(wanted, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)
    return min(wanted, int(torch.get_device_module(device).mem_get_info(device)[0] * 0.8))


def _headroom(spec: CacheSpec, rows: str, calibrated_for: float) -> float:
    """The factor on a checkpoint's scale for "key" or "value" rows. It was calibrated for unrotated rows."""
    narrower = calibrated_for / spec.formats[rows].largest
    # A rotation can gather a row's whole length in one element.
    return math.ceil(narrower) * (math.sqrt(spec.width(rows)) if spec.rotate else 1.0)


def _require_known_scales(spec: CacheSpec) -> None:
    integers = [stored.name for stored in spec.formats.values() if stored.integer]
    if spec.scale_kind == "layer" and integers:
        raise UnsupportedError(
            f"{integers[0]} with 'layer' scales needs calibrated scales, which hal.hf lacks. Use kv_scales='token'."
        )
    if spec.scale_kind not in (None, "layer", "token"):
        raise UnsupportedError(f"hal.hf has no {spec.scale_kind!r} scales. Use kv_scales='layer' or 'token'.")


def _has_chunks(backend: Backend | str | None, device: torch.device) -> bool:
    return (backend if isinstance(backend, Backend) else get_backend(backend, device=device)).capabilities.chunk
