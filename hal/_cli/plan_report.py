"""The figures of `hal plan`, as the object that `--json` prints."""

import dataclasses
import json
from collections import defaultdict
from typing import Any, NamedTuple

from hal._cli.budget import Budget
from hal._core.errors import HalError
from hal._core.formats import FORMATS
from hal._core.layer import cache_shapes
from hal._core.specs import CacheSpec, get_kv_cache_layout
from hal.models import ModelSpecs
from hal.models._model import token_bytes


class Question(NamedTuple):
    """What the user gave. A figure that needs something else is None in the report."""

    memory: int | None
    context: int | None
    sequences: int | None
    step_tokens: int


def plan_report(model: ModelSpecs, question: Question, tp: int, block_size: int) -> dict[str, Any]:
    spec = model.layers[0].cache if model.layers else None
    sizes = _sizes(model, question)
    report: dict[str, Any] = {
        "model_type": model.model_type,
        "max_context": model.max_context,
        "dtype": spec and spec.dtype,
        "value_dtype": spec and spec.value_format,
        "rotate": spec is not None and spec.rotate,
        "tp": tp,
        "block_size": block_size,
        "memory": question.memory,
        "context": question.context,
        "requested_sequences": question.sequences,
        "step_tokens": question.step_tokens,
        **sizes,
        "layers": _shapes(model, sizes["num_blocks"]),
        "quantised": {},
        "notes": list(model.notes),
    }
    for dtype in (name for name, each in FORMATS.items() if spec and each.compared):
        try:
            report["quantised"][dtype] = _sizes(_stored_as(model, dtype), question)
        except HalError as error:
            report["notes"].append(str(error))
    return report


def _stored_as(model: ModelSpecs, dtype: str) -> ModelSpecs:
    """The model with both its keys and its values in another format."""
    specs = (dataclasses.replace(layer.cache, dtype=dtype, value_dtype=None) for layer in model.layers)
    layers = (dataclasses.replace(layer, cache=spec) for layer, spec in zip(model.layers, specs, strict=True))
    return dataclasses.replace(model, layers=tuple(layers))


def _sizes(model: ModelSpecs, question: Question) -> dict[str, Any]:
    kept, freed = (Budget(model, question.step_tokens, windows_freed=choice) for choice in (False, True))
    sizes: dict[str, Any] = {
        "bytes_per_token": model.bytes_per_token,
        "state_bytes_per_sequence": model.state_bytes_per_sequence,
        "num_blocks": None,
        "allocated_bytes": None,
        **_answers(model, kept, question),
        **{f"{key}_windows_freed": answer for key, answer in _answers(model, freed, question).items()},
    }
    if model.layers and question.memory is not None:
        block_bytes = model.bytes_per_token * model.layers[0].cache.block_size  # one block of every layer
        blocks = max(0, question.memory - kept.fixed_bytes) // block_bytes
        sizes |= {"num_blocks": blocks, "allocated_bytes": blocks * block_bytes + kept.fixed_bytes if blocks else 0}
    if model.layers and (context := question.context) is not None:
        sizes["bytes_per_sequence_ideal"] = sum(
            token_bytes(layer) * min(context, layer.attention.window or layer.attention.chunk or context)
            for layer in model.layers
        )
    return sizes


def _answers(model: ModelSpecs, budget: Budget, question: Question) -> dict[str, int | None]:
    memory, sequences = question.memory, question.sequences or 1
    context = question.context if model.layers else 1  # without attention, every context takes the same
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
        key, value = ([num_blocks, *shape[1:]] if shape else [] for shape in cache_shapes(spec, layout, 1))
        described.append(
            {"indices": indices, "spec": json.loads(spec.to_json()), "window": window, "chunk": chunk}
            | {"layout": layout, "key_shape": key, "value_shape": value}
        )
    return described
