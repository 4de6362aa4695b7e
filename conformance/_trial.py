"""Recipes, which define the cases, and trials, which run them."""

import functools
import inspect
import math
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
    """One case. `want` fixes what its check draws, and `clause` is cited where no narrower clause applies."""

    name: str
    feature: str
    clause: Clause
    check: Callable[["Trial"], None]
    tier: Tier = "small"
    want: Want = field(default_factory=dict)


@functools.lru_cache(1)
def _normal_numbers(seed: int) -> torch.Tensor:
    """A table of normal numbers. Its length is prime, so that no wrong stride finds the same numbers again."""
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
    return torch.randn(1_000_003, generator=generator, dtype=torch.float32)


def takes(method: Callable[..., object], keyword: str) -> bool:
    """Whether the method takes the keyword. A plugin may have overridden it before the keyword existed."""
    parameters = inspect.signature(method).parameters
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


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
        self._buffers: dict[tuple[object, ...], torch.Tensor] = {}

    def pick(self, **more: Any) -> Setup:
        """Draws specs that the backend claims. If there are none, it checks the refusal and declines the case."""
        want = {**more, **self.want}
        options = draw.choices(self.offer, want, self.small)
        setup = draw.build({name: self.rng.choice(values) for name, values in options.items()})
        if reasons := claims.reasons(self.backend, setup.spec, setup.attention):
            claims.check_refusal(self.backend, setup.spec, setup.attention, self.subject.has_device)
            if set(claims.undeclared(self.offer, setup.spec, setup.attention)) & set(draw.FEATURES):
                raise Declined(" ".join(reasons))  # no other draw would do without it
            start = {name: value for name, value in (self.subject.plain or {}).items() if name not in want}
            fields = draw.search(self.backend, options, start, self.rng)
            if fields is None:
                raise Declined(" ".join(reasons))
            setup = draw.build(fields)
        self.notes |= {"spec": str(setup.spec), "attention": f"{setup.attention}, q in {setup.q_dtype}"}
        return setup

    def prefer(self, **more: Any) -> Setup:
        """Does what `pick` does, but tries again without `more` before it declines."""
        try:
            return self.pick(**more)
        except Declined:
            return self.pick()

    def prefer_each(self, **more: Any) -> Setup:
        """Does what `pick` does, but gives up the last of `more`, one at a time, before it declines."""
        try:
            return self.pick(**more)
        except Declined:
            if not more:
                raise
            return self.prefer_each(**dict([*more.items()][:-1]))

    def lean(self, **more: Any) -> Setup:
        """Prefers few and narrow heads, for a case that is large or makes many calls. A `slim` case gets the fewest."""
        sizes = draw.SLIM if self.want.get("slim") else {} if self.small else draw.LEAN
        # Where the backend has no width so narrow, the narrowest that it has will do.
        widths = [x for x in (*sizes.get("head_dim", ()), 16, 32, 64, 128) if claims.width_declared(self.offer, x)]
        if sizes and not set(widths) & set(sizes["head_dim"]):
            sizes = sizes | {"head_dim": widths[:1] or [self.offer.head_dim_multiple]}
        if self.want.get("short_blocks"):
            sizes = sizes | {"block_size": [min(self.offer.block_sizes or [2])]}
        return self.prefer(**sizes | more)

    def require_documented_layout(self) -> None:
        if self.offer.own_layout:
            raise Declined("Its layout is its own.")

    def require_keyword(self, method: Callable[..., object], keyword: str) -> None:
        if not takes(method, keyword):
            raise Declined(f"Its own {method.__name__} was written before there was {keyword}=.")

    def option(self, name: str, *values: Any) -> Any:
        """What the case wants for `name`, or else one of `values`. With buffers `in_place`, the first draw holds."""
        chosen = self.want.get(name, list(values))
        chosen = self.rng.choice(chosen) if isinstance(chosen, list) else chosen
        if self.want.get("in_place"):
            self.want = {**self.want, name: chosen}
        self.notes[name] = str(chosen)
        return chosen

    def place(self, name: str, argument: Any) -> Any:
        """Returns the argument itself, unless the case wants buffers that stay `in_place`, as an engine's do.

        Then it is copied into the first tensor of its name and shape, which leaves no mark on that tensor.
        """
        if not (self.want.get("in_place") and isinstance(argument, torch.Tensor)):
            return argument
        buffer = self._buffers.setdefault((name, argument.shape, argument.dtype, argument.device), argument)
        buffer.data.copy_(argument)
        return buffer

    def randint(self, end: int, *shape: int) -> torch.Tensor:
        return torch.randint(end, shape, generator=self.generator)

    def randn(self, *shape: int) -> torch.Tensor:
        """A stretch of a table of normal numbers, which is much quicker than drawing new ones."""
        table, count = _normal_numbers(self.subject.seed), math.prod(shape)
        start = self.rng.randrange(len(table))
        stretches = [table[start : start + count]]
        whole, rest = divmod(count - len(stretches[0]), len(table))
        return torch.cat([*stretches, *[table] * whole, table[:rest]]).view(shape)

    def rand(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32)

    def shuffled(self, count: int) -> torch.Tensor:
        return torch.randperm(count, generator=self.generator)
