"""Other frameworks' tensors, as torch tensors over the same memory."""

import ctypes
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from hal._core.errors import HalError, summarise

_READ_ONLY, _COPIED = 1, 2


class _Described(ctypes.Structure):
    """DLPack's `DLTensor`, which is how an unversioned capsule begins."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Described),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Checked:
    """Shows torch a capsule only after a look inside. torch ignores its flags, and aborts at a negative stride."""

    def __init__(self, given: Any) -> None:
        self._given, self.flags = given, 0

    def __dlpack_device__(self) -> Any:
        return self._given.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._given.__dlpack__(**options)
        address = _address_of(capsule, kind := _name_of(capsule))
        if kind == b"dltensor_versioned":
            managed = _Versioned.from_address(address)
            self.flags, tensor = managed.flags, managed.tensor
        elif kind == b"dltensor":
            tensor = _Described.from_address(address)
        else:
            raise BufferError("its capsule holds no tensor")
        if tensor.strides and any(tensor.strides[axis] < 0 and tensor.shape[axis] > 1 for axis in range(tensor.ndim)):
            raise BufferError("it has a negative stride")
        return capsule


def is_tensor(given: object) -> bool:
    """Whether it is a tensor of torch's, or of any framework that has DLPack."""
    return hasattr(given, "__dlpack__") and not isinstance(given, type)


def shared(name: str, given: object) -> torch.Tensor:
    checked = _Checked(given)
    try:
        tensor = from_dlpack(checked)
        if tensor.data_ptr() % tensor.itemsize:
            raise BufferError("its elements are not aligned")
    except Exception as error:  # each framework has errors of its own
        raise HalError(
            f"{name} is a {type(given).__name__} whose memory torch cannot share ({summarise(error)}). "
            "Pass a contiguous copy that needs no gradient, in a dtype and on a device that torch has."
        ) from error
    vars(tensor.untyped_storage())["hal_dlpack_flags"] = checked.flags  # every view of it has the same storage
    return tensor


def is_foreign(tensor: torch.Tensor) -> bool:
    return "hal_dlpack_flags" in vars(tensor.untyped_storage())


def is_read_only(tensor: torch.Tensor) -> bool:
    return bool(vars(tensor.untyped_storage()).get("hal_dlpack_flags", 0) & (_READ_ONLY | _COPIED))
