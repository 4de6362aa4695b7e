"""Hands intel-extension-for-pytorch the steps that its paged attention computes as the contract asks."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch

import hal
from hal_backends._gpu import vendors
from hal_backends._gpu.plan import GpuPlan
from hal_backends._gpu.vendors import DenseBatch, Library, release

_RELEASES = (2, 8), (2, 9), (2, 10)  # those whose source the adapter was checked against
_HEAD_DIMS = 64, 128  # it copies the cache to pad others, and not every chip has wider kernels


@dataclass(frozen=True)
class Ipex:
    attend: Callable[..., object]
    """PagedAttention.flash_attn_varlen_func."""
    version: str
    layout: str
    cumulative_lengths: bool
    """From 2.9 on, the XPU kernels read `cu_seqlens_kv` as plain lengths, despite its name."""


def find_ipex(device: torch.device) -> Ipex:
    """Raises a `hal.UnavailableError` if there is none for `device`."""
    if device.type != "xpu":
        raise hal.UnavailableError("There is no XPU.")
    if importlib.util.find_spec("intel_extension_for_pytorch") is None:
        raise hal.UnavailableError("It is not installed.")
    try:
        import intel_extension_for_pytorch as ipex

        attend = ipex.llm.modules.PagedAttention.flash_attn_varlen_func
    except (Exception, SystemExit) as error:  # it exits if torch's version is not its own
        raise hal.UnavailableError(f"It failed to load ({type(error).__name__}: {error}).") from error
    if "xpu" not in ipex.__version__ or release(ipex) not in _RELEASES:
        raise hal.UnavailableError(f"{ipex.__version__} is not an XPU build of 2.8 to 2.10.")
    if not getattr(torch.xpu.get_device_properties(device), "has_subgroup_matrix_multiply_accumulate", False):
        raise hal.UnavailableError("This GPU has no XMX units.")
    if not getattr(torch.xpu, "has_2d_block_array", lambda index: False)(device.index):
        raise hal.UnavailableError("Its paged kernels need the 2D block loads of Xe-HPC or Xe2.")
    return Ipex(attend, ipex.__version__, "NHD", cumulative_lengths=release(ipex) < (2, 9))


class IpexKernel(hal.Kernel[GpuPlan, DenseBatch]):
    name = "ipex"

    def __init__(self, library: Library[Ipex]) -> None:
        self._library = library

    def unsupported(
        self, spec: hal.CacheSpec, attention: hal.AttentionSpec, capacity: hal.Capacity | None
    ) -> str | None:
        sized = spec.head_dim in _HEAD_DIMS and spec.value_dim == spec.head_dim and spec.latent_dim is None
        reason = vendors.spec_beyond_vendors(spec, attention, capacity) or vendors.first_reason(
            (spec.dtype not in ("float16", "bfloat16"), "It is given only float16 and bfloat16 caches."),
            (not sized, "It needs keys and values of 64 or 128, and has no MLA."),
            (spec.block_size % 64, "It needs a block size that is a multiple of 64."),
            (not attention.causal, "It is given only causal attention."),
            (attention.sinks, "It has no sinks."),
            (attention.window == 1, "Its CPU wheel takes a window of one for none."),
        )
        return reason or self._library.why_missing

    def unsupported_step(self, plan: GpuPlan, step: hal.Step) -> str | None:
        if step.q_lens.numpy().max(initial=0) == 1 and plan.scale != plan.spec.head_dim**-0.5:
            return "Its decode kernel computes the default scale for itself, whatever it is given."
        return DenseBatch.why_not(plan, step)

    def unsupported_call(self, plan: GpuPlan, call: hal.AttentionCall) -> str | None:
        layout, tensors = self._library.require().layout, call.layer.block_tensors().values()
        packed = call.layer.spec.layout == layout and all(tensor.is_contiguous() for tensor in tensors)
        return vendors.call_beyond_vendors(call, alignment=64) or vendors.first_reason(
            (call.lse is not None, "It gives no LSE."),
            (not packed, f"It needs a contiguous cache in {layout}."),
        )

    def plan(self, plan: GpuPlan, step: hal.Step) -> DenseBatch:
        return DenseBatch.upload(plan, step, cumulative_keys=self._library.require().cumulative_lengths)

    def run(self, plan: GpuPlan, state: DenseBatch, call: hal.AttentionCall) -> None:
        def compute(q: torch.Tensor, out: torch.Tensor) -> None:
            self._library.require().attend(
                *(out, q, call.layer.key, call.layer.value, state.q_starts, state.keys),
                *(state.most_queries, state.most_keys, plan.scale, True, state.tables, None),
                window_size_left=state.left_window,
                window_size_right=-1 if state.left_window < 0 else 0,
                softcap=plan.attention.softcap or -1.0,
            )

        state.attend(plan, call, compute)
