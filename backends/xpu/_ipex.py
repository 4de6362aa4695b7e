"""Hands intel-extension-for-pytorch the steps that its paged attention computes as the contract asks."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

import hal
from hal_backends._gpu.backend import release
from hal_backends._gpu.buffers import Lists
from hal_backends._gpu.plan import TritonPlan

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


def find_ipex(device: torch.device) -> Ipex | str:
    """IPEX for `device`, or why there is none."""
    if device.type != "xpu":
        return "there is no XPU"
    if importlib.util.find_spec("intel_extension_for_pytorch") is None:
        return "it is not installed"
    try:
        import intel_extension_for_pytorch as ipex

        attend = ipex.llm.modules.PagedAttention.flash_attn_varlen_func
    except (Exception, SystemExit) as error:  # it exits if torch's version is not its own
        return f"it failed to load ({type(error).__name__}: {error})"
    if "xpu" not in ipex.__version__ or release(ipex) not in _RELEASES:
        return f"{ipex.__version__} is not an XPU build of 2.8 to 2.10"
    if not getattr(torch.xpu.get_device_properties(device), "has_subgroup_matrix_multiply_accumulate", False):
        return "this GPU has no XMX units"
    if not getattr(torch.xpu, "has_2d_block_array", lambda index: False)(device.index):
        return "its paged kernels need the 2D block loads of Xe-HPC or Xe2"
    return Ipex(attend, ipex.__version__, "NHD", cumulative_lengths=release(ipex) < (2, 9))


class _Lengths(NamedTuple):
    q_starts: torch.Tensor
    keys: torch.Tensor
    most_queries: int


class IpexPlan(TritonPlan):
    """Whatever IPEX does not cover goes to the Triton kernels."""

    _ipex: Ipex | None = None
    _lengths: _Lengths

    def schedule(self, step: hal.Step) -> None:
        ipex = getattr(self.backend, "ipex", None)
        usable = isinstance(ipex, Ipex) and self._covers_spec() and self._covers_step(step)
        # Queued before the plan's own upload, so that a stream which waits for that one waits for both.
        lengths = self._upload_lengths(step, ipex.cumulative_lengths) if ipex is not None and usable else None
        super().schedule(step)
        self._ipex = ipex if lengths else None
        if lengths:
            self._lengths = lengths

    def launch(self, call: hal.AttentionCall, lists: Lists) -> None:
        if self._ipex is None or not self._covers_call(call, self._ipex):
            return super().launch(call, lists)
        step, attention = self.step, self.attention
        q_starts, keys, most_queries = self._lengths
        if (stream := self.backend.runtime.stream()) is not None:
            keys.record_stream(stream)
        tables = lists.tables[: step.block_tables.numel()].view(len(step.q_lens), -1)
        out = call.out if call.out.is_contiguous() else torch.empty_like(call.q, memory_format=torch.contiguous_format)
        window = attention.window if attention.window and attention.window < step.max_kv_len else None
        with self.backend.runtime.selected(), torch.inference_mode():
            self._ipex.attend(
                *(out, call.q.detach().contiguous(), call.layer.key, call.layer.value, q_starts, keys),
                *(most_queries, step.max_kv_len, self.scale, True, tables, None),
                window_size_left=-1 if window is None else window - 1,
                window_size_right=-1 if window is None else 0,
                softcap=attention.softcap or -1.0,
            )
            if out is not call.out:
                call.out.copy_(out)
            # IPEX reads whole blocks, so a NaN in an unused slot can reach its output. Only then do the Triton
            # kernels run the step again: otherwise their work lists become zeros, which is padding.
            spoilt = ~out.isfinite().all()
            narrow, wide, merges = (records * spoilt for records in lists[:3])
            return super().launch(call, lists._replace(narrow=narrow, wide=wide, merges=merges))

    def _covers_spec(self) -> bool:
        spec, attention = self.spec, self.attention
        plain_cache = spec.dtype in ("float16", "bfloat16") and not spec.per_head and spec.latent_dim is None
        sized = spec.block_size % 64 == 0 and spec.head_dim in _HEAD_DIMS and spec.value_dim == spec.head_dim
        # A window of one is a left window of 0, which the CPU wheel takes for none.
        plain_logits = attention.causal and not (attention.sinks or attention.alibi) and attention.window != 1
        # It takes the longest lengths by value, which a replayed graph could not update.
        return plain_cache and sized and plain_logits and self.capacity is None

    def _covers_step(self, step: hal.Step) -> bool:
        """It bounds no block id, so the host must have checked them, and it expects every query to see a key."""
        q_lens, kv_lens = step.q_lens.numpy(), step.kv_lens.numpy().ravel()
        if q_lens.max(initial=0) == 1 and self.scale != self.spec.head_dim**-0.5:
            return False  # its decode kernel computes the default scale for itself, whatever it is given
        return step.blocks_needed > 0 and bool(((q_lens > 0) & (kv_lens >= q_lens)).all()) and kv_lens.sum() < 2**31

    def _covers_call(self, call: hal.AttentionCall, ipex: Ipex) -> bool:
        layer = call.layer
        packed = all(t.is_contiguous() and t.data_ptr() % 64 == 0 for t in layer.block_tensors().values())
        aligned = call.q.data_ptr() % 64 == call.out.data_ptr() % 64 == 0
        small = max(layer.key.numel(), call.q.numel()) < 2**31  # some of its offsets are 32 bits wide
        return call.lse is None and layer.spec.layout == ipex.layout and packed and aligned and small

    def _upload_lengths(self, step: hal.Step, cumulative: bool) -> _Lengths:
        q_lens, kv_lens = step.q_lens.numpy(), step.kv_lens.numpy().ravel()
        keys = np.cumsum([0, *kv_lens]) if cumulative else kv_lens
        staged = self.backend.runtime.staging(len(q_lens) + 1 + len(keys), torch.int32)
        staged.numpy()[:] = np.concatenate([[0], np.cumsum(q_lens), keys])
        both = staged.to(self.backend.device, non_blocking=True)
        return _Lengths(both[: len(q_lens) + 1], both[len(q_lens) + 1 :], int(q_lens.max()))
