"""A layer whose raw tensors the suite fills and reads by the documented layout, without the backend."""

import itertools
import math
from collections.abc import Callable

import torch

import hal
from hal_conformance import _claims as claims
from hal_conformance import _expect as expect
from hal_conformance import _rotation as rotation
from hal_conformance._arithmetic import cdiv
from hal_conformance._clauses import Clause, Declined
from hal_conformance._formats import FLOATS, GROUPED, LARGEST, bits, decode, encode, torch_dtype
from hal_conformance._memory import FAR_APART, PAST_16_BITS, Guarded
from hal_conformance._trial import Trial

DENSE = ["allocated", "contiguous"]
STRIDED = ["packed", "interleaved", "permuted", "unaligned", "unlike"]
SCALE_OF = {"key": "k_scale", "value": "v_scale"}
POISONS = {"nan": math.nan, "inf": math.inf, "large": 3e4}
_ROWS_OF = {"key": "key", "value": "value", "k_scale": "key", "v_scale": "value"}
_PARTNER = {"key": "value", "value": "key", "k_scale": "v_scale", "v_scale": "k_scale"}
_NAN_BYTES = {"float8_e4m3fnuz": 0x80, "int8": 0x7F, "int4": 0x77}


def _lay_out(guard: Guarded, shapes: list[tuple[int, ...]], storage: str) -> list[torch.Tensor]:
    """Views of one buffer for a key and a value, or for their scales (with a last axis of 1)."""
    outer, widths = shapes[0][:-1], [shape[-1] for shape in shapes]
    if storage in ("packed", FAR_APART):  # buffer[:, 0] and buffer[:, 1]
        sizes = [*(math.prod(shape[1:]) for shape in shapes), PAST_16_BITS * (storage == FAR_APART)]
        parts = guard.flat[: outer[0] * sum(sizes)].view(outer[0], -1).split(sizes, 1)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=False)]
    if storage == "interleaved":
        return list(guard.flat[: math.prod(outer) * sum(widths)].view(*outer, -1).split(widths, -1))
    views, start = [], 0
    for index, shape in enumerate(shapes):
        form = ("contiguous", "permuted")[index] if storage == "unlike" else storage
        order = [*reversed(range(len(outer))), len(outer)] if form == "permuted" else [*range(len(shape))]
        sizes = [shape[axis] for axis in order]
        sizes[-1] += form == "unaligned"
        whole = guard.flat[start : start + math.prod(sizes)].view(sizes).permute(order)
        views.append(whole[..., -shape[-1] :])
        start += (cdiv(math.prod(sizes), 256) + 1) * 256
    return views


class Cache:
    """A layer and its raw memory. Slots are int64 [tokens] or [tokens, kv_heads]; rows are [tokens, kv_heads, dim]."""

    def __init__(
        self, trial: Trial, spec: hal.CacheSpec, blocks: int, storage: str | None, scales: tuple[float, float] | None
    ) -> None:
        self.trial, self.spec, self.blocks = trial, spec, blocks
        self.formats, self.kind = claims.formats(spec), claims.scale_kind(spec)
        self.scaled = [name for name, stored in self.formats.items() if stored in LARGEST]
        """Those of "key" and "value" that have the scales of clause 5.1."""
        self.widths = {"key": spec.head_dim} | ({} if spec.latent_dim else {"value": spec.value_dim})
        self.fixed_scales: dict[str, torch.Tensor] = {}
        """For "key" and "value": float32 [] with "layer" scales, and [kv_heads] with "head" scales."""
        if self.kind in ("layer", "head"):
            shape = (spec.num_kv_heads,) if self.kind == "head" else ()
            for name in self.scaled:
                # Unit-sized numbers then use most of the format's range.
                drawn = (4 + 5 * trial.rand(*shape)) / LARGEST[self.formats[name]]
                self.fixed_scales[name] = drawn if scales is None else torch.full(shape, scales[name == "value"])
        self._guards: list[Guarded] = []
        storage = storage or trial.option("storage", *DENSE * 3, *(STRIDED if trial.offer.strided else ()))
        self.tensors: dict[str, torch.Tensor] = {}
        """The layer's memory. Like a kernel's writes, a change through these leaves no mark on the layer's tensors."""
        self.layer = self._allocate() if storage == "allocated" else self._wrap(storage)

    def keeps_bits(self, name: str, dtype: torch.dtype) -> bool:
        """Whether rows of "key" or "value" that are written in `dtype` are stored bit for bit."""
        return not self.spec.rotate and torch_dtype(self.formats[name]) is dtype

    def is_fitted(self, name: str) -> bool:
        """Whether the token scales of "key" or "value" follow clause 5.7, and so may be negative."""
        return self.spec.rotate and self.kind == "token" and self.formats[name] == "int4"

    def _shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return claims.shapes(self.spec, self.spec.layout, self.blocks)

    def _described(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        shapes = dict(zip(self.widths, self._shapes(), strict=False))
        described = {name: (shape, torch_dtype(self.formats[name])) for name, shape in shapes.items()}
        if self.kind == "token":
            by_row = claims.shapes(self.spec, self.spec.layout, self.blocks)[0][:-1]
            described |= {SCALE_OF[name]: (by_row, torch.float32) for name in self.scaled}
        return described

    def _scale_options(self) -> dict[str, float | torch.Tensor]:
        as_tensors = self.kind == "head" or self.trial.rng.random() < 0.3
        given = {SCALE_OF[name]: scale for name, scale in self.fixed_scales.items() if (scale != 1).any()}
        return {name: x.to(self.trial.device, copy=True) if as_tensors else x.item() for name, x in given.items()}

    def _allocate(self) -> hal.LayerCache:
        layer = self.trial.backend.allocate(self.spec, self.blocks, **self._scale_options())
        self._check_layer(Clause.ALLOCATE, layer)
        self.tensors = {name: getattr(layer, name).data for name in self._described()}
        return layer

    def _wrap(self, storage: str) -> hal.LayerCache:
        described = self._described()
        # Rows of one dtype share a buffer, and so do their scales.
        for (is_scale, dtype), group in itertools.groupby(described, lambda x: (x not in self.widths, described[x][1])):
            shapes = {name: (*described[name][0], 1) if is_scale else described[name][0] for name in group}
            room = sum(math.prod(shape[:-1]) * (shape[-1] + 1) + 512 for shape in shapes.values())
            room += self.blocks * PAST_16_BITS * (storage == FAR_APART)
            guard = Guarded(room, dtype, self.trial.device)
            self._guards.append(guard)
            for name, view in zip(shapes, _lay_out(guard, list(shapes.values()), storage), strict=True):
                self.tensors[name] = guard.lend(view[..., 0] if is_scale else view)
        if self.trial.offer.reads_whole_blocks or self.trial.offer.own_layout:  # it may count on what allocate gives
            for tensor in self.tensors.values():
                bits(tensor).zero_()
        return self._wrap_tensors()

    def _wrap_tensors(self) -> hal.LayerCache:
        backend = self.trial.backend
        given = {name: tensor.data for name, tensor in self.tensors.items()}
        key, value, options = given.pop("key"), given.pop("value", None), {**given, **self._scale_options()}
        options = {name: option for name, option in options.items() if name.endswith("scale")}
        if not self.trial.offer.strided and not all(tensor.is_contiguous() for tensor in self.tensors.values()):
            expect.refused(
                Clause.REFUSAL, "wrap of strided views", lambda: backend.wrap(self.spec, key, value, **options)
            )
            raise Declined("It does not declare strided caches.")
        layer = backend.wrap(self.spec, key, value, **options)
        self._check_layer(Clause.WRAP, layer)
        for name, tensor in self.tensors.items():
            mine, its = (
                (t.data_ptr(), [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1])
                for t in (tensor, getattr(layer, name))
            )
            expect.equal(Clause.WRAP, f"the address and strides of layer.{name}", mine, its)
        return layer

    def wrap_again(self, swapped: bool) -> None:
        """Makes a new layer over the same memory, with other scales, and perhaps its key as the value."""
        self.fixed_scales = {name: scale * 0.5 for name, scale in self.fixed_scales.items()}
        if swapped:
            self.tensors = {name: self.tensors[_PARTNER[name]] for name in self.tensors}
        self.layer = self._wrap_tensors()

    def _check_layer(self, clause: Clause, layer: hal.LayerCache) -> None:
        described = self._described()
        expect.equal(clause, "layer.spec", self.spec, layer.spec)
        for name, (shape, dtype) in described.items():
            expect.tensor(clause, f"layer.{name}", getattr(layer, name), shape, dtype, self.trial.device)
        for name, scale in self.fixed_scales.items():
            held = getattr(layer, SCALE_OF[name])
            shape = tuple(scale.shape) or (1,) * getattr(held, "ndim", 0)
            what = f"layer.{SCALE_OF[name]}"
            expect.close(
                clause, what, scale, expect.tensor(clause, what, held, shape, torch.float32, self.trial.device)
            )
        for name in {"value", "k_scale", "v_scale"} - {*described, *(SCALE_OF[name] for name in self.fixed_scales)}:
            expect.equal(clause, f"layer.{name}", "NoneType", type(getattr(layer, name)).__name__)
        nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in described.values())
        expect.equal(clause, "layer.nbytes", nbytes + sum(x.nbytes for x in self.fixed_scales.values()), layer.nbytes)

    def index(self, slots: torch.Tensor) -> tuple[torch.Tensor | slice, ...]:
        """Picks [tokens, kv_heads, ...] out of any of `tensors`."""
        slots, size = slots.to(self.trial.device), self.spec.block_size
        if self.spec.per_head or self.spec.layout == "NHD":
            return slots // size, slots % size
        return slots // size, slice(None), slots % size

    def by_token(self, slots: torch.Tensor) -> torch.Tensor:
        """Shapes a flat list of slots as `write` takes them. With per-head paging, -1 pads the last token."""
        if not self.spec.per_head:
            return slots
        heads = self.spec.num_kv_heads
        return torch.cat([slots, slots.new_full((-len(slots) % heads,), -1)]).view(-1, heads)

    def by_head(self, slots: torch.Tensor) -> torch.Tensor:
        """The slots as [tokens, kv_heads], with per-head paging or without."""
        return (slots if slots.ndim == 2 else slots[:, None]).expand(-1, self.spec.num_kv_heads)

    def every_slot(self) -> torch.Tensor:
        return self.by_token(torch.arange(self.blocks * self.spec.block_size))

    def raw(self, name: str, slots: torch.Tensor) -> torch.Tensor:
        """The `bits` of rows of "key" or "value"."""
        return bits(self.tensors[name])[self.index(slots)].cpu()

    def stored(self, name: str, slots: torch.Tensor) -> torch.Tensor:
        """float64 rows of "key" or "value", before their scales and still rotated."""
        return decode(self.formats[name], self.raw(name, slots))

    def scales(self, name: str, slots: torch.Tensor, heads: torch.Tensor | None = None) -> torch.Tensor:
        """The float64 scales of the slots' rows. Slots that are not shaped by head need `heads`, each one's head."""
        if self.kind == "token":
            return self.tensors[SCALE_OF[name]][self.index(slots)].cpu().double()[..., None]
        scales = self.fixed_scales[name].double()
        return (scales[heads] if heads is not None and scales.ndim else scales)[..., None]

    def get(self, name: str, slots: torch.Tensor, heads: torch.Tensor | None = None) -> torch.Tensor:
        """float64 rows of "key" or "value"."""
        stored = self.stored(name, slots)
        scaled = stored.mul_(self.scales(name, slots, heads)) if name in self.scaled else stored
        return rotation.turned_back(self.spec, scaled)

    def put(self, slots: torch.Tensor, **rows: torch.Tensor) -> None:
        """Stores `key` rows, `value` rows or both, as near as the format allows. It skips slot -1."""
        real, device = slots >= 0 if (slots < 0).any() else ..., self.trial.device
        index = self.index(slots[real])
        for name, given in rows.items():
            numbers = rotation.turned(self.spec, given)
            if name in self.fixed_scales:
                numbers = numbers / self.fixed_scales[name][..., None]
            elif name in self.scaled:
                scales = (numbers.abs().amax(-1).float() / LARGEST[self.formats[name]]).clamp(min=1e-20)
                if self.is_fitted(name):  # the largest magnitude becomes -8
                    scales *= torch.where(numbers.amax(-1) > -numbers.amin(-1), -7 / 8, 7 / 8)
                self.tensors[SCALE_OF[name]][index] = scales[real].to(device)
                numbers = numbers / scales[..., None]
            bits(self.tensors[name])[index] = encode(self.formats[name], numbers, self.is_fitted(name))[real].to(device)

    def check_arrived(self, slots: torch.Tensor, rows: dict[str, torch.Tensor]) -> None:
        """Checks, after a write, that `get` can be trusted for its slots. With the documented layout it always can."""

    def rescale(self, name: str, factor: float) -> None:
        """Changes the scales of "key" or "value" in place, as an engine that loads calibrated ones does."""
        getattr(self.layer, SCALE_OF[name]).data.mul_(factor)
        if name in self.fixed_scales:
            self.fixed_scales[name] = self.fixed_scales[name] * factor

    def random_rows(self, name: str, tokens: int) -> torch.Tensor:
        """float32 rows of differing sizes. Values have a mean, so that a long context does not average to nothing."""
        heads, width, trial = self.spec.num_kv_heads, self.widths[name], self.trial
        rows = trial.randn(tokens, heads, width) * (0.6 + 0.8 * trial.rand(tokens, heads, 1))
        if outlier := trial.want.get("outlier"):  # real models' keys have such channels
            rows[..., width // 3] += outlier
        if name == "value":
            rows += 0.5 * trial.randn(heads, width)
        if grouping := GROUPED.get(self.formats[name]):  # so that neighbouring groups' scales differ
            gains = 2 ** (2.5 * trial.rand(tokens, heads, cdiv(width, grouping.size)) - 2)
            rows *= gains.repeat_interleave(grouping.size, -1)[..., :width]
        return rows.mul_(size) if (size := trial.want.get("row_size")) else rows

    def draw_rows(self, tokens: int, dtype: torch.dtype = torch.float32) -> dict[str, torch.Tensor]:
        """`random_rows` for "key" and, unless the cache is MLA, for "value"."""
        return {name: self.random_rows(name, tokens).to(dtype) for name in self.widths}

    def fill(self, slots: torch.Tensor) -> None:
        self.put(slots, **self.draw_rows(len(slots)))

    def poison(self, kind: str = "nan") -> None:
        """Fills every slot and token scale with one of POISONS, as far as the format and the backend allow."""
        self._fill_with("large" if self.trial.offer.reads_whole_blocks else kind)

    def _fill_with(self, kind: str) -> None:
        for name, tensor in self.tensors.items():
            stored_as = self.formats[_ROWS_OF[name]]
            if name in self.widths and stored_as in GROUPED and kind != "nan":
                bits(tensor).copy_(encode(stored_as, torch.full((self.widths[name],), POISONS["large"])))
            elif name in self.widths and stored_as not in FLOATS:
                bits(tensor).fill_(_NAN_BYTES.get(stored_as, 0xFF) if kind == "nan" else 0x77)
            else:
                tensor.fill_(POISONS[kind] / LARGEST.get(stored_as, 1))

    def spoil(self, name: str, slots: torch.Tensor, number: float) -> None:
        """Puts NaN or an infinity into rows of "key" or "value", or into their scales, as far as the format can."""
        index = self.index(slots[slots >= 0])
        if name in self.fixed_scales or self.formats[name] in GROUPED:
            bits(self.tensors[name])[index] = _NAN_BYTES.get(self.formats[name], 0xFF)
        elif name in self.scaled:
            self.tensors[SCALE_OF[name]][index] = number
        else:
            self.tensors[name][index] = number

    def scramble(self) -> None:
        """Fills every slot with other finite numbers, so that a stray write shows whatever it writes."""
        for name, tensor in self.tensors.items():
            stored_as = self.formats[_ROWS_OF[name]]
            if name in self.widths:
                rows = self.trial.randn(*tensor.shape[:-1], self.widths[name]) * LARGEST.get(stored_as, 3) / 3
                bits(tensor).copy_(encode(stored_as, rows))
            else:
                tensor.copy_((0.5 + self.trial.rand(*tensor.shape)) * 30 / LARGEST[stored_as])

    def contents(self) -> dict[str, torch.Tensor]:
        """Everything that the layer holds, for `expect.unchanged`."""
        single = {SCALE_OF[name]: getattr(self.layer, SCALE_OF[name]) for name in self.fixed_scales}
        return {f"layer.{name}": tensor for name, tensor in (self.tensors | single).items()}

    def watch(self) -> Callable[[torch.Tensor, Clause], None]:
        """Returns a function that checks that nothing has changed since now, except in the slots that it is given."""
        earlier = {name: tensor.clone() for name, tensor in self.contents().items()}

        def check_rest(slots: torch.Tensor, clause: Clause) -> None:
            index = self.index(slots[slots >= 0])
            for name, now in self.contents().items():
                if name.removeprefix("layer.") in self.tensors:
                    bits(earlier[name])[index] = bits(now)[index]
                expect.same_bits(clause, f"{name}, outside the slots written,", earlier[name], now)
            self.check_guards(clause)

        return check_rest

    def check_guards(self, clause: Clause) -> None:
        for guard in self._guards:
            guard.check(clause, "the cache")
