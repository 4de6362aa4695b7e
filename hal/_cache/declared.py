"""Checks the layers, token fields and states that a `KVCache` is given."""

from collections.abc import Iterable, Mapping, Sequence

from hal._cache.packing import LayerSpec
from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import SCORE_FIELDS, Field, attention_fields
from hal._core.specs import AttentionSpec, CacheSpec

TokenFields = Mapping[int, Sequence[Field]]
"""By layer, what it stores for each token besides its key and value."""
States = Sequence[Sequence[Field]]
"""For each recurrent layer, what it stores for each sequence."""


def checked_layers(layers: Iterable[LayerSpec]) -> list[LayerSpec]:
    try:
        pairs = [(spec, attention) for spec, attention in layers]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise HalError(f"layers must list a (CacheSpec, AttentionSpec) for each layer, not {values.show(layers)}.")
    for index, (spec, attention) in enumerate(pairs):
        values.instance(f"Layer {index}'s first spec", spec, CacheSpec)
        values.instance(f"Layer {index}'s second spec", attention, AttentionSpec)
        if spec.per_head != pairs[0][0].per_head:
            raise HalError(f"Layers 0 and {index} differ in per_head. Set it in every layer's spec, or in none.")
    return pairs


def checked_token_fields(specs: Sequence[CacheSpec], given: TokenFields | None) -> list[tuple[Field, ...]]:
    """Each layer's fields."""
    if not isinstance(given, Mapping | None):
        raise HalError(f"token_fields must be a dict from layers to lists of fields, not {values.show(given)}.")
    by_layer: list[tuple[Field, ...]] = [()] * len(specs)
    for layer, fields in (given or {}).items():
        spec = specs[values.integer("Each layer in token_fields", layer, least=0, most=len(specs) - 1)]
        if spec.per_head:
            raise UnsupportedError("With per_head paging a token has no single block. Drop per_head or token_fields.")
        by_layer[layer] = _fields(f"token_fields[{layer}]", fields, "token", (*attention_fields(spec), *SCORE_FIELDS))
    return by_layer


def checked_states(given: States | None) -> list[tuple[Field, ...]]:
    if not isinstance(given, list | tuple | None):
        raise HalError(f"states must list the fields of each recurrent layer, not {values.show(given)}.")
    return [_fields(f"states[{index}]", fields, "sequence") for index, fields in enumerate(given or ())]


def _fields(name: str, given: object, per: str, reserved: Sequence[Field] = ()) -> tuple[Field, ...]:
    listed = tuple(given) if isinstance(given, list | tuple) else ()
    if not listed or not all(isinstance(field, Field) and field.per == per for field in listed):
        raise HalError(f"{name} must list one or more hal.Field(..., per={per!r}), not {values.show(given)}.")
    names = [field.name for field in (*reserved, *listed)]
    if twice := [each for each in names if names.count(each) > 1]:
        raise HalError(f"In {name}, the name {values.show(twice[0])} is taken. Give each field a name of its own.")
    return listed
