"""Checks of tensors' metadata. None of them reads a tensor's elements or waits for a device."""

import array
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np
import torch

from hal._core.dtypes import dtype_name
from hal._core.errors import HalError

Indices: TypeAlias = "torch.Tensor | Sequence[int] | Sequence[Sequence[int]] | Sequence[Sequence[Sequence[int]]]"

INDEX_DTYPES = (torch.int64, torch.int32)
_STRIDED = torch.strided


def require_dense(name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise HalError(f"{name} must be a torch.Tensor, not {'None' if tensor is None else type(tensor).__name__}.")
    if tensor.layout is not _STRIDED or tensor.is_nested:
        raise HalError(f"{name} is sparse or nested. Pass a dense tensor.")
    return tensor


def require_tensor(
    name: str, tensor: object, shape: tuple[int, ...], dtypes: Collection[torch.dtype], device: torch.device
) -> torch.Tensor:
    dense = require_dense(name, tensor)
    if dense.shape != shape:
        raise HalError(f"{name} has shape {tuple(dense.shape)}, but must have shape {shape}.")
    if dense.dtype not in dtypes:
        wanted = " or ".join(map(dtype_name, dtypes))
        raise HalError(f"{name} has dtype {dtype_name(dense.dtype)}, but must be {wanted}. Convert it with .to().")
    if dense.device != device:
        raise HalError(f"{name} is on device {dense.device}, but must be on {device}. Move it with .to().")
    return dense


def index_tensor(name: str, indices: object, padding: int | None = None) -> torch.Tensor:
    """An int32 or int64 tensor, from one or from nested lists. With `padding`, innermost lists may be ragged."""
    if isinstance(indices, list | tuple | range):
        return torch.from_numpy(_from_lists(name, indices, padding))
    if isinstance(indices, np.ndarray) and indices.dtype in (np.int32, np.int64):
        return torch.from_numpy(indices.copy())
    if not isinstance(indices, torch.Tensor):
        raise HalError(f"{name} must be an int32 or int64 tensor, or a list, not {type(indices).__name__}.")
    if require_dense(name, indices).dtype not in INDEX_DTYPES:
        raise HalError(f"{name} has dtype {dtype_name(indices.dtype)}, but must be int32 or int64.")
    if indices.is_meta:
        raise HalError(f"{name} is on the meta device, so it has no values. Pass a real tensor.")
    return indices


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _from_lists(name: str, lists: Sequence[object], padding: int | None) -> np.ndarray:
    outer: list[int] = []
    rows: list = [lists]  # type: ignore[type-arg]
    try:
        while len(outer) < 2 and len(rows[0]) and _is_row(rows[0][0]):
            outer.append(len(rows[0]))
            if any(len(row) != outer[-1] for row in rows):
                raise ValueError("its lists differ in length")
            rows = [item for row in rows for item in row]
        width = max(map(len, rows))
        flat = array.array("q")
        for row in rows:
            if len(row) and isinstance(row[0], bool):
                raise TypeError("it holds booleans")
            flat.fromlist(row if isinstance(row, list) else list(row))
            if len(row) < width:
                if padding is None:
                    raise ValueError("its lists differ in length")
                flat.fromlist([padding] * (width - len(row)))
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise HalError(f"{name} must be evenly nested lists of 64-bit integers: {error}.") from None
    return np.frombuffer(flat, dtype=np.int64).reshape(*outer, width)


def extent(tensor: torch.Tensor) -> int:
    """Bytes from the tensor's first element to the end of its last."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def require_writable(name: str, tensor: torch.Tensor) -> None:
    """Refuses views such as `expand` makes, in which one write would land in several elements."""
    if tensor.is_contiguous():
        return
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise HalError(f"{name} overlaps itself (strides {tensor.stride()}). Give each element its own memory.")
        reach += (size - 1) * stride


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors on one device share a byte. Interleaved views that do not are told apart."""
    if not -extent(second) < second.data_ptr() - first.data_ptr() < extent(first) or first.is_meta:
        return False

    def addresses(tensor: torch.Tensor) -> np.ndarray:
        # numpy solves for a common address without reading one, so device pointers are safe.
        size = tensor.element_size()
        interface = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * size for stride in tensor.stride()),
            "typestr": f"|V{size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(np.may_share_memory(addresses(first), addresses(second), max_work=100_000))  # type: ignore[arg-type]
