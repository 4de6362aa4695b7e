"""What the cpu backend declares, and how it hands tensors to the native module."""

import os
import platform
import weakref
from typing import cast

import torch

import hal
from hal_backends.cpu import _native

_ISA_VARIABLE = "HAL_CPU_ISA"
_FORMATS = {getattr(torch, name): _native.Format[name] for name in ("float32", "float16", "bfloat16")}
_NO_STRIDES = 0, 0, 0


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _addresses(layer: hal.LayerCache) -> tuple[int, int, int, int]:
    return layer.key.data_ptr(), _address(layer.value), _address(layer.k_scale), _address(layer.v_scale)


class CpuPlan(hal.BasePlan):
    def schedule(self, step: hal.Step) -> None:
        spec, attention = self.spec, self.attention
        self._native = _native.Plan(
            spec.num_kv_heads,
            attention.num_heads // spec.num_kv_heads,
            self.scale,
            attention.causal,
            attention.window or 0,
            attention.softcap or 0.0,
            spec.block_size,
            step.blocks_needed,
            (*step.kv_lens.shape, step.block_ids.numel()),
            step.block_ids.data_ptr(),
            step.table_starts.data_ptr(),
            step.kv_lens.data_ptr(),
            step.q_lens.data_ptr(),
        )

    def attend(self, call: hal.AttentionCall) -> None:
        q, out, scores = call.q, call.out, call.scores
        self._native.run(
            cast(CpuBackend, self.backend)._native_layer(call.layer),
            _addresses(call.layer),
            _FORMATS[q.dtype],
            q.data_ptr(),
            q.stride(),
            out.data_ptr(),
            out.stride(),
            _address(call.lse),
            _address(call.sinks),
            _address(call.alibi_slopes),
            _address(scores),
            _NO_STRIDES if scores is None else scores.stride(),
            _address(call.score_queries),
            torch.get_num_threads(),
        )


class CpuBackend(hal.Backend):
    """Reads blocks in place, on torch's threads. HAL_CPU_ISA, read when it is made, forces an instruction set."""

    name = "cpu"
    priority = 10
    device_type = "cpu"
    plan_class = CpuPlan
    _copies_views = True
    capabilities = hal.Capabilities(
        dtypes=tuple(_native.Format.__members__),
        layouts=("HND", "NHD"),
        head_dim_multiple=8,
        max_head_dim=576,
        mla=True,
        value_head_dim=True,
        per_head=True,
        strided=True,
        non_causal=True,
        window=True,
        softcap=True,
        sinks=True,
        alibi=True,
        lse=True,
        scores=True,
        batch_invariant=True,
        sends_from_device=True,
    )

    def __init__(self, device: str | torch.device | None = None, arch: str | None = None) -> None:
        super().__init__(device, arch)
        self._isas = _native.supported_isas()
        self._isa = os.environ.get(_ISA_VARIABLE, "").strip().lower() or self._isas[0]
        self._layers: weakref.WeakKeyDictionary[hal.LayerCache, _native.Layer] = weakref.WeakKeyDictionary()

    def unavailable(self) -> str | None:
        if self._isa not in self._isas:
            return f"{_ISA_VARIABLE} is {self._isa!r}. Unset it, or use one that runs here: {', '.join(self._isas)}."
        return super().unavailable()

    def describe(self) -> dict[str, str]:
        facts = {"kernels": f"C++, {self._isa}", "instruction sets": ", ".join(self._isas)}
        return {"device": _processor(), **facts, "threads": str(torch.get_num_threads()), **super().describe()}

    def check_slots(self, layer: hal.LayerCache, slots: torch.Tensor) -> torch.Tensor:
        """The native module checks its own copy of them."""
        return (slots if slots.is_cpu else slots.cpu()).contiguous()

    def store(self, layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor) -> None:
        self._copy_rows(True, layer, slots, key, value)

    def load(self, layer: hal.LayerCache, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None) -> None:
        self._copy_rows(False, layer, slots, key, value)

    def _copy_rows(
        self, inward: bool, layer: hal.LayerCache, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None
    ) -> None:
        self._native_layer(layer).copy_rows(
            inward,
            _addresses(layer),
            slots.data_ptr(),
            slots.dtype is torch.int64,
            slots.numel(),
            _FORMATS[key.dtype],
            key.data_ptr(),
            key.stride(),
            _address(value),
            _NO_STRIDES if value is None else value.stride(),
            torch.get_num_threads(),
        )

    def _native_layer(self, layer: hal.LayerCache) -> _native.Layer:
        native = self._layers.get(layer)
        if native is None:
            spec, tensors = layer.spec, layer.block_tensors()
            strides = [
                [stride * tensors[name].element_size() for stride in layer.as_nhd(tensors[name]).stride()[:3]]
                if name in tensors
                else _NO_STRIDES
                for name in ("key", "value", "k_scale", "v_scale")
            ]
            native = self._layers[layer] = _native.Layer(
                self._isas.index(self._isa),
                _native.Format[str(spec.dtype)],
                _native.Scales[spec.scale_kind or "none"],
                spec.per_head,
                layer.value is not None,
                (layer.num_blocks, spec.block_size, spec.num_kv_heads, spec.head_dim, spec.value_dim),
                strides,
            )
        return native


def _processor() -> str:
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()
