"""`hal plan` says what a model's cache takes, and what fits in a given memory."""

import dataclasses
import json
from argparse import Namespace
from collections import defaultdict
from typing import Any

from hal._cli.budget import Budget
from hal._cli.plan_text import print_plan
from hal._core.arithmetic import cdiv
from hal._core.errors import HalError
from hal._core.formats import FORMATS
from hal._core.layer import cache_shapes
from hal._core.specs import CacheSpec, get_kv_cache_layout
from hal.models import ModelSpecs, read_model
from hal.models._model import entry_bytes


def run(args: Namespace) -> None:
    cache_format = {"dtype": args.dtype, "value_dtype": args.value_dtype, "rotate": args.rotate}
    report = _report(read_model(args.config, **cache_format, block_size=args.block_size, tp_size=args.tp), args)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_plan(report)


def _report(model: ModelSpecs, args: Namespace) -> dict[str, Any]:
    """The object that `--json` prints. A figure that needs something that the user did not give is None."""
    spec = model.layers[0].cache if model.layers else None
    sizes = _sizes(model, args)
    report: dict[str, Any] = {
        "model_type": model.model_type,
        "max_context": model.max_context,
        "dtype": spec and spec.dtype,
        "value_dtype": spec and spec.value_format,
        "rotate": spec is not None and spec.rotate,
        "tp": args.tp,
        "block_size": args.block_size,
        "memory": args.memory,
        "context": args.context,
        "requested_sequences": args.sequences,
        "step_tokens": args.step_tokens,
        **sizes,
        "layers": _shapes(model, sizes["num_blocks"]),
        "quantised": {},
        "notes": list(model.notes),
    }
    for dtype in (name for name, each in FORMATS.items() if spec and each.compared):
        try:
            report["quantised"][dtype] = _sizes(_stored_as(model, dtype), args)
        except HalError as error:
            report["notes"].append(str(error))
    return report


def _stored_as(model: ModelSpecs, dtype: str) -> ModelSpecs:
    """The model with both its keys and its values in another format."""
    specs = (
        x.cache if x.is_indexer else dataclasses.replace(x.cache, dtype=dtype, value_dtype=None) for x in model.layers
    )
    layers = (dataclasses.replace(layer, cache=spec) for layer, spec in zip(model.layers, specs, strict=True))
    return dataclasses.replace(model, layers=tuple(layers))


def _sizes(model: ModelSpecs, args: Namespace) -> dict[str, Any]:
    kept, freed = (Budget(model, args.step_tokens, windows_freed=choice) for choice in (False, True))
    sizes: dict[str, Any] = {
        "bytes_per_token": model.bytes_per_token,
        "state_bytes_per_sequence": model.state_bytes_per_sequence,
        "num_blocks": None,
        "allocated_bytes": None,
        **_answers(model, kept, args),
        **{f"{key}_windows_freed": answer for key, answer in _answers(model, freed, args).items()},
    }
    if model.layers and args.memory is not None:
        blocks = kept.blocks_in(args.memory)
        allocated = kept.bytes_per_sequence(blocks * args.block_size) + kept.fixed_bytes if blocks else 0
        sizes |= {"num_blocks": blocks, "allocated_bytes": allocated}
    if model.layers and (context := args.context) is not None:
        sizes["bytes_per_sequence_ideal"] = sum(
            entry_bytes(x)
            * min(context // x.cache.tokens_per_entry, x.attention.window or x.attention.chunk or context)
            for x in model.layers
        )
    return sizes


def _answers(model: ModelSpecs, budget: Budget, args: Namespace) -> dict[str, int | None]:
    memory, sequences = args.memory, args.sequences or 1
    context = args.context if model.layers else 1  # without attention, every context takes the same
    answers: dict[str, int | None] = dict.fromkeys(
        ("bytes_per_sequence", "sequences", "memory_needed", "longest_context")
    )
    if context is not None:
        answers["memory_needed"] = budget.memory_needed(sequences, context)
        if model.layers:
            answers["bytes_per_sequence"] = budget.bytes_per_sequence(context)
    if memory is not None:
        answers["longest_context"] = budget.longest_context(memory, sequences)
    if memory is not None and context is not None:
        answers["sequences"] = budget.sequences_that_fit(memory, context)
    return answers


def _shapes(model: ModelSpecs, num_blocks: int | None) -> list[dict[str, Any]]:
    """Each group of layers that are alike, with the shapes of its tensors."""
    alike: dict[tuple[CacheSpec, int | None, int | None], list[int]] = defaultdict(list)
    for layer in model.layers:
        alike[layer.cache, layer.attention.window, layer.attention.chunk].append(layer.index)
    described, layout = [], get_kv_cache_layout() or "NHD"
    for (spec, window, chunk), indices in alike.items():
        blocks = num_blocks and cdiv(num_blocks * spec.block_size // spec.tokens_per_entry, spec.block_size)
        key, value = ([blocks, *shape[1:]] if shape else [] for shape in cache_shapes(spec, layout, 1))
        described.append(
            {"indices": indices, "spec": json.loads(spec.to_json()), "window": window, "chunk": chunk}
            | {"layout": layout, "key_shape": key, "value_shape": value}
        )
    return described
