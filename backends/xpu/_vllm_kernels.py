"""The kernel of xpu that calls vllm-xpu-kernels. It has not run on a device, so it must be asked for."""

import importlib
from collections.abc import Callable
from importlib import metadata

import torch

import hal
from hal_backends._gpu import vendors
from hal_backends._gpu.plan import GpuPlan
from hal_backends._gpu.vendors import DenseBatch

_RELEASE = "0.1.16"  # whose source the call was checked against
_HEAD_DIMS = 64, 96, 128, 192, 256
_FP8 = "float8_e4m3fn", "float8_e5m2"


def find_vllm_kernels() -> Callable[..., object]:
    """Its flash_attn_varlen_func."""
    fix = f"Install vllm-xpu-kernels {_RELEASE}."
    try:
        flash_attn_interface = importlib.import_module("vllm_xpu_kernels.flash_attn_interface")
        version = metadata.version("vllm-xpu-kernels")
    except Exception as error:
        raise hal.UnavailableError(f"vllm-xpu-kernels failed to load ({error}). {fix}") from error
    if not f"{version}.".startswith(f"{_RELEASE}."):
        raise hal.UnavailableError(f"vllm-xpu-kernels is {version}. {fix}")
    if not flash_attn_interface.FA2_AVAILABLE:
        reason = flash_attn_interface.FA2_UNAVAILABLE_REASON
        raise hal.UnavailableError(f"vllm-xpu-kernels cannot load its attention ({reason}). Match it to this torch.")
    attend: Callable[..., object] = flash_attn_interface.flash_attn_varlen_func
    return attend


class VllmKernels(hal.Kernel[GpuPlan, DenseBatch]):
    name = "vllm-xpu-kernels"
    opt_in = True

    def __init__(self) -> None:
        self._library = vendors.Library(find_vllm_kernels)

    def unsupported(
        self, spec: hal.CacheSpec, attention: hal.AttentionSpec, capacity: hal.Capacity | None
    ) -> str | None:
        known_format = spec.dtype in ("float16", "bfloat16") or (spec.dtype in _FP8 and spec.scale_kind == "layer")
        sized = spec.head_dim in _HEAD_DIMS and spec.value_dim == spec.head_dim and spec.latent_dim is None
        reason = vendors.spec_beyond_vendors(spec, attention, capacity) or vendors.first_reason(
            (not known_format, "It reads float16, bfloat16, and fp8 with 'layer' scales."),
            (not sized, "It needs keys and values of 64, 96, 128, 192 or 256, and is given no MLA."),
            (spec.block_size % 16, "It needs a block size that is a multiple of 16."),
            (attention.softcap, "It takes a softcap, but its kernels ignore it."),
            (attention.sinks, "It would round sinks to the queries' dtype."),
            (attention.window == 1, "Its fallback takes a window of one for none."),
        )
        return reason or self._library.why_missing

    def unsupported_step(self, plan: GpuPlan, step: hal.Step) -> str | None:
        return DenseBatch.why_not(plan, step)

    def unsupported_call(self, plan: GpuPlan, call: hal.AttentionCall) -> str | None:
        packed = all(tensor.is_contiguous() for tensor in call.layer.block_tensors().values())
        return vendors.call_beyond_vendors(call, alignment=64) or vendors.first_reason(
            (call.lse is not None, "Its decode kernel gives no LSE."),
            (call.q.dtype == torch.float32, "It takes only 16-bit queries."),
            (not packed, "It is given only a contiguous cache."),
        )

    def plan(self, plan: GpuPlan, step: hal.Step) -> DenseBatch:
        return DenseBatch.upload(plan, step)

    def run(self, plan: GpuPlan, state: DenseBatch, call: hal.AttentionCall) -> None:
        layer = call.layer
        # It asserts that each scale is alone in its storage.
        k_scale, v_scale = (
            None if scale is None else scale.reshape(()).clone() for scale in (layer.k_scale, layer.v_scale)
        )

        def compute(q: torch.Tensor, out: torch.Tensor) -> None:
            self._library.require()(
                q=q,
                k=layer.key,
                v=layer.value,
                max_seqlen_q=state.most_queries,
                cu_seqlens_q=state.q_starts,
                max_seqlen_k=state.most_keys,
                seqused_k=state.keys,
                softmax_scale=plan.scale,
                causal=plan.attention.causal,
                window_size=None if state.left_window < 0 else [state.left_window, 0],
                block_table=state.tables,
                out=out,
                k_descale=k_scale,
                v_descale=v_scale,
            )

        state.attend(plan, call, compute)
