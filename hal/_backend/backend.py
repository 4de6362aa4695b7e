"""The class that every backend derives from: it makes the checks, and leaves the computing to hooks."""

import dataclasses
import warnings
from typing import TYPE_CHECKING, ClassVar, cast

import torch

from hal._backend import capabilities as declared
from hal._backend.capabilities import Capabilities
from hal._backend.plan import BasePlan, Plan
from hal._core import memory, values
from hal._core.dtypes import dtype_name, storage_dtype
from hal._core.errors import HalError, UnavailableError, UnsupportedError
from hal._core.layer import LayerCache, Shape, cache_shapes, require_layer
from hal._core.layout import get_kv_cache_layout
from hal._core.meta import Capacity, ForwardMeta
from hal._core.specs import AttentionSpec, CacheSpec
from hal._core.tensors import Indices, index_tensor, require_dense, require_tensor

if TYPE_CHECKING:
    from collections.abc import Collection

_yielded: set[tuple[str, str]] = set()


def parse_device(device: object) -> torch.device:
    try:
        if isinstance(device, str | torch.device):
            parsed = torch.device(device)
            # A CPU tensor's device never has an index, and devices are compared for equality.
            return torch.device("cpu") if parsed.type == "cpu" and not parsed.index else parsed
    except RuntimeError:
        pass
    raise HalError(f"{values.show(device)} is no torch device. Write it as 'cpu', 'cuda:1' or 'xpu:0'.")


class Backend:
    """A paged KV cache and attention on one device. Engines get one from `hal.get_backend`.

    A vendor sets `name` and `capabilities`, and supplies `store`, `load` and `plan_class`.
    Constructing a backend must need no device; `unavailable` says whether it can run.
    """

    name: ClassVar[str]
    contract_version: ClassVar[int] = 1
    """The version of the plugin contract that the class was written for."""
    priority: ClassVar[int] = 50
    """The highest available one is chosen. At 0 or below, being chosen gives a warning."""
    device_type: ClassVar[str | None] = None
    """The torch device type that it runs on. None is any, and the CPU by default."""
    archs: ClassVar[tuple[str, ...]] = ()
    """The chips that `arch` may name."""
    emulated: bool = False
    """Its kernels run on the CPU in place of their device. Such a backend is never chosen unless it is named."""
    _copies_views: ClassVar[bool] = False  # `load` fills strided views too; it and `store` beat torch's indexing
    capabilities: Capabilities = Capabilities()
    plan_class: type[BasePlan] = BasePlan

    def __init__(self, device: str | torch.device | None = None, arch: str | None = None) -> None:
        self.device = parse_device((self.device_type or "cpu") if device is None else device)
        if self.device_type not in (None, self.device.type):
            raise UnavailableError(f"{self.name} runs on {self.device_type} devices, not on {self.device}.")
        if self.device.index is None and self.device.type not in ("cpu", "meta"):
            self.device = torch.device(self.device.type, _current_index(self.device.type))
        if arch is not None and arch not in self.archs:
            known = f"Use one of: {', '.join(self.archs)}." if self.archs else "It has none to choose: drop arch."
            raise UnsupportedError(f"{self.name} does not know arch {values.show(arch)}. {known}")
        self.arch = arch
        self._available = False
        self._input_dtypes: dict[tuple[object, ...], Collection[torch.dtype]] = {}

    def __repr__(self) -> str:
        return f"<hal backend {self.name!r} on {self.device}>"

    # What an engine calls.

    def unsupported(self, spec: CacheSpec, attention: AttentionSpec | None = None) -> list[str]:
        """Every reason why this backend cannot serve the specs, as sentences; [] if it can."""
        name, offer = self.name, self.capabilities
        reasons = list(declared.cache_reasons(name, offer, values.instance("spec", spec, CacheSpec)))
        if attention is not None:
            reasons += declared.attention_reasons(name, offer, values.instance("attention", attention, AttentionSpec))
            reasons += declared.pairing_reasons(name, offer, spec, attention)
        return reasons

    def get_kv_cache_shape(self, spec: CacheSpec, num_blocks: int) -> tuple[Shape, Shape]:
        """The key's and the value's shapes; the value's is () for MLA. Needs no device."""
        self._require_support(spec)
        return cache_shapes(spec, self._layout(spec), values.integer("num_blocks", num_blocks, most=2**63 - 1))

    def allocate(
        self,
        spec: CacheSpec,
        num_blocks: int,
        *,
        k_scale: float | torch.Tensor | None = None,
        v_scale: float | torch.Tensor | None = None,
    ) -> LayerCache:
        """A zeroed layer of `num_blocks` blocks. `k_scale` and `v_scale` are for "layer" scales."""
        self._require_support(spec)
        self._require_device()
        spec = dataclasses.replace(spec, layout=self._layout(spec))
        shapes = self.get_kv_cache_shape(spec, values.integer("num_blocks", num_blocks))
        if spec.scale_kind == "token":
            if k_scale is not None or v_scale is not None:
                raise HalError("'token' scales are computed by write. Drop k_scale and v_scale, or use scales='layer'.")
            k_scale, v_scale = (memory.zeros(s[:-1], torch.float32, self.device) if s else None for s in shapes)
        else:
            k_scale, v_scale = _number("k_scale", k_scale), _number("v_scale", v_scale)
        key, value = (memory.zeros(shape, spec.storage_dtype, self.device) if shape else None for shape in shapes)
        return self._layer(spec, cast(torch.Tensor, key), value, k_scale, v_scale)

    def wrap(
        self,
        spec: CacheSpec,
        key: torch.Tensor,
        value: torch.Tensor | None = None,
        *,
        k_scale: float | torch.Tensor | None = None,
        v_scale: float | torch.Tensor | None = None,
    ) -> LayerCache:
        """A layer over the engine's own tensors, without a copy. Outer axes may have any strides."""
        self._require_support(spec)
        self._require_device()
        if require_dense("key", key).device != self.device:
            raise HalError(f"key is on device {key.device}, but this backend is on {self.device}. Move it with .to().")
        spec = dataclasses.replace(spec, layout=self._layout_of(spec, key))
        layer = self._layer(spec, key, value, k_scale, v_scale)
        self._accept(layer)
        return layer

    def write(self, layer: LayerCache, key: torch.Tensor, value: torch.Tensor | None, slot_mapping: Indices) -> None:
        """Stores key [tokens, kv_heads, head_dim] and value [tokens, kv_heads, value_dim] (None for MLA).

        slot_mapping: [tokens], or [tokens, kv_heads] with per-head paging. Slot -1 is skipped.
        """
        require_layer(layer, self.device)
        spec, dtypes = layer.spec, self._accept(layer)
        slots = self._slots(layer, slot_mapping)
        tokens = slots.shape[0]
        require_tensor("key", key, (tokens, spec.num_kv_heads, spec.head_dim), dtypes, self.device)
        if layer.value is not None:
            shape = tokens, spec.num_kv_heads, spec.value_dim
            value = _rows(require_tensor("value", value, shape, (key.dtype,), self.device), layer)
        elif value is not None:
            raise HalError("An MLA cache has no value: the latent is the key's leading columns. Pass value=None.")
        if tokens:
            self.store(layer, _rows(key, layer), value, slots)

    def read(
        self, layer: LayerCache, slot_mapping: Indices, *, dtype: str | torch.dtype | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The keys and values in the slots, shaped as `write` takes them. Slot -1 gives zeros.

        `dtype` is by default the cache's own, or float32 if that is quantised.
        """
        require_layer(layer, self.device)
        self._accept(layer)
        spec = layer.spec
        native = torch.float32 if spec.scale_kind else spec.storage_dtype
        wanted = native if dtype is None else storage_dtype(dtype_name(dtype))
        if wanted not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            raise HalError(f"read cannot give dtype {dtype}. Ask for float32, float16, bfloat16 or float64.")
        slots = self._slots(layer, slot_mapping)
        rows = slots.shape[0], spec.num_kv_heads
        key = torch.empty((*rows, spec.head_dim), dtype=native, device=self.device)
        value = None if layer.value is None else key.new_empty((*rows, spec.value_dim))
        if len(key):
            self.load(layer, slots, key, value)
        return key.to(wanted), None if value is None else value.to(wanted)

    def plan(
        self, spec: CacheSpec, attention: AttentionSpec, meta: ForwardMeta, *, capacity: Capacity | None = None
    ) -> Plan:
        """Checks and schedules one step. With a `capacity`, `update` keeps the plan's buffers in place."""
        self._require_support(spec, values.instance("attention", attention, AttentionSpec))
        self._require_device()
        plan = self.plan_class(self, spec, attention, capacity)
        plan.update(meta)
        return cast(Plan, plan)

    def check_errors(self) -> None:
        """Waits for the device, and raises if a kernel met a bad index since the last check.

        It has nothing to do in a backend that checks every index before its kernels run.
        """

    # What a vendor overrides.

    def unavailable(self) -> str | None:
        """Why it cannot run on this machine and how to mend that, or None if it can."""
        if self.device.type == "meta":
            return "The meta device holds no data. Use a real device."
        try:
            if torch.empty(0, device=self.device).device == self.device:
                return None
        except (RuntimeError, AssertionError, ImportError):
            pass
        return f"This torch cannot use device {self.device}. Check the device's name, its driver and torch's build."

    def describe(self) -> dict[str, str]:
        """Facts for `hal backends` and conformance reports: the device, driver, libraries and kernels in use."""
        return {"torch": torch.__version__}

    @classmethod
    def emulator(cls, arch: str | None = None) -> "Backend":
        """This backend with its own kernels running on CPU tensors, for `hal-conformance --emulate`."""
        raise UnsupportedError(f"{cls.name} has no emulator. Run it on its device.")

    def check_slots(self, layer: LayerCache, slots: torch.Tensor) -> torch.Tensor:
        """Refuses slots outside the layer, and returns them on the device. Override it if kernels check."""
        if slots.numel():
            least, most = map(int, torch.aminmax(slots))
            count = layer.num_blocks * layer.spec.block_size
            if least < -1 or most >= count:
                raise HalError(
                    f"slot_mapping holds slot {least if least < -1 else most}, but the layer has {count} slots. "
                    f"Slots must be from 0 to {count - 1}, or -1 for padding."
                )
        return slots.to(self.device)

    def store(self, layer: LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor) -> None:
        """`write`, after its checks. There is a token; last axes have stride 1; slots are int32 or int64."""
        raise UnsupportedError(f"{self.name} cannot write. Override Backend.store.")

    def load(self, layer: LayerCache, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None) -> None:
        """`read`, after its checks: fills contiguous `key` and `value`, float32 if the cache is quantised."""
        raise UnsupportedError(f"{self.name} cannot read. Override Backend.load.")

    # The checks.

    def _require_support(self, spec: CacheSpec, attention: AttentionSpec | None = None) -> None:
        if reasons := (self.unsupported(spec) if attention is None else self.unsupported(spec, attention)):
            raise UnsupportedError(" ".join(reasons))

    def _require_device(self) -> None:
        if not self._available:
            if reason := self.unavailable():
                raise UnavailableError(f"Backend {self.name} is unavailable. {reason}")
            self._available = True

    def _accept(self, layer: LayerCache) -> "Collection[torch.dtype]":
        """Refuses a layer, perhaps another backend's, that this one cannot serve. Returns its input dtypes."""
        spec = layer.spec
        kind = spec._geometry, spec.layout
        dtypes = self._input_dtypes.get(kind)
        if dtypes is None:
            self._require_support(spec)
            self._require_device()
            names = declared.input_dtypes(self.capabilities, spec)
            dtypes = self._input_dtypes[kind] = tuple(map(storage_dtype, names))
        if not self.capabilities.strided and not all(t.is_contiguous() for t in layer.block_tensors().values()):
            raise UnsupportedError(declared.missing_feature(self.name, self.capabilities, "strided"))
        return dtypes

    def _layout(self, spec: CacheSpec) -> str:
        layouts = self.capabilities.layouts
        if spec.layout is None:  # `unsupported` may narrow what is declared
            layouts = tuple(x for x in layouts if not self.unsupported(dataclasses.replace(spec, layout=x))) or layouts
        preferred = spec.layout or get_kv_cache_layout() or layouts[0]
        if preferred in layouts or spec.per_head:
            return preferred
        if (self.name, preferred) not in _yielded:
            _yielded.add((self.name, preferred))
            message = f"{self.name} has only the {layouts[0]} layout, so the preference for {preferred} is set aside."
            warnings.warn(message, stacklevel=3)
        return layouts[0]

    def _layout_of(self, spec: CacheSpec, key: torch.Tensor) -> str:
        if spec.layout is None and not spec.per_head:
            if spec.num_kv_heads == spec.block_size > 1:
                raise HalError(
                    f"num_kv_heads and block_size are both {spec.block_size}, so the shape cannot tell the layout. "
                    "Name it: CacheSpec(layout='NHD') or 'HND'."
                )
            fitting = [name for name in ("NHD", "HND") if key.shape[1:3] == cache_shapes(spec, name, 1)[0][1:3]]
            if len(fitting) == 1:
                return fitting[0]
        return self._layout(spec)

    def _layer(
        self, spec: CacheSpec, key: torch.Tensor, value: torch.Tensor | None, *scales: float | torch.Tensor | None
    ) -> LayerCache:
        held = list(scales)
        if spec.scale_kind == "layer":
            for index, name in enumerate(("k_scale",) if value is None else ("k_scale", "v_scale")):
                scale = held[index]
                number = 1.0 if scale is None else _number(name, scale)
                if not isinstance(scale, torch.Tensor):
                    held[index] = torch.tensor(number, dtype=torch.float32, device=self.device)
        return LayerCache(spec, key, value, *cast("list[torch.Tensor | None]", held))

    def _slots(self, layer: LayerCache, slot_mapping: Indices) -> torch.Tensor:
        slots, spec = index_tensor("slot_mapping", slot_mapping), layer.spec
        if spec.per_head:
            if slots.shape == (0,):
                slots = slots.reshape(0, spec.num_kv_heads)
            if slots.ndim != 2 or slots.shape[1] != spec.num_kv_heads:
                wanted = f"[tokens, {spec.num_kv_heads}]"
                raise HalError(f"slot_mapping has shape {tuple(slots.shape)}, but a per_head cache needs {wanted}.")
        elif slots.ndim != 1:
            raise HalError(f"slot_mapping has shape {tuple(slots.shape)}, but must be [tokens] unless per_head is set.")
        return self.check_slots(layer, slots)


def _current_index(device_type: str) -> int:
    module = getattr(torch, device_type, None)
    if module is not None and hasattr(module, "is_initialized") and module.is_initialized():
        return int(module.current_device())
    return 0


def _number(name: str, scale: float | torch.Tensor | None) -> float | None:
    if isinstance(scale, torch.Tensor):
        if scale.numel() != 1 or scale.is_meta:
            raise HalError(f"{name} has shape {tuple(scale.shape)}, but a 'layer' scale is one number.")
        scale = scale.item()
    return None if scale is None else values.positive(name, scale)


def _rows(rows: torch.Tensor, layer: LayerCache) -> torch.Tensor:
    """Rows that a kernel can read while it writes the layer."""
    if rows.stride(2) != 1 or layer._holds(rows):
        return rows.detach().clone(memory_format=torch.contiguous_format)
    return rows
