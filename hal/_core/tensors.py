"""Checks of tensor arguments. None of them reads a tensor's elements or waits for a device."""

import array
import operator
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from hal._core import dlpack
from hal._core.errors import HalError
from hal._core.formats import dtype_name
from hal._core.values import MOST_INDICES

Indices: TypeAlias = (
    "torch.Tensor | np.ndarray | Sequence[int] | Sequence[Sequence[int]] | Sequence[Sequence[Sequence[int]]]"
)

INDEX_DTYPES = (torch.int64, torch.int32)
_LISTS = list, tuple, range
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_PLAIN_FUNCTIONS = vars(Tensor)["__torch_function__"].__func__, torch.nn.Parameter.__torch_function__


def require_dense(name: str, given: object) -> Tensor:
    """The gate for every tensor argument. Returns a tensor whose address, shape and strides lead to its numbers."""
    tensor = given if type(given) is Tensor else _plain(name, given)
    try:
        if tensor.is_nested:
            raise _not_in_memory(name, tensor)
        storage = tensor.untyped_storage()
        room = storage.data_ptr() + storage.nbytes() - tensor.data_ptr()
    except RuntimeError:
        raise _not_in_memory(name, tensor) from None
    if room < (tensor.nbytes if tensor.is_contiguous() else extent(tensor)) and tensor.numel() and not tensor.is_meta:
        raise HalError(f"{name}'s storage was freed or shrunk, so its numbers are gone. Pass a tensor that has them.")
    if tensor.is_neg():  # only complex tensors have the conjugate bit, and no argument may be complex
        raise HalError(f"{name} is a lazily negated view, so its memory holds other numbers. Call .resolve_neg().")
    return tensor


def as_tensor(tensor: object, name: str = "tensor") -> Tensor:
    """Returns a torch tensor over the memory of any object that has `__dlpack__`, as every call does for its arguments.

    Only an adapter that slices or reshapes another framework's tensors needs this.

    Kernels read a tensor through its address. So every call takes plain tensors, `Parameter`s and subclasses that
    override no operation, but refuses these:

    - DTensors, fake tensors, and other subclasses with their own `__torch_dispatch__` or `__torch_function__`
    - sparse and nested tensors, and tensors inside `vmap`, `grad` or `functionalize`
    - tensors whose storage was freed or shrunk, and lazily negated views

    Args:
        tensor: A tensor of torch, numpy, Paddle or any other framework.
        name: What an error calls it.

    Raises:
        HalError: If its memory cannot be shared, or does not hold its numbers.
    """
    return require_dense(name, tensor)


def _plain(name: str, given: object) -> Tensor:
    """A Parameter as it is. A subclass that changes no operation, or another framework's tensor, as a plain one."""
    if not isinstance(given, Tensor):
        if dlpack.is_tensor(given):
            return dlpack.shared(name, given)
        found = "None" if given is None else type(given).__name__
        raise HalError(f"{name} must be a torch.Tensor, or another tensor that has __dlpack__, not {found}.")
    kind = type(given)
    if kind is torch.nn.Parameter:
        return given
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    if kind.__torch_dispatch__ is not _PLAIN_DISPATCH or function not in _PLAIN_FUNCTIONS:
        raise HalError(
            f"{name} is a {kind.__name__}, whose numbers may not be what its memory holds. "
            "Pass a plain tensor, such as a DTensor's .to_local()."
        )
    if given.layout is not torch.strided:
        raise _not_in_memory(name, given)
    return Tensor.as_subclass(given, Tensor)


def _not_in_memory(name: str, tensor: Tensor) -> HalError:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return HalError(f"{name} is sparse or nested. Pass a dense tensor.")
    return HalError(f"{name} has no memory of its own, as inside vmap, grad or functionalize. Pass a plain tensor.")


def require_made(tensor: Tensor) -> Tensor:
    """Checks a tensor that torch has just made for a kernel: a mode or a transform may have made a stand-in."""
    try:
        if type(tensor) is Tensor and (tensor.data_ptr() or not tensor.numel()):
            return tensor
    except RuntimeError:
        pass
    raise HalError("New tensors have no memory here, as under FakeTensorMode or torch.func. Call kv-hal outside it.")


def require_tensor(
    name: str, tensor: object, shape: tuple[int, ...], dtypes: Collection[torch.dtype], device: torch.device
) -> Tensor:
    dense = require_dense(name, tensor)
    if dense.shape != shape:
        raise HalError(f"{name} has shape {tuple(dense.shape)}, but must have shape {shape}.")
    if dense.dtype not in dtypes:
        wanted = " or ".join(map(dtype_name, dtypes))
        raise HalError(f"{name} has dtype {dtype_name(dense.dtype)}, but must be {wanted}. {_mend(dense, dtypes)}")
    if dense.device != device:
        raise HalError(f"{name} is on device {dense.device}, but must be on {device}. Move it with .to().")
    return dense


class TensorForm:
    """The shape, strides, dtype and device of a tensor that has passed its checks.

    Every layer of a step brings tensors of the same forms. So the first layer's are checked in full, and each later
    one is only compared with them. A tensor that differs takes the full checks, which give the reason for a refusal.
    """

    __slots__ = "device", "dtype", "extent", "shape", "strides"

    def __init__(self, checked: Tensor) -> None:
        self.shape, self.strides = checked.shape, checked.stride()
        self.dtype, self.device, self.extent = checked.dtype, checked.device, extent(checked)

    def address_of(self, given: Any) -> int:
        """The address of a plain tensor that has this form and passes the gate. For anything else it is 0."""
        try:
            if (
                type(given) is Tensor
                and given.shape == self.shape
                and given.stride() == self.strides
                and given.dtype is self.dtype
                and given.device == self.device
                and not given.is_neg()
            ):
                address, storage = given.data_ptr(), given.untyped_storage()
                return address if address + self.extent <= storage.data_ptr() + storage.nbytes() else 0
        except RuntimeError:  # it is sparse or nested, or has no memory
            pass
        return 0


def _mend(tensor: Tensor, dtypes: Collection[torch.dtype]) -> str:
    if tensor.dtype in (torch.uint8, torch.int8) and torch.bool not in dtypes:
        return "If it holds another format's bytes, reinterpret them with .view(dtype)."
    if set(dtypes) == {torch.uint8}:
        return "Packed rows are bytes, which .to() would destroy. Check that the spec names the format that it holds."
    return "Convert it with .to()."


def leading(name: str, given: object, count: int) -> Tensor:
    """The first `count` rows of a tensor that may be padded past them."""
    tensor = require_dense(name, given)
    rows = tensor.shape[0] if tensor.ndim else -1
    if rows < count:
        raise HalError(f"{name} has shape {tuple(tensor.shape)}, but needs at least {count} rows, one for each token.")
    return tensor if rows == count else tensor[:count]


def index_tensor(name: str, indices: object, padding: int | None = None) -> Tensor:
    """An int32 or int64 tensor, from one or from nested lists. With `padding`, innermost lists may be ragged."""
    if isinstance(indices, np.ndarray) and indices.dtype in (np.int32, np.int64):
        if indices.size > MOST_INDICES:
            raise too_many(name)
        in_place = indices.flags.behaved and not any(x < 0 or x % indices.itemsize for x in indices.strides)
        return torch.from_numpy(indices if in_place else indices.copy())
    if dlpack.is_tensor(indices):
        tensor = require_dense(name, indices)
        if tensor.dtype not in INDEX_DTYPES:
            raise HalError(f"{name} has dtype {dtype_name(tensor.dtype)}, but must be int32 or int64.")
        if tensor.is_meta:
            raise HalError(f"{name} is on the meta device, so it has no values. Pass a real tensor.")
        if tensor.numel() > MOST_INDICES:
            raise too_many(name)
        return tensor
    if isinstance(indices, _LISTS):
        return torch.from_numpy(_from_lists(name, indices, padding))
    raise HalError(f"{name} must be an int32 or int64 tensor, or a list, not {type(indices).__name__}.")


def too_many(name: str) -> HalError:
    return HalError(f"{name} holds more than {MOST_INDICES:,} numbers, which is the limit. Split the work.")


def native(name: str, given: Any) -> Any:
    """Another framework's tensor as torch's, for code that also takes lists and arrays. All else stays as it is."""
    return require_dense(name, given) if dlpack.is_tensor(given) and not isinstance(given, np.ndarray) else given


def is_list(item: object) -> bool:
    return isinstance(item, _LISTS) or getattr(native("A list's tensor", item), "ndim", 0) > 0


def _from_lists(name: str, nested: Sequence[object], padding: int | None) -> np.ndarray:
    outer: list[int] = []
    lists: list[Any] = [nested]
    try:
        while len(outer) < 2 and len(lists[0]) and is_list(lists[0][0]):
            outer.append(len(lists[0]))
            if any(len(each) != outer[-1] for each in lists):
                raise ValueError("its lists differ in length")
            if len(lists) * outer[-1] > MOST_INDICES:
                raise too_many(name)
            lists = [x if type(x) is list else native("A list's tensor", x) for each in lists for x in each]
        width = max(map(len, lists))
        if len(lists) * width > MOST_INDICES:
            raise too_many(name)
        flat = array.array("q")
        for each in lists:
            _append(flat, each)
            if len(each) < width:
                if padding is None:
                    raise ValueError("its lists differ in length")
                flat.extend(array.array("q", [padding]) * (width - len(each)))
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise HalError(f"{name} must be evenly nested lists of 64-bit integers: {error}.") from None
    return np.frombuffer(flat, dtype=np.int64).reshape(*outer, width)


def _append(flat: "array.array[int]", numbers: Any) -> None:
    if isinstance(numbers, Tensor):
        numbers = numbers.tolist()
    if len(numbers) and isinstance(numbers[0], bool):
        raise TypeError("it holds booleans")
    if isinstance(numbers, list):
        flat.fromlist(numbers)
    else:
        flat.extend(iter(numbers))


def extent(tensor: Tensor) -> int:
    """Bytes from the tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    shape, strides = tensor.shape, tensor.stride()
    return (sum(map(operator.mul, shape, strides)) - sum(strides) + 1) * tensor.itemsize


def require_writable(name: str, tensor: Tensor) -> None:
    """Refuses read-only memory, and views such as `expand` makes, in which one write would land in several elements."""
    if dlpack.is_read_only(tensor):
        raise HalError(f"{name} is read-only, or its framework shares only a copy. Pass a tensor that can be written.")
    if tensor.is_contiguous():
        return
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise HalError(f"{name} overlaps itself (strides {tensor.stride()}). Give each element its own memory.")
        reach += (size - 1) * stride


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors on one device share a byte. Interleaved views that do not are told apart."""
    if not -extent(second) < second.data_ptr() - first.data_ptr() < extent(first) or first.is_meta:
        return False

    def addresses(tensor: Tensor) -> np.ndarray:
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
