"""A backend's ordered list of kernels, and the choice among them."""

import os
from collections.abc import Sequence
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar, cast

import torch

from hal._backend.call import AttentionCall
from hal._core.errors import UnsupportedError
from hal._core.meta import Capacity
from hal._core.specs import AttentionSpec, CacheSpec
from hal._core.step import Step

_VARIABLE = "HAL_KERNEL"

_Plan = TypeVar("_Plan")
_State = TypeVar("_State")


class Shortcut(Protocol):
    """Serves one step's plainest calls with no Python in between, since that would cost more than a short attention.

    Its arguments are unchecked. It serves only those for which it has itself verified all that kv-hal would, and gives
    the same bits. For any others it changes nothing and returns None, and the call goes the ordinary way.
    """

    def run(self, q: object, layer: object, out: object, write: object, /) -> torch.Tensor | None:
        """Does the work of `BasePlan.run` with no other options."""

    def run_uncached(self, q: object, key: object, value: object, /) -> torch.Tensor | None:
        """Attends over `[seqs, kv_heads, block_size, dim]`, in which sequence i has block i."""

    def advanced(self, longer_blocks: bool, /) -> Self | None:
        """Returns one for the step after `Plan.advance`. With `longer_blocks`, each block also gains a slot."""


class Kernel(Generic[_Plan, _State]):
    """One way to compute attention. A backend lists its kernels, and a plan takes the first that accepts the work.

    A kernel serves many plans, so it must keep nothing of a step itself. `plan` returns what the step needs, and
    `run` is given that back. Each `unsupported` method returns a sentence that says why the kernel declines, or None.
    """

    name: str
    """What `Plan.kernel` reports, and what `HAL_KERNEL` names."""
    opt_in: bool = False
    """Whether it runs only when `HAL_KERNEL` names it."""

    def unsupported(self, spec: CacheSpec, attention: AttentionSpec, capacity: Capacity | None) -> str | None:
        """Returns the reason that it can serve no step of a plan with these specs and this capacity, or None."""
        return None

    def unsupported_step(self, plan: _Plan, step: Step) -> str | None:
        """Returns the reason that it cannot serve this step, or None.

        A plan with a capacity keeps the kernels of its first step, so there a later refusal is an error.
        """
        return None

    def unsupported_call(self, plan: _Plan, call: AttentionCall) -> str | None:
        """Returns the reason that it cannot serve this one run, which then goes to the next kernel, or None."""
        return None

    def plan(self, plan: _Plan, step: Step) -> _State:
        """Prepares what every layer of a step shares. If it raises, the previous step must still be able to run.

        Args:
            plan: The plan, which has the specs and the scale.
            step: The next step, already checked.

        Returns:
            The state that `run` will be given. By default it is the step itself.
        """
        return cast(_State, step)

    def run(self, plan: _Plan, state: _State, call: AttentionCall) -> None:
        """Computes one layer's attention.

        Args:
            plan: The plan, which has the specs and the scale.
            state: What this kernel's `plan` returned for the step.
            call: The checked tensors. Fill `call.out`, and `call.lse` and `call.scores` if they are given.
        """
        raise UnsupportedError(f"{type(self).__name__} cannot attend. Override Kernel.run.")

    def shortcut(self, plan: _Plan, state: _State) -> Shortcut | None:
        """Returns a quicker way to `Backend.store` and `run` for this step, or None."""
        return None


Kernels: TypeAlias = Sequence[Kernel[Any, Any]]


def eligible(
    kernels: Kernels, spec: CacheSpec, attention: AttentionSpec, capacity: Capacity | None
) -> tuple[Kernels, dict[str, str]]:
    """The kernels that accept such a plan, in the order to try them, and by name why each other does not."""
    asked, accepted, refused = os.environ.get(_VARIABLE, "").strip(), [], {}
    if asked and all(kernel.name != asked for kernel in kernels):
        refused[asked] = f"{_VARIABLE} names it, but this backend has no such kernel."
    for kernel in sorted(kernels, key=lambda each: each.name != asked) if asked else kernels:
        if kernel.opt_in and kernel.name != asked:
            refused[kernel.name] = f"It runs only when asked for. Set {_VARIABLE}={kernel.name}."
        elif reason := kernel.unsupported(spec, attention, capacity):
            refused[kernel.name] = reason
        else:
            accepted.append(kernel)
    return accepted, refused


def no_kernel(what: str, refused: dict[str, str]) -> str:
    return " ".join([f"No kernel can serve {what}.", *(f"{name}: {reason}" for name, reason in refused.items())])


class Choice:
    """The kernels that accept one step, and what those in use have planned for it."""

    def __init__(self, plan: Any, step: Step, kernels: Kernels, refused: dict[str, str], settled: bool) -> None:
        """`settled` means that a captured graph may use any of `kernels`, so none may decline the step."""
        self._step = step
        dropped = {each.name: reason for each in kernels if (reason := each.unsupported_step(plan, step))}
        self.kernels = [kernel for kernel in kernels if kernel.name not in dropped]
        self.refused = refused | dropped
        if dropped and settled:
            raise UnsupportedError(no_kernel("this step, as a plan with a capacity keeps its kernels", dropped))
        if not self.kernels:
            raise UnsupportedError(no_kernel("this step", self.refused))
        # A replayed graph never reaches `run`, so with a capacity the fallbacks must be planned now too.
        in_use = self.kernels[:1] if plan.capacity is None else self.kernels
        self._states = {kernel.name: kernel.plan(plan, step) for kernel in in_use}
        self._declined: dict[str, str] = {}
        first = self.kernels[0]
        takes_every_call = getattr(first.unsupported_call, "__func__", None) is Kernel.unsupported_call
        self._sure = (first, self._states[first.name]) if takes_every_call else None
        self.shortcut = first.shortcut(plan, self._states[first.name]) if takes_every_call else None

    @property
    def name(self) -> str:
        """The kernel that served the last run, or before any run the first in line."""
        return self.kernels[len(self._declined)].name

    @property
    def passed_over(self) -> dict[str, str]:
        later = self.kernels[len(self._declined) + 1 :]
        return self.refused | self._declined | {kernel.name: f"{self.name} comes before it." for kernel in later}

    def run(self, plan: Any, call: AttentionCall) -> None:
        if self._sure is not None:
            kernel, state = self._sure
            return kernel.run(plan, state, call)
        declined: dict[str, str] = {}
        for kernel in self.kernels:
            if reason := kernel.unsupported_call(plan, call):
                declined[kernel.name] = reason
                continue
            if kernel.name not in self._states:
                self._states[kernel.name] = kernel.plan(plan, self._step)
            self._declined = declined
            return kernel.run(plan, self._states[kernel.name], call)
        raise UnsupportedError(no_kernel("this run", self.refused | declined))
