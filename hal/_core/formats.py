"""The number formats, one record each. Specs hold their names, so that specs are plain JSON.

The command line lists them in its help, so only the functions here import torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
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

    def misfit(self, width: int) -> str | None:
        """Returns why a row cannot have `width` numbers, or None if it can."""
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
            return self._stored(rows), None
        rows = rows.float()
        if scales is not None:
            return self._stored(rows / scales.reshape(-1, 1)), None
        if rotated and self.fit_rotated:
            numbers, scales = self.fit_rotated(rows)
            return self._packed(numbers), scales.to(storage_dtype(self.token_scale))
        scales = _spanning(rows, self.largest).to(storage_dtype(self.token_scale))
        return self._stored(_divided(rows, scales.float())), scales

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

    def _stored(self, rows: Tensor) -> Tensor:
        """Rows that have been divided by their scales. They saturate, except that a plain float keeps an infinity."""
        import torch

        if self.parts:
            runs = self._runs(rows.shape[1])
            pieces = rows.float().split([count for _, count in runs], dim=1)
            return torch.cat([part.encode(piece) for (part, _), piece in zip(runs, pieces, strict=True)], dim=1)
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
    top: what a group's largest magnitude is divided by to give its scale, if that is not the largest number.
    """

    numbers: Format
    width: int = 0
    group: int = 0
    scale: Format | None = None
    top: float = 0.0

    def nbytes(self, count: int) -> int:
        return self.numbers.row_bytes(count) + (self.scale.row_bytes(count // self.group) if self.scale else 0)

    def encode(self, rows: Tensor) -> Tensor:
        """float32 [n, count] as uint8 [n, nbytes(count)]."""
        import torch

        def as_bytes(stored_as: Format, numbers: Tensor) -> Tensor:
            return stored_as.encode(numbers, numbers.new_ones(()))[0].contiguous().view(torch.uint8)

        if self.scale is None:
            return as_bytes(self.numbers, rows)
        groups = rows.unflatten(1, (-1, self.group))
        scales = as_bytes(self.scale, _spanning(groups, self.top or self.numbers.largest))
        numbers = _divided(groups, self.scale.decode(scales, groups.shape[1]))
        return torch.cat([as_bytes(self.numbers, numbers.flatten(1)), scales], dim=1)

    def decode(self, stored: Tensor, count: int) -> Tensor:
        import torch

        # Each is copied, because it may lie where its dtype is not aligned.
        pieces = stored.tensor_split([self.numbers.row_bytes(count)], dim=1)
        numbers, scales = (piece.clone(memory_format=torch.contiguous_format) for piece in pieces)
        rows = self.numbers.decode(numbers, count)
        if self.scale is None:
            return rows
        return rows * self.scale.decode(scales, count // self.group).repeat_interleave(self.group, dim=1)


def _spanning(rows: Tensor, largest: float) -> Tensor:
    return rows.abs().amax(-1) / rows.new_tensor(largest)  # a GPU multiplies by a Python divisor's inverse


def _divided(rows: Tensor, scales: Tensor) -> Tensor:
    return rows / scales.masked_fill(scales == 0, 1.0)[..., None]


def _pack_int4(numbers: Tensor) -> Tensor:
    whole = numbers.char()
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


FORMATS = {
    each.name: each
    for each in (
        Format("float32", storage="float32", bits=32, aliases=("fp32",)),
        Format("float16", storage="float16", bits=16, aliases=("fp16",)),
        Format("bfloat16", storage="bfloat16", bits=16, aliases=("bf16",)),
        Format(
            "float8_e4m3fn",
            storage="float8_e4m3fn",
            bits=8,
            scales="layer",
            largest=448.0,
            aliases=("fp8", "fp8_e4m3"),
            compared=True,
        ),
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
            pack=_pack_int4,
            unpack=_unpack_int4,
            fit_rotated=_fit_int4,
        ),
    )
}
FLOATS = tuple(name for name, each in FORMATS.items() if not each.quantised)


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
