"""Checks what is offered against the receiving rank's layers, and picks one source for each of its heads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hal._core import values
from hal._core.errors import HalError
from hal._core.fields import Field
from hal._core.formats import dtype_name
from hal.transfer._rows.convert import Encoding
from hal.transfer._rows.manifest import Manifest, SnapshotLayer
from hal.transfer._rows.own_layout import stores_exactly
from hal.transfer._rows.shards import HeadShard, StatePiece, state_pieces
from hal.transfer._rows.side import Side


class ModelRule(str):
    """A `model=` of an import that judges the source's name itself. Its text is for messages."""

    def takes(self, source: Manifest) -> bool:
        """Whether the source may be imported."""
        return source.model == self

    def shares(self, name: str | None) -> bool:
        """Whether other requests may then hit the keys of a source with this name."""
        return name == self


class Piece(NamedTuple):
    """Neighbouring heads of one layer: their places among those of a source, and among the receiver's."""

    source: int
    theirs: range
    ours: range
    per: str = "entry"
    """Which fields it brings. Those for each "token" are whole on every rank, and travel as the first head's."""


@dataclass(frozen=True)
class LayerMatch:
    pieces: list[Piece]
    lengths: tuple[int, ...]
    """Of the receiver's heads."""
    first_position: int


def match(side: Side, manifests: Sequence[Manifest], model: str | None) -> list[LayerMatch]:
    """Raises, naming the field, unless the manifests are of one sequence and hold every head that `side` owns."""
    rule = model if model is None or isinstance(model, ModelRule) else ModelRule(values.instance("model", model, str))
    for manifest in manifests:
        if rule is not None and not rule.takes(manifest):
            raise HalError(
                f"model differs: the source has {manifest.model!r}, but this side has {model!r}. "
                "Load the same model on both sides, and name it alike."
            )
        if len(manifest.layers) != len(side.layers):
            raise HalError(
                f"The number of layers differs: the source has {len(manifest.layers)}, but this side has "
                f"{len(side.layers)}. Use the same model on both sides."
            )
    for field in ("model", "num_tokens", "token_ids", "adapter", "salt"):
        _require_alike(field, [getattr(manifest, field) for manifest in manifests])
    match_states(side.states, side.shards[0], manifests)
    return [_match_layer(side, manifests, index) for index in range(len(side.layers))]


def arrives_exact(side: Side, manifests: Sequence[Manifest], model: str | None) -> bool:
    """Whether `side` stores what its own model would: every row as it is, and from a source that `model` shares."""
    if isinstance(model, ModelRule) and not model.shares(manifests[0].model):
        return False
    if not all(stores_exactly(side.backend, layer) for layer in side.layers):
        return False
    for manifest in manifests:
        for index, (layer, shard) in enumerate(zip(manifest.layers, side.shards, strict=True)):
            theirs = [place for place, head in enumerate(layer.heads) if head in shard.heads]
            ours = [shard.heads.index(layer.heads[place]) for place in theirs]
            if not Encoding.described(layer, theirs).equals(side.format(index, ours)):
                return False
    return True


def _require_alike(field: str, found: list[object]) -> None:
    for other in found:
        if other != found[0]:
            raise HalError(
                f"The sources differ in {field}: {values.show(found[0])} and {values.show(other)}. "
                "They must be parts of one sequence, with the same tokens."
            )


def _match_layer(side: Side, manifests: Sequence[Manifest], index: int) -> LayerMatch:
    spec, shard = side.layers[index].spec, side.shards[index]
    offers = [manifest.layers[index] for manifest in manifests]
    geometry = {
        "latent_dim": spec.latent_dim,
        "head_dim": spec.head_dim,
        "value_dim": spec.value_dim,
        "total_kv_heads": shard.total_kv_heads,
        "tokens_per_entry": spec.tokens_per_entry,
    }
    for offer in offers:
        for field, ours in geometry.items():
            if getattr(offer, field) != ours:
                name = "value_head_dim" if field == "value_dim" else field
                raise HalError(
                    f"{name} differs in layer {index}: the source has {getattr(offer, field)}, but this side has "
                    f"{ours}. Use the same model on both sides."
                )

    def preference(source: int) -> tuple[int, int, int]:
        # Of a head's replicas, take the rank with this one's first query head. That spreads the load, and keeps
        # each rank's own choice of what to evict. The rest makes the choice independent of the sources' order.
        offer = offers[source]
        return abs(offer.tp_rank - shard.tp_rank * offer.tp_size // shard.tp_size), offer.tp_size, offer.tp_rank

    holders: dict[int, tuple[int, int]] = {}
    for source in sorted(range(len(offers)), key=preference):
        for place, head in enumerate(offers[source].heads):
            holders.setdefault(head, (source, place))
    if missing := [head for head in shard.heads if head not in holders]:
        raise HalError(
            f"Layer {index} is missing head {', '.join(map(str, missing))}: the sources hold heads "
            f"{values.show(sorted(holders))}. Include every rank that holds one of this rank's heads."
        )
    pieces: list[Piece] = []
    for ours, (source, theirs) in enumerate(holders[head] for head in shard.heads):
        count = len(pieces.pop().ours) if pieces and pieces[-1].source == source else 0
        pieces.append(Piece(source, range(theirs - count, theirs + 1), range(ours - count, ours + 1)))
    firsts = [offers[piece.source].first_position for piece in pieces]
    if manifests[0].num_tokens is not None:
        _require_alike(f"layer {index}'s first_position", [*firsts])
    lengths = tuple(offers[piece.source].lengths[place] for piece in pieces for place in piece.theirs)
    if _token_fields(index, side, offers):
        pieces.append(Piece(pieces[0].source, range(1), range(1), "token"))
    return LayerMatch(pieces, lengths, min(firsts))


def _token_fields(index: int, side: Side, offers: Sequence[SnapshotLayer]) -> list[str]:
    """The layer's fields for each token, in words. The model cannot go on without one, so both sides must agree."""

    def described(fields: Iterable[Field]) -> list[str]:
        return sorted(f"{x.name}: {dtype_name(x.dtype)} {list(x.shape)}" for x in fields if x.per == "token")

    ours = described(side.extras[index])
    for offer in offers:
        if described(offer.extras) != ours:
            raise HalError(
                f"The token fields differ in layer {index}: the source has {described(offer.extras)}, but this side "
                f"has {ours}. Use pools that declare the same token_fields on both sides."
            )
    return ours


def match_states(
    states: Sequence[Sequence[Field]], shard: HeadShard, manifests: Sequence[Manifest]
) -> list[StatePiece]:
    """Raises unless the sources hold all the state of `shard`'s rank. The pieces are in the order of their sources."""
    for manifest in manifests:
        theirs, ours = ([sorted(x.name for x in fields) for fields in each] for each in (manifest.states, states))
        if theirs != ours:
            raise HalError(
                f"Recurrent state differs: the source has {_summary(theirs)}, but this side has {_summary(ours)}. "
                "Use pools that declare the same states on both sides."
            )
    if not states:
        return []
    sizes = sorted({manifest.layers[0].tp_size for manifest in manifests})
    if len(sizes) > 1:
        raise HalError(f"The sources have tp_size {sizes}. Recurrent state must come from the ranks of one group.")
    sources = {manifest.layers[0].tp_rank: source for source, manifest in enumerate(manifests)}
    pieces = []
    for layer, fields in enumerate(states):
        for field in fields:
            offered = {x.field() for manifest in manifests for x in manifest.states[layer] if x.name == field.name}
            if len(offered) > 1:
                raise HalError(f"The sources differ in state {field.name!r}. They must be parts of one sequence.")
            for rank, *places in state_pieces(layer, offered.pop(), sizes[0], field, shard):
                if rank not in sources:
                    raise HalError(
                        f"The recurrent state of rank {rank} of {sizes[0]} is missing. "
                        "Include every rank that holds part of this rank's state."
                    )
                pieces.append(StatePiece(sources[rank], *places))
    return sorted(pieces)


def _summary(names: list[list[str]]) -> str:
    kinds = " or ".join(dict.fromkeys(map(str, names)))
    return f"{len(names)} layers of {kinds}" if names else "none"
