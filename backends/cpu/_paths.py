"""Which instruction set serves a kind of work: the fastest that is known to get it right."""

import dataclasses
import os
from collections.abc import Callable, Iterator

import hal
from hal_backends.cpu import _native
from hal_backends.cpu._layers import NativeLayers
from hal_backends.cpu._proof import Job, Work, fault_of

UNPROVEN = {"amx", "neon_bf16", "neon_dot", "neon"}
"""Those that have never run on their processor. Take one out once `hal-conformance --full` has passed there."""

_VARIABLE = "HAL_CPU_ISA"
_MOST_CHOICES = 256


class Paths:
    """One backend's instruction sets. `backend_for` makes a backend that uses the named one without proof."""

    def __init__(self, forced: str | None, backend_for: Callable[[str], hal.Backend]) -> None:
        self._forced = forced or os.environ.get(_VARIABLE, "").strip().lower()
        self._supported = _native.supported_isas(self._forced)
        self._layers = {isa: NativeLayers(isa) for isa in ([self._forced] if self._forced else self._supported)}
        self._first, self._backend_for = next(iter(self._layers)), backend_for
        self._chosen: dict[tuple[object, ...], NativeLayers] = {}

    def unavailable(self) -> str | None:
        if self._first in self._supported:
            return None
        return f"{_VARIABLE} is {self._first!r}. Unset it, or use one that runs here: {', '.join(self._supported)}."

    def choose(
        self, proves: bool, job: Job, spec: hal.CacheSpec, attention: hal.AttentionSpec | None = None
    ) -> NativeLayers:
        if not proves or self._first not in UNPROVEN:
            return self._layers[self._first]
        if (layers := self._chosen.get((job, spec, attention))) is None:
            work = Work(job, spec, attention)
            faults = dict(self._faults(work))
            if len(faults) == len(self._layers):
                raise hal.HalError(
                    f"{_VARIABLE} is {self._first!r}, whose kernels are wrong here for {work}. "
                    f"{faults[self._first]} Unset it, and report this with the output of hal-conformance."
                )
            if len(self._chosen) >= _MOST_CHOICES:  # a contiguous cache has a new spec at every length
                self._chosen.clear()
            layers = self._chosen[work] = self._layers[list(self._layers)[len(faults)]]
        return layers

    def describe(self, proves: bool) -> dict[str, str]:
        """With proofs, it tries every format at one usual size."""
        facts = {"kernels": f"C++, {self._first}", "instruction sets": ", ".join(self._supported)}
        if not proves or self._first not in UNPROVEN:
            return facts
        wrong: dict[str, dict[str, str]] = {}
        for work in _survey():
            for isa, fault in self._faults(work):
                wrong.setdefault(isa, {})[str(work)] = fault
        for isa, faults in wrong.items():
            outcome = "refused" if self._forced else "passed over"
            facts[isa] = f"{outcome} for {', '.join(faults)}. {next(iter(faults.values()))}"
        return facts | ({} if wrong else {self._first: "agrees with plain torch in every format"})

    def _faults(self, work: Work) -> Iterator[tuple[str, str]]:
        """Each set that gets the work wrong, with its fault, up to the first that may serve it."""
        for isa in self._layers:
            if isa not in UNPROVEN or (fault := fault_of(isa, work, self._backend_for)) is None:
                return
            yield isa, fault


def _survey() -> Iterator[Work]:
    for name in _native.Format.__members__:
        width, latent = (576, 512) if name == "fp8_ds_mla" else (64, None)
        spec = hal.CacheSpec(num_kv_heads=1, head_dim=width, latent_dim=latent, dtype=name)
        attention = hal.AttentionSpec(num_heads=4, dtype=name if spec.verbatim else "bfloat16")
        yield Work("attention", spec, attention)
        yield Work("select", spec, dataclasses.replace(attention, top_k=8))
