"""The half of a backend that makes, writes and reads layers. `Backend` adds attention."""

import dataclasses
import warnings
from collections.abc import Collection, Sequence
from typing import ClassVar, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling

from hal._backend import capabilities as declared
from hal._backend import traced
from hal._backend.capabilities import Capabilities
from hal._backend.operands import (
    Scale,
    WriteForms,
    checked_rows,
    checked_slots,
    in_blocks,
    settled_scales,
    stored_tensors,
)
from hal._core import memory, values
from hal._core.errors import HalError, UnavailableError, UnsupportedError, summarise
from hal._core.fields import attention_fields
from hal._core.formats import dtype_name, storage_dtype
from hal._core.layer import LayerCache, Shape, cache_shapes, field_shapes, read_dtype, require_layer
from hal._core.specs import CacheSpec, get_kv_cache_layout
from hal._core.tensors import Indices, index_tensor, require_dense, require_made
from hal._core.tracing import HasHandle, untraced

Key: TypeAlias = torch.Tensor | Sequence[torch.Tensor]
"""Keys, or for MLA also their latent and rotary parts."""

_MOST_FORMS = 256
_warned_layouts: set[tuple[str, str]] = set()


class Storage(HasHandle):
    """Checks the arguments of calls on layers, and leaves the copying of rows to `store` and `load`."""

    name: ClassVar[str]
    """The name by which `get_backend` and `HAL_BACKEND` know it."""
    capabilities: Capabilities = Capabilities()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._available = False
        self._input_dtypes: dict[str, Collection[torch.dtype]] = {}
        self._last_writes: dict[str, WriteForms] = {}
        self.take_handle()

    # What an engine calls.

    def unsupported(self, spec: CacheSpec) -> list[str]:
        """Lists every reason why this backend cannot keep such a layer."""
        return list(declared.cache_reasons(self.name, self.capabilities, values.instance("spec", spec, CacheSpec)))

    def resolve(self, spec: CacheSpec) -> CacheSpec:
        """Returns the spec with the layout that `allocate` would give it.

        Raises:
            UnsupportedError: If the backend cannot serve the spec.
            UnavailableError: If it cannot run on this machine.
        """
        self._require_usable(spec)
        return spec if spec.layout else dataclasses.replace(spec, layout=self._layout(spec))

    def get_kv_cache_shape(self, spec: CacheSpec, num_blocks: int) -> tuple[Shape, Shape]:
        """Returns the shapes of the key and value tensors of a layer of `num_blocks` blocks. It needs no device.

        The value's shape is `()` for MLA. The last axis of a uint8 tensor, as for int4, counts a row's bytes.

        Raises:
            UnsupportedError: If the backend cannot serve the spec.
        """
        self._require_support(spec)
        return cache_shapes(spec, self._layout(spec), values.integer("num_blocks", num_blocks, most=2**63 - 1))

    @untraced("a layer")
    def allocate(self, spec: CacheSpec, num_blocks: int, *, k_scale: Scale = None, v_scale: Scale = None) -> LayerCache:
        """Allocates one layer's cache, filled with zeros.

        Args:
            spec: What the layer holds.
            num_blocks: How many blocks it has.
            k_scale: The keys' `"layer"` scale, or their `"head"` scales as `[kv_heads]` numbers. It is copied, and the
                default is 1.
            v_scale: The same for the values.

        Raises:
            UnsupportedError: If the backend cannot serve the spec.
            UnavailableError: If it cannot run on this machine.
            HalError: If memory runs out, or if a scale is not positive or is one that the spec does not take.
        """
        spec = self.resolve(spec)
        shapes = self._block_shapes(spec, values.integer("num_blocks", num_blocks))
        if spec.scale_kind == "token" and (k_scale is not None or v_scale is not None):
            raise HalError("'token' scales are computed by write. Drop k_scale and v_scale, or use scales='layer'.")
        tensors = settled_scales(spec, self.device, live=False, k_scale=k_scale, v_scale=v_scale)
        tensors |= {
            each.name: memory.zeros(shapes[each.name], each.dtype, self.device) for each in attention_fields(spec)
        }
        layer = LayerCache(spec, **tensors, own_layout=self._own_layout, read_only=False)
        self.admit(layer)
        return layer

    @untraced("a layer")
    def wrap(
        self,
        spec: CacheSpec,
        key: torch.Tensor,
        value: torch.Tensor | None = None,
        *,
        k_scale: Scale = None,
        v_scale: Scale = None,
    ) -> LayerCache:
        """Makes a layer over the engine's own tensors, without copying them.

        Their last axis must be contiguous. The other axes may have any strides if the backend declares `strided`. An
        fp8 cache may be held as uint8, and one in fp8_ds_mla as float8_e4m3fn. The checks take time, so keep the
        layer, or a `LayerForm` if you must not keep its tensors alive.

        Args:
            spec: What the layer holds. If it names no layout, the key's shape decides.
            key: The keys, in the shape that `get_kv_cache_shape` gives. If `value` is left out and both have one
                dtype, each of its rows may instead hold a key followed by a value. It may also be a flat pool,
                `[slots, kv_heads, head_dim]`. A cache with one KV head, as MLA's is, needs no axis for it.
            value: The values, or None for MLA.
            k_scale: The keys' scales. `"token"` scales are a float32 tensor shaped like `key` without its last axis.
                Others are as for `allocate`, except that a tensor is kept, so that its numbers can be changed later.
            v_scale: The same for the values.

        Raises:
            UnsupportedError: If the backend cannot serve the spec or the strides.
            HalError: If a tensor has a wrong shape, dtype or device, or if two overlap.
        """
        self._require_usable(spec)
        if (key := require_dense("key", key)).device != self.device:
            raise HalError(f"key is on device {key.device}, but this backend is on {self.device}. Move it with .to().")
        tensors = stored_tensors(spec, key, value, may_be_packed=self._own_layout is None)
        scales = settled_scales(spec, self.device, live=True, k_scale=k_scale, v_scale=v_scale)
        if self._own_layout:
            spec, tensors = self._settle_own(spec, tensors), tensors | scales
        elif key.ndim < 4 - spec.per_head:
            spec = dataclasses.replace(spec, layout=spec.layout or self._token_major(spec))
            tensors = in_blocks(spec, tensors | scales)
        else:
            spec, tensors = self._settle_standard(spec, key), tensors | scales
        layer = LayerCache(spec, **tensors, own_layout=self._own_layout, read_only=False)
        self.check_layer(layer)
        self.admit(layer)
        return layer

    def write(
        self,
        layer: LayerCache,
        key: Key,
        value: torch.Tensor | None,
        slot_mapping: Indices,
        *,
        tokens: int | None = None,
    ) -> None:
        """Stores keys and values in a layer's slots. It rotates and quantises them as the layer's spec says.

        Args:
            layer: The layer to write to.
            key: `[tokens, kv_heads, head_dim]`, in the cache's dtype if `spec.verbatim`, and otherwise in any of the
                backend's `query_dtypes`. For MLA it may also be a pair of the latent and the rotary part, which need
                no head axis. Rows in an fp8 cache's own dtype have been divided by its scales already, and are stored
                as they are.
            value: `[tokens, kv_heads, value_dim]` in the key's dtype, or None for MLA.
            slot_mapping: Each token's slot, `block * block_size + offset`, as `[tokens]`, or `[tokens, kv_heads]` with
                per-head paging. A token whose slot is -1 is skipped.
            tokens: If this is given, only the first `tokens` rows and slots count, and the rest are padding.

        Raises:
            HalError: If a tensor has a wrong shape, dtype or device, or if a slot is outside the layer. A GPU backend
                may report a bad slot later, in `check_errors`.
        """
        if is_dynamo_compiling():
            return traced.write(self, layer, key, value, slot_mapping, tokens)
        try:
            spans = require_layer(layer, self.device)
            if not isinstance(slot_mapping, torch.Tensor):
                slot_mapping = index_tensor("slot_mapping", slot_mapping)
            last = self._last_writes.get(layer.form)
            if last is not None and tokens is None and last.fit(key, value, slot_mapping, spans):
                return self.store(layer, key, value, self.check_slots(layer, slot_mapping))  # type: ignore[arg-type]
            dtypes, given_slots = self.check_layer(layer), checked_slots(layer.spec, slot_mapping, tokens)
            slots = self.check_slots(layer, given_slots)
            rows = checked_rows(layer, key, value, slots.shape[0], tokens is not None, dtypes, spans)
            if slots.shape[0]:
                if tokens is None and rows[0] is key and rows[1] is value and given_slots is slot_mapping:
                    self._last_writes[layer.form] = WriteForms(*rows, given_slots)
                self.store(layer, *rows, slots)
        except memory.OUT_OF_MEMORY_TYPES as error:
            memory.raise_if_out_of_memory(error, "a write")
            raise

    def read(
        self, layer: LayerCache, slot_mapping: Indices, *, dtype: str | torch.dtype | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Copies the keys and values in some slots out of a layer, as ordinary floats that are not rotated.

        Args:
            layer: The layer to read from.
            slot_mapping: The slots, as `write` takes them. They may repeat, and slot -1 gives zeros.
            dtype: The results' float dtype. The default is the cache's own, or float32 if the cache is quantised or
                has a `value_dtype`.

        Returns:
            The keys `[tokens, kv_heads, head_dim]` and the values `[tokens, kv_heads, value_dim]`, or None for MLA's.

        Raises:
            HalError: If a slot is outside the layer, or if `dtype` is no float dtype.
        """
        if is_dynamo_compiling():
            return traced.read(self, layer, slot_mapping, dtype)
        require_layer(layer, self.device)
        self.check_layer(layer)
        spec = layer.spec
        native = spec.storage_dtype if spec.verbatim else torch.float32
        wanted = read_dtype(layer) if dtype is None else storage_dtype(dtype_name(dtype))
        if wanted not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            raise HalError(f"read cannot give dtype {dtype}. Ask for float32, float16, bfloat16 or float64.")
        with memory.allocating("a read"):
            slots = self.check_slots(layer, checked_slots(spec, slot_mapping, None))
            entries = slots.shape[0], spec.num_kv_heads
            key = require_made(torch.empty(*entries, spec.head_dim, dtype=native, device=self.device))
            value = None if layer.value is None else key.new_empty(*entries, spec.value_dim)
            if slots.shape[0]:
                self.load(layer, slots, key, value)
            return key.to(wanted), None if value is None else value.to(wanted)

    def check_layer(self, layer: LayerCache) -> Collection[torch.dtype]:
        """Checks that this backend can serve a layer, which another backend may have made.

        Returns:
            The dtypes that queries, keys and values may have with this layer.

        Raises:
            UnsupportedError: If the backend cannot serve the layer's spec, layout or strides.
        """
        dtypes = self._input_dtypes.get(layer.form)
        if dtypes is None:
            self._require_usable(layer.spec)
            if layer.own_layout != self._own_layout:
                held = f"{layer.own_layout}'s own" if layer.own_layout else "the standard"
                raise UnsupportedError(
                    f"The layer's blocks are in {held} layout, which {self.name} does not use. "
                    "Read them with the backend that made the layer, and write them with this one."
                )
            if not self.capabilities.strided and not all(t.is_contiguous() for t in layer.block_tensors().values()):
                raise UnsupportedError(declared.missing_feature(self.name, self.capabilities, "strided"))
            if len(self._input_dtypes) >= _MOST_FORMS:  # a contiguous cache has a new form at every length
                self._input_dtypes.clear()
                self._last_writes.clear()
            names = declared.input_dtypes(self.capabilities, layer.spec)
            dtypes = self._input_dtypes[layer.form] = tuple(map(storage_dtype, names))
        return dtypes

    # What a vendor overrides.

    def unavailable(self) -> str | None:
        """Returns why the backend cannot run on this machine and how to mend that, or None if it can run."""
        if self.device.type == "meta":
            return "The meta device holds no data. Use a real device."
        try:
            found = torch.empty(0, device=self.device).device
            if found == self.device:
                return None
            cause = f"its tensors land on {found}"
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = summarise(error)
        return f"This torch cannot use device {self.device} ({cause}). Check its name, its driver and torch's build."

    def admit(self, layer: LayerCache) -> None:
        """The hook that is shown each layer that `allocate` or `wrap` has made. It may refuse it with a `HalError`."""

    def check_slots(self, layer: LayerCache, slots: torch.Tensor) -> torch.Tensor:
        """Checks that slots lie within a layer, and returns them on the device. Override it if your kernels check.

        Raises:
            HalError: If a slot is below -1 or past the layer's last.
        """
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
        """The hook that does the work of `write`, after its checks. Every backend overrides it.

        There is at least one token, and the rows' last axis is contiguous.

        Args:
            layer: The layer to write to.
            key: `[tokens, kv_heads, head_dim]`.
            value: `[tokens, kv_heads, value_dim]`, or None for MLA.
            slots: int32 or int64 `[tokens]`, or `[tokens, kv_heads]` with per-head paging. Slot -1 must be skipped.
        """
        raise UnsupportedError(f"{self.name} cannot write. Override Backend.store.")

    def load(self, layer: LayerCache, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None) -> None:
        """The hook that does the work of `read`, after its checks. Every backend overrides it.

        Args:
            layer: The layer to read from.
            slots: The slots, as for `store`. Slot -1 must give zeros.
            key: The contiguous tensor to fill, `[tokens, kv_heads, head_dim]`. It has the cache's dtype if
                `spec.verbatim`, and is otherwise float32.
            value: The same for the values, or None for MLA.
        """
        raise UnsupportedError(f"{self.name} cannot read. Override Backend.load.")

    # The checks.

    @property
    def _own_layout(self) -> str | None:
        return self.name if self.capabilities.own_layout else None

    def _require_support(self, spec: CacheSpec) -> None:
        if reasons := self.unsupported(spec):
            raise UnsupportedError(" ".join(reasons))

    def _require_usable(self, spec: CacheSpec) -> None:
        self._require_support(spec)
        self._require_device()

    def _require_device(self) -> None:
        if not self._available:
            if reason := self.unavailable():
                raise UnavailableError(f"Backend {self.name} is unavailable. {reason}")
            self._available = True

    def _layout(self, spec: CacheSpec) -> str:
        layouts = self.capabilities.layouts
        if spec.layout is None:  # `unsupported` may narrow what is declared
            layouts = tuple(x for x in layouts if not self.unsupported(dataclasses.replace(spec, layout=x))) or layouts
        preferred = spec.layout or get_kv_cache_layout() or layouts[0]
        if preferred in layouts or spec.per_head:
            return preferred
        if (self.name, preferred) not in _warned_layouts:
            _warned_layouts.add((self.name, preferred))
            message = f"{self.name} has only the {layouts[0]} layout, so the preference for {preferred} is set aside."
            warnings.warn(message, stacklevel=5)
        return layouts[0]

    def _token_major(self, spec: CacheSpec) -> str:
        """NHD, which is how a flat pool lies. A backend that lacks it gets a transposed view."""
        return "HND" if self.unsupported(dataclasses.replace(spec, layout="NHD")) else "NHD"

    def _block_shapes(self, spec: CacheSpec, num_blocks: int) -> dict[str, Shape]:
        """By name, each block tensor's shape. The key's and the value's may be the backend's own."""
        shapes = field_shapes(spec, spec.layout, num_blocks)
        for name, shape in zip(("key", "value"), self.get_kv_cache_shape(spec, num_blocks), strict=True):
            if name in shapes:
                if tuple(shape[:1]) != (num_blocks,):
                    raise HalError(f"{self.name} shapes {num_blocks} blocks as {shape}, but axis 0 must be the block.")
                shapes[name] = tuple(shape)
        return shapes

    def _settle_standard(self, spec: CacheSpec, key: torch.Tensor) -> CacheSpec:
        """The spec with the layout that the key's shape shows."""
        if spec.layout is not None:
            return spec
        fitting = [name for name in ("NHD", "HND") if key.shape[1:3] == cache_shapes(spec, name, 1)[0][1:3]]
        if spec.num_kv_heads == spec.block_size > 1 and not spec.per_head:
            raise HalError(
                f"num_kv_heads and block_size are both {spec.block_size}, so the shape cannot tell the layout. "
                "Name it: CacheSpec(layout='NHD') or 'HND'."
            )
        return dataclasses.replace(spec, layout=fitting[0] if len(fitting) == 1 else self._layout(spec))

    def _settle_own(self, spec: CacheSpec, tensors: dict[str, torch.Tensor]) -> CacheSpec:
        """The spec with its layout, once the tensors are known to have this backend's shapes."""
        spec = self.resolve(spec)
        shapes = self._block_shapes(spec, max((*tensors["key"].shape[:1], 1)))
        for name, tensor in tensors.items():
            if tensor.shape != shapes.get(name, tensor.shape):
                raise HalError(f"{name} has shape {tuple(tensor.shape)}, but must have shape {shapes[name]}.")
        return spec
