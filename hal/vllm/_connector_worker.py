"""The connector in one of vLLM's workers. Segments pass one at a time through a small `KVCache` on the host."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import MLAAttentionSpec

import hal
from hal.transfer import HeadShard
from hal.vllm._cache import cache_dtype
from hal.vllm._connector_jobs import SEGMENT_TOKENS, Job, Segment
from hal.vllm._connector_setup import Options

_STAGED = "segment"  # the staging cache's only request
_BLOCK_SIZE = 16


class WorkerSide:
    """Carries out one rank's jobs."""

    def __init__(
        self, config: VllmConfig, options: Options, specs: dict[str, Any], caches: dict[str, torch.Tensor], rank: int
    ) -> None:
        """caches: by layer, [blocks, kv_heads, block_size, key and then value]. MLA's may lack the heads."""
        layers = {name: config.compilation_config.static_forward_context[name] for name in sorted(specs)}
        layers = {name: layer for name, layer in layers.items() if not _borrows_its_cache(layer)}
        self._caches = [caches[name] if caches[name].dim() == 4 else caches[name].unsqueeze(1) for name in layers]
        self._block_size: int = next(iter(specs.values())).block_size

        staged = [_staged_spec(layer, specs[name], config.model_config.dtype) for name, layer in layers.items()]
        pairs = [(spec, hal.AttentionSpec(num_heads=spec.num_kv_heads, scale=1.0)) for spec in staged]
        backend = hal.get_backend("reference", device="cpu")  # it holds any format, and nothing is attended here
        self._staging = hal.KVCache(
            pairs,
            options.staging_memory,
            backend,
            model=options.model,
            shard=[_shard(spec, len(set(staged)) == 1, config, rank) for spec in staged],
            prefix_store=options.prefix_store,
            store_limit=options.store_limit,
            store_timeout=options.store_timeout,
        )
        least = hal.KVCache.memory_for(pairs, [SEGMENT_TOKENS], backend=backend)
        if self._staging.stats().nbytes < least:
            raise hal.HalError(f"staging_memory must hold {SEGMENT_TOKENS} tokens. Give it {least:,} bytes or more.")

    def look_up(self, job: Job) -> int:
        """The token at which the store's prefix ends. Its records are read, so that a damaged one is no hit."""
        for segment in job.segments:
            with self._staged(segment) as hit:
                if hit < len(segment.tokens):
                    return min(segment.start + hit, job.stop)
        return job.stop

    @torch.inference_mode()
    def load(self, job: Job) -> list[int]:
        """Fills the job's blocks, and returns those that it could not, as the store has lost them since the lookup."""
        done = job.start
        for segment in job.segments:
            with self._staged(segment) as hit:
                stop = min(segment.start + hit, job.stop)
                if stop > done:
                    self._copy_out(range(done - segment.start, stop - segment.start), self._slots(job, done, stop))
                    done = stop
            if hit < len(segment.tokens):
                break
        return job.blocks[done // self._block_size : job.stop // self._block_size]

    @torch.inference_mode()
    def save(self, job: Job, wait: bool) -> None:
        """With `wait`, each segment is in the store before the next can take its room."""
        for segment in job.segments:
            count = min(len(segment.tokens), job.stop - segment.start) // _BLOCK_SIZE * _BLOCK_SIZE
            with self._staged(segment) as hit:
                if hit < count:
                    with self._staging.step({_STAGED: count - hit}) as step:
                        self._copy_in(step, self._slots(job, segment.start + hit, segment.start + count))
            if wait:
                self.flush()

    def flush(self) -> None:
        self._staging.flush()

    @contextlib.contextmanager
    def _staged(self, segment: Segment) -> Iterator[int]:
        """Holds the segment in the staging cache, and gives how many of its tokens are there."""
        tokens = [*segment.tokens, 0]  # a hit never covers the last token
        hit = self._staging.add(_STAGED, tokens, adapter=segment.adapter, salt=segment.salt)
        try:
            yield hit
        finally:
            self._staging.free(_STAGED)

    def _slots(self, job: Job, start: int, stop: int) -> torch.Tensor:
        """The slots in vLLM's cache of a run of the request's tokens."""
        positions = torch.arange(start, stop)
        blocks = torch.tensor(job.blocks)[positions // self._block_size]
        return (blocks * self._block_size + positions % self._block_size).to(self._caches[0].device)

    def _copy_in(self, step: hal.CacheStep, slots: torch.Tensor) -> None:
        for layer, cache in enumerate(self._caches):
            rows = cache.transpose(1, 2)[_places(slots, cache.shape[2])].cpu()
            parts, places = self._parts(layer), _places(step.slots[layer], _BLOCK_SIZE)
            for part, own in zip(parts, rows.split([part.shape[-1] for part in parts], dim=-1), strict=True):
                part[places] = own

    def _copy_out(self, tokens: range, slots: torch.Tensor) -> None:
        for layer, cache in enumerate(self._caches):
            places = _places(self._staging.slots(_STAGED, layer)[tokens.start : tokens.stop], _BLOCK_SIZE)
            rows = torch.cat([part[places] for part in self._parts(layer)], dim=-1)
            cache.transpose(1, 2)[_places(slots, cache.shape[2])] = rows.to(cache.device)

    def _parts(self, layer: int) -> list[torch.Tensor]:
        """The staged keys and any values, [blocks, block_size, kv_heads, dim], in vLLM's dtype: uint8 for fp8."""
        return [part.view(self._caches[layer].dtype) for part in self._staging.get_kv_buffer(layer) if part is not None]


def _borrows_its_cache(layer: Any) -> bool:
    return getattr(layer, "kv_sharing_target_layer_name", None) is not None  # an MLA layer has no such attribute


def _places(slots: torch.Tensor, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    return slots // block_size, slots % block_size


def _staged_spec(layer: Any, spec: Any, model_dtype: torch.dtype) -> hal.CacheSpec:
    latent = isinstance(spec, MLAAttentionSpec)
    return hal.CacheSpec(
        num_kv_heads=spec.num_kv_heads,
        head_dim=spec.head_size,
        value_head_dim=None if latent else spec.head_size_v,
        latent_dim=layer.kv_lora_rank if latent else None,
        block_size=_BLOCK_SIZE,
        dtype=cache_dtype(layer.kv_cache_dtype, model_dtype),
        layout="NHD",
    )


def _shard(spec: hal.CacheSpec, layers_alike: bool, config: VllmConfig, rank: int) -> HeadShard:
    """Where it is not known whether ranks share a head, each rank's counts as its own. That can only cost a hit."""
    size = config.parallel_config.tensor_parallel_size
    total = spec.num_kv_heads * size
    if spec.latent_dim:
        total = 1
    elif layers_alike and spec.num_kv_heads == 1:
        total = min(size, config.model_config.get_total_num_kv_heads())
    return HeadShard(total, size, rank)
