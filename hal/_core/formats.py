"""The number formats, one record each. Specs hold their names, so that specs are plain JSON.

The command line lists them in its help, so only the functions here import torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from hal._core.errors import HalError
from hal._core.values import show

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Format:
    """Says how a row of keys or values is stored. A spec's are in `CacheSpec.formats`. Only backends' authors need it.

    An element is its stored number times the scale of its group, if it has one, and times the layer's `k_scale` or
    `v_scale`, if it has that. The scales of groups lie within the row.
    """

    name: str
    """The name by which specs, capabilities and saved files know it."""
    _: KW_ONLY
    storage: str = "uint8"
    """The name of the torch dtype of the cache's tensor."""
    bits: int = 0
    """The bits of a number. It is 0 if the row is made of `parts`."""
    parts: tuple[Part, ...] = ()
    """The runs of numbers in a row that has groups, or that mixes formats."""
    scales: str | None = None
    """The kind of `k_scale` and `v_scale` that it has by default, or None if it takes none."""
    token_scale: str = "float32"
    """The name of the torch dtype of a `"token"` scale."""
    largest: float = 0.0
    """The magnitude at which a number that has a scale saturates."""
    integer: bool = False
    """Whether its numbers are whole."""
    latent: bool = False
    """Whether it is only for MLA, whose latent must then be its first part."""
    aliases: tuple[str, ...] = ()
    """Other names that it may be given by."""
    compared: bool = False
    """Whether `hal plan` gives it a column."""
    pack: Callable[[Tensor], Tensor] | None = None
    """Stores float32 numbers that are in range, if converting them to `storage` does not."""
    unpack: Callable[[Tensor], Tensor] | None = None
    """The inverse of `pack`, in any dtype."""
    fit_rotated: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
    """Gives the numbers and the `"token"` scales of rotated rows, if it has a rule of its own for those."""

    @staticmethod
    def names() -> tuple[str, ...]:
        """Lists the formats that kv-hal knows."""
        return tuple(FORMATS)

    @staticmethod
    def named(dtype: str | torch.dtype) -> Format:
        """Returns the format with this name or alias. Any other torch dtype gives one that stores numbers as they are.

        Raises:
            HalError: If `dtype` is neither.
        """
        name = dtype_name(dtype)
        return FORMATS.get(name) or Format(name, storage=name, bits=8 * storage_dtype(name).itemsize)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The torch dtype of the cache's tensor."""
        return storage_dtype(self.storage)

    @cached_property
    def quantised(self) -> bool:
        """Whether it is anything but a plain float."""
        return bool(self.scales or self.parts)

    def misfit(self, width: int, latent_dim: int | None = None) -> str | None:
        """Returns why a row cannot have `width` numbers, of which MLA's latent has `latent_dim`, or None if it can."""
        if self.latent:
            latent, rope = (part.width for part in self.parts)
            if (latent_dim, width) != (latent, latent + rope):
                found = f"{latent_dim} and {width - latent_dim}" if latent_dim else f"heads of {width} without a latent"
                return f"{self.name} is only for MLA with latent_dim={latent} and rope_dim={rope}, not for {found}."
        if not self.parts and width * self.bits % 8 == 0:
            return None
        fixed, rest = sum(part.width for part in self.parts), [part for part in self.parts if not part.width]
        if self.parts and not rest:
            return None if width == fixed else f"A row of {self.name} has {fixed} numbers, not {width}."
        multiple = (rest[0].group or 8 // rest[0].numbers.bits or 1) if rest else 8 // self.bits
        if width > fixed and (width - fixed) % multiple == 0:
            return None
        sizes = f"{f'{fixed} plus ' if fixed else ''}{'even' if multiple == 2 else f'multiples of {multiple}'}"
        return f"{self.name} packs {multiple} numbers together: head sizes must be {sizes}, not {width}."

    def row_bytes(self, width: int) -> int:
        """Returns the bytes of a row of `width` numbers, without its `"token"` scale."""
        return sum(part.nbytes(count) for part, count in self._runs(width)) if self.parts else width * self.bits // 8

    def row_length(self, width: int) -> int:
        """Returns the size of the last axis of a tensor whose rows have `width` numbers."""
        return self.row_bytes(width) // self.dtype.itemsize

    def encode(self, rows: Tensor, scales: Tensor | None = None, rotated: bool = False) -> tuple[Tensor, Tensor | None]:
        """Stores rows as the contract says, in plain torch.

        Args:
            rows: `[n, width]`, in any float dtype.
            scales: The rows' fixed scales, `[n]` or one number. Without them, a format that takes scales computes them.
            rotated: Whether the rows have been rotated.

        Returns:
            The stored rows `[n, row_length(width)]`, and the `"token"` scales `[n]` if it computed any.
        """
        if self.scales is None:
            return self._stored(rows, rotated), None
        rows = rows.float()
        if scales is not None:
            return self._stored(rows / scales.reshape(-1, 1), rotated), None
        if rotated and self.fit_rotated:
            numbers, scales = self.fit_rotated(rows)
            return self._packed(numbers), scales.to(storage_dtype(self.token_scale))
        scales = _over(rows.abs().amax(-1), self.largest).to(storage_dtype(self.token_scale))
        return self._stored(_divided(rows, scales.float()), rotated), scales

    def decode(self, stored: Tensor, width: int, scales: Tensor | None = None) -> Tensor:
        """The inverse of `encode`, which gives float32 `[n, width]`.

        Args:
            stored: The stored rows, in `dtype` or as bytes.
            width: The numbers in a row.
            scales: The rows' scales of any kind, `[n]` or one number, if the format takes scales.
        """
        import torch

        if self.parts:
            runs = self._runs(width)
            pieces = stored.view(torch.uint8).split([part.nbytes(count) for part, count in runs], dim=1)
            rows = torch.cat([part.decode(piece, count) for (part, count), piece in zip(runs, pieces, strict=True)], 1)
        else:
            rows = (self.unpack(stored) if self.unpack else stored.view(self.dtype)).float()
        return rows if scales is None else rows * scales.float().reshape(-1, 1)

    def _runs(self, width: int) -> list[tuple[Part, int]]:
        rest = width - sum(part.width for part in self.parts)
        return [(part, part.width or rest) for part in self.parts]

    def _stored(self, rows: Tensor, rotated: bool) -> Tensor:
        """Rows that have been divided by their scales. They saturate, except that a plain float keeps an infinity."""
        import torch

        if self.parts:
            runs = self._runs(rows.shape[1])
            pieces = rows.float().split([count for _, count in runs], dim=1)
            return torch.cat([part.encode(piece, rotated) for (part, _), piece in zip(runs, pieces, strict=True)], 1)
        if self.largest:
            return self._packed(rows.clamp(-self.largest, self.largest))
        if rows.dtype is self.dtype:
            return rows
        rows, largest = rows.float(), torch.finfo(self.dtype).max
        return self._packed(rows.where(rows.isinf(), rows.clamp(-largest, largest)))

    def _packed(self, numbers: Tensor) -> Tensor:
        if self.integer:
            numbers = numbers.nan_to_num(0.0).round()
        return self.pack(numbers).view(self.dtype) if self.pack else numbers.to(self.dtype)


@dataclass(frozen=True)
class Part:
    """A run of a row's numbers. Its bytes are the numbers, and then a scale for each `group` of them if it has any.

    width: how many numbers it has. With 0 it takes those that the other parts leave.
    fit: gives the scales of groups from their largest magnitudes. They are then rounded to the format `scale`.
    refit: a second such rule. A group of a rotated row takes whichever scale gives it the smaller squared error.
    """

    numbers: Format
    width: int = 0
    group: int = 0
    scale: Format | None = None
    fit: Callable[[Tensor], Tensor] | None = None
    refit: Callable[[Tensor], Tensor] | None = None

    def nbytes(self, count: int) -> int:
        return self.numbers.row_bytes(count) + (self.scale.row_bytes(count // self.group) if self.scale else 0)

    def encode(self, rows: Tensor, rotated: bool) -> Tensor:
        """float32 [n, count] as uint8 [n, nbytes(count)]."""
        import torch

        if self.scale is None or self.fit is None:
            return _as_bytes(self.numbers, rows)
        groups = rows.reshape(-1, self.group)
        largest, best = groups.abs().amax(1, keepdim=True), None
        for fit in (self.fit, self.refit) if rotated and self.refit else (self.fit,):
            scales = _as_bytes(self.scale, fit(largest))
            stored = torch.cat([_as_bytes(self.numbers, groups / self.scale.decode(scales, 1)), scales], dim=1)
            if best is not None:
                new, old = ((self.decode(each, self.group) - groups).square().sum(1) for each in (stored, best))
                stored = stored.where((new < old)[:, None], best)
            best = stored
        pieces = stored.unflatten(0, (len(rows), rows.shape[1] // self.group)).tensor_split([-scales.shape[1]], dim=2)
        return torch.cat([piece.flatten(1) for piece in pieces], dim=1)

    def decode(self, stored: Tensor, count: int) -> Tensor:
        import torch

        # Each is copied, because it may lie where its dtype is not aligned.
        pieces = stored.tensor_split([self.numbers.row_bytes(count)], dim=1)
        numbers, scales = (piece.clone(memory_format=torch.contiguous_format) for piece in pieces)
        rows = self.numbers.decode(numbers, count)
        if self.scale is None:
            return rows
        return rows * self.scale.decode(scales, count // self.group).repeat_interleave(self.group, dim=1)


def _as_bytes(stored_as: Format, numbers: Tensor) -> Tensor:
    import torch

    return stored_as.encode(numbers, numbers.new_ones(()))[0].contiguous().view(torch.uint8)


def _over(numbers: Tensor, divisor: float) -> Tensor:
    return numbers / numbers.new_tensor(divisor)  # a GPU multiplies by a Python divisor's inverse


def _divided(rows: Tensor, scales: Tensor) -> Tensor:
    return rows / scales.masked_fill(scales == 0, 1.0)[..., None]


def _pack_nibbles(codes: Tensor) -> Tensor:
    whole = codes.char()
    return (whole[:, 0::2] & 0xF) | (whole[:, 1::2] << 4)


def _unpack_int4(stored: Tensor) -> Tensor:
    import torch

    pairs = stored.view(torch.int8)
    return torch.stack([(pairs << 4) >> 4, pairs >> 4], dim=-1).flatten(1)


def _fit_int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    """By clause 5.7 of the contract, the numbers are from -8 to 7, and a scale may be negative."""
    above, below = rows.amax(-1), -rows.amin(-1)
    upright, mirrored = (above / 7).maximum(below / 8), (below / 7).maximum(above / 8)
    units = upright.where(upright <= mirrored, -mirrored)
    exact = _divided(rows, units)
    numbers = exact.round().clamp(-8, 7)
    return numbers, units * (exact.square().sum(-1) / (exact * numbers).sum(-1).clamp(min=1))


def _pack_e2m1(numbers: Tensor) -> Tensor:
    # Its numbers are 0.5 apart up to 2, 1 apart up to 4, and then 2 apart. A NaN lives on in its group's scale.
    size = numbers.abs().nan_to_num(0.0)
    codes = (2 * size).round().minimum(size.round() + 2).minimum((size / 2).round() + 4)
    return _pack_nibbles(codes + 8 * numbers.signbit())


def _unpack_e2m1(stored: Tensor) -> Tensor:
    import torch

    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=stored.device)
    return torch.cat([sizes, -sizes])[_unpack_int4(stored).int()]


def _fit_nvfp4(largest: Tensor, top: float = 6) -> Tensor:
    """It is at least e4m3's smallest number, so that a small group is not lost with its scale."""
    return _over(largest, top).clamp(min=2.0**-9)


def _exponents(numbers: Tensor) -> Tensor:
    """The exponent fields of float32 numbers that are not negative."""
    import torch

    return (numbers.view(torch.int32) >> 23) & 0xFF


def _powers_of_two(exponents: Tensor) -> Tensor:
    """The inverse of `_exponents`, as e8m0 has it: 0 is 2^-127, and 255 is NaN."""
    import torch

    powers = (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return powers.masked_fill(exponents == 255, torch.nan)


def _fit_mxfp4(largest: Tensor) -> Tensor:
    return _powers_of_two(_exponents(largest.clamp(max=2.0**127))) / 4


def _fit_ds_mla(largest: Tensor) -> Tensor:
    """It is rounded up to a power of two, because FlashMLA reads only the exponent on some chips."""
    wanted = _over(largest, 448).clamp(1e-4, 2.0**119)
    below = _powers_of_two(_exponents(wanted))
    return below.where(below == wanted, 2 * below)


_FLOAT32 = Format("float32", storage="float32", bits=32, aliases=("fp32",))
_BFLOAT16 = Format("bfloat16", storage="bfloat16", bits=16, aliases=("bf16",))
_E8M0 = Format("e8m0", bits=8, largest=2.0**127, pack=lambda x: _exponents(x).byte(), unpack=_powers_of_two)
_E2M1 = Format("e2m1", bits=4, largest=6.0, pack=_pack_e2m1, unpack=_unpack_e2m1)
_E4M3 = Format(
    "float8_e4m3fn",
    storage="float8_e4m3fn",
    bits=8,
    scales="layer",
    largest=448.0,
    aliases=("fp8", "fp8_e4m3"),
    compared=True,
)
FORMATS = {
    each.name: each
    for each in (
        _FLOAT32,
        Format("float16", storage="float16", bits=16, aliases=("fp16",)),
        _BFLOAT16,
        _E4M3,
        Format("float8_e5m2", storage="float8_e5m2", bits=8, scales="layer", largest=57344.0, aliases=("fp8_e5m2",)),
        Format("float8_e4m3fnuz", storage="float8_e4m3fnuz", bits=8, scales="layer", largest=240.0),
        Format("int8", storage="int8", bits=8, scales="token", largest=127.0, integer=True, compared=True),
        Format(
            "int4",
            bits=4,
            scales="token",
            largest=7.0,
            integer=True,
            compared=True,
            pack=_pack_nibbles,
            unpack=_unpack_int4,
            fit_rotated=_fit_int4,
        ),
        Format(
            "nvfp4",
            parts=(Part(_E2M1, group=16, scale=_E4M3, fit=_fit_nvfp4, refit=partial(_fit_nvfp4, top=4)),),
            scales="layer",
            largest=6 * 448.0,
        ),
        Format("mxfp4", parts=(Part(_E2M1, group=32, scale=_E8M0, fit=_fit_mxfp4),)),
        Format(
            "fp8_ds_mla",
            parts=(Part(_E4M3, 512, group=128, scale=_FLOAT32, fit=_fit_ds_mla), Part(_BFLOAT16, 64)),
            latent=True,
        ),
    )
}
FLOATS = tuple(name for name, each in FORMATS.items() if not each.quantised)
FP8 = tuple(name for name, each in FORMATS.items() if each.storage.startswith("float8"))


def dtype_name(dtype: object) -> str:
    """The canonical name of a format or of a torch dtype, from any of its names or from the dtype itself."""
    if isinstance(dtype, str):
        if dtype in FORMATS:
            return FORMATS[dtype].name
        name = dtype.strip().lower().removeprefix("torch.")
        for each in FORMATS.values():
            if name == each.name or name in each.aliases:
                return each.name
    import torch

    found = vars(torch).get(name) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise HalError(f"Unknown dtype {show(dtype)}. Use a torch dtype or one of: {', '.join(FORMATS)}.")
    return str(found).removeprefix("torch.")


def storage_dtype(name: str) -> torch.dtype:
    """The torch dtype of the tensors that hold numbers with this canonical name."""
    import torch

    dtype: torch.dtype = getattr(torch, FORMATS[name].storage if name in FORMATS else name)
    return dtype
