"""Packed rows, and their memory. They lie head after head, with each head's entries in order."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from hal._core import memory
from hal._core.arithmetic import round_up
from hal._core.fields import Field

Rows = dict[str, torch.Tensor]
"""By field name, contiguous tensors [entries, ...]."""
Chunks = Mapping[Field, np.ndarray]
"""By field, uint8 views [chunks, heads, tokens, bytes] of a host buffer: a store's records, or a peer's blocks."""
Counts = Mapping[Field, int]
"""How many entries, tokens or sequences of each field lie together."""

ALIGNMENT = 64
CPU = torch.device("cpu")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory as uint8 [bytes]."""
    return tensor.view(-1).view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


def packed_bytes(counts: Counts) -> int:
    return sum(round_up(field.nbytes * count, ALIGNMENT) for field, count in counts.items())


def padding_bytes(fields: Sequence[Field]) -> int:
    """The most that `packed_bytes` adds to the rows themselves."""
    return sum(ALIGNMENT for field in fields if field.nbytes % ALIGNMENT)


def carve(buffer: torch.Tensor, counts: Counts) -> Rows:
    """Lays the fields one after another in a uint8 buffer."""
    rows, start = {}, 0
    for field, count in counts.items():
        size = field.nbytes * count
        rows[field.name] = buffer[start : start + size].view(field.dtype).view(count, *field.shape)
        start += round_up(size, ALIGNMENT)
    return rows


def allocate(groups: Sequence[Counts], device: torch.device = CPU) -> list[Rows]:
    """Host rows for copies from or to `device`, in one piece: faults on small pages would cost more than the copy."""
    sizes = [packed_bytes(counts) for counts in groups]
    pieces = (memory.recycled_bytes(sum(sizes)) if device == CPU else new_bytes(sum(sizes), device)).split(sizes)
    for piece, counts in zip(pieces, groups, strict=True):
        if any(field.nbytes * count % ALIGNMENT for field, count in counts.items()):
            piece.zero_()  # or the padding would hold some other sequence's bytes
    return [carve(piece, counts) for piece, counts in zip(pieces, groups, strict=True)]


def new_bytes(nbytes: int, device: torch.device, on_device: bool = False) -> torch.Tensor:
    """uint8 [nbytes] with any contents: on `device`, or on the host and pinned if the device can copy from that."""
    accelerator = torch.accelerator.current_accelerator() if device != CPU else None
    pinned = not on_device and accelerator is not None and accelerator.type == device.type
    with memory.allocating(f"{nbytes:,} bytes for a transfer"), torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device=device if on_device else CPU, pin_memory=pinned)
