"""The class that every backend derives from. It checks all arguments, and leaves the computing to hooks."""

from typing import ClassVar, cast

import torch

from hal._backend import capabilities as declared
from hal._backend import operators  # noqa: F401 (it registers what a compiled call needs)
from hal._backend.capabilities import Capabilities
from hal._backend.kernel import Kernels, eligible, no_kernel
from hal._backend.plan import BasePlan, Plan
from hal._backend.storage import Storage
from hal._backend.uncached import UncachedPlan
from hal._core import values
from hal._core.errors import HalError, UnavailableError, UnsupportedError
from hal._core.meta import Capacity, ForwardMeta
from hal._core.specs import AttentionSpec, CacheSpec
from hal._core.tracing import untraced


def parse_device(device: object) -> torch.device:
    try:
        if isinstance(device, str | torch.device):
            parsed = torch.device(device)
            # A CPU tensor's device never has an index, and devices are compared for equality.
            return torch.device("cpu") if parsed.type == "cpu" and not parsed.index else parsed
    except RuntimeError:
        pass
    raise HalError(f"{values.show(device)} is no torch device. Write it as 'cpu', 'cuda:1' or 'xpu:0'.")


class Backend(Storage):
    """Keeps a paged KV cache on one device, and computes attention over it. Engines get one from `hal.get_backend`.

    To write a backend, set `name` and `capabilities`, override `store` and `load`, and supply `kernels` or a
    `plan_class`. The constructor must work without the device, because `unavailable` is what reports its absence.

    Args:
        device: The device to run on. The default is the current device of `device_type`.
        arch: One of `archs`, for a backend that is to answer for a chip that is not present.

    Attributes:
        device: The device that its layers are on.
        arch: The chip that it answers for, or None.

    Raises:
        UnavailableError: If `device` is not of the backend's `device_type`.
        UnsupportedError: If `arch` is not one of `archs`.
    """

    capabilities: Capabilities
    """What it declares that it serves. Refusals and conformance cases follow from this."""
    contract_version: ClassVar[int] = 1
    """The version of the plugin contract that the class was written for."""
    priority: ClassVar[int] = 50
    """`get_backend` chooses the available backend with the highest priority, and warns if that is 0 or less."""
    device_type: ClassVar[str | None] = None
    """The torch device type that it runs on. With None it runs on any device, and on the CPU by default."""
    archs: ClassVar[tuple[str, ...]] = ()
    """The chips that `arch` may name."""
    emulated: bool = False
    """Whether its kernels run on the CPU in place of their device. Such a backend is chosen only if it is named."""
    proves_kernels: bool = False
    """Whether it compares each kernel with plain torch before first using it. The conformance suite turns this off."""
    kernels: Kernels = ()
    """Its attention kernels, in the order in which a plan tries them."""
    plan_class: type[BasePlan] = BasePlan
    """The class of the plans that `plan` makes."""

    def __init__(self, device: str | torch.device | None = None, arch: str | None = None) -> None:
        super().__init__(parse_device((self.device_type or "cpu") if device is None else device))
        if self.device_type not in (None, self.device.type):
            raise UnavailableError(f"{self.name} runs on {self.device_type} devices, not on {self.device}.")
        if self.device.index is None and self.device.type not in ("cpu", "meta"):
            self.device = torch.device(self.device.type, _current_index(self.device.type))
        if arch is not None and arch not in self.archs:
            known = f"Use one of: {', '.join(self.archs)}." if self.archs else "It has none to choose: drop arch."
            raise UnsupportedError(f"{self.name} does not know arch {values.show(arch)}. {known}")
        self.arch = arch

    def __repr__(self) -> str:
        return f"<hal backend {self.name!r} on {self.device}>"

    # What an engine calls.

    def unsupported(self, spec: CacheSpec, attention: AttentionSpec | None = None) -> list[str]:
        """Lists every reason why this backend cannot serve the specs. It needs no device.

        Args:
            spec: The layer's cache.
            attention: The attention over it. Without this, only the cache is judged.

        Returns:
            One sentence for each reason, and so an empty list if the backend serves the specs.
        """
        name, offer, reasons = self.name, self.capabilities, super().unsupported(spec)
        if attention is not None:
            reasons += declared.attention_reasons(name, offer, values.instance("attention", attention, AttentionSpec))
            reasons += declared.pairing_reasons(name, offer, spec, attention)
            # The last kernel serves the most, and asking the others may load a vendor's library.
            if not reasons and (kernels := self.kernels) and not eligible(kernels[-1:], spec, attention, None)[0]:
                accepted, refused = eligible(kernels, spec, attention, None)
                reasons += [] if accepted else [no_kernel(f"this on {name}", refused)]
        return reasons

    @untraced("a plan")
    def plan(
        self, spec: CacheSpec, attention: AttentionSpec, meta: ForwardMeta, *, capacity: Capacity | None = None
    ) -> Plan:
        """Checks and schedules one step's attention. The plan then runs on every layer that has these specs.

        Args:
            spec: The layers' cache.
            attention: The attention over it.
            meta: The step's batch.
            capacity: The largest step that the plan will be updated to. With it, `Plan.update` keeps the plan's
                buffers in place, which a captured GPU graph needs.

        Raises:
            UnsupportedError: If the backend cannot serve the specs.
            UnavailableError: If it cannot run on this machine.
            HalError: If the batch is wrong for the specs, or larger than `capacity`.
        """
        if reasons := self.unsupported(spec, values.instance("attention", attention, AttentionSpec)):
            raise UnsupportedError(" ".join(reasons))
        self._require_device()
        plan = self.plan_class(self, spec, attention, capacity)
        plan.update(meta)
        return cast(Plan, plan)

    @untraced("a plan")
    def plan_uncached(
        self, spec: CacheSpec, attention: AttentionSpec, meta: ForwardMeta, *, length: int | None = None
    ) -> UncachedPlan:
        """Plans attention over keys and values that are in no paged cache, and are passed to each run instead.

        To write to a contiguous cache as well, or to quantise it, `wrap` it with `layout="HND"` and its length as
        `block_size`, and give `ForwardMeta.contiguous` to an ordinary `plan`.

        Args:
            spec: The keys' sizes, with the queries' float dtype. It may not be quantised, rotated or paged per head,
                nor have a `value_dtype`.
            attention: The attention over them.
            meta: The step's lengths, from `ForwardMeta.contiguous`.
            length: With this, keys and values are a contiguous cache `[seqs, kv_heads, length, dim]`, which is read
                in place if the backend can. Without it they are `[sum(kv_lens), kv_heads, dim]`, back to back.

        Returns:
            A plan whose `run(q, key, value)` takes the keywords of `Plan.run`, and gives the same results.

        Raises:
            UnsupportedError: If the backend cannot serve the specs.
            HalError: If the spec or the batch is not of the kind above.
        """
        values.instance("spec", spec, CacheSpec)
        return UncachedPlan(self, lambda spec, meta: self.plan(spec, attention, meta), spec, meta, length)

    def check_errors(self) -> None:
        """Waits for the device, and reports any bad index that a kernel has met since the last check.

        It does nothing in a backend that checks every index before its kernels run.

        Raises:
            HalError: If a kernel skipped an access because its index was out of range.
        """

    # What a vendor overrides.

    def describe(self) -> dict[str, str]:
        """Returns facts about the device, driver, libraries and kernels, for `hal backends` and conformance reports.

        If `device` is "emulated", so is the evidence of those reports.
        """
        return {"torch": torch.__version__}

    @classmethod
    def emulator(cls, arch: str | None = None) -> "Backend":
        """Returns an instance that runs this backend's own kernels on CPU tensors, for `hal-conformance --emulate`.

        Args:
            arch: The chip to emulate, which is one of `archs`.

        Raises:
            UnsupportedError: If the backend has no emulator.
        """
        raise UnsupportedError(f"{cls.name} has no emulator. Run it on its device.")


def _current_index(device_type: str) -> int:
    module = getattr(torch, device_type, None)
    if module is not None and hasattr(module, "is_initialized") and module.is_initialized():
        return int(module.current_device())
    return 0
