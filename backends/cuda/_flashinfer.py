"""The entry in cuda's list of kernels that calls FlashInfer. It has not run on a device, so it must be asked for."""

import importlib
import math
import threading
from typing import Any, NamedTuple

import numpy as np
import torch

import hal
from hal_backends._arithmetic import cdiv
from hal_backends._gpu import vendors
from hal_backends._gpu.plan import GpuPlan, Uploaded
from hal_backends._gpu.tiled import TiledRun

_RELEASES = (0, 6), (0, 7)  # those whose source these calls were checked against
_FIX = "Install flashinfer-python 0.6 or 0.7."
_HEAD_DIMS = 64, 128, 256
_MLA_DIMS = 512, 576
_WORKSPACE_BYTES = 128 << 20  # as its manual advises


def find_flashinfer() -> Any:
    try:
        flashinfer = importlib.import_module("flashinfer")
    except Exception as error:
        raise hal.UnavailableError(f"FlashInfer failed to load ({error}). {_FIX}") from error
    if vendors.release(flashinfer) not in _RELEASES:
        raise hal.UnavailableError(f"FlashInfer is {flashinfer.__version__}. {_FIX}")
    return flashinfer


class _Planned(NamedTuple):
    wrapper: Any
    redo: Uploaded | None
    """The Triton kernels' work, if there is a window. FlashInfer then reads keys that no query sees."""


class _Pages(NamedTuple):
    """A step's int32 tensors on the host. Blocks behind the window are left out, and not counted in `kv_lens`."""

    q_starts: torch.Tensor
    table_offsets: torch.Tensor
    block_ids: torch.Tensor
    kv_lens: torch.Tensor


class FlashInfer(hal.Kernel[GpuPlan, _Planned]):
    name = "flashinfer"
    opt_in = True

    def __init__(self) -> None:
        self._library = vendors.Library(find_flashinfer)
        self._lock = threading.Lock()
        self._uploading: list[tuple[Any, Any]] = []

    def unsupported(
        self, spec: hal.CacheSpec, attention: hal.AttentionSpec, capacity: hal.Capacity | None
    ) -> str | None:
        mla, dims = spec.latent_dim is not None, (spec.value_dim, spec.head_dim)
        reason = vendors.spec_beyond_vendors(spec, attention, capacity) or vendors.first_reason(
            (spec.dtype not in ("float16", "bfloat16"), "It is given only float16 and bfloat16 caches."),
            (attention.sinks, "Its FlashAttention kernels ignore sinks."),
            (mla and dims != _MLA_DIMS, "Its MLA needs a latent of 512 and a rotary part of 64."),
            (mla and (attention.window or attention.softcap), "Its MLA has no window or softcap."),
            (not mla and dims not in [(n, n) for n in _HEAD_DIMS], "It needs keys and values of 64, 128 or 256."),
        )
        return reason or self._library.why_missing

    def unsupported_step(self, plan: GpuPlan, step: hal.Step) -> str | None:
        return vendors.step_beyond_vendors(step)

    def unsupported_call(self, plan: GpuPlan, call: hal.AttentionCall) -> str | None:
        key, value = call.layer.key, call.layer.value
        return vendors.call_beyond_vendors(call, alignment=16) or vendors.first_reason(
            (value is not None and value.stride() != key.stride(), "It needs keys and values with the same strides."),
            (not call.out.is_contiguous(), "It needs a contiguous out."),
            (not plan.on_planning_stream(), "Its buffers belong to the stream on which the step was planned."),
        )

    def plan(self, plan: GpuPlan, step: hal.Step) -> _Planned:
        """Each step gets a wrapper of its own, because planning changes one in place even if it fails."""
        plan.refuse_capture()
        runtime, pages = plan.gpu.runtime, _pages(plan, step)
        with runtime.selected(), torch.inference_mode(False):
            workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=runtime.device)
            plan_wrapper = _plan_paged if plan.spec.latent_dim is None else _plan_mla
            wrapper = plan_wrapper(self._library.require(), workspace, plan, pages)
        if (stream := runtime.stream()) is not None:
            self._keep_until_uploaded(wrapper, stream.record_event())
        return _Planned(wrapper, plan.upload(step) if plan.attention.window else None)

    def run(self, plan: GpuPlan, state: _Planned, call: hal.AttentionCall) -> None:
        layer, latent, q = call.layer, plan.spec.latent_dim, call.q.detach()
        results = {"out": call.out, "lse": call.lse, "return_lse": call.lse is not None}
        with plan.gpu.runtime.selected(), torch.inference_mode():
            key = layer.as_nhd(layer.key)
            if layer.value is None:
                rows = key[:, :, 0]
                query, cache = (q[..., :latent], q[..., latent:]), (rows[..., :latent], rows[..., latent:])
                if _has_mla_metadata(self._library.require()):  # its plan says once for all runs that there is an LSE
                    state.wrapper.run(query=query, kv_cache=cache, **results | {"return_lse": True})
                else:
                    state.wrapper.run(*query, *cache, **results)
            else:
                state.wrapper.run(q, (key, layer.as_nhd(layer.value)), **results)
            if call.lse is not None:
                call.lse.mul_(math.log(2))  # its LSE is in base 2
            if state.redo is not None:
                vendors.redo_if_spoilt(TiledRun(plan, call, *plan.work_for(state.redo, call)))

    def _keep_until_uploaded(self, wrapper: Any, done: Any) -> None:
        """Keeps a wrapper alive until its upload ends. torch does not know of that copy, and would reuse its buffer."""
        with self._lock:
            self._uploading = [entry for entry in self._uploading if not entry[1].query()] + [(wrapper, done)]


def _pages(plan: GpuPlan, step: hal.Step) -> _Pages:
    size, window = plan.spec.block_size, plan.attention.window
    q_lens, kv_lens = step.q_lens.numpy().astype(np.int64), step.kv_lens.numpy().ravel().astype(np.int64)
    first = np.maximum(kv_lens - q_lens - window + 1, 0) // size if window else np.zeros_like(kv_lens)
    counts = cdiv(kv_lens, size) - first
    offsets = np.cumsum([0, *counts])
    places = np.arange(offsets[-1]) + np.repeat(step.table_starts.numpy().ravel() + first - offsets[:-1], counts)
    parts = np.cumsum([0, *q_lens]), offsets, step.block_ids.numpy()[places], kv_lens - first * size
    return _Pages(*(torch.from_numpy(part.astype(np.int32)) for part in parts))


def _kernels(flashinfer: Any, device: torch.device) -> str:
    """Its FlashAttention kernels. Left to itself, 0.7 may choose others, such as cuDNN's, which have other rules."""
    return "fa3" if flashinfer.utils.is_sm90a_supported(device) else "fa2"


def _plan_paged(flashinfer: Any, workspace: torch.Tensor, plan: GpuPlan, pages: _Pages) -> Any:
    spec, attention = plan.spec, plan.attention
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        workspace, kv_layout="NHD", backend=_kernels(flashinfer, workspace.device)
    )
    wrapper.plan(
        qo_indptr=pages.q_starts,
        paged_kv_indptr=pages.table_offsets,
        paged_kv_indices=pages.block_ids,
        paged_kv_last_page_len=(pages.kv_lens - 1) % spec.block_size + 1,
        num_qo_heads=attention.num_heads,
        num_kv_heads=spec.num_kv_heads,
        head_dim_qk=spec.head_dim,
        page_size=spec.block_size,
        causal=attention.causal,
        sm_scale=plan.scale,
        window_left=attention.window - 1 if attention.window else -1,
        logits_soft_cap=attention.softcap,
        q_data_type=spec.storage_dtype,
        kv_data_type=spec.storage_dtype,
    )
    return wrapper


def _has_mla_metadata(flashinfer: Any) -> bool:
    """0.7 deprecates the arguments that 0.6's MLA wrapper takes."""
    return vendors.release(flashinfer) >= (0, 7)


def _plan_mla(flashinfer: Any, workspace: torch.Tensor, plan: GpuPlan, pages: _Pages) -> Any:
    spec = plan.spec
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend=_kernels(flashinfer, workspace.device))
    step: dict[str, object] = dict(zip(("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"), pages, strict=True))
    if _has_mla_metadata(flashinfer):
        metadata = flashinfer.mla.MLAPlanMetadata.csr(**step)
        step = {"metadata": metadata, "query_layout": "split", "kv_cache_layout": "split", "lse_mode": "base2"}
    wrapper.plan(
        **step,
        num_heads=plan.attention.num_heads,
        head_dim_ckv=spec.value_dim,
        head_dim_kpe=spec.head_dim - spec.value_dim,
        page_size=spec.block_size,
        causal=plan.attention.causal,
        sm_scale=plan.scale,
        q_data_type=spec.storage_dtype,
        kv_data_type=spec.storage_dtype,
    )
    return wrapper
