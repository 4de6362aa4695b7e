"""Say what a model's cache takes, and how much fits in a given memory."""

import argparse
import dataclasses
import json
import textwrap
from collections import defaultdict
from typing import Any

from rich import box
from rich.table import Table

from hal._cache.geometry import Geometry
from hal._cache.sizes import parse_bytes
from hal._cli.output import print_table
from hal._core import values
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError
from hal._core.layer import cache_shapes
from hal._core.layout import get_kv_cache_layout
from hal._core.specs import CacheSpec
from hal.models import ModelSpecs, read_model
from hal.models._model import ranges, token_bytes

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "float8_e4m3fn", "auto": None}
_QUANTISED = ("float8_e4m3fn", "int8", "int4")
_ROWS = {
    "bytes_per_token": "bytes per token",
    "num_blocks": "blocks",
    "allocated_bytes": "bytes allocated",
    "bytes_per_sequence": "bytes per sequence",
    "bytes_per_sequence_windows_freed": "  with windows freed",
    "state_bytes_per_sequence": "state bytes per sequence",
    "sequences": "sequences that fit",
    "sequences_windows_freed": "  with windows freed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a config.json, its folder, or a hub name")
    parser.add_argument(
        "--dtype", help="the cache's: bfloat16, float16, float32, fp8, int8, int4 (default: the model's)"
    )
    parser.add_argument("--tp", type=int, default=1, help="tensor-parallel ranks; every figure is for one of them")
    parser.add_argument("--block-size", type=int, default=16, help="tokens in a block (default: 16)")
    parser.add_argument("--memory", help="for the cache on one rank: 40GiB or 40g (powers of 1024), '40 GB' (of 1000)")
    parser.add_argument("--context", type=int, help="tokens in a sequence")


def run(args: argparse.Namespace) -> int:
    memory = None if args.memory is None else parse_bytes("--memory", args.memory)
    context = None if args.context is None else values.integer("--context", args.context)
    tp, block_size = values.integer("--tp", args.tp), values.integer("--block-size", args.block_size)
    dtype = _SHORT_NAMES.get(str(args.dtype).strip().lower(), args.dtype)
    model = read_model(args.config, dtype=dtype, block_size=block_size, tp_size=tp)
    dtype = model.layers[0].cache.dtype if model.layers else None
    report: dict[str, Any] = {"model_type": model.model_type, "dtype": dtype, "tp": tp, "block_size": block_size}
    report |= {"memory": memory, "context": context, **_sizes(model, memory, context)}
    report |= {"layers": _shapes(model, report["num_blocks"]), "quantised": {}, "notes": list(model.notes)}
    for name in _QUANTISED if model.layers else ():
        try:
            report["quantised"][name] = _sizes(_stored_as(model, name), memory, context)
        except HalError as error:
            report["notes"].append(str(error))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return 0


def _stored_as(model: ModelSpecs, dtype: str) -> ModelSpecs:
    layers = (dataclasses.replace(layer, cache=dataclasses.replace(layer.cache, dtype=dtype)) for layer in model.layers)
    return dataclasses.replace(model, layers=tuple(layers))


def _sizes(model: ModelSpecs, memory: int | None, context: int | None) -> dict[str, Any]:
    """A block is `block_size` tokens of every layer. The bytes per sequence leave its state to a figure of its own."""
    state_bytes = model.state_bytes_per_sequence
    sizes: dict[str, Any] = dict.fromkeys(_ROWS)
    sizes |= {"bytes_per_token": model.bytes_per_token, "state_bytes_per_sequence": state_bytes}
    if not model.layers:
        if memory is not None and state_bytes:
            sizes["sequences"] = sizes["sequences_windows_freed"] = memory // state_bytes
        return sizes
    block_size = model.layers[0].cache.block_size
    block_bytes = model.bytes_per_token * block_size
    layers = [(layer.cache, layer.attention) for layer in model.layers]
    pool = Geometry(layers, token_fields=model.token_fields, states=model.states)
    if memory is not None:
        blocks = sizes["num_blocks"] = max(0, memory - pool.fixed_bytes) // block_bytes
        sizes["allocated_bytes"] = blocks and blocks * block_bytes + pool.fixed_bytes
    if context is not None:
        pages = pool.peak_pages(context, 1)  # as `KVCache` holds them in decode, with windows and chunks freed
        sizes["bytes_per_sequence"] = cdiv(context, block_size) * block_bytes
        sizes["bytes_per_sequence_windows_freed"] = (pages - len(pool.state_lanes)) * pool.page_bytes
        sizes["bytes_per_sequence_ideal"] = sum(
            token_bytes(layer) * min(context, layer.attention.window or layer.attention.chunk or context)
            for layer in model.layers
        )
        if memory is not None:
            in_pool = sizes["sequences_windows_freed"] = pool.pages_in(memory) // pages
            unfreed = max(0, memory - pool.fixed_bytes) // (sizes["bytes_per_sequence"] + state_bytes)
            sizes["sequences"] = min(unfreed, in_pool)  # whole pages may cost more than freeing saves
    return sizes


def _shapes(model: ModelSpecs, num_blocks: int | None) -> list[dict[str, Any]]:
    alike: dict[tuple[CacheSpec, int | None, int | None], list[int]] = defaultdict(list)
    for layer in model.layers:
        alike[layer.cache, layer.attention.window, layer.attention.chunk].append(layer.index)
    described, layout = [], get_kv_cache_layout() or "NHD"
    for (spec, window, chunk), indices in alike.items():
        key, value = ([num_blocks, *shape[1:]] if shape else [] for shape in cache_shapes(spec, layout, 1))
        described.append(
            {"indices": indices, "spec": json.loads(spec.to_json()), "window": window, "chunk": chunk}
            | {"layout": layout, "key_shape": key, "value_shape": value}
        )
    return described


def _print(report: dict[str, Any]) -> None:
    given = [
        f"{report[key]:,} {unit}"
        for key, unit in (("memory", "bytes"), ("context", "tokens a sequence"))
        if report[key]
    ]
    print(", ".join([report["model_type"], f"one rank of {report['tp']}", f"blocks of {report['block_size']}", *given]))
    if report["layers"]:
        shapes = Table("layers", "window", f"key ({report['layers'][0]['layout']})", "value", box=box.SIMPLE_HEAD)
        for kind in report["layers"]:
            which = textwrap.shorten(f"{len(kind['indices'])}: {ranges(kind['indices'])}", 30, placeholder=" ...")
            key, value = (
                str(tuple(kind[name]) or "none").replace("None", "blocks") for name in ("key_shape", "value_shape")
            )
            window = f"chunks of {kind['chunk']}" if kind["chunk"] else str(kind["window"] or "none")
            shapes.add_row(which, window, key, value)
        print_table(shapes, width=100)
        print_table(_size_table(report), width=100)
    else:
        print("No layer keeps a KV cache: 0 bytes per token.")
        if report["state_bytes_per_sequence"]:
            print(f"A sequence's state takes {report['state_bytes_per_sequence']:,} bytes.")
        if report["sequences"] is not None:
            print(f"Sequences that fit: {report['sequences']:,}.")
    for note in report["notes"]:
        print(textwrap.fill(note, 100))
    if report["layers"] and report["sequences"] is None:
        print("Pass --memory and --context to see how many sequences fit.")


def _size_table(report: dict[str, Any]) -> Table:
    columns = {report["dtype"]: report} | report["quantised"]
    windowed = any(kind["window"] or kind["chunk"] for kind in report["layers"])
    table = Table("", box=box.SIMPLE_HEAD)
    for name in columns:
        table.add_column(name, justify="right", overflow="fold")
    for key, label in _ROWS.items():
        irrelevant = (key.endswith("freed") and not windowed) or (key.startswith("state") and not report[key])
        if report[key] is not None and not irrelevant:
            table.add_row(label, *(f"{sizes[key]:,}" for sizes in columns.values()))
    return table
