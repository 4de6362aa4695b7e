"""Attention and `select` in the native module."""

from collections.abc import Callable
from typing import cast

import torch

import hal
from hal_backends.cpu import _native
from hal_backends.cpu._layers import FORMATS, NativeLayers, address, addresses
from hal_backends.cpu._paths import Paths
from hal_backends.cpu._proof import Job


class NativeKernel(hal.Kernel[hal.BasePlan, _native.Plan]):
    """Serves every step. Within it, each sequence takes the narrow or the wide kernel, by its number of queries."""

    name = "native"

    def __init__(self, paths: Paths, has_own_hooks: Callable[[hal.BasePlan, "NativeKernel"], bool]) -> None:
        self._paths, self._has_own_hooks = paths, has_own_hooks

    def _layers(self, plan: hal.BasePlan, job: Job = "attention") -> NativeLayers:
        return self._paths.choose(cast(hal.Backend, plan.backend).proves_kernels, job, plan.spec, plan.attention)

    def plan(self, plan: hal.BasePlan, step: hal.Step) -> _native.Plan:
        self._layers(plan)  # so that a refusal comes before any run has written
        spec, attention = plan.spec, plan.attention
        options = _native.Options(
            kv_heads=spec.num_kv_heads,
            group=attention.num_heads // spec.num_kv_heads,
            scale=plan.scale,
            softcap=attention.softcap or 0.0,
            causal=attention.causal,
            window=attention.window or 0,
            chunk=attention.chunk or 0,
            top_k=attention.top_k or 0,
            mask=attention.mask,
        )
        return _native.Plan(
            options,
            spec.block_size,
            step.blocks_needed,
            (*step.kv_lens.shape, step.block_ids.numel()),
            step.block_ids.data_ptr(),
            step.table_starts.data_ptr(),
            step.kv_lens.data_ptr(),
            step.q_lens.data_ptr(),
            address(step.key_ranges),
        )

    def run(self, plan: hal.BasePlan, state: _native.Plan, call: hal.AttentionCall) -> None:
        q, out = call.q, call.out
        state.run(
            self._layers(plan)[call.layer],
            addresses(call.layer),
            FORMATS[q.dtype],
            q.data_ptr(),
            q.stride(),
            out.data_ptr(),
            out.stride(),
            address(call.lse),
            address(call.sinks),
            address(call.alibi_slopes),
            _mask(call.mask),
            address(call.indices),
            call.indices is not None and call.indices.ndim == 3,
            _scores(call.scores, call.score_queries),
            torch.get_num_threads(),
        )

    def shortcut(self, plan: hal.BasePlan, state: _native.Plan) -> _native.Shortcut | None:
        if not (_native.has_shortcut and self._has_own_hooks(plan, self)):
            return None
        spec, layers, dtypes = plan.spec, self._layers(plan), [FORMATS[dtype] for dtype in plan.query_dtypes]
        return _native.Shortcut(
            state, layers.isa, hal.LayerCache, layers.by_form, spec.geometry, spec.head_dim, spec.value_dim, dtypes
        )

    def select(self, plan: hal.BasePlan, call: hal.SelectCall) -> None:
        # A native plan only copies the tables. It makes attention's schedule when it first runs.
        self.plan(plan, plan.step).select(
            self._layers(plan, "select")[call.layer],
            addresses(call.layer),
            FORMATS[call.q.dtype],
            call.q.data_ptr(),
            call.q.stride(),
            call.weights.data_ptr(),
            _mask(call.mask),
            call.out.data_ptr(),
            torch.get_num_threads(),
        )


class CpuPlan(hal.BasePlan):
    def select_keys(self, call: hal.SelectCall) -> None:
        next(kernel for kernel in self.kernels if isinstance(kernel, NativeKernel)).select(self, call)


def _mask(mask: torch.Tensor | None) -> _native.Mask | None:
    return None if mask is None else _native.Mask(mask.data_ptr(), mask.dtype is torch.bool, mask.shape, mask.stride())


def _scores(scores: torch.Tensor | None, chosen: torch.Tensor | None) -> _native.Scores | None:
    if scores is None or not scores.numel():  # a step without keys
        return None
    return _native.Scores(scores.data_ptr(), scores.stride(), address(chosen))
