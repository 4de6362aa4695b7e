"""Which calls the CUDA C++ kernels take, and their arguments as the structs in csrc/ lay them out."""

import struct
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

import hal
from hal_backends._gpu.buffers import Lists
from hal_backends._gpu.operands import LARGEST, Operand, by_token, cache_operands
from hal_backends._gpu.plan import Partials, TritonPlan

SOURCES = Path(__file__).parent / "csrc"
THREADS = 128

_LOAD_BYTES = 16
_DECODE_ROWS = 16
_DECODE_WIDTH = 128
_FORMATS = "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "int4"  # `Format` in csrc/
_INPUTS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


class Kernel(NamedTuple):
    """The function `hal_<name>` of csrc/<name>.cu, under some macros."""

    name: str
    defines: tuple[str, ...] = ()


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    args: bytes


class Launcher(Protocol):
    def launch(self, launch: Launch) -> None: ...

    def describe(self) -> dict[str, str]: ...


def can_write(layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None) -> bool:
    spec = layer.spec
    rows = [by_token(tensor) for tensor in (key, value) if tensor is not None]
    return spec.head_dim % 8 == 0 and spec.value_dim % 8 == 0 and _aligned(*rows, *cache_operands(layer)[:2])


def write(
    layer: hal.LayerCache,
    key: torch.Tensor,
    value: torch.Tensor | None,
    slots: torch.Tensor,
    scanned: int,
    flags: torch.Tensor,
) -> Launch:
    spec, rows = layer.spec, key.shape[0] * key.shape[1]
    words = _tensors(by_token(key), None if value is None else by_token(value), *cache_operands(layer))
    words += spec.head_dim, 0 if value is None else spec.value_dim, *_pointers(slots, flags), slots.element_size()
    words += scanned, layer.num_blocks * spec.block_size, rows, spec.num_kv_heads
    words += 1 if spec.per_head else spec.num_kv_heads, spec.block_size
    words += _INPUTS[key.dtype], _FORMATS.index(str(spec.dtype)), spec.scale_kind == "token"
    return Launch(Kernel("write"), -(-rows // (THREADS // 32)), _pack(words, LARGEST.get(str(spec.dtype), 0.0), 0.0))


def can_decode(plan: TritonPlan, call: hal.AttentionCall) -> bool:
    """Wider heads and groups, int4 and float32 are left to Triton."""
    spec = plan.spec
    if call.q.dtype == torch.float32 or spec.dtype == "int4" or spec.latent_dim is not None:
        return False
    per_load = _LOAD_BYTES // spec.storage_dtype.itemsize
    sized = all(dim <= _DECODE_WIDTH and dim % per_load == 0 for dim in (spec.head_dim, spec.value_dim))
    aligned = _aligned(by_token(call.q), *cache_operands(call.layer)[:2])
    return sized and aligned and plan.scheduler.narrow.rows == _DECODE_ROWS


def decode(plan: TritonPlan, call: hal.AttentionCall, lists: Lists, partials: Partials) -> Launch:
    spec, attention, heads = plan.spec, plan.attention, plan.format.list_heads
    width = 64 if max(spec.head_dim, spec.value_dim) <= 64 else _DECODE_WIDTH
    defines = f"QUERY={_INPUTS[call.q.dtype]}", f"CACHE={_FORMATS.index(str(spec.dtype))}", f"WIDTH={width}"
    words = _tensors(by_token(call.q), by_token(call.out), *cache_operands(call.layer))
    words += _pointers(
        call.lse, call.sinks, call.alibi_slopes, lists.narrow, lists.tables, *partials, plan.backend.flags
    )
    words += len(call.q), call.layer.num_blocks, spec.block_size, spec.head_dim, spec.value_dim
    words += attention.num_heads, plan.options.group, heads, attention.causal, attention.window or 0
    return Launch(
        Kernel("decode", defines), len(lists.narrow) * heads, _pack(words, plan.scale, attention.softcap or 0)
    )


def _aligned(*operands: Operand) -> bool:
    """Whether every row starts on 16 bytes."""
    return not any(word % _LOAD_BYTES for word in _tensors(*operands))


def _tensors(*operands: Operand | None) -> list[int]:
    """A `Tensor` for each: its address, and three strides in bytes."""
    words: list[int] = []
    for operand in operands:
        if operand is None:
            words += 0, 0, 0, 0
        else:
            size = operand[0].element_size()
            words += (operand[0].data_ptr(), *(stride * size for stride in operand[1:]), 0)[:4]
    return words


def _pointers(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _pack(words: list[int], *floats: float) -> bytes:
    return struct.pack(f"={len(words)}Q{len(floats)}f", *words, *floats)
