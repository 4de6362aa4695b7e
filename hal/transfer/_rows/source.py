"""The sending end: describes a sequence's slots, and reads them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from hal._core import values
from hal.transfer._rows.manifest import FieldRecord, Manifest, SnapshotLayer, describe_extras
from hal.transfer._rows.packed import Rows
from hal.transfer._rows.places import Places, leading_padding, without_padding
from hal.transfer._rows.side import Side, SlotMapping


class Source:
    """One rank's part of a sequence that lies in `side`. The arguments are those of `export_kv` and `Manifest`.

    read_states: gives each recurrent layer's tensors by name. It is called once, when the forward pass is over.
    """

    def __init__(
        self,
        side: Side,
        slot_mapping: SlotMapping,
        num_tokens: int | None,
        first_position: int | Sequence[int] | None,
        *,
        model: str | None = None,
        token_ids: tuple[int, ...] | None = None,
        adapter: str | None = None,
        salt: str | None = None,
        read_states: Callable[[], Sequence[Rows]] = tuple,
    ) -> None:
        if model is not None:
            values.instance("model", model, str)
        self.side, self._read_states = side, read_states
        tables = side.tables(slot_mapping)
        keys = [(id(table), layer.spec.num_kv_heads) for table, layer in zip(tables, side.layers, strict=True)]
        known: dict[object, tuple[Places, int]] = {
            key: (without_padding(table, key[1]), leading_padding(table))
            for key, table in dict(zip(keys, tables, strict=True)).items()
        }
        self.places = [known[key][0] for key in keys]
        given = side.each("first_position", first_position, isinstance(first_position, list | tuple))
        firsts = [
            known[key][1] if first is None else values.integer("first_position", first, least=0)
            for key, first in zip(keys, given, strict=True)
        ]
        longest = [max(slots.lengths) for slots in self.places]
        if num_tokens is not None:
            num_tokens = values.integer("num_tokens", num_tokens, least=0)
        elif not any(layer.spec.per_head for layer in side.layers):  # after eviction, slots do not count the tokens
            num_tokens = max((firsts[at] + longest[at]) * x.spec.tokens_per_entry for at, x in enumerate(side.layers))
        for index, layer in enumerate(side.layers):
            if given[index] is None and num_tokens is not None and not layer.spec.per_head:
                firsts[index] = max(0, num_tokens // layer.spec.tokens_per_entry - longest[index])
        layers = tuple(self._describe(index, first) for index, first in enumerate(firsts))
        states = tuple(tuple(map(FieldRecord.of, fields)) for fields in side.states)
        self.manifest = Manifest(
            model=model,
            num_tokens=num_tokens,
            token_ids=token_ids,
            adapter=adapter,
            salt=salt,
            layers=layers,
            states=states,
        )

    def _describe(self, index: int, first_position: int) -> SnapshotLayer:
        spec, shard = self.side.layers[index].spec, self.side.shards[index]
        further: dict[str, Any] = describe_extras(self.side.extras[index]) | self.side.scales[index]
        return SnapshotLayer(
            total_kv_heads=shard.total_kv_heads,
            tp_size=shard.tp_size,
            tp_rank=shard.tp_rank,
            heads=tuple(shard.heads),
            lengths=self.places[index].lengths,
            first_position=first_position,
            dtype=str(spec.dtype),
            head_dim=spec.head_dim,
            value_dim=spec.value_dim,
            latent_dim=spec.latent_dim,
            scales=spec.scale_kind,
            value_dtype=None if spec.value_dtype is None else spec.value_format,
            rotate=spec.rotate,
            tokens_per_entry=spec.tokens_per_entry,
            **further,
        )

    @cached_property
    def states(self) -> list[Rows]:
        return [{name: tensor.detach().contiguous() for name, tensor in state.items()} for state in self._read_states()]

    def require_whole(self) -> None:
        """Raises if the sequence that was described will never be in its slots."""

    def read(self, index: int, heads: range, entries: range | None, out: Rows) -> None:
        """Fills `out` with some entries of some of a layer's heads, which are numbered from 0 on this rank."""
        self.require_whole()
        places = self.places[index].part(heads, entries)
        if places.entries:
            self.side.gather(index, heads, places, out)
