"""A layer whose bytes only its backend understands. The suite fills it by `write`, and sees it by `read`.

The two could then cover for each other. So every row that goes in is read back, every write is watched for what else
it changes, and attention is asked which of them is at fault.
"""

import math
from collections.abc import Callable

import torch

import hal
from hal_conformance import _claims as claims
from hal_conformance import _expect as expect
from hal_conformance import _oracle as oracle
from hal_conformance import _rotation as rotation
from hal_conformance._cache import DENSE, POISONS, Cache
from hal_conformance._clauses import Clause, Violation
from hal_conformance._formats import LARGEST, bits, largest, nearest, spacing, torch_dtype
from hal_conformance._memory import FAR_APART
from hal_conformance._trial import Trial

Rows = dict[str, torch.Tensor]


def new_cache(
    trial: Trial,
    spec: hal.CacheSpec,
    blocks: int,
    storage: str | None = None,
    scales: tuple[float, float] | None = None,
) -> Cache:
    """A layer that is allocated, or wrapped in one kind of `storage`. `scales` are the key's and the value's."""
    return (OwnCache if trial.offer.own_layout else Cache)(trial, spec, blocks, storage, scales)


class OwnCache(Cache):
    def _shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.trial.backend.get_kv_cache_shape(self.spec, self.blocks)

    def _wrap(self, storage: str) -> hal.LayerCache:
        # No axis but the first has a meaning here.
        return super()._wrap(storage if storage in (*DENSE, FAR_APART) else "packed")

    @property
    def _input_dtype(self) -> str:
        """The most precise dtype that `write` takes."""
        taken = claims.input_dtypes(self.trial.offer, self.spec)
        return next(name for name in ("float32", "bfloat16", "float16") if name in taken)

    def _write(self, slots: torch.Tensor, rows: Rows) -> None:
        key, *value = (rows[name].to(self.trial.device, torch_dtype(self._input_dtype)) for name in self.widths)
        self.trial.backend.write(self.layer, key, value[0] if value else None, slots.to(self.trial.device))

    def _read(self, slots: torch.Tensor) -> Rows:
        unrounded = {"dtype": torch.float32} if self.spec.rotate else {}
        found = self.trial.backend.read(self.layer, slots.to(self.trial.device), **unrounded)
        return {name: rows.cpu() for name, rows in zip(self.widths, found, strict=False) if rows is not None}

    def _held(self, name: str, slots: torch.Tensor, heads: torch.Tensor | None = None) -> torch.Tensor:
        """Reads each slot once and in rising order, so that a faulty `read` in another order disagrees with it."""
        distinct, places = slots.unique(return_inverse=True)
        if not self.spec.per_head:
            return self._read(distinct)[name][places]
        every_head = torch.arange(self.spec.num_kv_heads)
        rows = self._read(distinct[:, None].repeat(1, len(every_head)))[name]
        return rows[places, every_head if heads is None else heads]

    def raw(self, name: str, slots: torch.Tensor) -> torch.Tensor:
        return bits(self._held(name, slots).to(torch_dtype(self.formats[name])))

    def get(self, name: str, slots: torch.Tensor, heads: torch.Tensor | None = None) -> torch.Tensor:
        return self._held(name, slots, heads).double()

    def scales(self, name: str, slots: torch.Tensor, heads: torch.Tensor | None = None) -> torch.Tensor:
        if self.kind == "token":
            return self.get(name, slots, heads).abs().amax(-1, keepdim=True) / LARGEST[self.formats[name]]
        return super().scales(name, slots, heads)

    def stored(self, name: str, slots: torch.Tensor) -> torch.Tensor:
        rows = self.get(name, slots)
        if name not in self.scaled:
            return rows
        numbers = rows.where(rows == 0, rows / self.scales(name, slots))
        on_the_grid = nearest(self.formats[name], numbers)
        return on_the_grid.where((on_the_grid - numbers).abs() <= numbers.abs() * 2.0**-20, numbers)

    def put(self, slots: torch.Tensor, **rows: torch.Tensor) -> None:
        rows = {name: rows[name] if name in rows else self._held(name, slots) for name in self.widths}
        limits = torch.finfo(torch_dtype(self._input_dtype))
        rows = {name: x.where(x.isinf(), x.clamp(limits.min, limits.max)) for name, x in rows.items()}
        rows = {name: x.to(torch_dtype(self._input_dtype)) for name, x in rows.items()}
        self._write(slots, rows)
        self.check_arrived(slots, rows)

    def spoil(self, name: str, slots: torch.Tensor, number: float) -> None:
        rows = {each: self._held(each, slots) for each in self.widths}
        self._write(slots, rows | {name: torch.full_like(rows[name], number)})

    def _fill_with(self, kind: str) -> None:
        slots, number = self.every_slot(), POISONS["large" if self.kind else kind]
        shapes = {name: (len(slots), self.spec.num_kv_heads, width) for name, width in self.widths.items()}
        self._write(slots, {name: torch.full(shape, number) for name, shape in shapes.items()})

    def scramble(self) -> None:
        self.fill(self.every_slot())

    def watch(self) -> Callable[[torch.Tensor, Clause], None]:
        every, earlier_bytes = self.every_slot(), {name: x.clone() for name, x in self.contents().items()}
        earlier = self._read(every)

        def check_rest(slots: torch.Tensor, clause: Clause) -> None:
            others = ~torch.isin(every.contiguous(), slots.flatten())
            for name, now in self._read(every).items():
                what = f"the {name} read from the slots that were not written,"
                expect.same_bits(clause, what, earlier[name][others], now[others])
            written = (slots[slots >= 0] // self.spec.block_size).to(self.trial.device)
            for name, now in self.contents().items():
                if name.removeprefix("layer.") in self.tensors:
                    bits(earlier_bytes[name])[written] = bits(now)[written]
                expect.same_bits(Clause.OWN_LAYOUT, f"{name}, outside the blocks written,", earlier_bytes[name], now)
            self.check_guards(clause)

        return check_rest

    # Finding the fault.

    def check_arrived(self, slots: torch.Tensor, rows: Rows) -> None:
        found = self._read(slots)
        for name, wrong in self._misplaced(slots, rows, found).items():
            if wrong.any():
                token, head, column = wrong.nonzero()[0].tolist()
                clause, why = self._blame(slots, rows, token, head)
                what = f"the {name} read back, [token, head, column], at {[token, head, column]}: {why}"
                raise Violation(clause, what, *(x[name][token, head, column].item() for x in (rows, found)))

    def _misplaced(self, slots: torch.Tensor, rows: Rows, found: Rows) -> Rows:
        """bool: where `found` is further from `rows` than rounding or saturation can explain."""
        real, misplaced = (self.by_head(slots) >= 0)[..., None], {}
        for name, given in rows.items():
            wanted, got = (rotation.turned(self.spec, x.double()) for x in (given, found[name]))
            if self.keeps_bits(name, given.dtype):
                misplaced[name] = real & (got != wanted) & ~(got.isnan() & wanted.isnan())
                continue
            stored_as, scale = self.formats[name], torch.ones(1)
            if name in self.fixed_scales:
                scale = super().scales(name, slots)
            elif name in self.scaled:
                scale = wanted.abs().amax(-1, keepdim=True) / largest(stored_as)
            room = spacing(stored_as, wanted, scale) + 2 * rotation.slack(self.spec, wanted)
            inside = scale.isfinite() & (wanted.abs() <= scale * largest(stored_as) * 1.001)
            misplaced[name] = real & inside & ~((got - wanted).abs() <= room)
        return misplaced

    def _holds(self, slots: torch.Tensor, rows: Rows) -> bool:
        return not any(wrong.any() for wrong in self._misplaced(slots, rows, self._read(slots)).values())

    def _blame(self, slots: torch.Tensor, rows: Rows, token: int, head: int) -> tuple[Clause, str]:
        """The clause that the token's wrong row breaks, and how the suite can tell."""
        its_slots, its_rows = slots[token : token + 1], {name: x[token : token + 1] for name, x in rows.items()}
        if self._holds(its_slots, its_rows):
            return Clause.READ, "it is right when it is read alone"
        self._write(its_slots, its_rows)
        if self._holds(its_slots, its_rows):
            self._write(slots.index_fill(0, torch.tensor([token]), -1), rows)
            if self._holds(its_slots, its_rows):
                return Clause.WRITE, "it is right when it is written alone"
            return Clause.WRITE_ONLY, "writing other slots changes it, so two slots overlap"
        slot = int(slots[token, head] if self.spec.per_head else slots[token])
        if self._attention_alone_is_right(slot // self.spec.block_size):
            return Clause.READ, "attention over its block is right, so it was stored as it should be"
        return Clause.WRITE, "it is wrong even when it is written and read alone"

    def _attention_alone_is_right(self, block: int) -> bool:
        """Writes the block anew with numbers that every format holds, and asks both attention and `read` for them."""
        spec, trial, size = self.spec, self.trial, self.spec.block_size
        attention = hal.AttentionSpec(num_heads=spec.num_kv_heads, scale=spec.head_dim**-0.5, dtype=self._input_dtype)
        if claims.reasons(trial.backend, spec, attention):
            return False
        # With per-head paging the first head writes the block, and is the only one that is judged.
        heads = 1 if spec.per_head else spec.num_kv_heads
        slots = block * size + torch.arange(size)
        if spec.per_head:
            slots = torch.nn.functional.pad(slots[:, None], (0, spec.num_kv_heads - 1), value=-1)
        units = {name: 4 * super(OwnCache, self).scales(name, slots) for name in self.fixed_scales}
        rows = {name: x.sign().double() * units.get(name, 1) for name, x in self.draw_rows(size).items()}
        self._write(slots, rows)
        gain = 1 / math.sqrt(float(rows["key"].square().mean()))
        q = (trial.randn(size, spec.num_kv_heads, spec.head_dim) * gain).to(torch_dtype(self._input_dtype))
        lists = (spec.num_kv_heads,) if spec.per_head else ()
        meta = hal.ForwardMeta(torch.full((1, *lists, 1), block), torch.full((1, *lists), size), [size])
        out = trial.backend.plan(spec, attention, meta).run(q.to(trial.device), self.layer).cpu()
        keys, values = rows["key"][:, :heads], rows.get("value", rows["key"])[:, :heads, : spec.value_dim]
        want = oracle.attend(attention, q[:, :heads], keys, values, spec=spec)
        is_right = bool(((out[:, :heads] - want.out).abs() <= want.out_tolerance).all())
        return is_right and not self._holds(slots, {name: x.to(q.dtype) for name, x in rows.items()})
