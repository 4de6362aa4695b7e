"""The attention backend that SGLang calls, and the hooks that put it into a worker."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache import kv_cache_configurator, kv_cache_dtype
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
    _dispatch_mla_subtype,
)
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.draft_utils import DraftBackendFactory

import hal
from hal.sglang import _NAME
from hal.sglang._batch import Batch
from hal.sglang._layers import Layer, layers_of
from hal.sglang._options import refusal

logger = logging.getLogger(__name__)


class Attention(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        # SGLang reads these.
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids

        if runner.model_config.is_encoder_decoder:
            raise refusal("an encoder-decoder", "SGLang keeps both kinds of keys in one table, and masks some images.")
        self._backend, self._dtype = _backend_of(runner), runner.dtype
        self._layers = layers_of(runner, self._backend)
        spec = get_spec()
        drafts_trees = spec.speculative_algorithm == "NGRAM" or (spec.speculative_eagle_topk or 1) > 1
        if drafts_trees and not runner.is_draft_worker and not self._backend.capabilities.mask:
            raise refusal("draft trees", f"Its {self._backend.name} backend takes no mask.")
        # A model writes the rows of an expanded prefill itself, and knows nothing of their scale.
        self.expands = all(
            not self._backend.unsupported(layer.spec, layer.attention) if layer.expanded else layer.spec.verbatim
            for layer in self._layers.values()
        )

    def init_forward_metadata(self, forward_batch: Any) -> None:
        mode, kv_lens, tree_mask = forward_batch.forward_mode, forward_batch.seq_lens.tolist(), None
        if mode.is_decode_or_idle():
            q_lens = [1] * len(kv_lens)
        elif mode.is_target_verify():  # the lengths do not count the draft yet
            draft = forward_batch.spec_info
            q_lens = [draft.draft_token_num] * len(kv_lens)
            kv_lens = [keys + draft.draft_token_num for keys in kv_lens]
            tree_mask = None if draft.tree_topk == 1 else draft.custom_mask
        else:
            q_lens = forward_batch.extend_seq_lens_cpu
        requests = forward_batch.req_pool_indices.tolist()
        self.forward_metadata = Batch(self.req_to_token_pool.req_to_token, requests, kv_lens, q_lens, None, tree_mask)

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
        q_rope: torch.Tensor | None = None,
        k_rope: torch.Tensor | None = None,
        **options: object,
    ) -> torch.Tensor:
        """q: [tokens, heads * dim]. k, v: [tokens, kv_heads, dim]. MLA may have its rotary parts apart."""
        if used := [name for name, value in options.items() if value is not None]:
            raise refusal(f"an attention layer that is called with {', '.join(used)}")
        ours, batch = self._layers[layer], self.forward_metadata
        kind = ours.kind, layer.scaling, sinks is None  # some models set the scale only as they run
        if kind not in batch.plans:
            attention = dataclasses.replace(ours.attention, scale=layer.scaling, sinks=sinks is not None)
            batch.plans[kind] = self._plan(ours, attention, forward_batch.out_cache_loc)
        plan, mask, slots = batch.plans[kind]
        if q.dtype != self._dtype and k is not None:  # some models round queries and keys to bfloat16 as they norm them
            q, k = q.to(self._dtype), k.to(self._dtype)
        query = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim) if q_rope is None else (q, q_rope)
        if ours.expanded:
            return torch.flatten(plan.run(query, k, v, sinks=sinks), 1)
        cache, write = ours.cache(), None
        if save_kv_cache and k is not None:
            write = k if k_rope is None else (k, k_rope), None if cache.value is None else v, slots
        return torch.flatten(plan.run(query, cache, write=write, sinks=sinks, mask=mask), 1)

    forward_decode = forward_extend

    def _plan(
        self, layer: Layer, attention: hal.AttentionSpec, slots: torch.Tensor
    ) -> tuple[Any, torch.Tensor | None, torch.Tensor]:
        """The step's plan for this kind of layer, its mask, and the slots of its new rows."""
        batch: Batch = self.forward_metadata
        if layer.expanded:
            meta = hal.ForwardMeta.contiguous(batch.kv_lens, batch.q_lens)
            return self._backend.plan_uncached(layer.spec, attention, meta), None, slots

        def translate(slots: torch.Tensor) -> torch.Tensor:
            return self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots) if layer.in_window_pool else slots

        attention, meta, mask = batch.describe(attention, layer.spec.block_size, translate)
        return self._backend.plan(layer.spec, attention, meta), mask, translate(slots)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """The length of a sequence that only pads a batch."""
        return 1

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """There is nothing to redo, because the mask is first read when a layer runs."""


class DraftSteps:
    """The backends of a draft model's steps after its first, in which each request has `topk` branches."""

    needs_cpu_seq_lens = Attention.needs_cpu_seq_lens

    def __init__(self, runner: Any, topk: int, steps: int) -> None:
        first = Attention(runner)
        self.attn_backends = [copy.copy(first) for _ in range(steps - 1)]
        self._topk, self._steps = topk, steps

    def init_forward_metadata(self, forward_batch: Any) -> None:
        requests = forward_batch.req_pool_indices.repeat_interleave(self._topk).tolist()
        prefixes = forward_batch.seq_lens.tolist()
        branches = [(prefix, branch * self._steps) for prefix in prefixes for branch in range(self._topk)]
        for step, backend in enumerate(self.attn_backends, start=1):
            backend.forward_metadata = Batch(
                backend.req_to_token_pool.req_to_token,
                requests,
                [prefix + step for prefix, _ in branches],
                [1] * len(branches),
                branches if self._topk > 1 else None,
            )


@functools.cache
def install() -> None:
    """Runs once in each worker that has chosen kv-hal, before its cache is made."""
    register_attention_backend(_NAME)(Attention)
    AttentionBackendRegistry.register(_NAME, _mla_method)
    ModelRunner.forward = _checked(ModelRunner.forward)
    attention_backend_setup.attn_backend_wrapper = _kept_in_charge(attention_backend_setup.attn_backend_wrapper)
    DraftBackendFactory._create_backend = _with_our_drafts(DraftBackendFactory._create_backend)  # noqa: SLF001
    if current_platform.is_cpu():
        # These two ask for the device only to keep fp8 for SGLang's own CPU kernel.
        platform = copy.copy(current_platform)
        platform.is_cpu = lambda: False
        kv_cache_configurator.current_platform = kv_cache_dtype.current_platform = platform


def _backend_of(runner: Any) -> hal.Backend:
    return _backend_on(runner.device if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}")


@functools.cache
def _backend_on(device: str) -> hal.Backend:
    """The one that HAL_BACKEND names, or else the best. A draft model shares it with its target."""
    backend = hal.get_backend(device=device)
    logger.info("Attention runs on kv-hal's %s backend, on %s.", backend.name, backend.device)
    return backend


def _mla_method(module: Any, forward_batch: Any) -> Any:
    """New prompts attend over expanded keys, which takes fewer operations. All else attends over the latent cache."""
    mode = forward_batch.forward_mode
    new = mode == ForwardMode.EXTEND and not any(forward_batch.extend_prefix_lens_cpu)
    if new and get_attn_backend().resolve(mode).expands:
        return AttnForwardMethod.MHA
    return _dispatch_mla_subtype(module, forward_batch)  # it knows whether the weights were packed for AMX


def _checked(forward: Callable[..., object]) -> Callable[..., object]:
    """A bad slot or page on a device stops the worker before anything is sampled from that pass."""

    @functools.wraps(forward)
    def checked(runner: Any, *args: object, **kwargs: object) -> object:
        output = forward(runner, *args, **kwargs)
        _backend_of(runner).check_errors()
        return output

    return checked


def _kept_in_charge(wrap: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """For some models SGLang wraps the chosen backend, or drops it. Only a wrapper for recurrent layers is allowed."""

    def wrapped(runner: Any, chosen: Any) -> Any:
        attending = backend = wrap(runner, chosen)
        if backend is not chosen and isinstance(chosen, Attention):
            from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend

            if isinstance(backend, HybridLinearAttnBackend):
                attending = backend.full_attn_backend
            if attending is not chosen:
                raise refusal("this model", f"SGLang gives its attention to {type(attending).__name__}.")
        return backend

    return wrapped


def _with_our_drafts(create: Callable[..., object]) -> Callable[..., object]:
    """SGLang picks a draft model's backends from a fixed table, which a plugin cannot add to."""

    def create_backend(
        factory: Any, phase: str, makers: dict[str, object], error: str, stamps_children: bool = False
    ) -> object:
        def make() -> tuple[str, object]:
            runner, steps = factory.draft_model_runner, factory.speculative_num_steps
            return _NAME, DraftSteps(runner, factory.topk, steps) if stamps_children else Attention(runner)

        return create(factory, phase, makers | {_NAME: make}, error, stamps_children)

    return create_backend
