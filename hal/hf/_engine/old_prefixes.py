"""Reads prefixes that were stored when a group's index key lay in a token field, at the group's last token.

After a hit, the pool saves them again as it keeps them now.
"""

import copy

import numpy as np
import torch

from hal._core.fields import Field, attention_fields
from hal._core.prefix_keys import Prompt
from hal._store.prefixes import LayerGroup, StoredPrefixes, StoredPrompt, slots_at
from hal._store.schema import LayerSlots, Schema, Writer
from hal.hf._inspect import ModelInfo


class OldPrefixes(StoredPrefixes):
    """Its groups are those of the `current` client, with each layer of index keys replaced by the one that had them."""

    def __init__(self, info: ModelInfo, model: str, current: StoredPrefixes) -> None:
        side, count = current.schema.side, len(info.stored) - len(info.compressed)
        old = copy.copy(side)
        old.layers, extras = side.layers[:count], [dict(each) for each in side.extras[:count]]
        for own in info.compressed:
            field = Field("indexer", own.cache.storage_dtype, (own.cache.head_dim,), per="token")
            extras[own.stored_in][field] = torch.empty(0)
        old.extras = extras
        schema = Schema(model, old, [(x.attention.window, x.attention.chunk) for x in info.stored[:count]])
        schema.side, self.current = side, current
        homes = [tuple(info.stored[layer].stored_in for layer in x.layers) for x in current.groups]
        groups = list(map(_as_it_was, current.groups, homes))
        super().__init__(current.records, schema, groups, current.writer.hash_unit, "")

    def reader(self, writer: Writer, prompt: Prompt) -> StoredPrompt:
        return _OldPrompt(self, writer, prompt)


def _as_it_was(group: LayerGroup, layers: tuple[int, ...]) -> LayerGroup:
    return group if group.layers == layers else LayerGroup(layers, group.span)


class _OldPrompt(StoredPrompt):
    def __init__(self, client: OldPrefixes, writer: Writer, prompt: Prompt) -> None:
        super().__init__(client, writer, prompt)
        self._current = client.current

    @torch.inference_mode()
    def load(self, group: int, tokens: range, slots: LayerSlots | None) -> None:
        assert slots is not None
        layers, side = self._current.groups[group].layers, self._schema.side
        now, spec = dict(zip(self._groups[group].layers, layers, strict=True)), side.layers[layers[0]].spec
        ratio = spec.tokens_per_entry
        for batch, records in self._read_all(group, tokens):
            pieces = [x for x in batch.pieces if x.layer in now and (x.field.per == "token") == (ratio > 1)]
            if ratio > 1:
                pieces = [x._replace(layer=now[x.layer], field=attention_fields(spec)[0]) for x in pieces]
            ends = np.asarray(batch.tokens) + 1
            entries = np.where((ends % ratio == 0) & (ends <= tokens.stop), (ends - tokens.start) // ratio - 1, -1)
            for part in self._schema.parts(pieces, records, slots_at(slots, entries)):
                side.scatter_chunks(*part)
