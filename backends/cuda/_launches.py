"""Which tensors the CUDA C++ kernels take, and their arguments as the structs in csrc/ lay them out."""

import functools
import struct
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

import hal
from hal_backends._arithmetic import cdiv
from hal_backends._gpu.operands import cache_operands, once_for_each_layer
from hal_backends._gpu.tiled import TiledRun

SOURCES = Path(__file__).parent / "csrc"
THREADS = 128
LOAD_BYTES = 16
DECODE_ROWS = 16
DECODE_WIDTH = 128

_FORMATS = "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "int4"  # `Format` in csrc/
_INPUTS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_WRITE_ARGS, _DECODE_ARGS = struct.Struct("=38Q2f"), struct.Struct("=42Q2f")
_NO_TENSOR = 0, 0, 0, 0


class Program(NamedTuple):
    """The function `hal_<name>` of csrc/<name>.cu, under some macros."""

    name: str
    defines: tuple[str, ...] = ()


class Launch(NamedTuple):
    program: Program
    blocks: int
    args: bytes


class Launcher(Protocol):
    def launch(self, launch: Launch) -> None: ...

    def describe(self) -> dict[str, str]: ...


class _Layer(NamedTuple):
    """What every launch on a layer shares."""

    tensors: tuple[tuple[torch.Tensor, int, int, int], ...]
    """The key, the value and any scales, each with its strides in bytes."""
    absent: tuple[int, ...]
    """The words of the scales that it lacks."""
    strides_aligned: bool
    write_words: tuple[int, ...]
    largest: float


_WRITE = Program("write")


def unknown_format(spec: hal.CacheSpec) -> str | None:
    """Why the CUDA C++ kernels can neither write nor read such a cache, or None."""
    if spec.value_dtype or spec.rotate:
        return "It has no value_dtype or rotate."
    return None if spec.dtype in _FORMATS else f"It has no {spec.dtype}."


def write(
    layer: hal.LayerCache,
    key: torch.Tensor,
    value: torch.Tensor | None,
    slots: torch.Tensor,
    scanned: int,
    flags: torch.Tensor,
) -> Launch | None:
    """None if the rows cannot be loaded eight elements at a time."""
    spec, packed, (tokens, heads, _) = layer.spec, _packed(layer), key.shape
    keys, values, cache = _row_words(key), _NO_TENSOR if value is None else _row_words(value), _cache_words(packed)
    addresses = keys[0] | keys[1] | keys[2] | values[0] | values[1] | values[2] | cache[0] | cache[4]
    if addresses % LOAD_BYTES or not packed.strides_aligned or (spec.head_dim | spec.value_dim) % 8:
        return None
    args = _WRITE_ARGS.pack(
        *(*keys, *values, *cache),
        *(slots.data_ptr(), flags.data_ptr(), slots.element_size(), scanned, tokens * heads, _INPUTS[key.dtype]),
        *packed.write_words,
        *(packed.largest, 0.0),
    )
    return Launch(_WRITE, cdiv(tokens * heads, THREADS // 32), args)


def rows_are_aligned(q: torch.Tensor, layer: hal.LayerCache) -> bool:
    """Whether every query, key and value starts on 16 bytes."""
    packed, (address, token_stride, head_stride, _) = _packed(layer), _row_words(q)
    addresses = address | token_stride | head_stride | packed.tensors[0][0].data_ptr() | packed.tensors[1][0].data_ptr()
    return packed.strides_aligned and addresses % LOAD_BYTES == 0


def decode(run: TiledRun) -> Launch:
    plan, call, lists, partials = run.plan, run.call, run.lists, run.partials.data_ptr()
    spec, attention, cache = plan.spec, plan.attention, plan.format
    args = _DECODE_ARGS.pack(
        *(*_row_words(call.q), *_row_words(call.out), *_cache_words(_packed(call.layer))),
        *(_address(call.lse), _address(call.sinks), _address(call.alibi_slopes)),
        *(lists.narrow.data_ptr(), lists.block_ids.data_ptr(), partials, partials + 4 * run.stats_at),
        *(
            plan.gpu.flags.data_ptr(),
            run.tokens,
            call.layer.num_blocks,
            spec.block_size,
            spec.head_dim,
            spec.value_dim,
        ),
        *(attention.num_heads, plan.options.group, cache.list_heads, attention.causal, attention.window or 0),
        *(plan.scale, attention.softcap or 0),
    )
    program = decode_program(call.q.dtype, str(spec.dtype), max(spec.head_dim, spec.value_dim))
    return Launch(program, run.sizes.narrow * cache.list_heads, args)


@functools.cache
def decode_program(query: torch.dtype, cache: str, widest: int) -> Program:
    width = 64 if widest <= 64 else DECODE_WIDTH
    return Program("decode", (f"QUERY={_INPUTS[query]}", f"CACHE={_FORMATS.index(cache)}", f"WIDTH={width}"))


@once_for_each_layer
def _packed(layer: hal.LayerCache) -> _Layer:
    spec, tensors = layer.spec, []
    for tensor, *strides in filter(None, cache_operands(layer)):
        block, slot, head = (stride * tensor.element_size() for stride in strides)
        tensors.append((tensor, block, slot, head))
    write_words = (
        *(spec.head_dim, 0 if layer.value is None else spec.value_dim, layer.num_blocks * spec.block_size),
        *(spec.num_kv_heads, 1 if spec.per_head else spec.num_kv_heads, spec.block_size),
        *(_FORMATS.index(str(spec.dtype)), spec.scale_kind == "token"),
    )
    aligned = not any(stride % LOAD_BYTES for operand in tensors[:2] for stride in operand[1:])
    return _Layer(tuple(tensors), _NO_TENSOR * (4 - len(tensors)), aligned, write_words, spec.formats["key"].largest)


def _cache_words(packed: _Layer) -> tuple[int, ...]:
    """A `Tensor` each for the key, the value and their scales."""
    words: tuple[int, ...] = ()
    for tensor, block, slot, head in packed.tensors:
        words += tensor.data_ptr(), block, slot, head
    return words + packed.absent


def _row_words(rows: torch.Tensor) -> tuple[int, int, int, int]:
    """The `Tensor` of rows [tokens, heads, dim]."""
    size, (token_stride, head_stride, _) = rows.element_size(), rows.stride()
    return rows.data_ptr(), token_stride * size, head_stride * size, 0


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
