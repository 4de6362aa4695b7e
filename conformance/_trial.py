"""A case, and what it has at hand while it runs."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

import hal
from hal_conformance import _claims as claims
from hal_conformance import _draw as draw
from hal_conformance._clauses import Clause, Declined
from hal_conformance._draw import Setup, Want

Tier = Literal["shapes", "small", "default", "full", "speed"]
"""The least run that includes a case: "shapes" needs no device, and "small" is quick in an emulator."""


@dataclass(frozen=True)
class Recipe:
    """`clause` is cited for whatever no narrower clause covers. `want` reaches the check through its Trial."""

    name: str
    feature: str
    clause: Clause
    check: Callable[["Trial"], None]
    tier: Tier = "small"
    want: Want = field(default_factory=dict)


class Subject:
    """The backend under test."""

    def __init__(self, backend: hal.Backend, *, has_device: bool = True, small: bool = False, seed: int = 0) -> None:
        self.backend, self.has_device, self.small, self.seed = backend, has_device, small, seed

    @functools.cached_property
    def plain(self) -> Want | None:
        return draw.find_plain(self.backend)


class Trial:
    """One run of one case. All that it draws follows from the case's name and the seed."""

    def __init__(self, subject: Subject, recipe: Recipe) -> None:
        self.subject, self.clause, self.want = subject, recipe.clause, recipe.want
        self.backend, self.small = subject.backend, subject.small
        self.offer, self.device = self.backend.capabilities, self.backend.device
        self.rng = random.Random(f"{subject.seed} {recipe.name}")
        self.generator = torch.Generator().manual_seed(self.rng.getrandbits(63))
        self.notes: dict[str, str] = {}
        """What was drawn, to show with a failure."""
        self.measured: dict[str, float | str] = {}

    def pick(self, **more: Any) -> Setup:
        """Specs that the backend claims. If there are none, it checks the refusal and declines the case."""
        want = {**more, **self.want}
        options = draw.choices(self.offer, want, self.small)
        setup = draw.build({name: self.rng.choice(values) for name, values in options.items()})
        if reasons := claims.reasons(self.backend, setup.spec, setup.attention):
            claims.check_refusal(self.backend, setup.spec, setup.attention, self.subject.has_device)
            start = {name: value for name, value in (self.subject.plain or {}).items() if name not in want}
            fields = draw.search(self.backend, options, start, self.rng)
            if fields is None:
                raise Declined(" ".join(reasons))
            setup = draw.build(fields)
        self.notes |= {"spec": str(setup.spec), "attention": f"{setup.attention}, q in {setup.q_dtype}"}
        return setup

    def prefer(self, **more: Any) -> Setup:
        """`pick`, but it gives up `more` before it declines."""
        try:
            return self.pick(**more)
        except Declined:
            return self.pick()

    def option(self, name: str, *values: Any) -> Any:
        """What the case wants for `name`, or else one of `values`."""
        chosen = self.want.get(name, list(values))
        chosen = self.rng.choice(chosen) if isinstance(chosen, list) else chosen
        self.notes[name] = str(chosen)
        return chosen

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def rand(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32)

    def shuffled(self, count: int) -> torch.Tensor:
        return torch.randperm(count, generator=self.generator)
