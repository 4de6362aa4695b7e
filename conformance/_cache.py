"""A layer whose raw tensors the suite fills and reads by the documented layout, without the backend."""

import math

import torch

import hal
from hal_conformance import _claims as claims
from hal_conformance import _expect as expect
from hal_conformance._clauses import Clause, Declined
from hal_conformance._formats import LARGEST, bits, decode, encode, torch_dtype
from hal_conformance._memory import Guarded
from hal_conformance._trial import Trial

DENSE = ["allocated", "contiguous"]
STRIDED = ["packed", "interleaved", "permuted", "unaligned", "unlike"]
SCALE_OF = {"key": "k_scale", "value": "v_scale"}
_NAN_BYTES = {"float8_e4m3fnuz": 0x80, "int8": 0x7F, "int4": 0x77}


def _lay_out(guard: Guarded, shapes: list[tuple[int, ...]], storage: str) -> list[torch.Tensor]:
    """Views of one buffer for a key and a value, or for their scales (with a last axis of 1)."""
    outer, widths = shapes[0][:-1], [shape[-1] for shape in shapes]
    if storage == "packed":  # buffer[:, 0] and buffer[:, 1]
        sizes = [math.prod(shape[1:]) for shape in shapes]
        parts = guard.flat[: outer[0] * sum(sizes)].view(outer[0], -1).split(sizes, 1)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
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
        start += -(-math.prod(sizes) // 256) * 256 + 256
    return views


class Cache:
    """Slots are int64 [tokens] or [tokens, kv_heads], on the host. Rows are [tokens, kv_heads, dim]."""

    def __init__(
        self,
        trial: Trial,
        spec: hal.CacheSpec,
        blocks: int,
        storage: str | None = None,
        scales: tuple[float, float] | None = None,
    ) -> None:
        self.trial, self.spec, self.blocks, self.dtype = trial, spec, blocks, str(spec.dtype)
        self.kind = claims.scale_kind(spec)
        self.widths = {"key": spec.head_dim} | ({} if spec.latent_dim else {"value": spec.value_dim})
        self.layer_scales: dict[str, float] = {}
        if self.kind == "layer":
            # Unit-sized numbers then use most of the format's range.
            drawn = scales or [trial.rng.uniform(4, 9) / LARGEST[self.dtype] for _ in range(2)]
            self.layer_scales = dict(zip(self.widths, torch.tensor(drawn, dtype=torch.float32).tolist(), strict=False))
        self._guards: list[Guarded] = []
        storage = storage or trial.option("storage", *DENSE * 3, *(STRIDED if trial.offer.strided else ()))
        self.tensors: dict[str, torch.Tensor] = {}
        self.layer = self._allocate() if storage == "allocated" else self._wrap(storage)

    def _described(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        shapes = dict(zip(self.widths, claims.shapes(self.spec, self.spec.layout, self.blocks), strict=False))
        described = {name: (shape, torch_dtype(self.dtype)) for name, shape in shapes.items()}
        if self.kind == "token":
            described |= {SCALE_OF[name]: (shape[:-1], torch.float32) for name, shape in shapes.items()}
        return described

    def _scale_options(self) -> dict[str, float | torch.Tensor]:
        as_tensors = self.trial.rng.random() < 0.3
        given = {SCALE_OF[name]: scale for name, scale in self.layer_scales.items() if scale != 1}
        return {name: torch.tensor(x, device=self.trial.device) if as_tensors else x for name, x in given.items()}

    def _allocate(self) -> hal.LayerCache:
        layer = self.trial.backend.allocate(self.spec, self.blocks, **self._scale_options())
        self._check_layer(Clause.ALLOCATE, layer)
        self.tensors = {name: getattr(layer, name).detach() for name in self._described()}
        return layer

    def _wrap(self, storage: str) -> hal.LayerCache:
        described, backend = self._described(), self.trial.backend
        for names in (list(self.widths), [name for name in described if name not in self.widths]):
            if names:
                is_scale = names[0] == "k_scale"
                shapes = [(*described[name][0], 1) if is_scale else described[name][0] for name in names]
                room = sum(math.prod(shape[:-1]) * (shape[-1] + 1) + 512 for shape in shapes)
                guard = Guarded(room, described[names[0]][1], self.trial.device)
                self._guards.append(guard)
                for name, view in zip(names, _lay_out(guard, shapes, storage), strict=True):
                    self.tensors[name] = guard.lend(view[..., 0] if is_scale else view)
        given = {name: tensor.detach() for name, tensor in self.tensors.items()}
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

    def _check_layer(self, clause: Clause, layer: hal.LayerCache) -> None:
        described = self._described()
        expect.equal(clause, "layer.spec", self.spec, layer.spec)
        for name, (shape, dtype) in described.items():
            expect.tensor(clause, f"layer.{name}", getattr(layer, name), shape, dtype, self.trial.device)
        for name, scale in self.layer_scales.items():
            held = getattr(layer, SCALE_OF[name])
            shape = (1,) * getattr(held, "ndim", 0)
            what = f"layer.{SCALE_OF[name]}"
            expect.close(
                clause, what, scale, expect.tensor(clause, what, held, shape, torch.float32, self.trial.device)
            )
        for name in {"value", "k_scale", "v_scale"} - {*described, *(SCALE_OF[name] for name in self.layer_scales)}:
            expect.equal(clause, f"layer.{name}", "NoneType", type(getattr(layer, name)).__name__)
        nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in described.values())
        expect.equal(clause, "layer.nbytes", nbytes + 4 * len(self.layer_scales), layer.nbytes)

    def index(self, slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Picks [tokens, kv_heads, ...] out of any of `tensors`."""
        spec, device = self.spec, self.trial.device
        slots = (slots if slots.ndim == 2 else slots[:, None]).expand(-1, spec.num_kv_heads).to(device)
        block, offset = slots.div(spec.block_size, rounding_mode="floor"), slots.remainder(spec.block_size)
        if spec.per_head:
            return block, offset
        head = torch.arange(spec.num_kv_heads, device=device).expand_as(slots)
        return (block, offset, head) if spec.layout == "NHD" else (block, head, offset)

    def stored(self, name: str, slots: torch.Tensor) -> torch.Tensor:
        """float64 rows of "key" or "value", before their scales."""
        return decode(self.dtype, bits(self.tensors[name])[self.index(slots)].cpu())

    def scales(self, name: str, slots: torch.Tensor) -> torch.Tensor | float:
        if self.kind == "token":
            return self.tensors[SCALE_OF[name]][self.index(slots)].cpu().double()[..., None]
        return self.layer_scales.get(name, 1.0)

    def get(self, name: str, slots: torch.Tensor) -> torch.Tensor:
        """float64 rows of "key" or "value"."""
        if name not in self.widths:
            return self.get("key", slots)[..., : self.spec.value_dim]
        return self.stored(name, slots) * self.scales(name, slots)

    def put(self, name: str, slots: torch.Tensor, rows: torch.Tensor) -> None:
        """Stores rows, as near as the format allows."""
        index, device = self.index(slots), self.trial.device
        if self.kind == "token":
            scales = (rows.abs().amax(-1).float() / LARGEST[self.dtype]).clamp(min=1e-20)
            self.tensors[SCALE_OF[name]][index] = scales.to(device)
            rows = rows / scales[..., None]
        bits(self.tensors[name])[index] = encode(self.dtype, rows / self.layer_scales.get(name, 1.0)).to(device)

    def random_rows(self, name: str, tokens: int) -> torch.Tensor:
        """float32 rows of differing sizes. Values have a mean, so that a long context does not average to nothing."""
        heads, width, trial = self.spec.num_kv_heads, self.widths[name], self.trial
        rows = trial.randn(tokens, heads, width) * (0.6 + 0.8 * trial.rand(tokens, heads, 1))
        return rows + 0.5 * trial.randn(heads, width) if name == "value" else rows

    def fill(self, slots: torch.Tensor) -> None:
        for name in self.widths:
            self.put(name, slots, self.random_rows(name, len(slots)))

    def poison(self, kind: str = "nan") -> None:
        """Fills every slot and token scale with "nan", "inf" or a "large" number, or with what the format has."""
        number = {"nan": math.nan, "inf": math.inf, "large": 3e4}[kind]
        for name, tensor in self.tensors.items():
            if self.kind and name in self.widths:
                bits(tensor).fill_(_NAN_BYTES.get(self.dtype, 0xFF) if kind == "nan" else 0x77)
            else:
                tensor.fill_(number)

    def scramble(self) -> None:
        """Fills every slot with other finite numbers, so that a stray write shows whatever it writes."""
        for name, tensor in self.tensors.items():
            if name in self.widths:
                rows = self.trial.randn(*tensor.shape[:-1], self.widths[name]) * LARGEST.get(self.dtype, 3) / 3
                bits(tensor).copy_(encode(self.dtype, rows))
            else:
                tensor.copy_((0.5 + self.trial.rand(*tensor.shape)) * 30 / LARGEST[self.dtype])

    def contents(self) -> dict[str, torch.Tensor]:
        """Everything that the layer holds, for `expect.unchanged`."""
        single = {SCALE_OF[name]: getattr(self.layer, SCALE_OF[name]) for name in self.layer_scales}
        return {f"layer.{name}": tensor for name, tensor in (self.tensors | single).items()}

    def check_guards(self, clause: Clause) -> None:
        for guard in self._guards:
            guard.check(clause, "the cache")
