"""Runs Triton kernels on CPU tensors, in Triton's interpreter.

The interpreter is patched in for the length of a launch, so TRITON_INTERPRET need not be set, and a process can still
compile. Its own casts and dot products are wrong for bfloat16 and fp8; torch's casts and numpy's float32 dot products
take their place.

Programs run one at a time, and Triton's compiler is not used, so nothing here shows matrix instructions, warps,
pipelining or shared memory. Nor are there pinned memory, streams or graphs. Slots and block ids count as being on the
device, so the kernels check them and the host does not.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from hal_backends._gpu.runtime import Runtime

_NARROW_FLOATS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
}
_one_at_a_time = threading.Lock()  # the interpreter's state is global


class Interpreter(Runtime):
    """A GPU so small that short sequences are split too."""

    least_keys = 64
    copied_rows = 256  # the interpreter's cost is in programs, not in elements
    processors = 2

    def selected(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def stream(self) -> None:
        return None

    def stream_handle(self) -> int:
        return 0

    def synchronize(self) -> None:
        """Launches have finished when they return."""

    def staging(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device="cpu")

    def launch(self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], options: Mapping[str, int]) -> None:
        program, builder = _rewritten(kernel.fn), interpreter.interpreter_builder
        grid = (*grid, 1, 1)[:3]
        with _one_at_a_time, _interpreting(), np.errstate(all="ignore"):
            values = [arg if p.is_constexpr else _argument(arg) for p, arg in zip(kernel.params, args, strict=True)]
            builder.set_grid_dim(*grid)
            # Backwards, to expose a kernel that leans on the order of its programs.
            for index in reversed(list(np.ndindex(*grid))):
                builder.set_grid_idx(*index)
                program(*values)


def _argument(arg: object) -> Any:
    if isinstance(arg, tuple):
        return tuple(map(_argument, arg))
    if isinstance(arg, float):
        return tl.tensor(interpreter.TensorHandle(np.array([arg], np.float32), tl.float32), tl.float32)
    if isinstance(arg, int):
        dtype = tl.int32 if -(2**31) <= arg < 2**31 else tl.int64
        return tl.tensor(interpreter.TensorHandle(np.array([arg], _numpy_dtype(dtype)), dtype), dtype)
    return interpreter._implicit_cvt(arg)


@functools.cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _call(function: Any, *args: object, **kwargs: object) -> Any:
    return _rewritten(function.fn)(*args, **kwargs)


def _numbers(handle: Any) -> np.ndarray:
    data: np.ndarray = handle.data
    if dtype := _NARROW_FLOATS.get(handle.dtype.scalar.name):
        return torch.from_numpy(data.view(f"i{data.itemsize}").copy()).view(dtype).float().numpy()
    return data


def _cast(source: Any, target: Any, rounding: object = None) -> Any:
    numbers, storage = _numbers(source), _numpy_dtype(target.scalar)
    if dtype := _NARROW_FLOATS.get(target.scalar.name):
        rounded = torch.from_numpy(numbers.astype(np.float32, order="C")).to(dtype)
        numbers = rounded.view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy().view(storage)
    return interpreter.TensorHandle(numbers.astype(storage), target.scalar)


def _dot(left: Any, right: Any, addend: Any, *precision: object) -> Any:
    # As on a GPU, every element's terms are added in one order. In BLAS, that depends on the element's place.
    product = np.einsum("ik,kj->ij", *(np.ascontiguousarray(_numbers(each), np.float32) for each in (left, right)))
    return interpreter.TensorHandle(product + addend.data, addend.dtype.scalar)


def _splat(target: Any, scalar: Any) -> Any:
    # The interpreter's own gives a comparison's result the type of what was compared.
    return interpreter.TensorHandle(np.full(target.shape, scalar.data[0]), target.scalar)


def _index(scalar: Any) -> int:
    return int(scalar.handle.data.item())  # Triton 3.6's own fails under numpy 2.4


def _to_ir(dtype: Any, builder: object) -> Any:
    return dtype


def _remembered(build: Callable[..., None], key_of: Callable[..., Hashable]) -> Callable[..., None]:
    """A constructor that copies the fields which `build` once set for equal arguments."""
    known: dict[Hashable, dict[str, object]] = {}

    def construct(self: object, *args: Any) -> None:
        if (key := key_of(*args)) not in known:
            build(self, *args)
            known[key] = dict(vars(self))
        self.__dict__ = known[key].copy()

    return construct


# Nearly half of the interpreter's time would go to working out the same few types and shapes.
_build_block_type = _remembered(tl.block_type.__init__, lambda element, shape: (element.name, *map(int, shape)))
_build_blank_tensor = _remembered(tl.tensor.__init__, lambda handle, dtype: dtype.name)
_find_numpy_dtype = interpreter._get_np_dtype
_numpy_dtypes: dict[str, Any] = {}


def _build_tensor(self: Any, handle: object, type: object) -> None:
    _build_blank_tensor(self, None, type)
    self.handle = handle


def _numpy_dtype(dtype: Any) -> Any:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = _find_numpy_dtype(dtype)
    return _numpy_dtypes[dtype.name]


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    formats = (*builder.options.supported_fp8_dtypes, "fp8e4b8")
    options = dataclasses.replace(builder.options, sanitize_overflow=False, supported_fp8_dtypes=formats)
    with contextlib.ExitStack() as patches:
        # Kernels see `triton.language`, and Triton's own library of them sees its core.
        patches.callback(interpreter._patch_lang(_argument).restore)
        patches.callback(interpreter._patch_lang(tl.standard.cdiv.fn).restore)
        patches.enter_context(mock.patch.multiple(builder, cast_impl=_cast, create_fp_to_fp=_cast, create_dot=_dot))
        patches.enter_context(mock.patch.multiple(builder, create_splat=_splat, options=options))
        patches.enter_context(mock.patch.object(JITFunction, "__call__", _call))
        patches.enter_context(mock.patch.object(tl.dtype, "to_ir", _to_ir))
        patches.enter_context(mock.patch.multiple(tl.tensor, __index__=_index, __init__=_build_tensor))
        patches.enter_context(mock.patch.object(tl.block_type, "__init__", _build_block_type))
        patches.enter_context(mock.patch.object(interpreter, "_get_np_dtype", _numpy_dtype))
        yield
