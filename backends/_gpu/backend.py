"""The base of the backends that run the Triton kernels. A vendor adds its detection and its chips."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch

import hal
from hal_backends._arithmetic import cdiv
from hal_backends._gpu.formats import Casts
from hal_backends._gpu.layouts import SCANNED_SLOTS, Flag
from hal_backends._gpu.operands import by_token, format_of, triton_operands
from hal_backends._gpu.plan import GpuPlan
from hal_backends._gpu.proof import Proofs, cache_of, on_trial, usual_dtype
from hal_backends._gpu.runtime import Runtime, triton_kernels
from hal_backends._gpu.selection import SelectingPlan
from hal_backends._gpu.tiled import TritonKernel, turn
from hal_backends._gpu.tiles import Chip, Tile
from hal_backends._gpu.vendors import release

EMULATION_FIX = "Run `pip install 'triton>=3.6'`."

_FLAGGED = {
    Flag.SLOT: "slot_mapping held a slot outside the layer, which was skipped. Use slots of the layer, or -1.",
    Flag.BLOCK: (
        "block_tables held a block id outside the layer at an entry that attention must read, so those outputs "
        "are wrong. Give that entry a block of the cache, or correct kv_lens."
    ),
    Flag.REPLAY: (
        "A graph was replayed for a step with more tokens, sequences or keys than its q or scores were captured "
        "with, so those outputs are wrong. Capture it with the largest step."
    ),
    Flag.INDEX: (
        "indices held a position twice, or one outside its sequence, so those outputs are wrong. "
        "Give each query distinct positions below its sequence's length, and -1 for none."
    ),
    Flag.LENGTH: (
        "kv_lens on the device held a length below 0 or above max_kv_len, so those outputs are wrong. "
        "Correct kv_lens, or raise max_kv_len."
    ),
}
_UNCHECKED_STEPS = 8


class TritonBackend(hal.Backend):
    """The base of the backends that run the Triton kernels."""

    priority = 80
    proves_kernels = True
    plan_class = SelectingPlan
    kernels: Sequence[hal.Kernel[GpuPlan, Any]] = (TritonKernel(),)
    capabilities = hal.Capabilities(
        dtypes=hal.Format.names(),
        value_dtype=True,
        rotate=True,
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
        chunk=True,
        key_ranges=True,
        mask=True,
        top_k=True,
        head_indices=True,
        select=True,
        head_scales=True,
        device_lengths=True,
    )
    chips: ClassVar[Mapping[str, Chip]]
    default_arch: ClassVar[str]
    triton_fix: ClassVar[str]

    def __init_subclass__(cls) -> None:
        """A subclass's own `store` or `load` is proved too, although it may never call ours."""
        super().__init_subclass__()
        for name, require in (("store", cls._require_store), ("load", cls._require_load)):
            if name in vars(cls):
                setattr(cls, name, _after(require, getattr(cls, name)))

    def __init__(self, device: str | torch.device | None = None, arch: str | None = None) -> None:
        super().__init__(device, arch)
        self._found = None if self.emulated or self.missing_device() else self.device_arch()
        self.arch: str = arch or self._found or self.default_arch
        self.chip = self.chip_of(self.arch) or self.chips[self.default_arch]
        """The settings of the chip in use."""
        self.runtime = Runtime(self.device)
        """What launches kernels and uploads tables."""
        self.proofs = Proofs.of(self)
        """The verdicts on its kernels, which it shares with every backend of its class on its device."""
        self._flags: torch.Tensor | None = None
        self._host_flags: torch.Tensor | None = None
        self._unchecked_steps = 0
        self._too_large: set[tuple[object, ...]] = set()

    # What a vendor supplies.

    def missing_device(self) -> str | None:
        """Returns why `device` is not one of this vendor's GPUs and how to mend that, or None if it is one."""
        raise NotImplementedError

    def device_arch(self) -> str:
        """Returns the name of the device's chip, such as "sm_90" or "gfx942"."""
        raise NotImplementedError

    def chip_of(self, arch: str) -> Chip | None:
        """Returns the settings for the chip that `arch` names, or None if the kernels cannot run on it."""
        return self.chips.get(arch)

    # Availability.

    def unavailable(self) -> str | None:
        if self.emulated:
            return missing_triton(EMULATION_FIX)
        if reason := self.missing_device():
            return reason
        if self._found != self.arch:
            return f"{self.device} is a {self._found}, not a {self.arch}. Drop arch=, or pass require_device=False."
        if self.chip_of(self.arch) is None:
            return f"{self.device} is a {self.arch}, and the kernels need one of: {', '.join(self.archs)}."
        return missing_triton(self.triton_fix)

    def describe(self) -> dict[str, str]:
        import triton

        device = "emulated" if self.emulated else getattr(torch, self.device.type).get_device_name(self.device)
        facts = {"kernels": "Triton", "device": device, "arch": self.arch, "triton": triton.__version__}
        return facts | super().describe()

    @classmethod
    def emulator(cls, arch: str | None = None) -> Self:
        if reason := missing_triton(EMULATION_FIX):
            raise hal.UnavailableError(f"{cls.name} cannot be emulated. {reason}")
        from hal_backends._gpu.interpreter import Interpreter

        on_the_cpu = {"device_type": "cpu", "emulated": True}
        backend: Self = type(cls.__name__, (cls,), on_the_cpu)(arch=arch)
        backend.runtime = Interpreter(backend.device)
        return backend

    # Indices on the device.

    @property
    def flags(self) -> torch.Tensor:
        """The error flags, as an int32 tensor on the device. Kernels set them, and `check_errors` clears them."""
        if self._flags is None:
            # A captured fill would clear them at every replay.
            self.runtime.refuse_capture("A backend's first call", "Run the step once before capturing it.")
            with torch.inference_mode(False):
                self._flags = torch.zeros(len(Flag), dtype=torch.int32, device=self.device)
        return self._flags

    def check_errors(self) -> None:
        if self._flags is None:
            return
        if self.runtime.capturing():
            raise hal.HalError("check_errors waits for the device, which a graph cannot do. Call it after a replay.")
        self.runtime.synchronize()  # every stream's kernels, and any copy of `watch_flags`
        self._host_flags, self._unchecked_steps = None, 0
        if raised := [_FLAGGED[flag] for flag, value in zip(Flag, self._flags.tolist(), strict=True) if value]:
            self._flags.zero_()
            self.runtime.synchronize()
            raise hal.HalError(" ".join(raised))

    def watch_flags(self) -> None:
        """Called for each step, so that a program which never calls `check_errors` still gets the error, later.

        Every few steps it queues a copy of the flags to the host. It waits only once a copy has shown an error.
        """
        seen = self._host_flags
        if seen is not None and seen.numpy().any():
            self.check_errors()
        self._unchecked_steps += 1
        if self._unchecked_steps % _UNCHECKED_STEPS == 0 and self._flags is not None:
            with torch.inference_mode(False):
                if seen is None:
                    seen = self._host_flags = self.runtime.staging(len(Flag), torch.int32).zero_()
                seen.copy_(self._flags, non_blocking=True)

    def check_slots(self, layer: hal.LayerCache, slots: torch.Tensor) -> torch.Tensor:
        if slots.device == self.device:
            return slots
        self.runtime.refuse_capture("A slot_mapping that is not on the device", "Pass a tensor on the device.")
        staged = self.runtime.staging(slots.numel(), slots.dtype).view(slots.shape).copy_(slots)
        count = layer.num_blocks * layer.spec.block_size
        if len(wild := staged[(staged < -1) | (staged >= count)]):
            raise hal.HalError(
                f"slot_mapping holds slot {int(wild[0])}. Use slots 0 to {count - 1}, or -1 for padding."
            )
        return staged.to(self.device, non_blocking=True)

    # Proofs.

    def writers(self) -> tuple[str, ...]:
        """Returns the names of the kernels that can write, in the order in which `write_rows` tries them."""
        return (TritonKernel.name,)

    def isolate(self) -> None:
        """Makes this copy of a backend one on which a kernel can run its samples."""
        self.proves_kernels, self._flags, self._host_flags = False, None, None

    def admit(self, layer: hal.LayerCache) -> None:
        if not self.runtime.capturing():
            self._require_writer(self.writers(), layer, usual_dtype(layer.spec), torch.int64)

    def write_fault(self, name: str, layer: hal.LayerCache, dtype: torch.dtype, index: torch.dtype) -> str | None:
        """Returns why the kernel `name` may not write rows of `dtype` to slots of dtype `index`, or None if it may."""
        if tried := on_trial.get():
            return None if tried == name else f"{tried} is on trial."
        return self.proofs.write(self, name, cache_of(layer), dtype, index) if self.proves_kernels else None

    def _require_writer(
        self, names: Sequence[str], layer: hal.LayerCache, dtype: torch.dtype, index: torch.dtype
    ) -> None:
        if self._proving and all(self.write_fault(name, layer, dtype, index) for name in names):
            raise self._no_kernel("write", {name: self.write_fault(name, layer, dtype, index) for name in names})

    def _require_store(
        self, layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor
    ) -> None:
        self._require_writer(self.writers(), layer, key.dtype, slots.dtype)

    def _require_load(
        self, layer: hal.LayerCache, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None
    ) -> None:
        if self._proving and (fault := self.proofs.read(self, TritonKernel.name, cache_of(layer), slots.dtype)):
            raise self._no_kernel("read", {TritonKernel.name: fault})

    def require_select(self, plan: hal.BasePlan, call: hal.SelectCall) -> None:
        """Raises `UnsupportedError` if the kernels have chosen wrong keys in a sample of this kind of call."""
        if self._proving and (fault := self.proofs.select(self, TritonKernel.name, plan, call)):
            raise self._no_kernel("select from", {TritonKernel.name: fault})

    @property
    def _proving(self) -> bool:
        return self.proves_kernels and not on_trial.get()

    def _no_kernel(self, job: str, faults: Mapping[str, str | None]) -> hal.UnsupportedError:
        reasons = " ".join(f"{name}: {fault}" for name, fault in faults.items())
        return hal.UnsupportedError(f"No kernel of {self.name} can {job} this layer. {reasons}")

    # Kernels.

    def store(self, layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor) -> None:
        slots, count = slots.contiguous().flatten(), slots.numel()
        if count > SCANNED_SLOTS:
            self.write_rows(layer, key, value, _last_writes(slots), 0)
        else:
            self.write_rows(layer, key, value, slots, count)

    def write_rows(
        self, layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor, scanned: int
    ) -> None:
        """Launches the kernel that does the work of `store`.

        Args:
            layer: The layer to write to.
            key: `[tokens, kv_heads, head_dim]`.
            value: `[tokens, kv_heads, value_dim]`, or None for MLA.
            slots: The slots as one flat tensor on the device.
            scanned: How many leading slots the kernel must search for repeats. The others must be distinct.
        """
        self._require_writer((TritonKernel.name,), layer, key.dtype, slots.dtype)
        size, rows = layer.spec.block_size, self.runtime.copied_rows
        tensors = by_token(key), None if value is None else by_token(value), *triton_operands(layer, self.chip.fp8)
        bounds = slots, slots.numel(), scanned, layer.num_blocks * size, size, self.flags
        grid = (cdiv(key.shape[0] * key.shape[1], rows),)
        self.runtime.launch(triton_kernels().write, grid, (*tensors, *bounds, rows, format_of(layer)), {})

    def load(self, layer: hal.LayerCache, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor | None) -> None:
        self._require_load(layer, slots, key, value)
        cache, size, rows = format_of(layer), layer.spec.block_size, self.runtime.copied_rows
        stored, casts = [key, value], Casts(str(key.dtype).removeprefix("torch."), self.chip.fp8)
        if layer.spec.rotate:
            casts = Casts("float32", self.chip.fp8)
            stored = [each if each is None else each.new_empty(each.shape, dtype=torch.float32) for each in stored]
        bounds = slots.contiguous(), slots.numel(), layer.num_blocks * size, size, self.flags
        args = *stored, *triton_operands(layer, self.chip.fp8), *bounds, rows, casts, cache
        self.runtime.launch(triton_kernels().read, (cdiv(key.shape[0] * key.shape[1], rows),), args, {})
        for source, target, side in zip(stored, (key, value), (cache.keys, cache.values), strict=True):
            if side.turned and source is not None and target is not None:
                turn(self.runtime, source, target, side, back=True)

    def launch_tiled(
        self, kernel: Any, grid: Callable[[Tile], tuple[int, ...]], args: tuple[object, ...], tile: Tile
    ) -> None:
        """Launches a Triton kernel, and falls back to a smaller tile if the compiler finds that `tile` does not fit.

        Args:
            kernel: The Triton function.
            grid: A function that gives the launch's grid for a tile.
            args: The kernel's arguments, except for the tile.
            tile: The tile sizes to try first.
        """
        from triton.runtime.errors import OutOfResources

        variant = kernel, tile, *args[-2:]
        if variant not in self._too_large:
            try:
                return self._launch_tile(kernel, grid(tile), args, tile)
            except OutOfResources:
                self._too_large.add(variant)
        return self._launch_tile(kernel, grid(tile.frugal()), args, tile.frugal())

    def _launch_tile(self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], tile: Tile) -> None:
        options = {"num_warps": tile.warps, "num_stages": tile.stages, **self.chip.options}
        self.runtime.launch(kernel, grid, (*args, tile), options)


def _after(check: Callable[..., None], hook: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(hook)
    def checked(*args: Any, **options: Any) -> None:
        check(*args, **options)
        hook(*args, **options)

    return checked


def _last_writes(slots: torch.Tensor) -> torch.Tensor:
    """Turns all but the last of equal slots into padding, without waiting for the device."""
    ordered, order = slots.sort(stable=True)
    kept = torch.cat([ordered[:-1].masked_fill(ordered[:-1] == ordered[1:], -1), ordered[-1:]])
    return torch.empty_like(slots).scatter_(0, order, kept)


def missing_triton(fix: str) -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"It needs Triton 3.6 or newer ({error}). {fix}"
    return f"It needs Triton 3.6 or newer, not {triton.__version__}. {fix}" if release(triton) < (3, 6) else None
